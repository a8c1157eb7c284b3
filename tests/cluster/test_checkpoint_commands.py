"""`paceline checkpoint save`, `list`, `verify` and `export`."""

import os
import shutil

import numpy as np
import pytest
from checks import LONG, files_of, flip_byte
from harness import GROWING
from reader import read_checkpoint
from safetensors import safe_open
from safetensors.numpy import load_file

MODEL = ["average", "ballast", "maximum", "table", "tied", "weights"]


def export(lab, *flags, expected=0):
    out = lab.folder / "out put.safetensors"
    out.unlink(missing_ok=True)
    answer = lab.ask("checkpoint", "export", *flags, out)
    assert answer.returncode == expected, answer.stderr
    assert list(lab.folder.glob("out put*")) == ([out] if expected == 0 else [])
    return load_file(out) if expected == 0 else answer.stderr


def assert_is_model_of(tensors, folder, step):
    saved = read_checkpoint(folder, step)[1]
    assert sorted(tensors) == MODEL
    assert (tensors["table"].shape, tensors["average"].shape) == ((50, 3), ())
    for name, values in tensors.items():
        wanted = saved.get(f"model/{name.replace('tied', 'weights')}", [])
        np.testing.assert_array_equal(values.ravel(), wanted)


@pytest.mark.sample
def test_export_joins_the_shares_and_spells_out_tied_weights(lab):
    volume = lab.folder / "volume"
    flags = ["--checkpoint-every", 20, "--checkpoint-dir", volume]
    lab.run(*flags, nodes=3, epochs=1, ballast=1_000_000).wait()
    assert_is_model_of(export(lab, "--dir", lab.dir), lab.dir, 26)
    assert_is_model_of(export(lab, "--dir", volume, "--step", 20), lab.dir, 20)
    assert list(export(lab, "--checkpoint-dir", volume, "--state", "optimizer")) == ["momentum"]
    assert "one of: model, optimizer, counts, steps" in export(
        lab, "--dir", volume, "--state", "x", expected=1
    )
    assert "no checkpoint of step 7" in export(lab, "--dir", volume, "--step", 7, expected=1)
    assert "cannot write" in lab.ask("checkpoint", "export", "--dir", volume, "no/such").stderr

    first, *others = files_of(lab.folder, 26, "share-00001-*")
    for path in others:
        flip_byte(path)
    assert sorted(export(lab, "--dir", lab.dir)) == MODEL
    flip_byte(first)
    assert "no sound copy of share 1" in export(lab, "--dir", lab.dir, expected=1)


def test_a_state_without_a_model_is_exported_whole(lab):
    lab.run(program=[GROWING], steps=3).wait()
    assert sorted(export(lab, "--dir", lab.dir)) == ["moments.0", "weights"]
    with safe_open(lab.folder / "out put.safetensors", "np") as file:
        assert file.metadata() == {
            "format": "pt",
            "paceline_step": "3",
            "best": "inf",
            "phase": "gröwn",
        }


@pytest.mark.sample
def test_a_running_job_is_saved_verified_and_repaired(lab):
    lab.slow_down()
    run = lab.run("--exact", nodes=2, **LONG)
    step = lab.wait_training(2, step=3)["step"]
    assert lab.checkpoints() == []
    answer = lab.ask("checkpoint", "save", "--dir", lab.dir)
    (saved,) = lab.checkpoints()
    assert answer.stdout == f"the checkpoint of step {saved['step']} is saved\n"
    assert step <= saved["step"]
    lab.verify()
    flip_byte(lab.dir / saved["files"][2])
    assert f"{saved['files'][2]} is damaged" in lab.verify(1)
    lab.wait_event("checkpoint_repaired")
    lab.verify()
    lab.stop(run, **LONG)
    assert "n0, n1" in lab.do("checkpoint", "list", "--dir", lab.dir)
    assert "no job is running" in lab.ask("checkpoint", "save", "--dir", lab.dir).stderr


def test_the_commands_need_no_shared_file_system(lab):
    lab.slow_down()
    coord = lab.coord("--min-nodes", 2)
    nodes = [lab.node(coord.address, name, ballast=1_000_000, **LONG) for name in "ab"]
    lab.wait_training(2)
    # The client's mount namespace hides the nodes' folders.
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    hide = 'mount -t tmpfs none a; mount -t tmpfs none b; exec "$@"'
    lab.near_coord = [*unshare, "sh", "-ec", hide, "sh"]
    lab.do("checkpoint", "save", "--coord", coord.address)
    (saved,) = lab.checkpoints()
    assert "sound, in 6 files" in lab.verify()
    assert_is_model_of(export(lab, "--coord", coord.address), lab.folder, saved["step"])
    lab.near_coord = []
    lab.do("stop", "--dir", lab.dir)
    for process in (*nodes, coord):
        process.wait()
    assert "the folder of a is not here" in lab.verify()
    shutil.rmtree(lab.dir / "nodes/coordinator-copy")
    lab.verify(1)
    lab.do("checkpoint", "verify", "--dir", lab.folder / "a")
    assert sorted(export(lab, "--dir", lab.folder / "a")) == MODEL


def test_an_export_outlasts_pruning(lab):
    lab.slow_down()
    lab.run(
        "--checkpoint-every", 1, "--keep", 1, nodes=2, workers=2, dawdle_ms=10, epochs=64, batch=8
    )
    lab.wait_checkpoint(1)
    for _ in range(10):
        assert sorted(export(lab, "--dir", lab.dir)) == MODEL


def test_folders_without_checkpoints_are_named(lab):
    for command in (["list"], ["verify"], ["save"], ["export", "out"]):
        answer = lab.ask("checkpoint", *command, "--dir", "nowhere")
        assert answer.returncode == 1
        assert "no job" in answer.stderr
    lab.run(program=[shutil.which("true")]).wait()
    assert (lab.checkpoints(), lab.verify()) == ([], "there is no checkpoint yet\n")
