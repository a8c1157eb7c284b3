"""A script gets the plain loop's result, or a refusal that names its habit, and nothing else."""

import pytest
from jobs import assert_close, program
from loops import REFUSED, RIGHT, Script, run_plain

import paceline


def run_alone(script):
    for step in script.job().steps():
        script.step(step)
    return script.result()


def assert_right_or_refused(kit, seed, habits=None):
    script = Script(kit, seed, habits)
    if refused := script.habits & REFUSED.keys():
        with pytest.raises(paceline.Refusal, match=REFUSED[refused.pop()]):
            run_alone(script)
    else:
        assert_close(run_alone(script), run_plain(Script(kit, seed, habits)), 1e-4)


@pytest.mark.parametrize("habit", [*RIGHT, *REFUSED])
def test_each_habit_alone(kit, habit):
    assert_right_or_refused(kit, 2, [habit])


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 120), marks=pytest.mark.full)])
def test_random_loops(kit, seeds):
    for seed in seeds:
        print("seed", seed)
        assert_right_or_refused(kit, seed)


def assert_right_or_refused_through_faults(lab, kit, seed, habits=None):
    settings = {"program": program("loops"), "kit": kit.name, "seed": seed}
    settings |= {"habits": ",".join(habits)} if habits else {}
    lab.slow_down()
    process = lab.run(workers=2, kill="n0.1:7", pause="*:16", **settings)
    if refused := Script(kit, seed, habits).habits & REFUSED.keys():
        assert REFUSED[refused.pop()] in process.wait(1).err.rpartition("the job failed")[2]
        return
    process.wait()
    assert (lab.status()["step"], len(lab.events("worker_died"))) == (17, 1)
    lab.drop_finals()
    lab.speed_up()
    lab.run(**settings).wait()
    (final,) = lab.take_finals().values()
    assert final["finished"]
    plain = Script(kit, seed, habits, waves=final["result"]["waves"])
    assert_close(final["result"], run_plain(plain), 1e-4)
    assert not lab.events("replica_drift")


def test_all_right_habits_together_through_a_kill_and_a_resume(lab, kit):
    assert_right_or_refused_through_faults(lab, kit, int(kit.name == "paddle"), RIGHT)


@pytest.mark.parametrize(
    "seed", [3, *(pytest.param(n, marks=pytest.mark.full) for n in range(4, 16))]
)
def test_random_loops_through_a_kill_and_a_resume(lab, torch_kit, seed):
    assert_right_or_refused_through_faults(lab, torch_kit, seed)


def test_a_refusal_fails_the_job_at_once_and_blames_nobody(lab, torch_kit):
    settings = {"kit": "torch", "seed": 0, "habits": "unruled_buffer"}
    err = lab.run(workers=2, program=program("loops"), **settings).wait(1).err
    assert "changes the buffers unruled" in err.rpartition("the job failed")[2]
    assert "restarting" not in err
    assert "crashes" not in err
