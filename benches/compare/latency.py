"""How long requests take at a fixed rate."""

import itertools
import select
import socket
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack

from contenders import EVERY_ADDRESS, GET, Bench, Contender, Figures

CONNECTIONS = 64
# Requests a second, and how many of them arrive at once.
LOADS = [(2000, 1), (8000, 8), (8000, 64)]
# A shared machine stalls in spells. With long turns, the p99 would only tell whose turn a spell fell in.
TURN = 0.05
WARM_UP = 0.5
# As a multiple of the other sections' rounds, since only one request in a hundred bears on the p99.
LENGTH = 2


def burst(connections: Sequence[socket.socket]) -> Iterator[float]:
    """Sends a request on each connection. All were due at the start, so that is where their seconds count from."""
    began, waiting = time.perf_counter(), set(connections)
    for connection in connections:
        connection.sendall(GET)
    while waiting:
        answered, _, _ = select.select(waiting, [], [], 10)
        now = time.perf_counter()
        assert answered, "no answer"
        for connection in answered:
            answer = connection.recv(4096)
            assert answer.startswith(b"HTTP/1.1 200") and answer.endswith(b"hello\n"), answer
            waiting.remove(connection)
            yield now - began


def turn(connections: Iterator[socket.socket], rate: int, at_once: int) -> Iterator[float]:
    began = time.perf_counter()
    for sent in range(0, round(rate * TURN), at_once):
        early = began + sent / rate - time.perf_counter()
        time.sleep(max(early, 0))
        # A proxy that falls behind holds later requests back, and that time is theirs too.
        yield from (took + max(-early, 0) for took in burst(list(itertools.islice(connections, at_once))))


def one_round(bench: Bench, contenders: Mapping[str, Contender], rate: int, at_once: int) -> Iterator[tuple[str, list[float]]]:
    """Yields each turn's contender and times."""
    with ExitStack() as stack:
        connections = {}
        for name, contender in contenders.items():
            proxy = stack.enter_context(bench.start(contender))
            connections[name] = itertools.cycle([stack.enter_context(proxy.connect()) for _ in range(CONNECTIONS)])
        for number, name in itertools.product(range(-round(WARM_UP / TURN), round(LENGTH * bench.seconds / TURN)), contenders):
            times = list(turn(connections[name], rate, at_once))
            if number >= 0:
                yield name, times


def microseconds(percent: int, times: Iterable[float]) -> float:
    return statistics.quantiles(times, n=100, method="inclusive")[percent - 1] * 1e6


def percentiles(bench: Bench) -> Figures:
    peers = {name: contender for name, contender in bench.everyone().items() if contender.ip != EVERY_ADDRESS and "," not in name}
    figures: Figures = defaultdict(dict)
    with bench.origin():
        for rate, at_once in LOADS:
            measured = [pair for _ in range(bench.rounds) for pair in one_round(bench, peers, rate, at_once)]
            load = f"{rate:,} requests a second, {at_once} at once"
            for name in peers:
                turns = [times for whose, times in measured if whose == name]
                figures[f"{load}: p50 (µs)"][name] = microseconds(50, itertools.chain(*turns))
                figures[f"{load}: p99 (µs)"][name] = microseconds(99, itertools.chain(*turns))
                # The machine's own stalls decide the figure above. This one leaves out whatever is rare, whoever caused it.
                figures[f"{load}: p99 of the median turn (µs)"][name] = statistics.median(microseconds(99, times) for times in turns)
    return figures
