"""Undisturbed jobs compute what one process computes."""

import pytest
from checks import FOUR, SAMPLES, STEPS_PER_EPOCH, assert_same_run
from harness import BUILD, COUNTER, ROOT, workers_of


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize(
    ("nodes", "workers", "servers"),
    [(1, 1, 0), (1, 3, 0), pytest.param(2, 2, 0, marks=pytest.mark.sample), (3, 1, 0), (2, 1, 2)],
)
def test_any_layout_matches_one_process(lab, nodes, workers, servers, exact):
    settings = {"ballast": 700_001, "epochs": 1, "PACELINE_EXACT": int(exact)}
    reference = lab.alone(**settings)
    lab.run("--servers", servers, nodes=nodes, workers=workers, **settings).wait()
    finals = lab.take_finals()
    names = [f"n{node}.{index}" for node in range(nodes) for index in range(workers)]
    assert_same_run(finals, reference, exact, names)
    assert reference["steps"] == STEPS_PER_EPOCH
    assert len(reference["counts"]) == SAMPLES
    assert sum(final["computed"] for final in finals.values()) == reference["computed"]
    assert all(final["computed"] > 0 for final in finals.values())


def test_workers_beyond_the_slots_follow(lab):
    settings = {"micro": 20, "PACELINE_EXACT": 1}
    reference = lab.alone(**settings)
    lab.run(nodes=2, workers=2, **settings).wait()
    finals = lab.take_finals()
    assert_same_run(finals, reference, True, ["n0.0", "n0.1", "n1.0", "n1.1"])
    assert sum(final["computed"] == 0 for final in finals.values()) == 2


def test_new_workers_take_the_jobs_initial_weights(lab):
    reference = lab.alone()
    lab.run(nodes=2, odd_start="n1.0:0").wait()
    assert_same_run(lab.take_finals(), reference, False, ["n0.0", "n1.0"])


def test_two_jobs_run_side_by_side(lab, other_lab):
    labs = {1: lab, 2: other_lab}
    references = {seed: one.alone(seed=seed) for seed, one in labs.items()}
    runs = [one.run(nodes=2, seed=seed, hold="n0.0:5") for seed, one in labs.items()]
    for one in labs.values():
        one.wait_held("n0.0")
    # So neither job can take the port of the other's coordinator while that restarts.
    coordinators = {(one.dir / "contact").read_text().split(":")[0] for one in labs.values()}
    nodes = {n["address"].split(":")[0] for one in labs.values() for n in one.status()["nodes"]}
    assert len(coordinators - nodes) == 2
    for one in labs.values():
        one.release()
    for run, (seed, one) in zip(runs, labs.items(), strict=True):
        run.wait()
        assert_same_run(one.take_finals(), references[seed], False)
    assert references[1]["values"] != references[2]["values"]


@pytest.mark.parametrize("who", ["*", "n1.1"])
def test_a_worker_can_stop_the_job_for_everyone_after_its_step(lab, who):
    lab.run("--exact", nodes=2, workers=2, stop=f"{who}:3").wait()
    status, finals = lab.status(), lab.take_finals()
    reference = lab.alone(stop="*:3", PACELINE_EXACT=1)
    assert [final["values"] for final in finals.values()] == [reference["values"]] * 4
    assert (status["state"], status["step"], status["checkpoint"]["step"]) == ("stopped", 4, 4)


def test_a_worker_that_exits_0_has_left(lab):
    reference = lab.alone()
    lab.run(nodes=2, exit="n0.0:9").wait()
    assert_same_run(lab.take_finals(), reference, False, ["n1.0"])
    left = workers_of(lab.status())["n0.0"]
    assert (left["state"], left["restarts"]) == ("left", 0)


def test_a_stalled_job_says_whom_it_waits_for(lab):
    run = lab.run(nodes=2, hold="n1.0:7")
    status = lab.wait_status(lambda s: s["step"] == 7 and s["reason"], "a reason")
    assert status["reason"] == "step 7 is waiting for n1.0"
    lab.release()
    run.wait()


def test_a_wait_can_be_interrupted_and_repeated(lab):
    script = """
        until [ $PACELINE_WORKER = n0.0 ] || [ -e "$TEST_DIR/interrupted-n0.0" ]
        do sleep 0.01; done
        exec "$0"
    """
    reference = lab.alone()
    lab.run(workers=2, program=["sh", "-c", script, COUNTER], interrupt="n0.0:0").wait()
    assert (lab.folder / "interrupted-n0.0").exists()
    assert_same_run(lab.take_finals(), reference, False, ["n0.0", "n0.1"])


@pytest.mark.parametrize(
    ("page", "alone", "together"),
    [
        ("c-api", "y = 3.00 x + 1.00", "y = 3.00 x + 1.00"),
        ("groups", "1 ranks, which add up to 0", "2 ranks, which add up to 1"),
    ],
)
def test_the_manuals_programs_compile_and_work(lab, page, alone, together):
    source, program = lab.folder / "main.c", lab.folder / "main"
    source.write_text((ROOT / f"docs/{page}.md").read_text().split("```c\n")[1].split("```")[0])
    flags = [f"-I{ROOT}/worker", f"-L{BUILD}", "-lpaceline", f"-Wl,-rpath,{BUILD}"]
    flags += ["-fsanitize=address,undefined"] if BUILD.name == "sanitize" else []
    lab.start("cc", "-std=c11", "-Wall", "-Werror", source, "-o", program, *flags).wait()
    assert lab.start(program).wait().out == f"{alone}\n"
    assert lab.run(nodes=2, program=[program]).wait().out == f"{together}\n"


@pytest.mark.parametrize("servers", [0, 1])
def test_a_late_addition_supersedes_what_has_been_sent(lab, servers):
    settings = {"ballast": 1_500_000, "epochs": 1, "samples": 400, "adds_again": 5}
    run = lab.run("--exact", "--servers", servers, nodes=2, workers=2, **settings)
    lab.finish(run, workers=FOUR, **settings)


def test_bfloat16_on_the_wire_keeps_replicas_equal_and_close(lab):
    settings = {"ballast": 700_000, "epochs": 1}
    lab.run("--wire", "bfloat16", nodes=3, **settings).wait()
    values = [final["values"] for final in lab.take_finals().values()]
    reference = lab.alone(**settings)["values"]
    assert values == [values[0]] * 3
    assert values[0] == pytest.approx(reference, rel=0.02, abs=0.003)
    assert values[0] != pytest.approx(reference, rel=1e-4, abs=1e-5)
    assert not lab.events("replica_drift")


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        (["int3"], "{} must be float32"),
        (["bfloat16", "--exact"], "--exact cannot work with {} bfloat16"),
        (["bfloat16", "--mode", "async"], "{} bfloat16 is for sync mode"),
    ],
)
@pytest.mark.parametrize("flag", ["--wire", "--nccl-type"])
def test_a_type_of_sums_that_cannot_work_is_refused(lab, flag, flags, error):
    assert error.format(flag) in lab.run(flag, *flags).wait(2).err
