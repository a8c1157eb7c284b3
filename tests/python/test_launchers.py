"""Jobs under other launchers, and beside the frameworks' own process groups."""

import signal
import sys

import pytest
from checks import LONG
from harness import COUNTER, DEADLINE, pids_of, wait_for
from jobs import program, small_job

import paceline

full = pytest.mark.full

JOB = """
import time, torch, paceline.torch
def train(*_):
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    paceline.torch.Job(model, optimizer, data=[0.0], batch_size=1, steps=1)
    time.sleep(1000)
"""

PADDLE_JOB = """
import paddle, paceline.paddle
paceline.paddle.DataParallel(paddle.nn.Linear(1, 1))
"""

OWN_PORT = """
import os, pathlib, socket, time
{begin}
folder, start = pathlib.Path(os.environ["TEST_DIR"]), os.environ["TORCHELASTIC_RESTART_COUNT"]
if os.environ["RANK"] == "0":
    with socket.create_server(("127.0.0.1", 0)) as free:
        (folder / "new").write_text(str(free.getsockname()[1]))
    (folder / "new").rename(folder / f"port-{{start}}")
while not (folder / f"port-{{start}}").exists():
    time.sleep(0.01)
os.environ["MASTER_PORT"] = (folder / f"port-{{start}}").read_text()
{meet}
(folder / f"held-{{start}}-{{os.environ['RANK']}}").touch()
while not (folder / "release").exists():
    time.sleep(0.01)
dist.barrier()
"""


def outcomes(lab, place):
    return [path.read_text() for path in sorted(lab.folder.glob(f"{place}-[0-9]"))]


@pytest.mark.parametrize("variable", ["WORLD_SIZE", "PADDLE_TRAINERS_NUM", "OMPI_COMM_WORLD_SIZE"])
def test_one_of_several_lone_processes_is_refused(kit, monkeypatch, variable):
    monkeypatch.setenv(variable, "3")
    for make in (lambda: small_job(kit), lambda: kit.api.DataParallel(kit.nn.Linear(1, 1))):
        with pytest.raises(paceline.Refusal, match=f"--workers-per-node 3 .* unset {variable}"):
            make()
    # A worker's child that is to run alone has inherited the variable.
    monkeypatch.setenv("PACELINE_WORKER", "n0.0")
    small_job(kit)


def test_processes_that_a_worker_spawns_are_refused(lab):
    script = f"{JOB}torch.multiprocessing.start_processes(train, nprocs=2, start_method='fork')"
    run = lab.run(program=[sys.executable, "-c", script]).wait(1)
    assert "the job failed: two processes of one worker each make a job" in run.err


@full
@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("launcher", ["torch.distributed.run", "paddle.distributed.launch"])
def test_a_real_launcher_is_refused(lab, network, launcher, is_inside):
    (lab.folder / "train.py").write_text(PADDLE_JOB if "paddle" in launcher else f"{JOB}train()")
    words = [sys.executable, "-m", launcher, "--nproc_per_node", 2, "train.py"]
    if is_inside:
        words = [lab.paceline, "run", "--dir", lab.dir, "--max-restarts", 0, "--", *words]
    # These launchers listen on every interface.
    run = lab.start(*network.add_host().enter, *words)
    # Paddle's launcher gives rank 0's status and output, also if it has ended that rank because
    # the other was refused first.
    assert run.popen.wait(DEADLINE) in ((1,) if is_inside else (1, 256 - signal.SIGTERM))
    logs = "".join(each.read_text() for each in lab.folder.glob("log/workerlog.*"))
    habit = "inside one worker" if is_inside else "and each would train a model of its own"
    assert habit in run.out + run.err + logs


@pytest.mark.parametrize(
    ("framework", "backend"),
    [("torch", "gloo"), ("paddle", "gloo"), pytest.param("torch", "paceline", marks=full)],
)
def test_a_leftover_group_is_refused_in_steps_and_lets_rank_0_return(lab, framework, backend):
    lab.slow_down()
    settings = {"framework": framework, "backend": backend, "victim": "n0.0:0"}
    run = lab.run("--max-restarts", 0, workers=2, program=program("ported"), **settings)
    wait_for(lambda: len(outcomes(lab, "inner") + outcomes(lab, "outer")) == 4, "the collectives")
    first = pids_of(lab.wait_training(2))["n0.0"]
    (lab.folder / "kill").touch()
    lab.wait_status(lambda status: pids_of(status)["n0.0"] not in (first, 0, None), "the restart")
    lab.wait_training(2)
    lab.release()
    run.wait()

    finals = lab.take_finals()
    assert [finals[name]["rank"] for name in ("n0.0", "n0.1")] == [0, 1]
    assert finals["n0.0"]["weights"] == finals["n0.1"]["weights"]
    assert [event["worker"] for event in lab.events("worker_died")] == ["n0.0"]
    assert outcomes(lab, "before") == ["gave 2.0"] * 2
    (again,) = outcomes(lab, "again")
    assert again.startswith("Error: this worker was restarted or has joined")
    for place in ["inner", "wrapper", *["functional"] * (framework == "torch")]:
        assert [text[:28] for text in outcomes(lab, place)] == ["Refusal: the inner loop runs"] * 2
    assert all(text.startswith("Refusal: a step runs barrier()") for text in outcomes(lab, "outer"))


def test_a_joiner_is_late_and_the_workers_of_a_resume_are_not(lab):
    script = 'echo $PACELINE_LATE >> "$TEST_DIR/late-$PACELINE_RANK"; exec "$0"'
    settings = {"program": ["sh", "-c", script, COUNTER], **LONG}
    lab.slow_down()
    for _ in range(2):
        coord = lab.coord()
        processes = [coord]
        for name in "ab":
            processes.append(lab.node(coord.address, name, **settings))
            lab.wait_training(len(processes) - 1)
        lab.do("stop", "--dir", lab.dir)
        for process in processes:
            process.wait()
    assert outcomes(lab, "late") == ["0\n0\n", "1\n1\n"]


@full
def test_a_collective_in_an_own_loop_is_refused(lab, kit):
    lab.run(workers=2, program=program("ported"), framework=kit.name, own_loop=1).wait()
    wanted = {"sum-first": "Refusal:", "first": "gave", "sum-second": "gave", "second": "Refusal:"}
    for place, word in wanted.items():
        assert [text.split()[0] for text in outcomes(lab, place)] == [word] * 2


@pytest.mark.parametrize(
    ("begin", "meet"),
    [
        pytest.param("import torch.distributed as dist", "dist.init_process_group()", id="torch"),
        pytest.param(
            "import paceline.paddle, paddle.distributed as dist",
            "dist.init_parallel_env()",
            id="paddle",
            marks=full,
        ),
    ],
)
def test_ranks_that_meet_at_a_port_of_their_own_restart_together(lab, network, begin, meet):
    script = OWN_PORT.format(begin=begin, meet=meet)
    lab.near_coord = network.add_host().enter
    flags = ["--dir", lab.dir, "--nproc-per-node", 2, "--max-restarts", 0]
    run = lab.start(
        *lab.near_coord, lab.paceline, "run", *flags, "--", sys.executable, "-c", script
    )
    lab.wait_held("0-0", "0-1")
    lab.kill(pids_of(lab.wait_training(2, step=0))["n0.1"])
    lab.wait_held("1-0", "1-1")
    lab.release()
    assert "finished" in run.wait().err
