"""How long requests take at a fixed rate."""

import itertools
import math
import statistics
import subprocess
from collections import defaultdict

from contenders import Bench, Contender, Figures
from cpu import successes

RATE = 8000
CONNECTIONS = 64
WARM_UP = 0.5
# One second's p99 varies by a fifth, so it takes many to tell two proxies apart.
SAMPLES_PER_ROUND = 6

# h2load keeps each connection to its rate from the moment that it was opened.
ARRIVALS = {f"{RATE // 1000} at once": [f"--rate={RATE // 1000}", "--rate-period=1ms"], f"{CONNECTIONS} at once": []}


def one_second(bench: Bench, contender: Contender, arrivals: list[str]) -> dict[int, float]:
    """Microseconds by percentile."""
    log = bench.folder / "latencies"
    log.unlink(missing_ok=True)
    options = ["--h1", f"-c{CONNECTIONS}", f"--rps={RATE / CONNECTIONS}", f"-n{int(RATE * (WARM_UP + 1))}", f"--log-file={log}"]
    with bench.start(contender) as proxy, proxy.connect():
        successes(subprocess.check_output(["h2load", *options, *arrivals, proxy.url()], text=True))
    requests = [(int(began), int(took)) for began, _, took in map(str.split, log.read_text().splitlines())]
    warm = min(requests)[0] + WARM_UP * 1e6
    # A proxy that fell behind would hold later requests back, and those would not count the time.
    has_kept_up = max(requests)[0] - warm < 1.1e6
    cuts = statistics.quantiles((took for began, took in requests if began >= warm), n=100)
    return {percent: cuts[percent - 1] if has_kept_up else math.inf for percent in (50, 99)}


def percentiles(bench: Bench) -> Figures:
    peers = {name: contender for name, contender in bench.everyone().items() if name != "Knative"}
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with bench.origin():
        for manner, _, name in itertools.product(ARRIVALS, range(bench.rounds * SAMPLES_PER_ROUND), peers):
            for percent, took in one_second(bench, peers[name], ARRIVALS[manner]).items():
                samples[f"p{percent} at {RATE:,} requests a second, {manner} (µs)"][name].append(took)
    return {title: {name: statistics.median(values) for name, values in series.items()} for title, series in samples.items()}
