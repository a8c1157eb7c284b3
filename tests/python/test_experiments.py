"""A second start, or a second worker, that is not the same experiment."""

import pytest
from jobs import program


def run(lab, kit, *flags, **settings):
    settings = {"split": "seeded"} | settings
    return lab.run(*flags, program=program("experiment"), kit=kit.name, **settings)


def test_an_edited_script_is_refused_until_its_changes_are_accepted(lab, kit):
    run(lab, kit, stop="*:2").wait()
    lab.drop_finals()
    err = run(lab, kit, layer="ReLU", rate=0.5, split="other").wait(1).err
    for words in ("class ReLU", "class Tanh", "lr of optimizer", "0.01", "0.5", "--accept-changes"):
        assert words in err
    assert "the data" in err
    run(lab, kit, "--accept-changes", rate=0.5).wait()
    assert lab.take_finals()["n0.0"]["rates"] == [0.5] * 5


def test_a_job_that_its_script_has_ended_goes_on_only_if_it_is_made_longer(lab, torch_kit):
    run(lab, torch_kit, workers=2, stop="*:2").wait()
    finals = lab.take_finals().values()
    for name in ("is_leader_before", "is_leader"):
        assert sorted(final[name] for final in finals) == [False, True]
    run(lab, torch_kit).wait()
    assert lab.status()["step"] == 3
    lab.drop_finals()
    run(lab, torch_kit, epochs=3).wait()
    assert len(lab.take_finals()["n0.0"]["rates"]) == 9


def test_workers_with_an_unseeded_split_take_no_step(lab, torch_kit):
    err = run(lab, torch_kit, workers=2, split="").wait(1).err
    assert "unseeded" in err
    assert not lab.checkpoints()


def test_a_leader_that_stays_in_eval_mode_is_refused(lab, torch_kit):
    err = run(lab, torch_kit, workers=2, validates=1).wait(1).err
    assert "different modules in train mode" in err.rpartition("the job failed")[2]


def test_an_attribute_that_only_the_leader_changes_is_refused(lab, torch_kit):
    err = run(lab, torch_kit, workers=2, leader_anneals=1).wait(1).err
    assert "different values in a module's attribute" in err.rpartition("the job failed")[2]


def test_an_attribute_resumes_unless_the_script_has_another_first_value(lab, torch_kit):
    run(lab, torch_kit, epochs=1).wait()
    lab.drop_finals()
    run(lab, torch_kit, epochs=2).wait()
    assert lab.take_finals()["n0.0"]["temperature"] == 2**-8
    run(lab, torch_kit, epochs=3, temperature=3).wait()
    assert lab.take_finals()["n0.0"]["temperature"] == 3 * 2**-4


def test_workers_with_different_constants_in_their_loss_are_refused(lab, kit):
    err = run(lab, kit, workers=2, features_differ=0.1, maps_first=1).wait(1).err
    assert (
        "not in the job's state, among features, gain, shift;"
        in err.rpartition("the job failed")[2]
    )


def test_a_start_with_other_constants_in_its_loss_is_refused(lab, torch_kit):
    run(lab, torch_kit, epochs=1).wait()
    err = run(lab, torch_kit, epochs=2, last_feature=1.1).wait(1).err
    assert "a digest of `features`, which is outside the state (seed it if it is random), is" in err


def test_a_start_with_another_float_or_another_global_of_the_model_is_refused(lab, torch_kit):
    run(lab, torch_kit, stop="*:2").wait()
    err = run(lab, torch_kit, gain=1.01, shift=2).wait(1).err
    assert "`gain`, which is outside the state (seed it if it is random), is 1.01" in err
    assert "a digest of `shift`" in err


@pytest.mark.parametrize("flag", ["--accept-changes", "--init-from"])
def test_constants_are_compared_between_starts_after_an_early_map(lab, torch_kit, flag):
    run(lab, torch_kit, epochs=1, maps_first=1).wait()
    changed = {"epochs": 2, "maps_first": 1, "last_feature": 1.1}
    err = run(lab, torch_kit, **changed).wait(1).err.rpartition("the job failed")[2]
    assert "differs from those of the job's earlier steps" in err
    assert lab.status()["checkpoint"]["step"] == 4
    lab.drop_finals()
    flags = [flag] if flag == "--accept-changes" else [flag, lab.dir.rename(lab.folder / "first")]
    run(lab, torch_kit, *flags, **changed).wait()
    assert len(lab.take_finals()["n0.0"]["rates"]) == 4


@pytest.mark.parametrize(
    ("maps_first", "words"), [(0, "a digest of"), (1, "the workers differ in")]
)
def test_async_workers_with_different_constants_are_refused(lab, torch_kit, maps_first, words):
    settings = {"features_differ": 0.1, "maps_first": maps_first or ""}
    assert words in run(lab, torch_kit, "--mode", "async", workers=2, **settings).wait(1).err


def test_a_variable_that_changed_after_the_last_pass_of_a_start_is_refused(lab, torch_kit):
    run(lab, torch_kit, epochs=1, decays=1).wait()
    err = run(lab, torch_kit, epochs=2, decays=1).wait(1).err
    assert "carries the variable weight " in err.rpartition("the job failed")[2]
