"""How long requests take at a fixed rate."""

import itertools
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
ARRIVALS = {"evenly": [f"--rate={RATE // 1000}", "--rate-period=1ms"], f"in bursts of {CONNECTIONS}": []}


def one_second(bench: Bench, contender: Contender, arrivals: list[str]) -> list[int]:
    """Each request's microseconds."""
    log = bench.folder / "latencies"
    log.unlink(missing_ok=True)
    options = ["--h1", f"-c{CONNECTIONS}", f"--rps={RATE / CONNECTIONS}", f"-n{int(RATE * (WARM_UP + 1))}", f"--log-file={log}"]
    with bench.start(contender) as proxy, proxy.connect():
        successes(subprocess.check_output(["h2load", *options, *arrivals, proxy.url()], text=True))
    requests = [(int(began), int(took)) for began, _, took in map(str.split, log.read_text().splitlines())]
    warm = min(requests)[0] + WARM_UP * 1e6
    return [took for began, took in requests if began >= warm]


def percentiles(bench: Bench) -> Figures:
    peers = {name: contender for name, contender in bench.everyone().items() if name != "Knative"}
    samples: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    with bench.origin():
        for manner, _, name in itertools.product(ARRIVALS, range(bench.rounds * SAMPLES_PER_ROUND), peers):
            cuts = statistics.quantiles(one_second(bench, peers[name], ARRIVALS[manner]), n=100)
            for percent in (50, 99):
                samples[f"p{percent} at {RATE:,} requests a second, {manner} (µs)"][name].append(cuts[percent - 1])
    return {title: {name: statistics.median(values) for name, values in series.items()} for title, series in samples.items()}
