"""What a request costs the proxy's core, and how long it takes."""

import re
import statistics
import subprocess
from collections.abc import Callable, Mapping
from functools import partial

from contenders import ORIGIN_H2, PROXY, Bench, Contender, Figures, Running, connect

URL = f"http://127.0.0.1:{PROXY}"
PER_REQUEST = "CPU per request (µs)"
DOWNLOAD = "CPU per 1 MiB response (µs)"
UPLOAD = "CPU per 1 MiB upload (µs)"
H2C = "CPU per h2c request (µs)"
RATE = 8000

# Sends load for that many seconds, and returns the number of requests.
Load = Callable[[int], int]


def wrk(seconds: int, path: str = "/", connections: int = 64, script: str | None = None) -> int:
    command = ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=30s", *(["-s", script] if script else []), URL + path]
    output = subprocess.check_output(command, text=True)
    assert "Non-2xx" not in output and "Socket errors" not in output, output
    return int(re.findall(r"(\d+) requests in", output)[0])


def h2load(seconds: int, *options: str) -> int:
    output = subprocess.check_output(["h2load", f"-D{seconds}", *options, URL + "/"], text=True)
    assert " 0 failed" in output and " 0 5xx" in output, output
    return int(re.findall(r"(\d+) succeeded", output)[0])


def interleave(bench: Bench, contenders: Mapping[str, Contender], measure: Callable[[Running], float]) -> dict[str, float]:
    """The median of the rounds, in each of which every contender has a turn."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    with bench.origin():
        for _ in range(bench.rounds):
            for name, contender in contenders.items():
                with bench.start(contender, {bench.proxy_core, bench.load_core} if "--threads" in contender.command else None) as proxy:
                    connect(PROXY).close()
                    samples[name].append(measure(proxy))
    return {name: statistics.median(values) for name, values in samples.items()}


def cost(bench: Bench, contenders: Mapping[str, Contender], load: Load, length: int = 1) -> dict[str, float]:
    def measure(proxy: Running) -> float:
        before = proxy.cpu_seconds()
        count = load(bench.seconds * length)
        return (proxy.cpu_seconds() - before) / count * 1e6

    return interleave(bench, contenders, measure)


def requests(bench: Bench) -> Figures:
    features = {
        "anteroom, breaker": bench.anteroom(CONTAINER_CONCURRENCY="100"),
        "anteroom, Prometheus": bench.anteroom(OBSERVABILITY_CONFIG='{"requestMetrics":{"protocol":"prometheus"}}'),
    }
    return {PER_REQUEST: cost(bench, bench.everyone() | features, wrk)}


def bodies(bench: Bench) -> Figures:
    script = bench.folder / "upload.lua"
    script.write_text('wrk.method = "POST"\nwrk.body = string.rep("x", 1048576)\n')
    return {
        DOWNLOAD: cost(bench, bench.everyone(), partial(wrk, path="/large")),
        UPLOAD: cost(bench, bench.everyone(), partial(wrk, path="/upload", script=str(script))),
    }


def h2c(bench: Bench) -> Figures:
    contenders = bench.sidecars(ORIGIN_H2) | {"HAProxy": bench.haproxy(ORIGIN_H2)}
    return {H2C: cost(bench, contenders, lambda seconds: h2load(seconds, "-c8", "-m8"))}


def latency(bench: Bench) -> Figures:
    log = bench.folder / "latencies"

    def p99(_: Running) -> float:
        log.unlink(missing_ok=True)
        h2load(bench.seconds, "--h1", "-c64", f"--rps={RATE / 64}", "--warm-up-time=1", f"--log-file={log}")
        return statistics.quantiles((int(line.split()[2]) for line in log.read_text().splitlines()), n=100)[98]

    peers = {name: contender for name, contender in bench.everyone().items() if name != "Knative"}
    return {f"p99 at {RATE} requests a second (µs)": interleave(bench, peers, p99)}


def scaling(bench: Bench) -> Figures:
    """Longer rounds, so that opening the connections is a small part of the work."""
    peers = {"anteroom": bench.anteroom(), "nginx": bench.nginx()}
    queueing = {"anteroom, concurrency 64": bench.anteroom("--concurrency=64", "--queue-depth=20000")}
    threads = {f"anteroom, {count} thread(s)": bench.anteroom("--threads", str(count)) for count in (1, 2)}
    return {
        "CPU per request, 64 connections (µs)": cost(bench, peers | threads, wrk),
        "CPU per request, 5,000 connections (µs)": cost(bench, peers, partial(wrk, connections=5000), 2),
        "CPU per request, 10,000 waiters (µs)": cost(bench, queueing, partial(wrk, connections=10_064), 2),
    }
