"""The strategy for Lightning in one process, against plain Lightning."""

import json
import os
from importlib.metadata import version
from unittest import mock

import pytest
from adapters import ProgramError, assert_alike, in_a_fork, lines_of


def run(folder, settings):
    final = in_a_fork("lightning_module", folder, settings)
    files = sorted(str(each.relative_to(folder)) for each in folder.glob("output/**/*"))
    return final | {"lines": list(map(json.loads, lines_of(folder, "lines"))), "files": files}


def plain(folder, settings, workers=1):
    """One process whose batch is that of all workers."""
    return run(folder / "plain", settings | {"strategy": "auto", "batch": 3 * workers})


def adapted(folder, settings, workers="paceline"):
    return run(folder / "adapted", settings | {"strategy": workers})


TWO = {"accumulate_grad_batches": 2}
CASES = {
    "a short last step": {
        "trainer": TWO | {"gradient_clip_val": 0.4},
        "saver": {"save_last": True},
    },
    "validation inside a step": {
        "trainer": TWO | {"val_check_interval": 3},
        "saver": {"save_top_k": 2},
    },
    "a plateau": {"habits": ["plateau"], "trainer": {"max_epochs": 4}},
    "early stopping": {
        "trainer": {"max_epochs": 9, "val_check_interval": 0.5},
        "callbacks": {"EarlyStopping": {"monitor": "val_loss", "mode": "max", "patience": 2}},
    },
    "limits": {"trainer": {"max_steps": 7, "limit_train_batches": 4, "limit_val_batches": 3}},
    "a skipped batch": {"habits": ["skips"], "trainer": TWO},
    "manual optimization": {"habits": ["manual"]},
    "a stream": {"habits": ["stream"], "samples": 48, "trainer": TWO},
    "two loaders": {"habits": ["two_loaders"], "samples": 48},
    "an average of the weights": {
        "callbacks": {"WeightAveraging": {}, "Timer": {"duration": "01:00:00:00"}}
    },
    "a buffer that validation counts in": {"habits": ["particular", "buffer"]},
    "a submodule that counts": {"habits": ["particular", "submodule"]},
    "a moving average": {"habits": ["particular", "smooth"]},
    "a metric for each epoch": {"habits": ["particular", "late_metric"]},
    "doubles": {"trainer": {"precision": "64-true"}},
}


@pytest.mark.parametrize("case", CASES)
def test_it_gives_what_plain_lightning_gives(tmp_path, case):
    if "WeightAveraging" in str(CASES[case]) and version("lightning").startswith("2.5"):
        pytest.skip("this Lightning has no such callback")
    assert_alike(adapted(tmp_path, CASES[case], 2), plain(tmp_path, CASES[case], 2))


def test_a_scaler_has_the_scale_that_it_has_in_plain_lightning(tmp_path):
    settings = {"habits": ["scaler"], "trainer": TWO}
    assert_alike(adapted(tmp_path, settings), plain(tmp_path, settings), tolerance=2e-3)


def test_a_moving_average_that_is_only_logged_sees_every_batch_of_an_accumulation(tmp_path):
    settings = {"habits": ["moving_average"], "trainer": TWO}
    ours = adapted(tmp_path, settings)
    assert_alike(ours, plain(tmp_path, settings))
    assert ours["metrics"]["center"] != 0


def test_an_attribute_that_is_declared_local_may_reach_the_loss(tmp_path):
    settings = {"habits": ["recurrent"], "trainer": TWO, "buffers": {"state": "local"}}
    assert_alike(adapted(tmp_path, settings, 1), plain(tmp_path, settings))


def test_another_runs_file_of_the_same_name_stays(tmp_path):
    saver = {"dirpath": str(tmp_path / "files"), "filename": "best"}
    for name in "one", "other":
        adapted(tmp_path / name, {"saver": saver, "trainer": {"max_epochs": 1}})
        os.utime(tmp_path / "files/best.ckpt", (2**32, 2**32))
    assert {each.name for each in (tmp_path / "files").iterdir()} == {"best.ckpt", "best-v1.ckpt"}


def test_a_timer_counts_on_from_the_time_that_it_loads():
    import lightning

    from paceline._lightning import private

    timer = lightning.pytorch.callbacks.Timer()
    private.count_from_each_load(timer)
    with mock.patch("time.monotonic", return_value=100):
        timer.on_train_start(None, None)
    with mock.patch("time.monotonic", return_value=130):
        timer.load_state_dict(timer.state_dict())
    with mock.patch("time.monotonic", return_value=135):
        assert timer.time_elapsed() == 35


def with_a_moved_name():
    import lightning

    del lightning.pytorch.loops._FitLoop.on_advance_start


@pytest.mark.parametrize(
    ("settings", "prepare", "cause"),
    [
        ({"habits": ["lbfgs"]}, None, "LBFGS computes the loss again"),
        ({"habits": ["clips"]}, None, "calls clip_grad_norm_"),
        ({"habits": ["gathers"]}, None, "all_gather"),
        ({"habits": ["recurrent"]}, None, "the loss depends on LightningModule.state"),
        ({"callbacks": {"BatchSizeFinder": {}}}, None, "BatchSizeFinder"),
        ({"trainer": {"reload_dataloaders_every_n_epochs": 1}}, None, "reload_dataloaders"),
        ({}, with_a_moved_name, "has no _FitLoop.on_advance_start"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, settings, prepare, cause):
    with pytest.raises(ProgramError, match=f"Refusal: .*{cause}"):
        in_a_fork("lightning_module", tmp_path, settings | {"strategy": 2}, prepare)
    assert not lines_of(tmp_path, "steps-solo")
