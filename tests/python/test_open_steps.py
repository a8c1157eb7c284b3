"""Scripts that exit in an open step, with DataParallel or a kept iterator, lose none of it."""

import contextlib
import sys
import weakref

import numpy as np
import pytest
from jobs import program
from safetensors.numpy import load_file

from paceline._guards.kept_iterator import is_kept
from paceline._script.turns import Turns


def assert_saves_what_was_trained(lab, kit, workers, **settings):
    lab.run(workers=workers, program=program("open_step"), kit=kit.name, **settings).wait()
    assert lab.status()["checkpoint"]["step"] == 5
    lab.do("checkpoint", "export", "--dir", lab.dir, "model.safetensors")
    saved = load_file(lab.folder / "model.safetensors")
    trained = lab.take_finals()["n0.0"]["weights"]
    assert {name: np.float64(value).tolist() for name, value in saved.items()} == trained
    assert saved["0.weight"].dtype == np.float32


@pytest.mark.parametrize(
    ("way", "after"),
    [("wrapper", "prunes"), ("wrapper", "converts"), ("local", "loads"), ("kept", "prunes")],
)
def test_what_one_worker_does_after_its_loop_is_not_saved(lab, kit, way, after):
    assert_saves_what_was_trained(lab, kit, 2, way=way, after=after)


@pytest.mark.parametrize(
    ("way", "after"),
    [
        *(("wrapper", each) for each in ("loads", "masks", "prunes", "measures")),
        *((each, "prunes") for each in ("kept", "generator", "comprehension", "accumulates")),
    ],
)
def test_a_change_after_each_update_is_saved_but_none_after_the_loop(lab, torch_kit, way, after):
    assert_saves_what_was_trained(lab, torch_kit, 2, way=way, follows=1, after=after)


@pytest.mark.parametrize("follows", ["", 1])
def test_a_change_at_the_end_of_each_epoch_is_saved(lab, torch_kit, follows):
    settings = {"way": "wrapper", "after": "prunes", "follows": follows, "scales": 1}
    assert_saves_what_was_trained(lab, torch_kit, 2, **settings)


def test_a_last_step_without_source_has_no_clear_end(lab, torch_kit):
    text = "import sys; exec(compile(open(sys.argv[1]).read(), 'nowhere', 'exec'))"
    python, script = program("open_step")
    command = (python, "-c", f"import sys; sys.path[0] = {str(script.parent)!r}; {text}", script)
    err = lab.run(program=command, kit="torch", way="wrapper", follows=1).wait(1).err
    assert "run it from a file" in err.rpartition("the job failed")[2]


@pytest.mark.parametrize("ending", ["exhausted", "break", "return", "raise"])
def test_each_turn_ends_once_however_the_loop_is_left(ending):
    turns, seen = Turns({}), []

    def train():
        for number in range(3):
            turns.note_passes()
            for _ in range(2):
                turns.note_update()
                turns.call_at_end_of_turn(lambda: seen.append("end"), outermost=False)
            seen.append(number)
            if number == 2 and ending == "break":
                break
            if number == 2 and ending == "return":
                return
            if number == 2 and ending == "raise":
                raise KeyError
        seen.append("after")

    tracer = sys.gettrace()
    with contextlib.suppress(KeyError):
        train()
    assert seen[:6] == [0, "end", 1, "end", 2, "end"]
    assert "end" not in seen[6:]
    assert sys.gettrace() is tracer


def test_only_a_variable_keeps_an_iterator():
    def steps():
        yield from range(2)

    def weakly(generator):
        held.append(weakref.ref(generator))
        return generator

    held, verdicts = [], []
    for _ in enumerate(weakly(steps())):
        verdicts.append(is_kept(held[-1]()))
    kept = {"bar": zip(range(2), weakly(steps()), strict=True)}
    for _ in kept["bar"]:
        verdicts.append(is_kept(held[-1]()))
    assert verdicts == [False, False, True, True]
