"""Times the others' longest pause when the coordinator's machine goes, in a job in a bucket."""

import contextlib
import functools
import os
import re
import signal
import time
import uuid
from pathlib import Path

from bucket import VARIABLES, start_server, time_boto
from command import in_turns, make_parser, print_table, spread
from trial import SETTLE_SECONDS, new_trial

NAMES = "abc"
# A machine that loses power closes no connection, and so looks like a frozen one.
FAULTS = {
    "Falls silent": signal.SIGSTOP,
    "Is killed": signal.SIGKILL,
    "Gets SIGTERM, and leaves": signal.SIGTERM,
}


def tree_of(pid: int) -> list[int]:
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for each in lists for child in each.read_text().split()]
    return [pid, *(each for child in children for each in tree_of(child))]


def signal_all(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)


def time_takeover(build: Path, number: signal.Signals) -> float:
    with new_trial(signal.SIGKILL) as trial:
        trial.variables |= VARIABLES | {"OMP_NUM_THREADS": "1"}
        words = [build / "paceline", "join", f"s3://jobs/{uuid.uuid4()}", "--min-nodes", len(NAMES)]
        trainer = [build / "fashion-mnist-clocked", "--epochs", 1000, "--batch-size", 256]
        for name in NAMES:
            trial.start(*words, "--name", name, "--dir", trial.folder / name, "--", *trainer)
            trial.wait_for(lambda: "a coordinates" in trial.output(), "the first term began")
        trial.wait_for(lambda: "on 3 workers" in trial.output(), "the steps began")
        time.sleep(SETTLE_SECONDS)
        machine = tree_of(trial.processes[0].pid)
        struck = time.monotonic()
        if number == signal.SIGKILL:
            signal_all(machine, signal.SIGSTOP)
        signal_all(machine[:1] if number == signal.SIGTERM else machine, number)
        trial.wait_for(lambda: "in term 2" in trial.output(), "another took over")
        trial.wait_for(lambda: re.search("(on|with) 2 workers", trial.output()), "the slots moved")
        back = time.monotonic()
        time.sleep(2 * SETTLE_SECONDS)
        if number == signal.SIGSTOP:
            signal_all(machine, signal.SIGKILL)
        # A worker writes its clock when it exits.
        trial.forget(machine[0])
        signal_all([each.pid for each in trial.processes], signal.SIGTERM)
        trial.wait()
        return trial.longest_pause([f"{name}.0" for name in NAMES[1:]], struck, back)


def main() -> None:
    options = make_parser("takeover", __doc__, runs=5).parse_args()
    with new_trial(signal.SIGKILL) as server:
        start_server(server)
        # The server makes its volumes during the first upload.
        code = 's3.create_bucket(Bucket="jobs"); '
        code += 's3.put_object(Bucket="jobs", Key="a", Body=bytes(2**20))'
        time_boto(options.build.parent / "venv/bin/python", code, server.folder)
        timers = {
            name: functools.partial(time_takeover, options.build, number)
            for name, number in FAULTS.items()
        }
        results = in_turns(timers, options.runs)
    print_table(
        ["The coordinator's machine", "The others' longest pause, ms"],
        ([name, spread([1000 * pause for pause in runs])] for name, runs in results.items()),
    )


if __name__ == "__main__":
    main()
