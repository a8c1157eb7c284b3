"""How workers cut a step of 24 samples into passes, when `micro_batch` is left out."""

import signal

import pytest
from checks import logged_steps
from harness import TABLES, pids_of


def passes_in(lab, step, workers):
    steps = (each for name in workers for each in logged_steps(lab, name))
    return [each.passes for each in steps if each.number == step]


def names(count):
    return [f"n0.{index}" for index in range(count)]


@pytest.mark.parametrize("workers", [1, 5, 12])
def test_every_worker_makes_one_pass(lab, workers):
    lab.run(workers=workers, program=[TABLES], steps=3).wait()
    sizes = [size for (size,) in passes_in(lab, 2, names(workers))]
    assert (len(sizes), sum(sizes)) == (workers, 24)
    assert max(sizes) - min(sizes) <= 1


def test_running_statistics_get_two_samples_in_each_pass(lab):
    lab.run(workers=14, program=[TABLES], steps=3).wait()
    assert sorted(passes_in(lab, 2, names(14))) == [[]] * 2 + [[2]] * 12


@pytest.mark.parametrize(("first", "second"), [(["--exact"], []), ([], ["--exact"])])
def test_a_running_job_keeps_its_passes_whatever_its_next_coordinator_is_told(lab, first, second):
    lab.slow_down()
    coord = lab.coord(*first)
    node = lab.node(coord.address, "n0", workers=2, program=[TABLES])
    victim = pids_of(lab.wait_training(2, step=2))["n0.1"]
    lab.kill(coord.popen.pid)
    coord.popen.wait()
    coord = lab.coord(*second, listen=coord.address)
    lab.wait_event("coordinator_restarted")
    lab.wait_steps(2)
    lab.kill(victim)
    lab.wait_event("worker_joined")
    step = lab.wait_steps(3)["step"] - 1
    lab.do("stop", "--dir", lab.dir)
    node.wait()
    assert passes_in(lab, step, names(2)) == [[3] * 4 if first else [12]] * 2
    assert ("--exact has no effect" in coord.wait().err) == bool(second)


def test_no_fault_or_resume_makes_a_pass_larger(lab):
    lab.slow_down()
    run = lab.run("--max-restarts", 0, workers=4, program=[TABLES])
    lab.kill(pids_of(lab.wait_training(4, step=2))["n0.3"], signal.SIGABRT)
    lab.wait_training(3)
    step = lab.wait_steps(3)["step"] - 1
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    assert passes_in(lab, step, names(3)) == [[4, 4]] * 3

    steps = lab.status()["step"] + 2
    lab.run(workers=1, program=[TABLES], steps=steps).wait()
    assert passes_in(lab, steps - 1, names(1)) == [[6] * 4]
    assert max(size for n in names(4) for s in logged_steps(lab, n) for size in s.passes) == 6


def test_an_exact_job_has_the_same_passes_on_any_number_of_workers(lab):
    lab.run("--exact", workers=2, program=[TABLES], steps=2).wait()
    assert passes_in(lab, 1, names(2)) == [[3] * 4] * 2


def test_a_job_that_began_with_eight_slots_keeps_them(lab):
    lab.run(workers=2, program=[TABLES], steps=2, merges=0).wait()
    lab.run(workers=10, program=[TABLES], steps=4).wait()
    assert sorted(passes_in(lab, 3, names(10))) == [[]] * 2 + [[3]] * 8
