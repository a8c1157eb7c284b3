"""Frozen tensors are stored once, and sent only to a worker that lacks them."""

import json
import re
import shutil

import pytest
from checks import flip_byte
from jobs import program

TUNER = program("tuner")
FROZEN_MIB, TRAINED_MIB = 8, 1.51


def plain_summary(steps, thaw=10**9):
    import torch
    import tuner

    model = tuner.Tuned()
    optimizer = torch.optim.AdamW(model.parameters(), 0.001)
    for step in range(steps):
        model.base.requires_grad_(step >= thaw)
        optimizer.zero_grad()
        model(torch.arange(16) + step % 4 * 16).backward()
        optimizer.step()
    return pytest.approx(tuner.summary(model.state_dict()), rel=1e-5)


def mib_of(paths):
    return sum(path.stat().st_size for path in paths) / 2**20


def copies_sent(err, worker):
    return list(map(float, re.findall(rf"{worker} loads .* step .* copy of (\S+) MiB", err)))


def run_until_back(lab, *flags, **settings):
    lab.slow_down()
    run = lab.run(*flags, nodes=2, program=TUNER, kill="n1.0:6", **settings)
    lab.wait_event("worker_joined")
    lab.wait_steps(2)
    lab.do("stop", "--dir", lab.dir)
    lab.speed_up()
    return run.wait().err


def test_checkpoints_and_joins_leave_them_out_and_the_folder_stands_by_itself(lab, other_lab):
    import tuner
    from safetensors.torch import load_file

    err = run_until_back(lab, "--checkpoint-every", 3)
    # At the start, Adam has no moments yet, and so small a copy is not logged.
    (sent,) = copies_sent(err, "n1.0")
    assert TRAINED_MIB <= sent <= 1.1 * TRAINED_MIB
    assert "other frozen tensors" not in err
    steps = lab.status()["step"]
    for folder in lab.dir.glob("nodes/*/checkpoints"):
        assert mib_of(folder.glob("frozen-*")) == pytest.approx(FROZEN_MIB, abs=0.01)
        assert mib_of(folder.glob(f"step-{steps:09}-*/*")) <= 1.1 * TRAINED_MIB
    assert [each["summary"] for each in lab.take_finals().values()] == [plain_summary(steps)] * 2

    # The script now makes another table, and the one of the checkpoint counts.
    shutil.copytree(lab.dir, other_lab.dir)
    shutil.rmtree(lab.dir)
    frozen = sorted(other_lab.dir.glob("nodes/*/checkpoints/frozen-*"))
    flip_byte(frozen[0])
    assert "frozen-" in other_lab.verify(1)
    err = other_lab.run(nodes=2, program=TUNER, steps=steps + 2, other_base="*:0").wait().err
    assert "n1.0 has made other frozen tensors" in err
    summary = other_lab.take_finals()["n1.0"]["summary"]
    assert summary == plain_summary(steps + 2)
    other_lab.do(
        "checkpoint", "export", "--dir", other_lab.dir, path := lab.folder / "m.safetensors"
    )
    assert tuner.summary(load_file(path)) == summary


def test_damage_to_their_file_is_mended_by_the_next_save(lab):
    lab.slow_down()
    run = lab.run(program=TUNER)
    lab.wait_training(1, step=2)
    lab.do("checkpoint", "save", "--dir", lab.dir)
    (frozen,) = lab.dir.glob("nodes/*/checkpoints/frozen-*")
    before = frozen.read_bytes()
    flip_byte(frozen)
    lab.wait_steps(2)
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    assert frozen.read_bytes() == before
    assert lab.checkpoints()[-1]["step"] == lab.status()["step"]
    lab.verify()


def test_a_joiner_whose_own_differ_is_sent_them(lab):
    (lab.folder / "other_base-n1.0").touch()
    lab.slow_down()
    run = lab.run(nodes=2, program=TUNER, other_base="n1.0:0")
    pid = lab.wait_training(2, step=3)["nodes"][1]["workers"][0]["pid"]
    (lab.folder / "other_base-n1.0").unlink()
    lab.kill(pid)
    lab.wait_event("worker_joined")
    lab.wait_steps(2)
    lab.do("stop", "--dir", lab.dir)
    assert copies_sent(run.wait().err, "n1.0")[-1] > FROZEN_MIB
    summaries = [each["summary"] for each in lab.take_finals().values()]
    assert summaries == [plain_summary(lab.status()["step"])] * 2


def test_a_weight_that_the_optimizer_has_can_be_unfrozen_later(lab):
    run_until_back(lab, "--checkpoint-every", 2, "--keep", 1000, optimizes_all=1, thaw=5)
    summaries = [each["summary"] for each in lab.take_finals().values()]
    assert summaries == [plain_summary(lab.status()["step"], thaw=5)] * 2
    versions = {
        each["step"]: json.loads((lab.dir / each["manifests"][0]).read_text())["version"]
        for each in lab.checkpoints()
    }
    assert (versions[min(versions)], versions[max(versions)]) == (2, 1)
    assert not lab.events("replica_drift")
