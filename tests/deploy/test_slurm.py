"""deploy/paceline.sbatch, on a Slurm of two hosts."""

import json
import re

import pytest
from example import ENDLESS, accuracy, is_training, resumed_step, saved_step
from harness import wait_for
from machine import DEPLOY

CONFIGURATION = """
ClusterName=test
SlurmctldHost=a(10.77.0.1)
SlurmUser=root
AuthInfo=socket=/run/slurm/munge
StateSaveLocation=/run/slurm/state
SlurmdSpoolDir=/run/slurm/spool-%n
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0
NodeName=a NodeAddr=10.77.0.1 CPUs=1
NodeName=b NodeAddr=10.77.0.2 CPUs=1
PartitionName=all Nodes=a,b Default=YES
"""


class Slurm:
    def __init__(self, machine):
        self.machine = machine
        self.folder = machine.lab.folder / "shared"
        self.scratch = machine.lab.folder / "scratch"
        self.scratch.mkdir()
        machine.variables["SLURM_CONF"] = "/run/slurm/slurm.conf"
        on_b = machine.add_host_b()
        script = "mkdir /run/slurm; cat >$SLURM_CONF; mungekey --keyfile /run/slurm/key"
        machine.do("sh", "-ec", script, text=CONFIGURATION)
        files = [f"--{name}-file=/run/slurm/{name}" for name in ("key", "pid", "seed")]
        socket = "--socket=/run/slurm/munge"
        munge = machine.start("munged", "--foreground", "--force", socket, *files)
        machine.wait_until_works(munge, "munge", "--no-input", socket)
        machine.wait_until_works(machine.start("slurmctld", "-D"), "scontrol", "ping")
        for on in ([], on_b):
            machine.start(*on, "slurmd", "-D")
        self.wait_idle()

    def wait_idle(self):
        words = ["sinfo", "--noheader", "--format", "%D %T"]
        wait_for(lambda: self.machine.do(*words) == "2 idle\n", "two idle hosts")

    def submit(self, nodes, *program):
        words = ["sbatch", "--parsable", "--nodes", nodes, DEPLOY / "paceline.sbatch", "shared"]
        variables = {"PACELINE_EXACT": 1, "TMPDIR": self.scratch}
        self.job = self.machine.do(*words, *program, **variables).strip()

    @property
    def log(self):
        return (self.machine.lab.folder / f"slurm-{self.job}.out").read_text()

    def status(self):
        flags = ["--dir", self.folder / "checkpoints", "--key", self.folder / "job.key"]
        answer = self.machine.ask("paceline", "status", "--json", *flags)
        return json.loads(answer.stdout) if answer.returncode == 0 else None

    def wait_training(self, workers, beyond=0):
        return wait_for(
            lambda: is_training(status := self.status(), workers, beyond) and status, "training"
        )

    def wait_end(self):
        words = ["squeue", "--noheader"]
        wait_for(lambda: self.machine.do(*words) == "", "the job end")
        return re.search(r"JobState=(\w+)", self.machine.do("scontrol", "show", "job", self.job))[1]

    def kill(self, pid):
        self.machine.do("sh", "-c", f"kill -KILL {pid}")

    def kill_parent_of(self, pid):
        """That is its `paceline join`, which takes all of its machine's processes along."""
        self.kill(f"$(cut -d' ' -f4 /proc/{pid}/stat)")


@pytest.fixture
def slurm(machine):
    yield Slurm(machine)
    for path in sorted(machine.lab.folder.glob("slurm-*.out")):
        print(f"--- {path.name}\n{path.read_text()}")


def test_a_job_trains_on_two_hosts_and_cleans_up(slurm):
    slurm.submit(2, "fashion-mnist", "--epochs", 1)
    assert slurm.wait_end() == "COMPLETED"
    assert "training for 938 steps, on 2 workers" in slurm.log
    assert accuracy(slurm.log) > 0.8
    assert not list(slurm.scratch.iterdir())
    slurm.machine.do("paceline", "checkpoint", "verify", "--dir", slurm.folder / "checkpoints")


def test_a_full_shared_folder_fails_the_job_and_the_next_run_completes_the_copy(machine, request):
    volume = machine.lab.folder / "shared/checkpoints"
    volume.mkdir(parents=True)
    # The second host sees only the mounts that are there when it is made.
    machine.do("mount", "-t", "tmpfs", "-o", "size=512k", "none", volume)
    slurm = request.getfixturevalue("slurm")
    slurm.submit(2, "fashion-mnist", "--epochs", 1)
    assert slurm.wait_end() == "FAILED"
    assert "may have the newest checkpoint, and is kept" in slurm.log
    assert "No space left" in slurm.log
    machine.do("mount", "-o", "remount,size=64m", volume)
    slurm.submit(2, "fashion-mnist", "--epochs", 1)
    assert slurm.wait_end() == "COMPLETED"
    assert "training for" not in slurm.log
    assert "step 938: sound" in slurm.machine.do(
        "paceline", "checkpoint", "verify", "--dir", volume
    )
    assert not list(slurm.scratch.iterdir())


def test_a_job_outlives_its_processes_saves_on_the_warning_and_resumes(slurm):
    slurm.submit(2, *ENDLESS)
    first = slurm.wait_training(2)
    slurm.kill(first["coordinator"]["pid"])
    wait_for(lambda: "has taken over" in slurm.log, "another coordinator")
    status = slurm.wait_training(2, first["step"])
    slurm.kill_parent_of(status["coordinator"]["pid"])
    step = slurm.wait_training(1, status["step"] + 200)["step"]

    # What Slurm sends before the time limit.
    slurm.machine.do("scancel", "--batch", "--signal", "TERM", slurm.job)
    assert slurm.wait_end() == "COMPLETED"
    saved = saved_step(slurm.log)
    assert saved >= step

    slurm.submit(1, *ENDLESS)
    slurm.wait_training(1, saved)
    assert resumed_step(slurm.log) == saved


def test_a_job_that_fails_fails_in_slurm(slurm):
    slurm.submit(2, "fashion-mnist", "--data", "nowhere")
    assert slurm.wait_end() == "FAILED"
    assert "nowhere" in slurm.log


@pytest.mark.parametrize("variable", ["PACELINE_KEEP", "PACELINE_WORKERS"], ids=["coord", "node"])
def test_a_wrong_flag_of_either_side_ends_the_job(slurm, variable):
    slurm.machine.variables[variable] = "none"
    slurm.submit(2, *ENDLESS)
    assert slurm.wait_end() == "FAILED"
    assert variable in slurm.log


def test_the_job_fails_when_every_node_is_killed(slurm):
    slurm.submit(2, *ENDLESS)
    for node in slurm.wait_training(2)["nodes"]:
        slurm.kill_parent_of(node["pid"])
    assert slurm.wait_end() == "FAILED"
    assert "may have the newest checkpoint" in slurm.log
