"""The whole cluster is killed, at any moment, and started again at another size."""

import random
import re
from itertools import takewhile

import pytest
from checks import STEPS_PER_EPOCH
from harness import PACELINE, TRIPWIRED, wait_for

SETTINGS = {"epochs": 2}
LAYOUTS = [{"nodes": 2, "workers": 2}, {"nodes": 3}, {"workers": 3}, {"nodes": 2}, {}]
# A little more than a job of two nodes and a volume makes, with four saves.
OPERATIONS = 180


def newest_step(lab):
    return max((checkpoint["step"] for checkpoint in lab.checkpoints()), default=0)


def last_saved(events):
    saved = [event["text"] for event in events if event["kind"] == "checkpoint"]
    return int(saved[-1].split()[5].rstrip(",")) if saved else 0


@pytest.mark.sample
@pytest.mark.parametrize("step", [20, STEPS_PER_EPOCH], ids=["mid-epoch", "at-an-epochs-edge"])
def test_a_killed_cluster_resumes_from_its_last_checkpoint(lab, step):
    lab.run("--exact", "--checkpoint-every", step, nodes=2, workers=2, hold="n0.0:33", **SETTINGS)
    lab.wait_checkpoint(step)
    lab.kill_everything()
    status = lab.status()
    assert (status["state"], status["coordinator"]["pid"]) == ("stopped", None)
    resumed = lab.run("--exact", workers=3, **SETTINGS)
    lab.finish(resumed, **SETTINGS)
    assert f"resuming from the checkpoint of step {step} " in resumed.err


@pytest.mark.parametrize("seed", range(4))
def test_kills_at_any_moment_leave_the_same_bits(lab, seed):
    chance = random.Random(seed)
    settings = {"epochs": 8, "dawdle_ms": 10}
    lab.slow_down()
    saved = 0
    for _ in range(6):
        lab.run(
            "--exact", "--checkpoint-every", 2, "--keep", 1, **chance.choice(LAYOUTS), **settings
        )
        seen = lab.wait_checkpoint(min(saved + chance.randint(1, 9), 8 * STEPS_PER_EPOCH))
        lab.kill_everything()
        saved = newest_step(lab)
        assert saved >= seen["checkpoint"]["step"]
    lab.drop_finals()
    lab.finish(lab.run("--exact", nodes=2, **settings), **settings)


def crash_at(lab, operation, flags, **layout):
    """Returns the newest step that was committed."""
    lab.paceline = TRIPWIRED
    run = lab.run(*flags, freeze_at=operation, **layout, **SETTINGS)
    frozen = lab.folder / "frozen"
    wait_for(lambda: frozen.exists() or run.popen.poll() == 0, f"operation {operation}")
    lab.kill_everything()
    lab.paceline = PACELINE
    frozen.unlink(missing_ok=True)
    (lab.folder / "operations").unlink(missing_ok=True)
    committed = last_saved(lab.events())
    assert newest_step(lab) == committed
    # A copy may be missing, which makes the command fail.
    verdict = lab.do("checkpoint", "verify", "--dir", lab.dir)
    assert (f"step {committed}: " if committed else "there is no checkpoint yet") in verdict
    assert "cannot be loaded" not in verdict
    return committed


@pytest.mark.parametrize("operation", range(1, OPERATIONS))
def test_a_crash_at_each_file_operation_and_again_in_the_recovery(lab, operation):
    flags = ["--exact", "--checkpoint-every", 13, "--keep", 1, "--checkpoint-dir", lab.folder / "v"]
    first = crash_at(lab, operation, flags, nodes=2)
    second = crash_at(lab, 1 + operation * 7 % 40, flags, nodes=3)
    assert second >= first
    lab.drop_finals()
    earlier = len(lab.events())
    resumed = lab.run(*flags, **SETTINGS)
    lab.finish(resumed, **SETTINGS)
    # Later saves may have been sealed already. They are committed before the first plan.
    recovered = last_saved(takewhile(lambda e: e["kind"] != "plan", lab.events()[earlier:]))
    found = re.search(r"resuming from the checkpoint of step (\d+) ", resumed.err)
    assert (int(found[1]) if found else 0) == max(second, recovered)
    lab.verify()


def test_the_sweep_covers_a_whole_job(lab):
    lab.paceline = TRIPWIRED
    flags = ["--checkpoint-every", 13, "--keep", 1, "--checkpoint-dir", lab.folder / "v"]
    lab.run(*flags, nodes=2, freeze_at=10**6, **SETTINGS).wait()
    assert OPERATIONS / 2 < (lab.folder / "operations").stat().st_size < OPERATIONS
