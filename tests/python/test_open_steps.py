"""Scripts that exit in an open step, with DataParallel or a kept iterator, lose none of it."""

import weakref

import numpy as np
import pytest
from jobs import program
from safetensors.numpy import load_file

from paceline._guards.kept_iterator import is_kept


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


@pytest.mark.parametrize("after", ["loads", "masks"])
def test_a_change_after_each_update_is_saved(lab, torch_kit, after):
    assert_saves_what_was_trained(lab, torch_kit, 1, way="wrapper", follows=1, after=after)


def test_a_kept_iterator_is_refused_where_its_last_step_has_no_clear_end(lab, torch_kit):
    err = lab.run(program=program("open_step"), kit="torch", way="kept", follows=1).wait(1).err
    assert "keeps the iterator of job.steps()" in err.rpartition("the job failed")[2]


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
