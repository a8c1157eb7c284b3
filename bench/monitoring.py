"""Profiles the C example with an open dashboard, and adds up what being watched costs."""

import collections
import json
import re
import signal
import subprocess
import time
import urllib.request
from pathlib import Path

from command import parse_options
from trial import Trial, new_trial

SECONDS = 30
# As often as the page asks, and more often than Prometheus does.
POLL_SECONDS = 2
PATHS = ["status.json", "history.json", "metrics"]
MEASURING_FILES = [
    "broker/monitor/timeline.c",
    "broker/workers/metrics.c",
    "common/proto/time_series.c",
    "common/proto/metrics.c",
    "common/os/clock.c",
]
MEASURING_ELSEWHERE = ["links_time_arrival", "link_delay_us", "links_set_mark"]
COORDINATOR, MEASURES = "The whole coordinator", "The brokers' measures, and all reading of clocks"


def measuring_functions(build: Path) -> set[str]:
    objects = [next(build.glob(f"CMakeFiles/*/{name}.o")) for name in MEASURING_FILES]
    symbols = subprocess.check_output(["nm", "--defined-only", *objects], text=True)
    return {*re.findall(r" [tT] (\S+)", symbols), *MEASURING_ELSEWHERE}


def status_of(trial: Trial, build: Path) -> dict[str, dict[str, int]]:
    words: list[str | Path] = [
        build / "paceline",
        "status",
        "--json",
        "--dir",
        trial.folder / "job",
    ]
    return dict(json.loads(subprocess.check_output(words)))


def profile(trial: Trial, build: Path) -> list[list[str]]:
    """Each sample's process, function and library, the kernel's included."""
    layout = ["--dir", trial.folder / "job", "--nodes", 2, "--workers-per-node", 2, "--http", 0]
    program = [build / "fashion-mnist", "--epochs", 1000]
    data = trial.folder / "perf.data"
    perf = ["perf", "record", "--event", "cpu-clock", "--delay", 5000, "--output", data]
    job = trial.start(*perf, "--", build / "paceline", "run", *layout, "--", *program)
    url = trial.wait_for(lambda: re.search(r"http://\S+", trial.output()), "the dashboard")[0]
    trial.wait_for(lambda: "training for" in trial.output(), "the first step")
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for _ in range(SECONDS // POLL_SECONDS):
        time.sleep(POLL_SECONDS)
        for path in PATHS:
            direct.open(url + path).read()
    coordinator = str(status_of(trial, build)["coordinator"]["pid"])
    subprocess.run([build / "paceline", "stop", "--dir", trial.folder / "job"], capture_output=True)
    job.wait()
    script = subprocess.check_output(
        ["perf", "script", "-F", "pid,ip,sym,dso", "-i", data], text=True
    )
    samples = [line.split() for line in script.splitlines()]
    return [["coord" if each[0] == coordinator else "", each[2], each[-1]] for each in samples]


def main() -> None:
    options = parse_options("monitoring", __doc__)
    functions = measuring_functions(options.build)
    with new_trial(signal.SIGTERM) as trial:
        samples = profile(trial, options.build)
    costs = collections.Counter(
        COORDINATOR if process == "coord" else MEASURES
        for process, function, library in samples
        if process == "coord" or function in functions or "vdso" in library
    )
    print(f"| Of {len(samples):,} samples | Share of the job's CPU time |\n|---|---|")
    for name in (COORDINATOR, MEASURES):
        print(f"| {name} | {costs[name] / len(samples):.2%} |")


if __name__ == "__main__":
    main()
