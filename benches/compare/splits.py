"""What sharing the traffic among revisions costs."""

import subprocess

from contenders import NGINX, ORIGIN_SERVER, PROXY, Bench, Contender, Figures
from cpu import SATURATION, at_once, cost, h2load


def routing(bench: Bench) -> Figures:
    """`anteroom run` starts an nginx for each replica, on the load's core. A split is 90% and 10%.

    A second process costs something by itself, so one revision with two replicas shows what is left for the routing.
    """
    server = "listen 127.0.0.1:PORT backlog=4096;" + ORIGIN_SERVER.split("client_body_buffer_size 2m;")[1]
    (bench.folder / "revision.conf").write_text(NGINX.format(name="PORT", server=server, app=1))
    app = f'sed "s/PORT/$PORT/" revision.conf > $PORT.conf && exec taskset -c {bench.load_core} nginx -e stderr -p . -c $PORT.conf'

    def contender(flags: str, *commands: str) -> Contender:
        ip = next(bench.addresses)

        def prepare() -> None:
            for command in ("status --wait 10s", *commands):
                subprocess.run([bench.binary, *command.split(), "--admin", ip], check=True, capture_output=True)

        run = [bench.binary, "run", "--listen", f"{ip}:{PROXY}", "--admin", ip, "--dir", bench.folder, *flags.split()]
        return Contender([*run, "--", "sh", "-c", app], ip, prepare=prepare)

    def contenders() -> dict[str, Contender]:
        split = ("deploy --no-traffic", "traffic 2=10")
        return {
            "one replica": contender("--guard 0"),
            "two replicas": contender("--guard 0 --min-scale 2"),
            "a split": contender("--guard 0", *split),
            "a split, guarded": contender("--guard 1h", *split),
        }

    paced, baseline = h2load("--h1", "-c8", "--rps=250"), ["one replica"]
    figures = cost(bench, "CPU per request in run, at 2,000 a second (µs)", contenders(), paced, at_once, baseline)
    return figures | cost(bench, "CPU per request in run, at saturation (µs)", contenders(), SATURATION, peers=baseline)
