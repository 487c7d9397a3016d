"""How soon things happen: the first answer, the release of a held request, the report of an exit."""

import http.client
import json
import os
import random
import signal
import socket
import statistics
import time
from pathlib import Path

from contenders import ADMIN, GET, ORIGIN, Bench, Contender, Figures, Running, ask, connect

START = "Start to first answer (ms)"


def start(bench: Bench) -> Figures:
    samples: dict[str, list[float]] = {name: [] for name in bench.sidecars()}
    with bench.origin():
        for _ in range(bench.rounds * 6):
            for name, contender in bench.sidecars().items():
                # The clock starts once the program has been loaded, which leaves out Python's fork.
                with bench.start(contender) as proxy:
                    began = time.perf_counter()
                    with proxy.connect() as connection:
                        ask(connection)
                    samples[name].append((time.perf_counter() - began) * 1000)
    return {START: {name: statistics.median(values) for name, values in samples.items()}}


def share_of_a_core(proxy: Running, seconds: float) -> float:
    before = proxy.cpu_seconds()
    time.sleep(seconds)
    return (proxy.cpu_seconds() - before) / seconds * 100


def listen_to_release(bench: Bench, contender: Contender) -> tuple[float, float]:
    """Milliseconds from the app's `listen` to its having a held request, and the share of a core until then."""
    with bench.start(contender) as proxy, proxy.connect() as client:
        client.sendall(GET)
        time.sleep(0.02)
        share = share_of_a_core(proxy, random.uniform(0.1, 1.9))
        with socket.create_server(("127.0.0.1", ORIGIN)) as listener:
            began = time.perf_counter()
            while True:
                with listener.accept()[0] as connection:
                    if connection.recv(4096):
                        return (time.perf_counter() - began) * 1000, share


def exit_to_condition(bench: Bench) -> float:
    command = [bench.binary, "run", "--admin", str(ADMIN), "--", "sleep", "60"]
    with bench.start(Contender(command)) as proxy:
        admin = http.client.HTTPConnection("127.0.0.1", ADMIN)
        admin.sock = connect(ADMIN)
        time.sleep(0.1)
        child = int(Path(f"/proc/{proxy.pid}/task/{proxy.pid}/children").read_text())
        began = time.perf_counter()
        os.kill(child, signal.SIGKILL)
        while True:
            admin.request("GET", "/status")
            if json.load(admin.getresponse())["conditions"][0]["status"] == "False":
                return (time.perf_counter() - began) * 1000


def probing(bench: Bench) -> Figures:
    random.seed(1)
    figures: Figures = {}
    modes = {"sidecar, TCP probe": bench.anteroom(), "run, accept probe": Contender([bench.binary, "run", "--upstream", str(ORIGIN)])}
    for name, contender in modes.items():
        times, shares = zip(*(listen_to_release(bench, contender) for _ in range(bench.rounds * 5)))
        figures.setdefault("Listen to release, median (ms)", {})[name] = statistics.median(times)
        figures.setdefault("Listen to release, p95 (ms)", {})[name] = statistics.quantiles(times, n=20, method="inclusive")[18]
        figures.setdefault("CPU while probing fast (% of a core)", {})[name] = statistics.median(shares)
    # A supervised app costs the most, since its processes are also searched for a port.
    name = "run, supervising"
    with bench.start(Contender([bench.binary, "run", "--", "sleep", "100"])) as proxy:
        time.sleep(0.1)
        figures["CPU while probing fast (% of a core)"][name] = share_of_a_core(proxy, 1.9)
        time.sleep(58)
        figures["CPU after a minute without the app (% of a core)"] = {name: share_of_a_core(proxy, 5)}
    exits = [exit_to_condition(bench) for _ in range(bench.rounds * 5)]
    return figures | {"Exit to condition, slowest (ms)": {name: max(exits)}}
