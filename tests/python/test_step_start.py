"""What a script changes before its inner loop happens once, whenever the state is copied."""

import time

import pytest
from early_changes import run_plain
from jobs import assert_close, program, run_inner, small_job

from paceline._frameworks.torch import Torch
from paceline._replica import copies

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


def quiet(job, model):
    for step in job.steps():
        total = 0
        began = time.time()
        if step.index == 0:
            model.train()
        for _ in step:
            print(total, began)


def calls(job, model):
    for step in job.steps():
        list(model.parameters())
        for _ in step:
            pass


def assigns(job, model):
    for step in job.steps():
        model.rate = 0
        for _ in step:
            pass


def hands_on(job, model):
    for step in job.steps():
        run_inner(step, model)


def wraps(job, model):
    def tqdm(steps):
        for step in steps:
            model.rate = 0
            yield step

    for step in tqdm(job.steps()):
        for _ in step:
            pass


@pytest.mark.parametrize("loop", [quiet, calls, assigns, hands_on, wraps])
def test_any_doubt_about_the_top_of_a_step_keeps_its_start(torch_kit, loop):
    job, model, _ = small_job(torch_kit, steps=1)
    kept = []
    job._engine.keep_step_start = lambda: kept.append(True)
    loop(job, model)
    assert bool(kept) == (loop is not quiet)


def test_a_copy_tells_a_square_weight_from_its_transpose(torch_kit):
    weight = torch_kit.core.rand(2, 2)
    one, tied, other = copies.copied([weight, weight.detach(), weight.T], Torch(), to_host=True)
    assert one is tied
    assert one.equal(weight)
    assert other.equal(weight.T)
