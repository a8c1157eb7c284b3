"""A Lightning script on several workers, through faults."""

import csv
import functools
import json
import signal

import pytest
from adapters import (
    OFFLINE,
    assert_alike,
    in_a_fork,
    kill_and_resume,
    lines_of,
    lose_the_export,
    runner,
    scalars_in,
    suffer_and_resume,
    the_one,
    wandb_runs_in,
)
from harness import on_a_disk_of_its_own, pids_of
from jobs import program


def command(settings):
    return *program("lightning_module"), json.dumps(settings)


run = runner(command)


def plain(folder, settings, workers):
    """One process whose batch is that of all workers."""
    return in_a_fork(
        "lightning_module", folder, settings | {"strategy": "auto", "batch": 3 * workers}
    )


def logged(folder):
    return list(map(json.loads, lines_of(folder, "lines")))


def table_of(folder):
    (path,) = folder.glob("output/lightning_logs/*/metrics.csv")
    with path.open() as file:
        return [
            {name: float(each) for name, each in row.items() if each}
            for row in csv.DictReader(file)
        ]


def test_each_log_validation_and_save_happens_once_though_the_leaders_die_in_them(lab, tmp_path):
    given = {"max_epochs": 4, "enable_progress_bar": True}
    settings = {
        "habits": ["reporters"],
        "trainer": given,
        "saver": {"save_top_k": 2},
        "samples": 60,
    }
    deaths = {"die_in_log": "n0.0:1", "die_in_save": "n0.1:5", "die_in_evaluation": "n0.2:10"}
    run(lab, settings, workers=4, **deaths, evaluation_pause=0.05).wait(deadline=300)
    assert lines_of(lab.folder, "bars") == [str(each) for each in range(1, 21)]
    assert len(lab.events("worker_died")) == 3
    finals = lab.take_finals()
    theirs = plain(tmp_path / "plain", settings | {"habits": []}, 4)
    assert_alike(the_one(finals, len(finals)), theirs)
    for name in "saves", "epochs":
        assert lines_of(lab.folder, name) == lines_of(tmp_path / "plain", name)
    assert_alike(logged(lab.folder), logged(tmp_path / "plain"))
    assert_alike(table_of(lab.folder), table_of(tmp_path / "plain"))
    (scalars,) = scalars_in(lab.folder).values()
    assert scalars["loss_step"] == list(range(1, 20, 2))
    pieces = wandb_runs_in(lab.folder)
    assert len(pieces) > 1
    assert len(set(pieces)) == 1
    assert {"val_loss", "accuracy_epoch"} <= lab.status()["metrics"].keys()


def test_a_kill_and_a_resume_on_other_workers_change_no_bit_and_no_line(lab, other_lab):
    given = {"max_epochs": 5, "accumulate_grad_batches": 2}
    settings = {"trainer": given, "dropout": 0.1, "samples": 100}
    settings["callbacks"] = {"EarlyStopping": {"monitor": "val_loss", "patience": 9}}
    ours = kill_and_resume(lab, functools.partial(run, lab, settings))
    run(other_lab, settings, "--exact", workers=3).wait()
    assert ours == the_one(other_lab.take_finals(), 3)
    assert ours["counts"][:3] == [30, 5, 60]
    assert logged(lab.folder) == logged(other_lab.folder)
    assert table_of(lab.folder) == table_of(other_lab.folder)
    assert len(lines_of(lab.folder, "preparations")) == 1


@pytest.mark.full
def test_chaos_and_a_resume_change_no_bit_and_no_line(lab, other_lab):
    given = {"max_epochs": -1, "accumulate_grad_batches": 2}
    settings = {
        "trainer": given,
        "dropout": 0.1,
        "samples": 100,
        "habits": ["impatient", "plateau"],
    }
    ours, last = suffer_and_resume(lab, functools.partial(run, lab, settings))
    run(other_lab, settings, "--exact", workers=3, last_step=last).wait(deadline=900)
    assert ours == the_one(other_lab.take_finals(), 3)
    assert table_of(lab.folder) == table_of(other_lab.folder)
    # Steps that the job has lost are logged again, with the same values.
    assert set(lines_of(lab.folder, "lines")) == set(lines_of(other_lab.folder, "lines"))


@pytest.mark.full
def test_machines_without_a_shared_disk_share_large_outputs_and_test_the_best_file(lab, tmp_path):
    settings = {"habits": ["wide_logits"], "held_out": 40}
    coord = lab.coord("--min-nodes", 2)
    more = {**OFFLINE, "program": command(settings), "evaluation_pause": 0.1}
    place = on_a_disk_of_its_own(lab.folder / "output", "size=16m")
    nodes = [lab.node(coord.address, name, on=place, **more) for name in "ab"]
    for each in *nodes, coord:
        each.wait()
    assert_alike(the_one(lab.take_finals(), 2), plain(tmp_path / "plain", settings, 2))
    counts = [sum(map(int, lines_of(lab.folder, f"evaluated-{name}.0"))) for name in "ab"]
    assert sum(counts) == 3 * 40
    assert min(counts) > 0


@pytest.mark.parametrize("is_stale", [False, pytest.param(True, marks=pytest.mark.full)])
def test_the_best_file_is_written_again_if_it_is_lost_or_out_of_date(lab, tmp_path, is_stale):
    """The loss falls, so the first epoch's file is the best one by "max"."""
    saver = {"mode": "min" if is_stale else "max", "filename": "best"}
    settings = {"saver": saver, "trainer": {"max_epochs": 3}}
    process = run(lab, settings, workers=2, hold_at="10,19")
    lab.wait_held("n0.0-10")
    (file,) = lab.folder.rglob("best.ckpt")
    first = file.read_bytes()
    (lab.folder / "release-10").touch()
    lab.wait_held("n0.0-19")
    assert (file.read_bytes() != first) == is_stale
    process.press_ctrl_c()
    lab.wait_event("job_stopping")
    (lab.folder / "release-19").touch()
    process.wait()
    if is_stale:
        run(lab, settings).wait()
        lab.drop_finals()
        file.write_bytes(first)
    else:
        file.unlink()
    run(lab, settings).wait()
    assert_alike(the_one(lab.take_finals(), 1), plain(tmp_path / "plain", settings, 2))
    assert file.read_bytes() != first


@pytest.mark.full
def test_a_run_moves_here_in_the_middle_of_an_epoch_and_survives_sigterm(lab, tmp_path):
    saver = {"every_n_train_steps": 3, "save_top_k": -1, "filename": "{step}", "monitor": None}
    settings = {
        "trainer": {"accumulate_grad_batches": 2, "max_epochs": 3},
        "saver": saver,
        "samples": 100,
    }
    whole = plain(tmp_path / "plain", settings | {"habits": ["plateau"]}, 1)
    (file,) = (tmp_path / "plain").rglob("step=21.ckpt")
    lab.slow_down()
    moved = settings | {"habits": ["plateau"], "resume": str(file)}
    process = run(lab, moved, workers=2, hold_at=30)
    lab.wait_held("n0.0-30")
    file.unlink()
    lab.kill(pids_of(lab.status())["n0.0"], signal.SIGTERM)
    (lab.folder / "release-30").touch()
    process.wait()
    assert "was preempted" in lab.events("worker_died")[0]["text"]
    final = next(iter(lab.take_finals().values()))
    assert_alike(final["weights"], whole["weights"])
    assert final["counts"][:2] == whole["counts"][:2]


def test_a_callback_that_decides_otherwise_on_each_worker_follows_the_leader(lab):
    process = run(lab, {"habits": ["impatient"]}, workers=2).wait()
    assert "without Paceline's adapter" not in process.err
    assert the_one(lab.take_finals(), 2)["counts"][0] == 3
    assert lab.status()["step"] == 3


def test_files_are_named_and_kept_by_the_main_workers_value_of_a_metric(lab):
    saver = {"monitor": "center", "filename": "{epoch}-{center:.4f}"}
    process = run(lab, {"habits": ["moving_average"], "saver": saver}, workers=2).wait()
    assert process.err.count("each worker keeps its own") == 1
    finals = lab.take_finals().values()
    assert len({each["metrics"]["center"] for each in finals}) == 2
    (file,) = lab.folder.rglob("*.ckpt")
    assert {each["best"].rpartition("/")[2] for each in finals} == {file.name}
    assert lines_of(lab.folder, "exports") == ["n0.0"]


def test_a_resume_writes_into_the_first_starts_folder(lab):
    process = run(lab, {}, hold_at=3)
    lab.wait_held("n0.0-3")
    process.press_ctrl_c()
    lab.wait_event("job_stopping")
    (lab.folder / "release-3").touch()
    process.wait()
    run(lab, {}).wait()
    assert {each.parent.parent.name for each in lab.folder.rglob("*.ckpt")} == {"version_0"}


def test_what_only_rank_0_does_is_done_whole_and_once(lab, tmp_path):
    settings = {"habits": ["particular", "images", "predicts"], "held_out": 40}
    process = run(lab, settings, workers=2, evaluation_pause=0.05).wait()
    assert_alike(the_one(lab.take_finals(), 2), plain(tmp_path / "plain", settings, 2))
    assert set(lines_of(lab.folder, "images")) == set(lines_of(tmp_path / "plain", "images"))
    assert process.err.count("every worker now evaluates all the batches") == 1
    assert lines_of(lab.folder, "predictions") == ["0 0", "0 1", "0 2"]
    assert lines_of(lab.folder, "first-ranks") == ["n0.0"]


def test_a_job_that_loses_the_scripts_own_export_fails_and_the_same_command_does_it(lab):
    lose_the_export(lab, functools.partial(run, lab, {}))
    assert len(lines_of(lab.folder, "exports")) == 1


def test_without_the_strategy_one_line_points_to_it(lab):
    assert run(lab, {"strategy": "auto"}).wait().err.count('strategy="paceline"') == 1
