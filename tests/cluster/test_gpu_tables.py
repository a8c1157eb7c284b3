"""A step in tables on the double: what it asks of the GPU, and what overlaps the backward pass."""

import operator
import signal
from itertools import pairwise

import pytest
from checks import logged_steps
from gpus import Counters, counters, needs_cuda
from harness import TABLES, pids_of, wait_for

pytestmark = needs_cuda

# Like ResNet-50 in its tensors, and large enough for every bucket.
LAYERS, WIDTH = 161, 26_100
SIZE = 4 * sum(range(WIDTH, WIDTH + LAYERS))
MODEL = {"program": [TABLES], "layers": LAYERS, "width": WIDTH}


def wait_sums(lab, gpus, workers, count):
    if workers > 1:
        gpus.wait_nccl(count)
    else:
        lab.wait_status(lambda s: {n["sum"] for n in s["nodes"]} == {"one GPU"}, "the GPUs sum")


@pytest.mark.parametrize(("layers", "workers"), [(LAYERS, 1), (LAYERS, 2), (3 * LAYERS, 2)])
def test_a_step_keeps_to_its_budget_whatever_the_number_of_tensors(lab, gpus, layers, workers):
    settings = {**MODEL, "layers": layers, "width": WIDTH * LAYERS // layers, "checks": 0}
    run = gpus.run(workers=workers, **settings)
    wait_sums(lab, gpus, workers, workers)
    lab.wait_steps(6)
    totals = [Counters(*step.counters) for step in logged_steps(lab, "n0.0")[-4:]]
    steps = [Counters(*map(operator.sub, after, before)) for before, after in pairwise(totals)]
    for used in steps:
        assert 0 < used.launches + used.copies + used.groups <= 30
        assert 0 < used.waits <= 2
    # The buffers of the steps before NCCL had connected are unpinned once, in any later step.
    assert sum(used.device_waits > 0 for used in steps) <= 1
    lab.do("stop", "--dir", lab.dir)
    run.wait()


def test_a_program_without_a_launcher_waits_for_its_gpu(lab, gpus):
    gpus.alone(TABLES, PACELINE_GPU=0, steps=3, layers=LAYERS, width=WIDTH).wait()
    assert [step.passes for step in logged_steps(lab, "solo")] == [[24]] * 3


def test_a_gpu_holds_four_bytes_for_each_trained_parameter(lab, gpus):
    gpus.run(workers=1, steps=3, **MODEL).wait()
    own = 2 * SIZE
    assert SIZE <= counters(lab, "n0.0").allocated - own <= SIZE + 4.25 * 2**20


@pytest.mark.parametrize(("nodes", "workers"), [(1, 2), (2, 1), (2, 2)])
def test_sums_in_buckets_are_right_through_a_kill(lab, gpus, nodes, workers):
    run = gpus.run(nodes=nodes, workers=workers, **MODEL)
    wait_sums(lab, gpus, workers, nodes * workers)
    lab.kill(pids_of(lab.wait_steps(5))["n0.0"])
    lab.wait_event("worker_joined")
    wait_sums(lab, gpus, workers, nodes * workers)
    lab.wait_steps(5)
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    assert len(lab.events("worker_died")) == 1


def test_across_nodes_each_gpu_uploads_only_its_part_of_a_result(lab, gpus):
    run = gpus.run(nodes=2, workers=3, **{**MODEL, "checks": 0})
    gpus.wait_nccl(6)
    lab.wait_steps(6)
    for name in ("n0.0", "n0.2", "n1.1"):
        ups = [Counters(*step.counters).up for step in logged_steps(lab, name)[-6:]]
        # The kernels' tables of tensors go up too, and may be counted in the next step.
        assert SIZE / 3 <= (ups[-1] - ups[0]) / (len(ups) - 1) <= SIZE / 3 + 1024 * LAYERS
    lab.do("stop", "--dir", lab.dir)
    run.wait()


@pytest.mark.parametrize("cue", ["nccl_kill", "nccl_error"])
@pytest.mark.parametrize("at", [8, 9])
def test_a_fault_in_the_sum_or_in_the_upload_leaves_the_results_right(lab, gpus, cue, at):
    """A step has two groups of calls here, the sum's and then the upload's."""
    settings = {"program": [TABLES], "layers": 3, "width": 400_001, cue: f"n0.1:{at}"}
    run = gpus.run(nodes=2, **settings)
    lab.wait_event("worker_joined" if cue == "nccl_kill" else "nccl_failed")
    gpus.wait_nccl(4)
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    assert len(lab.events("worker_died")) == (cue == "nccl_kill")


def test_a_workers_own_batch_is_computed_once_although_nccl_fails(lab, gpus):
    run = gpus.run(program=[TABLES], stream=1, nccl_error="n0.1:5")
    lab.wait_event("nccl_failed")
    gpus.wait_nccl(2)
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    for name in ("n0.0", "n0.1"):
        assert {len(step.passes) for step in logged_steps(lab, name)} == {1}
    assert not lab.events("worker_died")


def test_a_worker_that_freezes_before_an_upload_is_blamed_alone(lab, gpus):
    lab.slow_down()
    settings = {"hold_on_trip": "n1.0:0", "idle_gradient": 1_200_000, "epochs": 64}
    run = gpus.run("--patience", 8, nodes=2, **settings)
    frozen = pids_of(gpus.wait_nccl(4))["n0.1"]
    (lab.folder / "trip").touch()
    lab.wait_held("n1.0")
    lab.wait_status(lambda s: "waiting for n1.0" in (s["reason"] or ""), "n0 have its sum")
    lab.kill(frozen, signal.SIGSTOP)
    lab.release()
    assert lab.wait_event("worker_benched")["worker"] == "n0.1"
    lab.kill(frozen, signal.SIGCONT)
    end(lab, run)
    assert [event["worker"] for event in lab.events("worker_benched")] == ["n0.1"]
    assert not lab.events("nccl_failed")


def hold_first_layer(lab, gpus, nodes, workers, *flags):
    """The GPU of n0.0 stops before the last gradients of its backward pass."""
    settings = {"gpu_hold": f"n0.0:{WIDTH}", "checks": 0, **MODEL}
    run = gpus.run(*flags, nodes=nodes, workers=workers, **settings)
    wait_sums(lab, gpus, workers, nodes * workers)
    (lab.folder / "trip").touch()
    lab.wait_held("n0.0")
    return run


def end(lab, run):
    lab.release()
    lab.wait_steps(3)
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    assert not lab.events("worker_died")


def test_nccl_sums_the_last_layers_while_the_gpu_is_at_the_first(lab, gpus):
    run = hold_first_layer(lab, gpus, 1, 2)
    step = lab.wait_status(lambda s: "n0.0" in (s["reason"] or ""), "the wait be told")["step"]
    # A whole step has four groups, and only the last needs the held kernel.
    wait_for(lambda: counters(lab, "n0.0").groups % 4 == 3, "three buckets be summed")
    assert lab.status()["step"] == step
    end(lab, run)


def test_the_last_layers_leave_the_node_while_the_gpu_is_at_the_first(lab, gpus):
    run = hold_first_layer(lab, gpus, 2, 1)
    wait_for(lambda: counters(lab, "n0.0").down % SIZE > 0.6 * SIZE, "three buckets be copied")
    end(lab, run)


def test_a_late_gpu_is_blamed_alone_although_its_peers_wait_in_nccl(lab, gpus):
    run = hold_first_layer(lab, gpus, 1, 3, "--patience", 3)
    assert lab.wait_event("worker_benched")["worker"] == "n0.0"
    lab.wait_steps(2)
    end(lab, run)
    assert [event["worker"] for event in lab.events("worker_benched")] == ["n0.0"]
    assert not lab.events("nccl_failed")
