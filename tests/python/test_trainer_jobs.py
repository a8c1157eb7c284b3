"""An unchanged Trainer script on several workers, through faults."""

import functools
import json
import shutil
import signal
import sys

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
from harness import pids_of
from jobs import PROGRAMS

BEST = {"eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps", "save_steps": 4}
BEST |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True}


def command(settings):
    script = PROGRAMS / "hf_trainer.py"
    return sys.executable, "-m", "paceline.transformers", script, json.dumps(settings)


run = runner(command)


def untimed(final):
    return {name: each for name, each in final.items() if name != "timed_history"}


def test_each_log_evaluation_and_save_happens_once_though_the_leaders_die_in_them(lab, tmp_path):
    args = BEST | {"report_to": ["tensorboard", "wandb"], "disable_tqdm": False, "max_steps": 14}
    settings = {"args": args, "habits": ["predict", "teacher"]}
    deaths = {"die_in_log": "n0.0:2", "die_in_save": "n0.1:checkpoint-4"}
    deaths |= {"die_in_evaluation": "n0.2:8"}
    process = run(lab, settings, workers=4, **deaths, evaluation_pause=0.05).wait(deadline=300)
    assert len(lab.events("worker_died")) == 3
    finals = lab.take_finals()
    final = the_one(finals, len(finals))
    reference = {"args": args | {"gradient_accumulation_steps": 4, "report_to": []}}
    reference["habits"] = ["teacher"]
    theirs = in_a_fork("hf_trainer", tmp_path / "plain", reference)
    assert_alike(final | {"predictions": None}, theirs)
    for name in "lines", "saves":
        assert lines_of(lab.folder, name) == lines_of(tmp_path / "plain", name)
    (scalars,) = scalars_in(lab.folder).values()
    assert scalars["train/loss"] == list(range(2, 15, 2))
    pieces = wandb_runs_in(lab.folder)
    assert len(pieces) > 1
    assert len(set(pieces)) == 1
    assert process.out.count("'loss'") == 7
    assert lines_of(lab.folder, "bars") == [str(each) for each in range(1, 15)]
    assert "cannot be put together" not in process.err
    assert "without Paceline's adapter" not in process.err
    assert {"eval_loss", "grad_norm"} <= lab.status()["metrics"].keys()


def test_a_kill_and_a_resume_on_other_workers_change_no_bit_and_no_line(lab, other_lab):
    args = BEST | {"gradient_accumulation_steps": 2, "max_steps": 30, "logging_steps": 3}
    args |= {"train_sampling_strategy": "group_by_length", "report_to": "tensorboard"}
    settings = {"args": args, "dropout": 0.1, "samples": 100, "patience": 100}
    ours = kill_and_resume(lab, functools.partial(run, lab, settings), loses_database=True)
    run(other_lab, settings, "--exact", workers=3).wait()
    assert untimed(ours) == untimed(the_one(other_lab.take_finals(), 3))
    assert ours["counts"][:3] == [30, 5, 500]
    (scalars,) = scalars_in(lab.folder).values()
    assert scalars["train/loss"] == list(range(3, 31, 3))


@pytest.mark.full
@pytest.mark.parametrize("task", ["lm", "sft"])
def test_chaos_and_a_resume_change_no_bit_and_no_line(lab, other_lab, task):
    args = {"gradient_accumulation_steps": 2, "max_steps": 10**6, "logging_steps": 3}
    args |= {"lr_scheduler_type": "constant", "eval_strategy": "steps", "eval_steps": 7}
    settings = {"task": task, "args": args, "dropout": 0.1, "samples": 100}
    settings["habits"] = ["impatient", *["lora"] * (task == "sft")]
    ours, last = suffer_and_resume(lab, functools.partial(run, lab, settings))
    run(other_lab, settings, "--exact", workers=3, last_step=last).wait(deadline=900)
    assert untimed(ours) == untimed(the_one(other_lab.take_finals(), 3))


def test_machines_without_a_shared_disk_share_large_logits_and_get_the_best_model(lab, tmp_path):
    args = BEST | {"max_steps": 9, "save_total_limit": 1}
    settings = {"args": args, "habits": ["wide_logits", "predict"], "held_out": 40}
    coord = lab.coord("--min-nodes", 3)
    more = {**OFFLINE, "program": command(settings), "evaluation_pause": 0.1}
    nodes = [
        lab.node(
            coord.address, name, output=lab.folder / name / "output", **more, hold_at="metrics-2"
        )
        for name in "abc"
    ]
    lab.wait_held("a.0-metrics-2")
    lab.kill(nodes[0].pid)
    for each in *nodes[1:], coord:
        each.wait()
    final = the_one(lab.take_finals(), 2)
    reference = settings | {"args": args | {"gradient_accumulation_steps": 3}}
    theirs = in_a_fork("hf_trainer", tmp_path / "plain", reference)
    assert_alike(final | {"predictions": None}, theirs | {"predictions": None})
    assert final["best"] == "checkpoint-4"
    assert len(list(lab.folder.glob("[bc]/output/checkpoint-4/model.safetensors"))) == 1
    assert len(list(lab.folder.glob("[bc]/output/model.safetensors"))) == 1
    counts = [sum(map(int, lines_of(lab.folder, f"evaluated-{name}.0"))) for name in "abc"]
    # Three evaluations in the training, one after it, the prediction, and the lost node's part.
    assert 5 * 40 < sum(counts) < 6 * 40
    assert min(counts) > 0


@pytest.mark.full
def test_a_run_moves_here_in_the_middle_of_an_epoch_and_survives_sigterm(lab, tmp_path):
    args = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 5}
    whole = in_a_fork("hf_trainer", tmp_path / "plain", {"args": args, "samples": 100})
    folder = tmp_path / "plain/output/checkpoint-5"
    lab.slow_down()
    process = run(lab, {"args": args, "samples": 100, "resume": str(folder)}, workers=2, hold_at=12)
    lab.wait_held("n0.0-12")
    shutil.rmtree(folder)
    lab.kill(pids_of(lab.status())["n0.0"], signal.SIGTERM)
    (lab.folder / "release-12").touch()
    process.wait()
    assert "was preempted" in lab.events("worker_died")[0]["text"]
    final = next(iter(lab.take_finals().values()))
    for name in "weights", "metrics":
        assert_alike(final[name], whole[name])
    assert_alike(final["history"][3:-1], whole["history"][3:-1])
    assert final["lengths"] == whole["lengths"][30:]


def test_one_worker_is_rank_0_and_callbacks_that_disagree_follow_it(lab):
    run(lab, {"habits": ["impatient", "prepares", "own_evaluation"]}, workers=2).wait()
    assert lines_of(lab.folder, "turns") == ["n0.0", "n0.1"]
    assert [lines_of(lab.folder, f"ranks-n0.{each}") for each in (0, 1)] == [["9 4"], ["0 4"]]
    assert the_one(lab.take_finals(), 2)["counts"][3] == 3
    assert lab.status()["step"] == 3


@pytest.mark.full
def test_a_job_that_loses_the_scripts_own_export_fails_and_the_same_command_does_it(lab):
    lose_the_export(lab, functools.partial(run, lab, {}))
    assert (lab.folder / "output/trainer_state.json").exists()


def test_a_refusal_before_the_training_fails_the_job_at_once(lab):
    run(lab, {"args": {"deepspeed": "settings.json"}}).wait(1)
    assert "DeepSpeed" in lab.status()["reason"]
    assert not lab.events("workers_restarted")


def test_without_the_adapter_one_line_points_to_it(lab):
    process = lab.run(program=[sys.executable, PROGRAMS / "hf_trainer.py", "{}"], **OFFLINE).wait()
    assert process.err.count("python -m paceline.transformers") == 1
