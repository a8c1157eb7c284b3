"""Faults at random, for a moment and for a long time."""

import contextlib
import statistics
import time
from pathlib import Path

import pytest
from checks import FOUR
from harness import pids_of, wait_for

SOAK = {"epochs": 64, "samples": 2001, "batch": 8}


def faults_of(run):
    return run.err.count("paceline: chaos: ")


def usage_of(lab):
    """For each kind of process, the most resident KiB, shared buffers and other descriptors."""
    usage = {}
    for pid in lab.live_pids():
        with contextlib.suppress(OSError, IndexError):
            folder = Path(f"/proc/{pid}")
            kind = (folder / "cmdline").read_text().split("\0")[1] or "worker"
            resident = 4 * int((folder / "statm").read_text().split()[1])
            targets = [str(each.readlink()) for each in (folder / "fd").iterdir()]
            buffers = sum("memfd:" in each for each in targets)
            now = resident, buffers, len(targets) - buffers
            usage[kind] = tuple(map(max, usage.get(kind, now), now))
    return usage


def assert_flat(samples, has_followers=False):
    """The last third of the samples against the first.

    A node keeps a buffer for each result that a follower has yet to apply. Where followers come at
    random, that number follows the machine's load, and must only come back down.
    """
    third = len(samples) // 3
    for kind in ("run", "coord", "node", "internal-checkpoint-service", "worker"):
        for column, (unit, slack) in enumerate([("KiB", 2048), ("buffers", 4), ("descriptors", 4)]):
            early, late = (
                [sample[kind][column] for sample in part if kind in sample]
                for part in (samples[:third], samples[-third:])
            )
            first = statistics.median(early)
            last = min(late) if has_followers and unit == "buffers" else statistics.median(late)
            print(f"{kind}: {first:.0f} {unit}, then {last:.0f}")
            assert last <= 1.25 * first + slack


def finish(lab, run, **settings):
    """A last fault may hit what follows the loop, so a calm run reads the final checkpoint."""
    lab.speed_up()
    assert run.popen.wait(900) == 0
    wait_for(lambda: not lab.live_pids(), "everything end")
    lab.drop_finals()
    assert lab.finish(lab.run("--exact", **settings), **settings)["n0.0"]["computed"] == 0


@pytest.mark.sample
def test_chaos_leaves_the_same_bits(lab):
    settings = {"epochs": 24}
    lab.slow_down()
    flags = ["--exact", "--chaos", 1.5, "--checkpoint-every", 50]
    run = lab.run(*flags, nodes=2, workers=2, PACELINE_PATIENCE="", **settings)
    wait_for(
        lambda: "chaos: killed" in run.err and "chaos: froze" in run.err and faults_of(run) >= 6,
        "faults",
    )
    finish(lab, run, **settings)


@pytest.mark.full
def test_ten_minutes_of_chaos(lab):
    lab.slow_down()
    flags = ["--exact", "--chaos", 2, "--checkpoint-every", 200]
    run = lab.run(*flags, nodes=2, workers=2, PACELINE_PATIENCE="", **SOAK)
    samples = []
    until = time.monotonic() + 600
    while time.monotonic() < until or faults_of(run) < 200:
        assert run.popen.poll() is None, run.err
        samples.append(usage_of(lab))
        time.sleep(1)
    print(f"{faults_of(run)} faults")
    assert_flat(samples, has_followers=True)
    finish(lab, run, **SOAK)


@pytest.mark.full
def test_processes_that_outlive_many_faults_do_not_grow(lab):
    lab.slow_down()
    settings = {"epochs": 24, "batch": 8, "dawdle_ms": 100}
    run = lab.run("--exact", "--checkpoint-every", 20, nodes=2, workers=2, **settings)
    samples = []
    for kill in range(1, 151):
        lab.kill(pids_of(lab.wait_training(4))[FOUR[1 + kill % 3]])
        lab.wait_event("worker_joined", count=kill)
        lab.wait_steps(2)
        samples.append(usage_of(lab))
    assert_flat(samples)
    lab.speed_up()
    run.popen.wait(900)
    lab.finish(run, workers=FOUR, **settings)
