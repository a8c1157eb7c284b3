"""What only the double can show: where the bytes go, and faults inside NCCL and the driver."""

import pytest
from gpus import counters, needs_cuda, only
from harness import DOUBLE, nodes_of, pids_of, states_of, wait_for

pytestmark = needs_cuda

ENDLESS = {"epochs": 64, "ballast": 20_000}

# Gradients that are on the GPU, and that the program itself never copies.
IDLE = 400_000
SIZE = 4 * IDLE


def downloads(lab, gpus, names, **settings):
    """For each worker, the contributions' worth that has left its GPU for each round of NCCL."""
    lab.slow_down()
    gpus.run(epochs=64, idle_gradient=IDLE, **settings)
    gpus.wait_nccl(len(names))
    before = [counters(lab, name) for name in names]
    wait_for(lambda: counters(lab, names[0]).groups >= before[0].groups + 30, "30 rounds")
    after = [counters(lab, name) for name in names]
    assert all(each.allreduces > 0 and each.sends == 0 for each in after)
    assert [each.ordinal for each in after] == list(range(len(names)))
    return [
        (new.down - old.down) / SIZE / (new.groups - old.groups)
        for old, new in zip(before, after, strict=True)
    ]


def test_on_one_node_gradients_stay_on_the_gpus(lab, gpus):
    assert max(downloads(lab, gpus, ["n0.0", "n0.1"])) < 0.05


def test_across_nodes_each_gpu_copies_only_its_part(lab, gpus):
    shares = downloads(lab, gpus, ["n0.0", "n0.1", "n1.0", "n1.1"], nodes=2)
    assert shares == pytest.approx([0.5] * 4, abs=0.1)


def test_a_follower_gets_its_results_without_nccl(lab, gpus):
    lab.slow_down()
    settings = {"micro": 20, **ENDLESS}
    run = gpus.run("--exact", workers=3, **settings)
    status = gpus.wait_nccl(2)
    (follower,) = (name for name, state in states_of(status).items() if state == "following")
    lab.wait_status(lambda s: s["nodes"][0]["workers"][2]["step"] > status["step"], "it follow")
    lab.stop(run, **settings)
    assert counters(lab, follower).inits == 0


def test_one_gpu_needs_no_nccl(lab, gpus):
    settings = {"idle_gradient": IDLE, "epochs": 1}
    libraries = only(lab, DOUBLE / "libcuda.so.1")
    flags = ["--exact", "--checkpoint-every", 5]
    run = gpus.run(*flags, workers=1, LD_LIBRARY_PATH=libraries, hold="*:20", **settings)
    lab.wait_held("n0.0")
    assert counters(lab, "n0.0").device_waits == 0
    lab.release()
    lab.finish(run, **settings)
    assert counters(lab, "n0.0").down < 26 * SIZE / 2, "only the state has left it"
    assert not lab.events("nccl_failed")


def test_ranks_share_one_gpu_if_nccl_takes_them_for_different_hosts(lab, gpus):
    gpus.count = 1
    lab.slow_down()
    run = gpus.run("--exact", **ENDLESS)
    gpus.wait_nccl(2)
    lab.stop(run, **ENDLESS)


def test_memory_that_cannot_be_pinned_goes_through_the_stages(lab, gpus):
    settings = {"ballast": 1_300_000, "samples": 200, "epochs": 1}
    lab.finish(gpus.run("--exact", nodes=2, workers=1, gpu_no_pinning=1, **settings), **settings)
    warnings = lab.events("warning")
    assert sorted(event["worker"] for event in warnings) == ["n0.0", "n1.0"]
    assert "refuses to pin shared memory" in warnings[0]["text"]
    assert "CUDA_ERROR_NOT_SUPPORTED" in warnings[0]["text"]


def room_for(contributions):
    """The program has one gradient there too. What is left over is less than another."""
    return (contributions + 1) * SIZE + 4 * 2**20 + SIZE // 2


@pytest.mark.parametrize(("flags", "buffers"), [([], 1), (["--exact"], 5)], ids=["plain", "exact"])
def test_the_documented_memory_lasts_through_changes_of_plan(lab, gpus, flags, buffers):
    """The others have delivered when a worker dies, and their slots then grow on both sides."""
    lab.slow_down()
    settings = {"idle_gradient": IDLE, "gpu_memory": room_for(buffers), "epochs": 64}
    run = gpus.run(*flags, workers=4, hold_on_trip="n0.1:0", **settings)
    victim = pids_of(gpus.wait_nccl(4))["n0.1"]
    (lab.folder / "trip").touch()
    lab.wait_status(lambda s: "waiting for n0.1" in (s["reason"] or ""), "the others deliver")
    lab.kill(victim)
    lab.wait_event("worker_joined")
    gpus.wait_nccl(4)
    lab.do("stop", "--dir", lab.dir)
    assert "out of memory" not in run.wait().err
    assert [event["worker"] for event in lab.events("worker_died")] == ["n0.1"]


def test_exact_mode_takes_at_once_what_a_later_plan_may_need(lab, gpus):
    """Alone, the worker would get by with 4 contributions."""
    settings = {"idle_gradient": IDLE, "gpu_memory": room_for(4)}
    run = gpus.run("--exact", "--max-restarts", 0, workers=1, **settings)
    assert "Paceline needs 5 times 2 MiB there" in run.wait(1).err
    assert lab.status()["step"] == 0


@pytest.mark.parametrize(
    ("cue", "nodes"),
    [
        ("nccl_kill", 1),
        pytest.param("nccl_kill", 2, marks=pytest.mark.sample),
        ("nccl_kill_in_init", 1),
        ("nccl_kill_in_init", 2),
    ],
)
def test_a_death_inside_nccl_costs_only_that_worker(lab, gpus, cue, nodes):
    lab.slow_down()
    at = 1 if cue.endswith("init") else 7
    run = gpus.run("--exact", nodes=nodes, workers=4 // nodes, **{cue: f"n0.0:{at}"}, **ENDLESS)
    lab.wait_event("worker_joined")
    gpus.wait_nccl(4)
    lab.stop(run, **ENDLESS)
    assert [event["worker"] for event in lab.events("worker_died")] == ["n0.0"]
    assert counters(lab, "n0.1").aborts >= 1
    if nodes == 2:
        assert counters(lab, "n1.0").inits == 1, "the other node kept its communicator"


@pytest.mark.parametrize(
    ("cue", "at", "words"),
    [
        ("nccl_error", 7, "NCCL says"),
        ("nccl_error", 8, "NCCL says"),
        ("nccl_fail_init", 1, "NCCL says"),
        ("nccl_stall", 7, "has not finished"),
    ],
)
def test_a_failure_of_nccl_costs_nobody(lab, gpus, cue, at, words):
    """After an error, the double lets the other ranks finish with garbage."""
    lab.slow_down()
    patience = 5 if cue == "nccl_stall" else 100
    run = gpus.run("--exact", "--patience", patience, workers=3, **{cue: f"n0.1:{at}"}, **ENDLESS)
    if cue == "nccl_stall":
        lab.wait_status(
            lambda s: "waiting for NCCL on n0" in (s["reason"] or ""), "the wait be told"
        )
    text = lab.wait_event("nccl_failed")["text"]
    assert text.startswith("n0 sums through shared memory for now")
    assert words in text
    gpus.wait_nccl(3)
    lab.stop(run, **ENDLESS)
    assert not lab.events("worker_died")


def test_a_worker_that_is_stuck_in_the_abort_is_killed(lab, gpus):
    lab.slow_down()
    cues = {"nccl_stall": "n0.1:7", "nccl_hang_in_abort": "n0.1:1"}
    run = gpus.run("--exact", "--patience", 5, "--max-restarts", 0, workers=3, **cues, **ENDLESS)
    wait_for((lab.folder / "aborting-n0.1").exists, "the abort hang")
    survivor = pids_of(lab.status())["n0.2"]
    death = lab.wait_event("worker_died")
    assert death["text"] == "n0.1 was ended because it held up NCCL's abort; restarting it"
    assert pids_of(gpus.wait_nccl(3))["n0.2"] == survivor
    lab.stop(run, **ENDLESS)
    assert not lab.events("state_lost")


def test_training_goes_on_while_an_abort_waits_for_a_frozen_worker(lab, gpus):
    lab.slow_down()
    cues = {"freeze_after_offer": "n0.1:0", "nccl_abort_waits": 1}
    run = gpus.run("--exact", "--patience", 5, workers=3, **cues, **ENDLESS)
    frozen = pids_of(gpus.wait_nccl(3))["n0.1"]
    inits = counters(lab, "n0.0").inits
    (lab.folder / "trip").touch()
    wait_for(lambda: counters(lab, "n0.0").aborts, "the abort begin")
    lab.wait_steps(10)
    assert counters(lab, "n0.0").inits == inits, "the abort has not ended"
    assert not lab.events("worker_died")
    lab.kill(frozen)
    lab.wait_event("worker_joined")
    gpus.wait_nccl(3)
    lab.stop(run, **ENDLESS)
    assert not lab.events("state_lost")


def test_a_late_worker_is_blamed_alone_and_keeps_the_others_out_of_nccl(lab, gpus):
    lab.slow_down()
    run = gpus.run("--exact", "--patience", 5, workers=3, hold_on_trip="n0.2:0", **ENDLESS)
    gpus.wait_nccl(3)
    (lab.folder / "trip").touch()
    assert lab.wait_event("worker_benched")["worker"] == "n0.2"
    gpus.wait_nccl(2)
    lab.release()
    gpus.wait_nccl(3)
    lab.stop(run, **ENDLESS)
    assert not lab.events("nccl_failed")


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"NCCL_COMM_BLOCKING": 1}, "unset it"),
        ({"TEST_NCCL_VERSION": 21805}, "older than 2.19"),
        ({"TEST_GPUS": 1}, "Duplicate GPU"),
    ],
    ids=["blocking", "old", "one GPU"],
)
def test_an_nccl_that_cannot_work_is_named_once(lab, gpus, variables, words):
    lab.slow_down()
    used = "0" if "TEST_GPUS" in variables else "0,1"
    run = lab.run("--exact", "--gpus", used, workers=2, **gpus.variables, **variables, **ENDLESS)
    text = lab.wait_event("nccl_failed")["text"]
    assert "which is slower than NCCL" in text
    assert words in text
    assert nodes_of(lab.wait_steps(20))["n0"]["sum"] == "shared memory"
    lab.stop(run, **ENDLESS)
    assert len(lab.events("nccl_failed")) == 1


def test_a_gpu_that_fails_passes_nothing_on(lab, gpus):
    lab.slow_down()
    run = gpus.run("--exact", workers=3, gpu_fault="n0.1:150", **ENDLESS)
    lab.wait_event("worker_joined")
    gpus.wait_nccl(3)
    lab.stop(run, **ENDLESS)
    assert "GPU 1 has failed" in run.err
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in run.err


def test_all_of_a_nodes_gpus_can_fail_at_once(lab, gpus):
    """A bad access over NVLink can leave every peer with a sticky error."""
    lab.slow_down()
    run = gpus.run("--exact", nodes=2, gpu_fault="n0.0,n0.1:150", **ENDLESS)
    lab.wait_event("worker_joined", 2)
    gpus.wait_nccl(4)
    lab.stop(run, **ENDLESS)
    assert sorted(event["worker"] for event in lab.events("worker_died")) == ["n0.0", "n0.1"]
    assert not lab.events("state_lost")


def test_a_nan_on_a_gpu_is_traced_to_its_slot(lab, gpus):
    gpus.run("--exact", nan="*:9", epochs=1).wait()
    (event,) = lab.events("gradient_not_finite")
    assert event["text"].startswith("slot 5 of step 9 gave a NaN or an infinity for weights")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"gpu_memory": 5_000_000}, "out of memory (CUDA_ERROR_OUT_OF_MEMORY); lower micro_batch"),
        ({"wrong_gpu": "*:0"}, "a tensor is on GPU 1, but the job is on GPU 0"),
    ],
    ids=["full", "another GPU"],
)
def test_a_gpu_that_cannot_be_used_is_explained(lab, gpus, settings, words):
    run = gpus.run("--max-restarts", 0, workers=1, ballast=100_000, **settings)
    assert words in run.wait(1).err
