"""What a request costs the proxy's core."""

import itertools
import re
import signal
import subprocess
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from contenders import EVERY_ADDRESS, LARGE_BUFFERS, ORIGIN_H2, PROXY_SERVER, Bench, Contender, Figures, Running

PER_REQUEST = "CPU per request (µs)"
SMALL_POST = "CPU per POST of 100 bytes (µs)"
DOWNLOAD = "CPU per 1 MiB response (µs)"
UPLOAD = "CPU per 1 MiB upload (µs)"
H2C = "CPU per h2c request (µs)"
TURN = 0.1

# The command that loads a proxy for that many seconds.
Load = Callable[[Running, int], list[str]]


def wrk(proxy: Running, seconds: int, path: str = "/", connections: int = 64, script: str | None = None) -> list[str]:
    return ["wrk", "-t1", f"-c{connections}", f"-d{seconds}s", "--timeout=60s", *(["-s", script] if script else []), proxy.url(path)]


def h2load(proxy: Running, seconds: int) -> list[str]:
    return ["h2load", f"-D{seconds}", "-c8", "-m8", proxy.url()]


def successes(output: str) -> int:
    assert not re.search(r"Non-2xx|Socket errors| [1-9]\d* (failed|5xx)", output), output
    return int(re.findall(r"(\d+) (?:requests in|succeeded)", output)[0])


def take_turns(bench: Bench, contenders: Mapping[str, Contender], load: Load, seconds: int) -> dict[str, float]:
    """One round. All but one load generator are stopped at any time, so a machine whose speed drifts hits all alike."""
    with ExitStack() as stack:
        proxies, loads = {}, {}
        for name, contender in contenders.items():
            cores = {bench.proxy_core, bench.load_core} if "--threads=2" in contender.command else None
            proxies[name] = stack.enter_context(bench.start(contender, cores))
            proxies[name].connect().close()
        before = {name: proxy.cpu_seconds() for name, proxy in proxies.items()}
        for name, proxy in proxies.items():
            loads[name] = subprocess.Popen(load(proxy, seconds * len(proxies)), stdout=subprocess.PIPE, text=True)
            stack.callback(loads[name].kill)
            loads[name].send_signal(signal.SIGSTOP)
        for generator in itertools.cycle(loads.values()):
            if all(other.poll() is not None for other in loads.values()):
                break
            generator.send_signal(signal.SIGCONT)
            time.sleep(TURN)
            generator.send_signal(signal.SIGSTOP)
        assert all(generator.returncode == 0 for generator in loads.values()), loads
        counts = {name: successes(generator.communicate()[0]) for name, generator in loads.items()}
        return {name: (proxy.cpu_seconds() - before[name]) / counts[name] * 1e6 for name, proxy in proxies.items()}


def cost(bench: Bench, contenders: Mapping[str, Contender], load: Load) -> dict[str, float]:
    """The figures of the round in which the first contender's share of all the cost was the median."""
    together = {name: contender for name, contender in contenders.items() if contender.ip != EVERY_ADDRESS}
    groups = [together] + [{name: contender} for name, contender in contenders.items() if name not in together]
    rounds = []
    with bench.origin():
        for _ in range(bench.rounds):
            measured = [take_turns(bench, group, load, bench.seconds) for group in groups]
            rounds.append({name: value for figures in measured for name, value in figures.items()})
    rounds.sort(key=lambda figures: figures[next(iter(together))] / sum(figures[name] for name in together))
    return rounds[len(rounds) // 2]


def requests(bench: Bench) -> Figures:
    features = {
        "anteroom, breaker": bench.anteroom(CONTAINER_CONCURRENCY="100"),
        "anteroom, Prometheus": bench.anteroom(OBSERVABILITY_CONFIG='{"requestMetrics":{"protocol":"prometheus"}}'),
        "anteroom, request log": bench.anteroom(OBSERVABILITY_CONFIG='{"enableRequestLog":true}'),
    }
    return {PER_REQUEST: cost(bench, bench.everyone() | features, wrk)}


def posting(bench: Bench, path: str, size: int) -> Load:
    script = bench.folder / f"post-{size}.lua"
    script.write_text(f'wrk.method = "POST"\nwrk.body = string.rep("x", {size})\n')
    return partial(wrk, path=path, script=str(script))


def bodies(bench: Bench) -> Figures:
    contenders = bench.everyone() | {"nginx, 64 KiB buffers": bench.nginx(PROXY_SERVER + LARGE_BUFFERS)}
    return {
        SMALL_POST: cost(bench, bench.everyone(), posting(bench, "/", 100)),
        DOWNLOAD: cost(bench, contenders, partial(wrk, path="/large")),
        UPLOAD: cost(bench, contenders, posting(bench, "/upload", 1 << 20)),
    }


def h2c(bench: Bench) -> Figures:
    contenders = bench.sidecars(ORIGIN_H2) | {"HAProxy": bench.haproxy(ORIGIN_H2)}
    return {H2C: cost(bench, contenders, h2load)}


def threads(bench: Bench) -> Figures:
    contenders = {str(count): bench.anteroom(f"--threads={count}") for count in (1, 2)}
    return {"CPU per request, by threads (µs)": cost(bench, contenders, wrk)}
