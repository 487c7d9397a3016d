"""How soon a page in Chromium follows a save."""

import os
import statistics
import time
from pathlib import Path

from contenders import ADMIN, PROXY, Bench, Contender, Figures, connect

# It notes the time from its `listen` to the browser's request, and then that the page has run anteroom's script.
APP = """
const note = (line) => require("fs").appendFileSync(process.env.NOTES, `${line}\\n`);
let listened;
const server = require("http").createServer((request, response) => {
  if (request.url === "/") note(performance.now() - listened);
  if (request.url === "/loaded") note("loaded");
  response.setHeader("Content-Type", "text/html");
  response.end(`<link rel=icon href="data:,"><h1>VERSION</h1><script>onload = () => fetch("/loaded")</script>`);
});
listened = performance.now();
server.listen(process.env.PORT, "127.0.0.1");
"""
QUIET_FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking", "--disable-component-update"]


def times_after(notes: Path, loads: int) -> list[float]:
    """Waits until the page has loaded this often."""
    deadline = time.monotonic() + 60
    while (lines := notes.read_text().split()).count("loaded") < loads:
        assert time.monotonic() < deadline, "the page did not reload"
        time.sleep(0.05)
    return [float(line) for line in lines if line != "loaded"]


def after_a_save(bench: Bench) -> Figures:
    source, notes, cores = bench.folder / "app.js", bench.folder / "notes", {bench.proxy_core, bench.load_core}
    source.write_text(APP)
    notes.write_text("")
    flags = ["--admin", str(ADMIN), "--watch", source, "--live-reload"]
    proxy = Contender([bench.binary, "run", *flags, "--", "node", source], environment={"NOTES": str(notes)})
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    profile = f"--user-data-dir={bench.folder / 'profile'}"
    # The debugging port keeps a headless browser open.
    browser = ["chromium", "--headless", "--remote-debugging-port=0", profile, *QUIET_FLAGS, *as_root, f"http://127.0.0.1:{PROXY}/"]
    with bench.start(proxy, cores):
        connect(PROXY).close()
        with bench.start(Contender(browser, environment={"HOME": str(bench.folder)}), cores):
            times = times_after(notes, 1)
            for save in range(bench.rounds * 8):
                time.sleep(1)
                source.write_text(APP.replace("VERSION", str(save)))
                times = times_after(notes, save + 2)
    times = times[1:]
    figures = {"median": statistics.median(times), "p95": statistics.quantiles(times, n=20, method="inclusive")[18], "slowest": max(times)}
    return {f"From the new code's listen to the browser's request, {name} (ms)": {"anteroom": value} for name, value in figures.items()}
