"""The manual's lines for mpirun, on Open MPI with two hosts."""

import json
import re
import shlex

import pytest
from example import ENDLESS, accuracy, is_training
from harness import ROOT, wait_for

JOB = ["--dir", "my-job", "--key", "job.key"]


def manual_lines():
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
    (lines,) = [block for block in blocks if "mpirun" in block]
    return lines


@pytest.fixture
def launch(machine):
    (machine.lab.folder / "hosts").write_text("a slots=1\nb slots=1\n")
    # In the place of ssh, which is given the host and a command for its shell.
    agent = f'#!/bin/sh\nshift\nexec {shlex.join(machine.add_host_b())} sh -c "$*"\n'
    machine.do("sh", "-ec", "cat >/run/agent; chmod +x /run/agent", text=agent)
    variables = [
        "OMPI_MCA_plm_rsh_agent=/run/agent",
        "OMPI_MCA_orte_tmpdir_base=/run",
        "OMPI_ALLOW_RUN_AS_ROOT=1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
    ]

    def start(*program):
        lines = manual_lines().replace("./train", shlex.join(program)).replace("/shared/", "")
        return machine.start("env", *variables, "bash", "-ec", lines)

    return start


def test_a_job_trains_on_two_hosts(launch):
    shell = launch("fashion-mnist", "--epochs", "1").wait()
    assert "training for 938 steps, on 2 workers" in shell.err
    assert "finished all 938 steps" in shell.err
    assert accuracy(shell.out) > 0.8


def test_the_others_go_on_when_the_coordinators_host_is_lost(machine, launch):
    def training(workers, beyond):
        answer = machine.ask("paceline", "status", "--json", *JOB)
        status = json.loads(answer.stdout or "null")
        return is_training(status, workers, beyond) and status

    shell = launch(*ENDLESS)
    status = wait_for(lambda: training(2, 0), "both train")
    machine.do("sh", "-c", f"kill -KILL $(cut -d' ' -f4 /proc/{status['coordinator']['pid']}/stat)")
    wait_for(lambda: training(1, status["step"] + 2000), "the other go on")
    machine.do("paceline", "stop", *JOB)
    shell.wait()
    assert "stopping after this step" in shell.err
