"""Whether a request costs more when there are many connections, and whether all of them are counted."""

import http.client
import os
import signal
import statistics
import struct
import subprocess
import time
import urllib.request
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack, closing

from contenders import ORIGIN, Bench, Contender, Figures
from cpu import h2load, successes, wrk

# Short enough that no pool's idle connections expire while the others have their turns.
TURN = 0.1
# In seconds for each proxy. Opening the connections is not a cost of their requests.
WARM_UP = 2

# A proxy, and the number of connections that load it.
Case = tuple[Contender, int]


def served(origin: http.client.HTTPConnection) -> int:
    origin.request("GET", "/status")
    return int(origin.getresponse().read().splitlines()[2].split()[2])


def steady_cost(bench: Bench, cases: Mapping[str, Case]) -> dict[str, float]:
    """One round. A proxy is stopped with its load, or it would work off thousands of requests in the next one's turn."""
    seconds: dict[str, float] = dict.fromkeys(cases, 0)
    requests: Counter[str] = Counter()
    with ExitStack() as stack:
        origin = stack.enter_context(closing(http.client.HTTPConnection("127.0.0.1", ORIGIN)))
        pairs = {}
        for name, (contender, count) in cases.items():
            proxy = stack.enter_context(bench.start(contender))
            proxy.connect().close()
            load = subprocess.Popen(wrk(proxy, 120, connections=count), stdout=subprocess.PIPE, text=True)
            stack.callback(load.kill)
            time.sleep(WARM_UP)
            pairs[name] = proxy, load
            for pid in (proxy.pid, load.pid):
                os.kill(pid, signal.SIGSTOP)
        # The first turns refill the pools that expired during the others' warm-up.
        for turn in range(-2, round(bench.seconds / TURN)):
            for name, (proxy, load) in pairs.items():
                seconds_before, served_before = proxy.cpu_seconds(), served(origin)
                for pid in (proxy.pid, load.pid):
                    os.kill(pid, signal.SIGCONT)
                time.sleep(TURN)
                for pid in (proxy.pid, load.pid):
                    os.kill(pid, signal.SIGSTOP)
                count = settled(origin) - served_before
                if turn >= 0:
                    seconds[name] += proxy.cpu_seconds() - seconds_before
                    requests[name] += count
        for _, load in pairs.values():
            # wrk reports early only if its main thread gets the signal, which a stopped one may not.
            load.send_signal(signal.SIGCONT)
            time.sleep(TURN)
            load.send_signal(signal.SIGINT)
            successes(load.communicate(timeout=10)[0])
    return {name: seconds[name] / requests[name] * 1e6 for name in cases}


def settled(origin: http.client.HTTPConnection) -> int:
    """The origin's count once it has answered all that it was sent. Asking for the count adds one."""
    before, after = served(origin), served(origin)
    while after > before + 1:
        before, after = after, served(origin)
    return after


def connections(bench: Bench) -> Figures:
    counts = (64, 500, 5000)
    cases = {f"anteroom, {count:,}": (bench.anteroom(), count) for count in counts}
    cases["anteroom, 10,000 waiting"] = bench.anteroom("--concurrency=64", "--queue-depth=20000"), 10_064
    cases |= {f"nginx, {count:,}": (bench.nginx(), count) for count in counts}
    with bench.origin():
        rounds = [steady_cost(bench, cases) for _ in range(bench.rounds)]
    ratios = {name: statistics.median(costs[name] / costs["anteroom, 64"] for costs in rounds) for name in cases}
    return {"CPU per request, by connections (ratio to anteroom's at 64)": ratios}


def reported_concurrency(bench: Bench) -> Figures:
    """What the autoscaler is told while 1,000 requests are outstanding. Some are always with the client or in a socket."""
    told = {}
    with bench.origin():
        for name, contender in bench.sidecars().items():
            with bench.start(contender) as proxy:
                proxy.connect().close()
                with subprocess.Popen(h2load("--h1", "-c1000")(proxy, 8), stdout=subprocess.DEVNULL):
                    time.sleep(WARM_UP)
                    samples = []
                    for _ in range(5):
                        time.sleep(1)
                        message = urllib.request.urlopen(f"http://{proxy.ip}:9090/metrics").read()
                        # Field 2, a double, follows the pod's name.
                        tag, concurrency = struct.unpack_from("<Bd", message, 2 + message[1])
                        assert tag == 0x11, message
                        samples.append(concurrency)
                told[name] = statistics.median(samples)
    return {"Concurrency reported with 1,000 requests outstanding": told}
