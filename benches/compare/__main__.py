"""Measures anteroom beside nginx and HAProxy: `python3 benches/compare`.

Needs wrk, h2load, nginx, haproxy, gunicorn with Django, openssl, taskset, unshare, ip, Node, Chromium and two
cores. GO_SIDECAR may name the binary of Knative's queue-proxy. Everything runs in a network namespace of its own, so
nothing listens on a real interface.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import buffering
import cpu
import crowds
import latency
import live_reload
import memory
import reactions
import scaling
import splits
import stalls
from contenders import Bench, Figures
from host import warning_of_steal
from report import chart, tables

ROOT = Path(__file__).resolve().parents[2]
SECTIONS = {
    "requests": cpu.requests,
    "bodies": cpu.bodies,
    "buffering": buffering.bodies,
    "slow-clients": buffering.slow_clients,
    "h2c": cpu.h2c,
    "https": cpu.https,
    "latency": latency.percentiles,
    "scaling": scaling.connections,
    "features": cpu.features,
    "splits": splits.routing,
    "autoscaler": scaling.reported_concurrency,
    "memory": memory.footprint,
    "stress": memory.stress,
    "stalls": stalls.peers,
    "crowds": crowds.quiet,
    "start": reactions.start,
    "wake": reactions.wake,
    "probing": reactions.probing,
    "live-reload": live_reload.after_a_save,
}


def build() -> Path:
    """The static binary that the image holds."""
    binary = ROOT / "target/anteroom"
    binary.parent.mkdir(exist_ok=True)
    subprocess.run([ROOT / "release/build", binary], check=True)
    return binary


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--binary", type=Path, help="measure this anteroom instead of building one")
    parser.add_argument("--also", action="append", default=[], metavar="NAME=BINARY", help="another build, for the CPU sections")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=int, default=2, help="of load in each round")
    parser.add_argument("--chart", type=Path, help="write an SVG chart here")
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no such section: {', '.join(unknown)}")
    if not options.isolated:
        binary = (options.binary or build()).resolve()
        again = [sys.executable, *sys.argv, "--isolated", "--binary", str(binary)]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *again])

    os.environ["PATH"] += ":/usr/sbin:/sbin"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    proxy_core, load_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, {load_core})
    figures: Figures = {}
    with tempfile.TemporaryDirectory() as folder:
        go_sidecar = os.environ.get("GO_SIDECAR")
        builds = {name: Path(path).resolve() for name, path in (build.split("=", 1) for build in options.also)}
        bench = Bench(options.binary, builds, go_sidecar, Path(folder), proxy_core, load_core, options.rounds, options.seconds)
        for name in options.sections or SECTIONS:
            with warning_of_steal(name):
                measured = SECTIONS[name](bench)
                print(tables(measured), flush=True)
            figures |= measured
    if options.chart:
        options.chart.write_text(chart(figures))


main()
