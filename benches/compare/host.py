"""Notices when a VM's host withholds the cores, which then decides every figure that is read off a clock."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

TOLERATED_SHARE = 0.05


def ticks() -> tuple[int, int]:
    """For how long the cores have run, and for how long they had work but were not let run."""
    user, nice, system, _idle, _iowait, irq, softirq, steal = map(int, Path("/proc/stat").read_text().split()[1:9])
    return user + nice + system + irq + softirq, steal


@contextmanager
def warning_of_steal(section: str) -> Iterator[None]:
    before = ticks()
    yield
    ran, withheld = (now - then for now, then in zip(ticks(), before))
    if withheld > TOLERATED_SHARE * (ran + withheld):
        print(
            f"warning: during '{section}' the host withheld {withheld / (ran + withheld):.0%} of the CPU time wanted,"
            " so its latencies and reaction times are too high",
            file=sys.stderr,
        )
