"""What a request costs the proxy's core."""

import itertools
import re
import signal
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from contenders import EVERY_ADDRESS, HEADERS, ORIGIN, ORIGIN_H2, PEERS, PROXY, PROXY_SERVER, RATIOS, Bench, Contender, Figures, Running

AT_200 = "CPU per request at 200 a second (µs)"
AT_2000 = "CPU per request at 2,000 a second (µs)"
SATURATED = "CPU per request at saturation (µs)"
DOWNLOAD = "CPU per 1 MiB response (µs)"
UPLOAD = "CPU per 1 MiB upload (µs)"
H2C = "CPU per h2c request (µs)"
TURN = 0.1
HEADER_OPTIONS = [option for header in HEADERS for option in ("-H", header)]

# The command that loads a proxy for that many seconds.
Load = Callable[[Running, int], list[str]]
# Measures contenders that can run at the same time, once.
Round = Callable[[Bench, Mapping[str, Contender], Load], dict[str, float]]


def wrk(proxy: Running, seconds: int, path: str = "/", connections: int = 64, script: str | None = None) -> list[str]:
    options = [f"-c{connections}", f"-d{seconds}s", "--timeout=60s", *(["-s", script] if script else [])]
    return ["wrk", "-t1", *options, *HEADER_OPTIONS, proxy.url(path)]


def h2load(*options: str) -> Load:
    return lambda proxy, seconds: ["h2load", f"-D{seconds}", *options, *HEADER_OPTIONS, proxy.url()]


SATURATION = h2load("--h1", "-c64")


def successes(output: str) -> int:
    assert not re.search(r"Non-2xx|Socket errors| [1-9]\d* (failed|5xx)", output), output
    return int(re.findall(r"(\d+) (?:requests in|succeeded)", output)[0])


def start_all(bench: Bench, contenders: Mapping[str, Contender], stack: ExitStack) -> dict[str, Running]:
    proxies = {}
    for name, contender in contenders.items():
        cores = {bench.proxy_core, bench.load_core} if "--threads=2" in contender.command else None
        proxies[name] = stack.enter_context(bench.start(contender, cores))
        proxies[name].connect().close()
    return proxies


def at_once(bench: Bench, contenders: Mapping[str, Contender], load: Load) -> dict[str, float]:
    """For a paced load. All proxies share the core, so each finds the caches as cold as on a busy node."""
    with ExitStack() as stack:
        proxies = start_all(bench, contenders, stack)
        before = {name: proxy.cpu_seconds() for name, proxy in proxies.items()}
        loads = {name: subprocess.Popen(load(proxy, 2 * bench.seconds), stdout=subprocess.PIPE, text=True) for name, proxy in proxies.items()}
        counts = {name: successes(generator.communicate()[0]) for name, generator in loads.items()}
        return {name: (proxy.cpu_seconds() - before[name]) / counts[name] * 1e6 for name, proxy in proxies.items()}


def in_turns(bench: Bench, contenders: Mapping[str, Contender], load: Load) -> dict[str, float]:
    """For saturation. All but one load generator are stopped at any time, so a machine whose speed drifts hits all alike."""
    with ExitStack() as stack:
        proxies, loads, seconds = start_all(bench, contenders, stack), {}, bench.seconds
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


def cost(
    bench: Bench, title: str, contenders: Mapping[str, Contender], load: Load, measure: Round = in_turns, peers: Sequence[str] = PEERS
) -> Figures:
    """The median of the rounds, and the median of each round's own ratio. The order of starting rotates."""
    together = [name for name, contender in contenders.items() if contender.ip != EVERY_ADDRESS]
    alone = [[name] for name in contenders if name not in together]
    rounds = []
    with bench.origin():
        for number in range(bench.rounds):
            first = number % len(together)
            groups = [{name: contenders[name] for name in group} for group in [together[first:] + together[:first], *alone]]
            rounds.append({name: value for group in groups for name, value in measure(bench, group, load).items()})
    figures = {title: {name: statistics.median(costs[name] for costs in rounds) for name in contenders}}
    if peers := [name for name in peers if name in contenders]:
        ratios = [{name: costs[name] / min(costs[peer] for peer in peers) for name in costs} for costs in rounds]
        figures[title + RATIOS] = {name: statistics.median(ratio[name] for ratio in ratios) for name in contenders}
    return figures


def requests(bench: Bench) -> Figures:
    return (
        cost(bench, AT_200, bench.everyone(), h2load("--h1", "-c2", "--rps=100"), at_once)
        | cost(bench, AT_2000, bench.everyone(), h2load("--h1", "-c8", "--rps=250"), at_once)
        | cost(bench, SATURATED, bench.everyone(), SATURATION)
    )


def features(bench: Bench) -> Figures:
    contenders = {
        "none": bench.anteroom(),
        "breaker": bench.anteroom(CONTAINER_CONCURRENCY="100"),
        "Prometheus": bench.anteroom(OBSERVABILITY_CONFIG='{"requestMetrics":{"protocol":"prometheus"}}'),
        "request log": bench.anteroom(OBSERVABILITY_CONFIG='{"enableRequestLog":true}'),
        "two threads": bench.anteroom("--threads=2"),
    }
    return cost(bench, "CPU per request at saturation, by feature (µs)", contenders, SATURATION)


def posting(bench: Bench, path: str, size: int) -> Load:
    script = bench.folder / f"post-{size}.lua"
    script.write_text(f'wrk.method = "POST"\nwrk.body = string.rep("x", {size})\n')
    return partial(wrk, path=path, script=str(script))


def bodies(bench: Bench) -> Figures:
    def everyone() -> dict[str, Contender]:
        return bench.everyone() | {"HAProxy, splice": bench.haproxy(options="option splice-request\n  option splice-response")}

    return (
        cost(bench, "CPU per POST of 100 bytes (µs)", bench.everyone(), posting(bench, "/", 100))
        | cost(bench, DOWNLOAD, everyone(), partial(wrk, path="/large"))
        | cost(bench, UPLOAD, everyone(), posting(bench, "/upload", 1 << 20))
    )


def h2c(bench: Bench) -> Figures:
    contenders = bench.sidecars(ORIGIN_H2) | bench.builds(ORIGIN_H2) | {"HAProxy": bench.haproxy(ORIGIN_H2)}
    return cost(bench, H2C, contenders, h2load("-c8", "-m8"))


def https(bench: Bench) -> Figures:
    """`anteroom run` ends TLS 1.3 in front of an HTTP/1 app. Both proxies use AES-128-GCM and one P-256 certificate."""
    certificate, key = bench.folder / "tls.crt", bench.folder / "tls.key"
    new = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-subj", "/CN=bench"]
    subprocess.run([*new, "-out", certificate, "-keyout", key], check=True, capture_output=True)
    tls = f"ssl_certificate {certificate}; ssl_certificate_key {key}; ssl_protocols TLSv1.3;"

    def contenders() -> dict[str, Contender]:
        def anteroom(binary: Path) -> Contender:
            ip = next(bench.addresses)
            flags = ["--listen", f"{ip}:{PROXY}", "--admin", ip, "--tls-cert", certificate, "--tls-key", key]
            return Contender([binary, "run", "--upstream", str(ORIGIN), *flags], ip)

        builds = {"anteroom": bench.binary} | {f"anteroom, {name}": path for name, path in bench.other_builds.items()}
        nginx = bench.nginx(tls + PROXY_SERVER.replace("ADDRESS", "ADDRESS ssl http2"))
        return {name: anteroom(path) for name, path in builds.items()} | {"nginx": nginx}

    def secure(*options: str, path: str = "/") -> Load:
        plain = h2load("--tls13-ciphers=TLS_AES_128_GCM_SHA256", *options)
        return lambda proxy, seconds: [*plain(proxy, seconds)[:-1], proxy.url(path).replace("http:", "https:")]

    return (
        cost(bench, "CPU per HTTPS request at 2,000 a second (µs)", contenders(), secure("--h1", "-c8", "--rps=250"), at_once)
        | cost(bench, "CPU per HTTPS request at saturation (µs)", contenders(), secure("--h1", "-c64"))
        | cost(bench, "CPU per HTTPS request over HTTP/2 (µs)", contenders(), secure("-c8", "-m8"))
        | cost(bench, "CPU per 1 MiB response over HTTPS (µs)", contenders(), secure("--h1", "-c16", path="/large"))
    )
