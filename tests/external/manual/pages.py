"""Reads the commands out of the manual, so that the tests run what a reader would type."""

import re
from dataclasses import dataclass

from support import ROOT

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)


@dataclass
class Step:
    command: str
    printed: list[str]


def block(page: str, heading: str) -> str:
    """The first block of code under a heading."""
    return BLOCK.findall((ROOT / page).read_text().split(f"## {heading}\n")[1])[0][1]


def steps(page: str) -> list[Step]:
    """Each `sh` block, and each command of a `console` block with the lines that follow it."""
    found = []
    for language, code in BLOCK.findall((ROOT / page).read_text()):
        if language == "sh":
            found.append(Step(code, []))
        elif language == "console":
            for command, *printed in map(str.splitlines, re.split(r"^\$ ", code, flags=re.M)[1:]):
                found.append(Step(command, printed))
    return found
