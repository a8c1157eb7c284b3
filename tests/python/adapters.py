"""What the tests of the adapters for Trainer and Lightning share."""

import functools
import importlib
import json
import multiprocessing.forkserver
import os
import re
import sys
import traceback
from unittest import mock

import numpy as np
import pytest
from harness import states_of, wait_for

# No library may report to its makers from a test.
OFFLINE = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
}
PRELOADED = ["hf_trainer", "transformers.trainer", "peft", "lightning_module", "adapters"]


def runner(command):
    """Returns a function that starts a job. `command` makes its program from the settings."""

    def run(lab, settings, *flags, **more):
        return lab.run(*flags, program=command(settings), **OFFLINE, WANDB_DIR=lab.folder, **more)

    return run


class ProgramError(Exception):
    pass


@functools.cache
def forks():
    """The adapters change their frameworks and make one job, so each case needs a process. Forks
    of one that has imported everything start in no time."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    # The server does not take this process's path for those.
    with mock.patch.dict(os.environ, OFFLINE, PYTHONPATH=os.pathsep.join(sys.path)):
        multiprocessing.forkserver.ensure_running()
    return context


def _run(program, folder, settings, prepare):
    os.environ.update(OFFLINE, TEST_DIR=str(folder), WANDB_DIR=str(folder))
    os.chdir(folder)
    try:
        importlib.import_module("torch").set_num_threads(1)
        if prepare is not None:
            prepare()
        importlib.import_module(program).main(settings)
    except BaseException:
        (folder / "error").write_text(traceback.format_exc())


def in_a_fork(program, folder, settings, prepare=None):
    """Returns what the program has written at its end."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "error").unlink(missing_ok=True)
    process = forks().Process(target=_run, args=(program, folder, settings, prepare))
    process.start()
    process.join(600)
    process.kill()
    if (folder / "error").exists():
        raise ProgramError((folder / "error").read_text())
    return json.loads((folder / "final-solo").read_text())


def assert_alike(one, other, tolerance=2e-4, where=""):
    if isinstance(one, dict):
        assert one.keys() == other.keys(), where
        for name in one.keys() - {"timed_history"}:
            assert_alike(one[name], other[name], tolerance, f"{where}/{name}")
    elif isinstance(one, list) and one and isinstance(one[0], float):
        np.testing.assert_allclose(one, other, rtol=tolerance, atol=tolerance, err_msg=where)
    elif isinstance(one, list):
        assert len(one) == len(other), where
        for number, pair in enumerate(zip(one, other, strict=True)):
            assert_alike(*pair, tolerance, f"{where}/{number}")
    elif isinstance(one, float):
        assert one == pytest.approx(other, rel=tolerance, abs=tolerance), where
    else:
        assert one == other, where


def the_one(finals, workers):
    """Every worker ends with the same."""
    assert len(finals) == workers
    first, *others = finals.values()
    assert all(each == first for each in others)
    return first


def lines_of(folder, name):
    path = folder / name
    return path.read_text().splitlines() if path.exists() else []


def steps_of(lab, worker):
    """Each has its number, the process that did it, and the time."""
    return [tuple(map(float, each.split())) for each in lines_of(lab.folder, f"steps-{worker}")]


def kill_and_resume(lab, start, loses_database=False):
    """The leader of three dies and comes back, the job is stopped, and two go on to the end."""
    process = start("--exact", workers=3, die_in_step="n0.0:5", hold_at="9,22")
    lab.wait_held("n0.1-9")
    wait_for(lambda: states_of(lab.status())["n0.0"] == "following", "the dead worker come back")
    lab.slow_down()
    (lab.folder / "release-9").touch()
    lab.wait_held("n0.0-22", "n0.1-22", "n0.2-22")
    process.press_ctrl_c()
    lab.wait_event("job_stopping")
    (lab.folder / "release-22").touch()
    process.wait()
    assert not list(lab.folder.glob("final-*"))
    for survivor in "n0.1", "n0.2":
        assert len({pid for _, pid, _ in steps_of(lab, survivor)}) == 1
    lab.speed_up()
    for file in lab.dir.glob("job.db*") if loses_database else ():
        file.unlink()
    start("--exact", nodes=2).wait()
    assert not lab.events("replica_drift")
    return the_one(lab.take_finals(), 2)


def suffer_and_resume(lab, start):
    """Three workers under chaos until one that it has killed is back, and then two for 20 steps."""
    lab.slow_down()
    flags = ["--exact", "--checkpoint-every", 5]
    process = start(*flags, "--chaos", 6, workers=3, last_step=10**6, PACELINE_PATIENCE=2)
    comeback = re.compile(r"chaos: killed (?:worker|node) (n\d).*?\1\.\d has joined", re.S)
    wait_for(lambda: comeback.search(process.err), "a killed worker come back", deadline=900)
    lab.wait_steps(5)
    process.press_ctrl_c()
    process.wait()
    assert not list(lab.folder.glob("final-*"))
    lab.speed_up()
    last = lab.status()["step"] + 20
    start(*flags, nodes=2, last_step=last).wait(deadline=600)
    assert not lab.events("replica_drift")
    return the_one(lab.take_finals(), 2), last


def lose_the_export(lab, start):
    """The main worker dies in the script's own code for rank 0, after the training."""
    error = start(workers=2, die_in_export="n0.0:0").wait(1).err
    assert "but then n0.0 was lost in work that no other worker does" in error
    lab.drop_finals()
    steps = steps_of(lab, "n0.0")
    start(workers=2).wait()
    assert steps_of(lab, "n0.0") == steps
    the_one(lab.take_finals(), 2)


def scalars_in(folder):
    """What TensorBoard finds in each run below the folder: for each tag, its steps."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    runs = {}
    for run in {each.parent for each in folder.rglob("events.out.tfevents.*")}:
        events = EventAccumulator(str(run), {"scalars": 0}, purge_orphaned_data=False).Reload()
        runs[run] = {
            tag: sorted(e.step for e in events.Scalars(tag)) for tag in events.Tags()["scalars"]
        }
    return runs


def wandb_runs_in(folder):
    """The id of each piece that has been written offline."""
    return [each.stem for each in folder.glob("wandb/offline-run-*/run-*.wandb")]
