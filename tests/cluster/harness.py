"""Starts real Paceline processes for a test, watches them, and ends what it started."""

import contextlib
import json
import os
import signal
import subprocess
import time
import uuid
from pathlib import Path

from checks import assert_same_run

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("TEST_BUILD", ROOT / "build/release")).resolve()
PACELINE = BUILD / "paceline"
TRIPWIRED = BUILD / "test-paceline"
COUNTER = BUILD / "test-counter"
TABLES = BUILD / "test-tables"
GROWING = BUILD / "test-growing"
EXAMPLE = BUILD / "fashion-mnist"

DOUBLE = BUILD / "gpu-double"
ON_DOUBLE = {"PACELINE_GPUS": "all", "LD_LIBRARY_PATH": str(DOUBLE)}

# Only a hang takes this long.
DEADLINE = 120

REFERENCES = {}


def wait_for(condition, what, deadline=DEADLINE):
    """Returns the first true value of `condition`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < deadline, f"never saw {what}"
        time.sleep(min(0.02 + waited / 3, 0.4))
    return value


def on_a_disk_of_its_own(folder, options):
    """Words that run a command in a mount namespace, with a small file system at the folder."""
    folder.mkdir(parents=True)
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    return [*unshare, "sh", "-ec", f'mount -t tmpfs -o {options} none "$0"; exec "$@"', folder]


def failure_of(answer):
    return f"{answer.args} ended with status {answer.returncode}: {answer.stdout}{answer.stderr}"


def workers_of(status):
    return {worker["name"]: worker for node in status["nodes"] for worker in node["workers"]}


def nodes_of(status):
    return {node["name"]: node for node in status["nodes"]}


def states_of(status):
    return {name: worker["state"] for name, worker in workers_of(status).items()}


def pids_of(status):
    return {name: worker["pid"] for name, worker in workers_of(status).items()}


class Process:
    def __init__(self, words, environment, stem, **streams):
        self.out_path, self.err_path = Path(f"{stem}.out"), Path(f"{stem}.err")
        with self.out_path.open("w") as out, self.err_path.open("w") as err:
            self.popen = subprocess.Popen(
                [str(word) for word in words],
                env=environment,
                cwd=stem.parent,
                start_new_session=True,
                **{"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err, **streams},
            )
        self.pid = self.popen.pid

    @property
    def out(self):
        return self.out_path.read_text(errors="replace")

    @property
    def err(self):
        return self.err_path.read_text(errors="replace")

    def wait(self, expected=0, deadline=DEADLINE):
        assert self.popen.wait(deadline) == expected, self.err
        return self

    def press_ctrl_c(self):
        os.killpg(self.pid, signal.SIGINT)


class Lab:
    """One job's folder, and every process that has been started for it."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.dir = folder / "job"
        self.mark = uuid.uuid4().hex
        # Nobody else takes a port here while the coordinator is down.
        self.host = "127." + ".".join(str(1 + byte % 254) for byte in os.urandom(3))
        self.processes = []
        self.paceline = PACELINE
        self.near_coord = []  # What runs a command on the coordinator's host.
        self.variables = {}

    def environment(self, settings):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PACELINE_", "AWS_"))}
        reports = f"log_path='{self.folder}/sanitizer'"
        return {
            **inherited,
            # A busy machine must not bench anyone in a test that is about something else.
            "PACELINE_PATIENCE": "100",
            **(ON_DOUBLE if "TEST_ON_DOUBLE" in os.environ else {}),
            "TEST_MARK": self.mark,
            "TEST_DIR": str(self.folder),
            "ASAN_OPTIONS": reports,
            "UBSAN_OPTIONS": f"{reports}:print_stacktrace=1",
            **self.variables,
            **{k if k.isupper() else f"TEST_{k.upper()}": str(v) for k, v in settings.items()},
        }

    def start(self, *words, streams=None, **settings):
        """Lower-case settings steer the test programs. Upper-case ones are plain variables."""
        stem = self.folder / f"process-{len(self.processes)}"
        self.processes.append(Process(words, self.environment(settings), stem, **(streams or {})))
        return self.processes[-1]

    def run(self, *flags, nodes=1, workers=1, program=(COUNTER,), **settings):
        layout = ["--nodes", nodes, "--workers-per-node", workers]
        words = [*self.near_coord, self.paceline, "run", "--dir", self.dir, *layout, *flags]
        return self.start(*words, "--", *program, **settings)

    def coord(self, *flags, listen=None, **settings):
        listen = listen or f"{self.host}:0"
        words = [self.paceline, "coord", "--dir", self.dir, "--listen", listen, *flags]
        process = self.start(*self.near_coord, *words, **settings)
        wait_for(lambda: "listening on" in process.err, "the coordinator listen")
        process.address = process.err.split("listening on ")[1].split()[0]
        return process

    def node(self, address, name, workers=1, program=(COUNTER,), folder=None, on=(), **settings):
        flags = ["--coord", address, "--name", name, "--dir", self.folder / (folder or name)]
        return self.start(
            *on, self.paceline, "node", *flags, "--workers", workers, "--", *program, **settings
        )

    def ask(self, *words, **settings):
        """For a command that may fail. The caller must look at its status."""
        return subprocess.run(
            [str(word) for word in (*self.near_coord, PACELINE, *words)],
            env=self.environment(settings),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=DEADLINE,
        )

    def do(self, *words, **settings):
        """What a command prints. It must succeed, so that no failure reads as an empty answer."""
        answer = self.ask(*words, **settings)
        assert answer.returncode == 0, failure_of(answer)
        return answer.stdout

    def wait_answer(self, words, condition, what):
        """Repeats a command, which may fail meanwhile, until `condition` of its output is true."""
        answer = None

        def look():
            nonlocal answer
            answer = self.ask(*words)
            # A crash or a wrong flag is nothing to wait for.
            assert answer.returncode in (0, 1), failure_of(answer)
            return answer.returncode == 0 and condition(answer.stdout)

        try:
            return wait_for(look, what)
        except AssertionError as error:
            raise AssertionError(f"{error}; last: {answer.stdout}{answer.stderr}") from None

    def keygen(self, name):
        self.do("keygen", self.folder / name)
        return self.folder / name

    def status(self):
        return json.loads(self.do("status", "--json", "--dir", self.dir))

    def wait_status(self, condition, what):
        """There may be no status before the job exists, or while its coordinator restarts."""
        words = ["status", "--json", "--dir", self.dir]
        return self.wait_answer(words, lambda out: condition(s := json.loads(out)) and s, what)

    def wait_training(self, count, step=1):
        def enough(status):
            states = [worker["state"] for worker in workers_of(status).values()]
            return states.count("training") == count and status["step"] >= step

        return self.wait_status(enough, f"{count} workers training at step {step}")

    def wait_steps(self, count):
        """Until the job has done this many more steps."""
        goal = self.wait_status(bool, "a status")["step"] + count
        return self.wait_status(lambda s: s["step"] >= goal, f"step {goal}")

    def wait_job(self):
        """A job that has just been started has no events to ask for until this returns."""
        self.wait_answer(["events", "--dir", self.dir], lambda _: True, "the job exist")

    def events(self, kind=None):
        lines = self.do("events", "--json", "--dir", self.dir).splitlines()
        return [event for event in map(json.loads, lines) if kind in (None, event["kind"])]

    def checkpoints(self):
        return json.loads(self.do("checkpoint", "list", "--json", "--dir", self.dir))

    def verify(self, expected=0):
        answer = self.ask("checkpoint", "verify", "--dir", self.dir)
        assert answer.returncode == expected, answer.stdout + answer.stderr
        return answer.stdout

    def wait_checkpoint(self, step):
        return self.wait_status(
            lambda s: s["checkpoint"] and s["checkpoint"]["step"] >= step, f"step {step} saved"
        )

    def kill_everything(self):
        """All are stopped first, so that none can act on another's death."""
        while pids := self.live_pids():
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, number)

    def wait_event(self, kind, count=1):
        self.wait_job()
        return wait_for(lambda: self.events(kind)[count - 1 :], f"the event {kind}")[0]

    def wait_held(self, *names):
        for name in names:
            wait_for((self.folder / f"held-{name}").exists, f"{name} reach its hold")

    def release(self):
        (self.folder / "release").touch()

    def slow_down(self):
        (self.folder / "slow").touch()

    def speed_up(self):
        (self.folder / "slow").unlink()

    def take_finals(self):
        """What each worker wrote after its loop. A check of each would pass if there were none."""
        paths = self.folder.glob("final-*")
        finals = {path.name.removeprefix("final-"): json.loads(path.read_text()) for path in paths}
        assert finals, "no worker has come to the end of its program"
        self.drop_finals()
        return finals

    def drop_finals(self):
        for path in self.folder.glob("final-*"):
            path.unlink()

    def alone(self, program=COUNTER, **settings):
        self.start(program, **settings).wait()
        return self.take_finals()["solo"]

    def finish(self, *processes, workers=None, **settings):
        """Lets an exact job run to its end, which must be that of one undisturbed process."""
        (self.folder / "slow").unlink(missing_ok=True)
        for process in processes:
            process.wait()
        finals = self.take_finals()
        key = json.dumps(settings, sort_keys=True)
        if key not in REFERENCES:
            REFERENCES[key] = self.alone(**settings, PACELINE_EXACT=1)
        assert_same_run(finals, REFERENCES[key], True, workers)
        assert not self.events("replica_drift")
        return finals

    def stop(self, *processes, **settings):
        """Stops an exact job, which must then be where one undisturbed process is at that step."""
        self.do("stop", "--dir", self.dir)
        for process in processes:
            process.wait()
        finals = list(self.take_finals().values())
        status = self.status()
        assert status["checkpoint"]["step"] == status["step"] == finals[0]["steps"]
        (self.folder / "slow").unlink(missing_ok=True)
        reference = self.alone(**settings, stop=f"*:{status['step'] - 1}", PACELINE_EXACT=1)
        for final in finals:
            assert (final["values"], final["counts"]) == (reference["values"], reference["counts"])

    def live_pids(self):
        """Every descendant of what this lab started, wherever it has moved."""
        pids = set()
        # A glob would raise for a process that ends meanwhile.
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if self.mark.encode() in Path(f"/proc/{pid}/environ").read_bytes():
                    pids.add(int(pid))
        return pids

    def kill(self, pid, number=signal.SIGKILL):
        assert pid in self.live_pids()
        os.kill(pid, number)

    def close(self):
        self.kill_everything()
        for process in self.processes:
            process.popen.wait()
            print(f"--- {process.popen.args}\n{process.err}")
        # A process that is killed while the leak checker runs leaves a note that is no finding.
        reports = [path.read_text() for path in self.folder.glob("sanitizer.*")]
        findings = [text for text in reports if "ERROR: " in text or "runtime error" in text]
        findings += [path.read_text() for path in self.folder.glob("gpu-violations")]
        assert not findings, "\n".join(findings)
