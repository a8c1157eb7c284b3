"""Unchanged Job, Trainer and Lightning scripts with local steps."""

import collections
import json
import sys

import pytest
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


@pytest.mark.parametrize("loaders", [0, 2])
def test_a_streams_samples_count_once_with_a_slow_node_a_kill_and_a_resume(lab, loaders):
    settings = {"program": MERGING, "kit": "torch", "stream": 1, "loaders": loaders, "epochs": 3}
    lab.slow_down()
    faults = {"straggler": "n1.0", "die": "n2.0:9", "pauses": "*:27"}
    lab.run("--local-steps", 12, nodes=3, never_asks=1, **faults, **settings).wait()
    assert len(lab.events("worker_died")) == 1
    lab.speed_up()
    lab.drop_finals()
    lab.run("--local-steps", 5, nodes=2, **settings).wait()
    assert set(the_one(lab.take_finals(), 2)["seen"]) == {3}


def test_owed_samples_keep_the_order_of_their_epoch(lab):
    settings = {"program": MERGING, "kit": "torch", "reweights": 1, "epochs": 2, "never_asks": 1}
    lab.slow_down()
    lab.run("--local-steps", 50, nodes=2, straggler="n1.0", pauses="*:11", **settings).wait()
    assert sum(the_one(lab.take_finals(), 2)["seen"]) < 126, "the first epoch still owes some"
    lab.speed_up()
    lab.run(nodes=1, **settings).wait()
    assert the_one(lab.take_finals(), 1)["seen"] == [3] * 63 + [1] * 63


@pytest.mark.parametrize("edit", [{"edits": 13}, {"edits_data": 1}], ids=["midway", "through data"])
def test_a_scripts_own_change_to_the_weights_is_applied_once(lab, edit):
    lab.run("--local-steps", 8, program=MERGING, nodes=2, kit="torch", never_asks=1, **edit).wait()
    assert the_one(lab.take_finals(), 2)["bias"] == pytest.approx([100, 100], abs=3)


def test_weights_that_an_exception_has_left_behind_are_not_merged(lab):
    lab.run("--local-steps", 8, program=MERGING, nodes=2, kit="torch", spoils="n1.0:5").wait()
    final = next(iter(lab.take_finals().values()))
    assert max(map(abs, final["bias"])) < 3
    assert set(final["seen"]) == {3}


def test_a_reset_of_a_summed_buffer_is_refused(lab):
    process = lab.run("--local-steps", 4, program=MERGING, nodes=1, kit="torch", resets=1)
    assert "changes the buffer seen outside the inner loop" in process.wait(1).err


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


def test_trainer_stops_everywhere_for_one_nodes_log_line_and_resumes_in_sync_mode(lab):
    args = {"max_steps": 40, "logging_steps": 1, "eval_strategy": "no"}
    settings = {"args": args, "samples": 600, "habits": ["alarmed"], "stream": 6}
    run_trainer(lab, settings, "--local-steps", 10, nodes=2, alarm="n1.0:13").wait()
    assert [each["counts"][-1] for each in lab.take_finals().values()] == [20, 20]
    settings["args"]["max_steps"] = 50
    run_trainer(lab, settings, "--accept-changes", nodes=2).wait()
    assert [each["counts"][-1] for each in lab.take_finals().values()] == [50, 50]


def test_lightning_asks_its_clocks_only_where_a_round_ends(lab):
    limits = {"max_epochs": 3, "max_time": {"seconds": 0.001}, "num_sanity_val_steps": 0}
    run_lightning(lab, {"trainer": limits, "samples": 600}, "--local-steps", 8, nodes=2).wait()
    assert [each["counts"][0] for each in lab.take_finals().values()] == [8, 8]


def test_lightning_ends_with_the_same_weights_and_scores_everywhere(lab):
    settings = {"trainer": {"max_epochs": 3}, "samples": 120}
    run_lightning(lab, settings, "--local-steps", 8, nodes=2).wait()
    first, second = lab.take_finals().values()
    assert first["weights"] == second["weights"]
    lines = list(map(json.loads, lines_of(lab.folder, "lines")))
    assert len(lines) > 30
