"""Machines that each run `paceline join`, and can be lost or frozen as a whole."""

import contextlib
import os
import re
import shutil
import signal
from pathlib import Path

from checks import LONG
from harness import COUNTER, nodes_of, wait_for

TAKEOVER = re.compile(r"(\S+) coordinates the job, in term (\d+)")


class Machine:
    def __init__(self, lab, name, flags, on, program, settings):
        self.lab, self.name, self.dir = lab, name, lab.folder / f"scratch-{name}"
        words = [*on, lab.paceline, "join", lab.dir, "--name", name, "--dir", self.dir, *flags]
        self.process = lab.start(*words, "--", *program, machine=f"<{name}>", **settings)

    def pids(self, role=""):
        found = []
        for pid in self.lab.live_pids():
            with contextlib.suppress(OSError):
                is_here = f"<{self.name}>".encode() in Path(f"/proc/{pid}/environ").read_bytes()
                if is_here and role.encode() in Path(f"/proc/{pid}/cmdline").read_bytes():
                    found.append(pid)
        return found

    def signal(self, number):
        for pid in self.pids():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)

    def lose(self):
        """With its disk."""
        while self.pids():
            self.signal(signal.SIGSTOP)
            self.signal(signal.SIGKILL)
        shutil.rmtree(self.dir, ignore_errors=True)

    def terms(self):
        return [int(term) for _, term in TAKEOVER.findall(self.process.err)]


class Job:
    """An exact job in the place `lab.dir`, slow enough to outlast what a test does to it."""

    def __init__(self, lab, place):
        self.lab, self.machines = lab, {}
        self.flags, self.settings = ["--exact", "--checkpoint-every", 20], dict(LONG)
        lab.dir = place
        lab.slow_down()

    def join(self, name, *flags, on=None, program=(COUNTER,), **settings):
        on = self.lab.near_coord if on is None else on
        flags, settings = [*self.flags, *flags], self.settings | settings
        self.machines[name] = Machine(self.lab, name, flags, on, program, settings)
        return self.machines[name]

    def start(self, names, hosts=None, **settings):
        """The first is the coordinator's."""
        for number, name in enumerate(names):
            on = hosts and hosts[number].enter
            self.join(name, "--min-nodes", len(names), on=on, **settings)
            wait_for(self.machines[names[0]].terms, "the first term begin")
        self.lab.wait_training(len(names))
        return [self.machines[name] for name in names]

    def terms(self):
        return sorted(term for each in self.machines.values() for term in each.terms())

    def coordinator(self):
        return max(self.machines.values(), key=lambda each: max(each.terms(), default=0))

    def wait_training(self, *names):
        """Until just these train, and have done some steps."""

        def holds(status):
            nodes = nodes_of(status)
            training = {
                name
                for name, node in nodes.items()
                if node["state"] == "up"
                and [each["state"] for each in node["workers"]] == ["training"]
            }
            return status["state"] == "running" and training == set(names)

        self.lab.wait_status(holds, f"only {names} train")
        return self.lab.wait_steps(3)

    def finish(self, *names, loses_steps=False):
        processes = [self.machines[name].process for name in names]
        self.lab.finish(*processes, workers=[f"{name}.0" for name in names], **self.settings)
        assert len(self.terms()) == len(set(self.terms())), "a term has one coordinator"
        assert self.lab.status()["state"] == "finished"
        assert loses_steps or not self.lab.events("state_lost")
        self.lab.verify()
