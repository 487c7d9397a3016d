"""How soon things happen: the first answer, the release of a held request, the report of an exit."""

import http.client
import json
import os
import random
import signal
import socket
import statistics
import time
from typing import Any

from contenders import ADMIN, GET, ORIGIN, ORIGIN_SERVER, Bench, Contender, Figures, Running, ask, connect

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


def status(admin: http.client.HTTPConnection) -> dict[str, Any]:
    admin.request("GET", "/status")
    return json.load(admin.getresponse())


def exit_to_condition(bench: Bench) -> float:
    command = [bench.binary, "run", "--admin", str(ADMIN), "--", "sleep", "60"]
    with bench.start(Contender(command)):
        admin = http.client.HTTPConnection("127.0.0.1", ADMIN)
        admin.sock = connect(ADMIN)
        time.sleep(0.1)
        [child] = status(admin)["revisions"][0]["pids"]
        began = time.perf_counter()
        os.kill(child, signal.SIGKILL)
        while status(admin)["conditions"][0]["status"] != "False":
            pass
        return (time.perf_counter() - began) * 1000


def own_start(bench: Bench, app: Contender) -> float:
    """Milliseconds from before the app's exec to its first answer. A fork of Python would add to that, so there is none."""
    os.sched_setaffinity(0, {bench.proxy_core})
    began = time.perf_counter()
    pid = os.posix_spawnp(app.command[0], app.command, os.environ)
    os.sched_setaffinity(0, {bench.load_core})
    try:
        with connect(ORIGIN) as connection:
            ask(connection)
        return (time.perf_counter() - began) * 1000
    finally:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def wake(bench: Bench) -> Figures:
    """The same app is started directly and by a request at zero replicas, in turns."""
    figures: Figures = {}
    quick = bench.nginx(ORIGIN_SERVER)
    slow = Contender(["sh", "-c", 'sleep 0.3; exec "$@"', "-", *quick.command])
    for name, app in {"nginx": quick, "nginx after 0.3 s": slow}.items():
        flags = ["--admin", str(ADMIN), "--port", str(ORIGIN), "--min-scale=0", "--scale-down-delay=50ms"]
        direct, woken = [], []
        with bench.start(Contender([bench.binary, "run", *flags, "--", *app.command])) as proxy, proxy.connect() as client:
            ask(client)
            admin = http.client.HTTPConnection("127.0.0.1", ADMIN)
            for _ in range(bench.rounds * 5):
                while status(admin)["revisions"][0]["pids"]:
                    time.sleep(0.01)
                time.sleep(0.05)
                direct.append(own_start(bench, app))
                time.sleep(0.05)
                began = time.perf_counter()
                ask(client)
                woken.append((time.perf_counter() - began) * 1000)
        added = [through - alone for through, alone in zip(woken, direct)]
        figures.setdefault("The app's own start (ms)", {})[name] = statistics.median(direct)
        figures.setdefault("Added by a wake from zero, median (ms)", {})[name] = statistics.median(added)
        figures.setdefault("Added by a wake from zero, p95 (ms)", {})[name] = statistics.quantiles(added, n=20, method="inclusive")[18]
    return figures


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
