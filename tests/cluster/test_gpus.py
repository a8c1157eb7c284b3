"""Jobs on GPUs. scripts/gpu-check names each of these, and runs them on real ones."""

import signal

import numpy as np
import pytest
from gpus import REAL_GPUS, needs_cuda
from harness import BUILD, COUNTER, TABLES, nodes_of, pids_of, states_of, wait_for, workers_of

pytestmark = needs_cuda
needs_cublas = pytest.mark.skipif(
    not (BUILD / "fashion-mnist-gpu").exists(), reason="built without cuBLAS"
)

# Long enough to be stopped part-way. The ballast, which is on the GPU, spans several chunks.
ENDLESS = {"epochs": 64, "ballast": 70_001}

IN_BOTH_MODES = pytest.mark.parametrize("flags", [[], ["--exact"]], ids=["plain", "exact"])


def stop(lab, run, flags, workers):
    """Without --exact, only the rounding may differ from one undisturbed process."""
    if flags:
        return lab.stop(run, **ENDLESS)
    step = lab.status()["step"]
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    first, *others = lab.take_finals().values()
    lab.speed_up()
    reference = lab.alone(**ENDLESS, stop=f"*:{first['steps'] - 1}")
    assert first["steps"] >= step
    assert first["counts"] == reference["counts"]
    np.testing.assert_allclose(first["values"], reference["values"], rtol=1e-3, atol=1e-5)
    assert [other["values"] for other in others] == [first["values"]] * (workers - 1)


@pytest.mark.sample
def test_the_kernels_give_the_bits_of_the_cpus(gpus):
    assert gpus.alone(BUILD / "test-gpu-bits", PACELINE_EXACT=1).wait().out == "all equal\n"
    assert gpus.alone(BUILD / "test-gpu-bits").wait().out == "all equal\n"


def test_one_gpu_gives_the_bits_of_one_cpu(lab, gpus):
    settings = {"ballast": 1_200_000, "epochs": 1}
    lab.finish(gpus.run("--exact", "--checkpoint-every", 5, workers=1, **settings), **settings)


@pytest.mark.parametrize(("nodes", "workers"), [(1, 2), (1, 3), (2, 2)])
def test_nccl_counts_each_sample_once(lab, gpus, nodes, workers):
    lab.slow_down()
    run = gpus.run(nodes=nodes, workers=workers, **ENDLESS)
    gpus.wait_nccl(nodes * workers)
    stop(lab, run, [], nodes * workers)
    assert not lab.events("nccl_failed")


def test_a_result_that_is_uploaded_in_parts_is_whole_on_each_gpu(lab, gpus):
    """The program checks every gradient in each step."""
    run = gpus.run(nodes=2, program=[TABLES], layers=3, width=400_001)
    gpus.wait_nccl(4)
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    assert not lab.events("nccl_failed") + lab.events("worker_died")


@pytest.mark.parametrize("nodes", [1, 2])
def test_nccl_adds_in_bfloat16_on_request(lab, gpus, nodes):
    """The program checks that each gradient is within a percent, and that some are rounded."""
    settings = {"program": [TABLES], "layers": 7, "width": 400_001, "rounded": 1}
    run = gpus.run("--nccl-type", "bfloat16", nodes=nodes, **settings)
    gpus.wait_nccl(2 * nodes)
    lab.do("stop", "--dir", lab.dir)
    assert run.wait().out.count("some were rounded") == 2 * nodes
    assert not lab.events("nccl_failed") + lab.events("worker_died")


def test_the_driver_pins_shared_memory(lab, gpus):
    gpus.run(nodes=2, workers=1, ballast=70_001, samples=200, epochs=1).wait()
    assert [event["text"] for event in lab.events("warning")] == []


@pytest.mark.parametrize(
    ("nodes", "workers", "micro"), [(1, 3, 5), pytest.param(2, 2, 6, marks=pytest.mark.sample)]
)
def test_exact_mode_gives_the_bits_of_one_cpu(lab, gpus, nodes, workers, micro):
    lab.slow_down()
    flags = ["--exact", "--checkpoint-every", 5]
    run = gpus.run(*flags, nodes=nodes, workers=workers, micro=micro, **ENDLESS)
    gpus.wait_nccl(nodes * workers)
    lab.stop(run, micro=micro, **ENDLESS)
    assert not lab.events("nccl_failed")
    assert not lab.events("replica_drift")


def test_a_checkpoint_moves_between_gpus_and_cpus(lab, gpus):
    settings = {"ballast": 1_200_000, "epochs": 1}
    gpus.run("--exact", nodes=2, workers=1, stop="*:3", **settings).wait()
    lab.run("--exact", nodes=2, stop="*:20", **settings).wait()
    lab.drop_finals()
    finals = lab.finish(gpus.run("--exact", workers=1, **settings), **settings)
    assert 0 < finals["n0.0"]["computed"] <= 5 * 8


def test_workers_on_gpus_and_on_cpus_share_a_job(lab, gpus):
    """n0 has two GPUs, and n1 has one beside a worker on the CPU."""
    lab.slow_down()
    script = '[ $PACELINE_WORKER = n1.1 ] && unset PACELINE_GPU; exec "$@"'
    run = gpus.run("--exact", nodes=2, program=["sh", "-c", script, "sh", COUNTER], **ENDLESS)
    lab.wait_training(4)
    lab.wait_status(lambda s: nodes_of(s)["n0"]["sum"] == "NCCL", "NCCL on n0")
    status = lab.wait_steps(5)
    assert [node["sum"] for node in nodes_of(status).values()].count("shared memory") == 1
    assert [name for name, worker in workers_of(status).items() if not worker["gpu"]] == ["n1.1"]
    lab.stop(run, **ENDLESS)
    assert not lab.events("nccl_failed")


def example(data):
    """The real cuBLAS does not run on the double, so its own double stands in."""
    name = "fashion-mnist-gpu" if REAL_GPUS else "test-fashion-mnist-on-host"
    return [BUILD / name, "--data", data, "--epochs", 8]


@needs_cublas
def test_the_c_example_learns(gpus, data):
    assert gpus.alone(*example(data)).wait().out == "test accuracy 1.000\n"


@needs_cublas
def test_the_c_example_learns_on_two_nodes_as_alone(lab, gpus, data):
    alone = gpus.alone(*example(data), PACELINE_EXACT=1).wait().out
    assert alone.startswith("test accuracy")
    assert gpus.run("--exact", nodes=2, workers=1, program=example(data)).wait().out == alone
    assert not lab.events("replica_drift")


def freeze_as_the_others_enter_nccl(lab, gpus, victim):
    """The victim has said that it is ready, and nothing since."""
    before = pids_of(gpus.wait_nccl(3))
    (lab.folder / "trip").touch()
    wait_for((lab.folder / f"tripped-{victim}").exists, "the worker freeze")
    return before


@IN_BOTH_MODES
def test_a_worker_is_killed_while_the_others_are_in_nccl(lab, gpus, flags):
    lab.slow_down()
    run = gpus.run(*flags, workers=3, freeze_after_offer="n0.1:0", **ENDLESS)
    before = freeze_as_the_others_enter_nccl(lab, gpus, "n0.1")
    lab.wait_status(lambda s: "waiting for n0.1" in (s["reason"] or ""), "the others hang")
    lab.kill(before.pop("n0.1"))
    lab.wait_event("worker_joined")
    after = pids_of(gpus.wait_nccl(3))
    assert before.items() < after.items(), "the survivors were not restarted"
    stop(lab, run, flags, 3)
    assert len(lab.events("worker_died")) == 1
    assert not lab.events("state_lost")


@IN_BOTH_MODES
def test_a_worker_freezes_while_the_others_are_in_nccl(lab, gpus, flags):
    lab.slow_down()
    run = gpus.run(*flags, "--patience", 5, workers=3, freeze_after_offer="n0.1:0", **ENDLESS)
    before = freeze_as_the_others_enter_nccl(lab, gpus, "n0.1")
    out = wait_for(lambda: lab.events("worker_benched") + lab.events("worker_died"), "it go")[0]
    assert out["worker"] == "n0.1"
    assert not lab.events(
        "nccl_failed"
    ), "it has not said that its GPU is done, so it alone is late"
    # A real NCCL's abort may wait for the frozen worker, which is then killed.
    if REAL_GPUS and "held up NCCL's abort" in out["text"]:
        del before["n0.1"]
        lab.wait_event("worker_joined")
    else:
        assert states_of(gpus.wait_nccl(2))["n0.1"] == "following"
        lab.kill(before["n0.1"], signal.SIGCONT)
    status = gpus.wait_nccl(3)
    assert before.items() <= pids_of(status).items(), "nobody else was restarted"
    assert all(worker["gpu"].startswith("cuda:") for worker in workers_of(status).values())
    stop(lab, run, flags, 3)
