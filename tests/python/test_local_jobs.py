"""Unchanged Job, Trainer and Lightning scripts with local steps."""

import collections
import json
import sys

from adapters import assert_alike, in_a_fork, lines_of, runner, the_one
from jobs import PROGRAMS, program

MERGING = program("merging")
run_trainer = runner(
    lambda settings: (
        sys.executable,
        *("-m", "paceline.transformers", PROGRAMS / "hf_trainer.py", json.dumps(settings)),
    )
)
run_lightning = runner(lambda settings: (*program("lightning_module"), json.dumps(settings)))


def test_a_script_learns_and_counts_each_sample_once_through_a_kill(lab, kit):
    flags = ["--local-steps", 4, "--wire", "int8"]
    lab.run(*flags, program=MERGING, nodes=2, kit=kit.name, epochs=6, die="n1.0:17").wait()
    finals = lab.take_finals()
    final = the_one(finals, len(finals))
    assert len(lab.events("worker_died")) == 1
    assert set(final["seen"]) == {6}
    errors = collections.defaultdict(set)
    for step, error in map(str.split, lines_of(lab.folder, "merged")):
        errors[int(step)].add(float(error))
    assert all(len(each) == 1 for each in errors.values()), "merged steps have the same weights"
    assert errors[65] == {final["error"]}
    assert final["error"] < min(errors[10]) / 2


def test_a_map_before_the_update_is_refused(lab):
    process = lab.run("--local-steps", 4, program=MERGING, nodes=1, kit="torch", maps_early=1)
    assert "must come after the step's last optimizer.step()" in process.wait(1).err


def test_trainer_on_one_node_is_as_without_local_steps(lab, tmp_path):
    run_trainer(lab, {}, "--local-steps", 4, workers=2).wait()
    reference = {"args": {"gradient_accumulation_steps": 2}}
    assert_alike(the_one(lab.take_finals(), 2), in_a_fork("hf_trainer", tmp_path / "p", reference))


def test_trainer_logs_without_merging_and_survives_its_leader(lab):
    args = {"max_steps": 40, "logging_steps": 1, "eval_strategy": "steps", "eval_steps": 20}
    settings = {"args": args, "samples": 600, "habits": ["impatient"]}
    more = {"nodes": 2, "die_in_step": "n0.0:24", "last_step": 35}
    run_trainer(lab, settings, "--local-steps", 10, **more).wait()
    finals = list(lab.take_finals().values())
    assert all(each["weights"] == finals[0]["weights"] for each in finals)
    first, second = finals[0]["scores"][:2]
    assert second < first
    logged = [int(each.split()[0]) for each in lines_of(lab.folder, "lines") if " loss" in each]
    assert logged[:20] == list(range(1, 21))
    assert logged[-1] == finals[0]["counts"][-1] == 40
    assert len(logged) == len(set(logged))


def test_lightning_ends_with_the_same_weights_and_scores_everywhere(lab):
    settings = {"trainer": {"max_epochs": 3}, "samples": 120}
    run_lightning(lab, settings, "--local-steps", 8, nodes=2).wait()
    first, second = lab.take_finals().values()
    assert first["weights"] == second["weights"]
    lines = list(map(json.loads, lines_of(lab.folder, "lines")))
    assert len(lines) > 30
