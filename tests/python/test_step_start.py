"""What a script changes before its inner loop happens once, whenever the state is copied."""

import pytest
from early_changes import run_plain
from jobs import assert_close, program

from paceline._script.outer_body import may_act_before_inner_loop

pytestmark = pytest.mark.filterwarnings("ignore:Detected call of")
STEPS = 9


def run(lab, kit, *flags, **settings):
    return lab.run(*flags, program=program("early_changes"), kit=kit.name, steps=STEPS, **settings)


def run_with_a_save_in_step_4(lab, kit, **settings):
    """When one of two workers crashes, the other saves before it takes up the slots."""
    flags = "--max-restarts", 0, "--patience", 60
    return run(lab, kit, *flags, workers=2, crash="n0.1:4", **settings).wait().err


def assert_plain(lab, kit):
    assert_close(lab.take_finals()["n0.0"]["result"], run_plain(kit, STEPS), 1e-4)


def test_a_state_that_is_saved_in_the_passes_is_that_of_the_steps_start(lab, kit):
    run_with_a_save_in_step_4(lab, kit, break_inner="n0.0:6")
    assert_plain(lab, kit)
    lab.drop_finals()
    assert "checkpoint of step 4" in run(lab, kit, "--resume-from", 4).wait().err
    assert_plain(lab, kit)


def test_a_break_before_the_inner_loop_saves_the_steps_start(lab, torch_kit):
    run(lab, torch_kit, quit="*:4").wait()
    assert lab.status()["checkpoint"]["step"] == 4
    lab.drop_finals()
    run(lab, torch_kit).wait()
    assert_plain(lab, torch_kit)


def test_a_tensor_that_changes_for_the_first_time_in_that_step_does_so_once(lab, kit, monkeypatch):
    monkeypatch.setenv("TEST_ONCE", "4")
    run_with_a_save_in_step_4(lab, kit, once=4)
    lab.drop_finals()
    err = run(lab, kit, "--resume-from", 4, once=4, break_inner="n0.0:4").wait().err
    assert "checkpoint of step 4" in err
    assert_plain(lab, kit)


class Job:
    def steps(self):
        self.verdict = may_act_before_inner_loop()
        yield from ()


def quiet(job, model, optimizer, time):
    for step in job.steps():
        total = 0
        began = time.time()
        optimizer.zero_grad()
        if step.index == 0:
            model.train()
        for _ in step:
            model.update(total, began)


def calls(job, model, *_):
    for step in job.steps():
        model.update()
        for _ in step:
            pass


def assigns(job, model, *_):
    for step in job.steps():
        model.rate = 0
        for _ in step:
            pass


def hands_on(job, model, *_):
    for step in job.steps():
        model.train_on(step)


def wraps(job, model, *_):
    def steps():
        for step in job.steps():
            model.update()
            yield step

    for step in steps():
        for _ in step:
            pass


@pytest.mark.parametrize("loop", [calls, assigns, hands_on, wraps])
def test_any_doubt_about_the_top_of_a_step_keeps_its_start(loop):
    loop(job := Job(), None, None, None)
    assert job.verdict


def test_a_loop_that_only_prepares_its_passes_keeps_nothing():
    quiet(job := Job(), None, None, None)
    assert not job.verdict
