"""Files that are lost or damaged, and the copies that stand in for them."""

import shutil
import signal
from pathlib import Path

import pytest
from checks import LONG, files_of, flip_byte, saved_steps, truncate
from harness import nodes_of, wait_for
from reader import read_checkpoint

SHARE = "share-00001-of-00002.safetensors"
DAMAGE = [
    (SHARE, flip_byte),
    (SHARE, truncate),
    ("manifest.json", flip_byte),
    ("manifest.json", truncate),
]


def train(lab, *flags, nodes=2):
    """Leaves the checkpoints of steps 30 and 52."""
    lab.run("--exact", "--checkpoint-every", 30, *flags, nodes=nodes, epochs=2).wait()
    lab.drop_finals()


def resume(lab, step, *flags, **layout):
    run = lab.run("--exact", *flags, epochs=3, **layout)
    lab.finish(run, epochs=3)
    assert f"resuming from the checkpoint of step {step} " in run.err
    return run.err


def remove_database(lab):
    for path in lab.dir.glob("job.db*"):
        path.unlink()


def test_each_share_is_on_two_nodes_and_the_volume(lab):
    volume = lab.folder / "volume"
    lab.run(
        "--checkpoint-every",
        10,
        "--keep",
        2,
        "--checkpoint-dir",
        volume,
        "--servers",
        1,
        nodes=2,
        workers=2,
        ballast=1_000_000,
        epochs=1,
    ).wait()
    assert saved_steps(lab.dir) == saved_steps(volume) == [20, 26]
    for listed in lab.checkpoints():
        assert (listed["shares"], listed["copies"], len(listed["files"])) == (4, 3, 12)
        assert sorted(map(Path, listed["files"])) == files_of(lab.folder, listed["step"], "share-*")
    assert read_checkpoint(volume, 26)[0] == read_checkpoint(lab.dir, 26)[0]


@pytest.mark.parametrize("nodes", [3, 1])
def test_a_deleted_node_folder_is_made_up_for(lab, nodes):
    train(lab, nodes=3)
    shutil.rmtree(lab.dir / "nodes/n1")
    assert "the folder of n1 is missing" in lab.verify(1)
    said = resume(lab, 52, nodes=nodes)
    assert "the checkpoint of step 52 has lost 2 copies of shares, with n1" in said
    lab.verify()
    assert nodes == 1 or {checkpoint["copies"] for checkpoint in lab.checkpoints()} == {2}


def test_files_that_are_deleted_while_the_job_runs_come_back(lab):
    run = lab.run("--exact", "--checkpoint-every", 20, nodes=2, hold="n0.0:25")
    lab.wait_checkpoint(20)
    shutil.rmtree(lab.dir / "nodes/n1")
    assert (
        lab.wait_event("checkpoint_repaired")["text"]
        == "the checkpoint of step 20 has been repaired"
    )
    assert "is missing" in lab.events("checkpoint_problem")[0]["text"]
    assert len(files_of(lab.dir, 20, "*")) == 6
    lab.release()
    lab.finish(run)


@pytest.mark.sample
@pytest.mark.parametrize(("name", "harm"), DAMAGE)
def test_one_damaged_copy_is_named_and_repaired(lab, name, harm):
    train(lab)
    harmed = [files_of(lab.dir, 52, name)[0], files_of(lab.dir, 30, name)[1]]
    before = [path.read_bytes() for path in harmed]
    for path in harmed:
        harm(path)
    found = lab.verify(1)
    assert found.count(" is damaged") == 2
    said = resume(lab, 52, nodes=2 if harm is flip_byte else 1)
    assert all(f"{path} is damaged" in text for path in harmed for text in (found, said))
    assert [path.read_bytes() for path in harmed] == before
    lab.verify()


@pytest.mark.parametrize(("name", "harm"), DAMAGE)
def test_damage_in_all_copies_goes_back_one_checkpoint_and_never_to_nothing(lab, name, harm):
    train(lab)
    for path in files_of(lab.dir, 52, name):
        harm(path)
    assert "step 52: cannot be loaded" in lab.verify(1)
    damaged = shutil.copytree(lab.dir, lab.folder / "damaged")
    assert "the checkpoint of step 52 is damaged" in resume(lab, 30, nodes=2)

    lab.dir = damaged
    for path in files_of(lab.dir, 30, name):
        harm(path)
    assert "every checkpoint is damaged" in lab.run(nodes=2, epochs=3).wait(1).err
    remove_database(lab)
    for _ in range(2):
        assert "is damaged" in lab.run(nodes=2, epochs=3).wait(1).err
    assert saved_steps(lab.dir) == [30, 52]


def test_a_damaged_copy_waits_for_the_node_with_the_other(lab):
    coord = lab.coord("--exact", "--checkpoint-every", 30, "--min-nodes", 2)
    for process in [lab.node(coord.address, name, epochs=2) for name in "ab"] + [coord]:
        process.wait()
    lab.drop_finals()
    flip_byte(files_of(lab.folder / "a", 52, SHARE)[0])
    shutil.rmtree(lab.dir / "nodes/coordinator-copy")
    coord = lab.coord("--exact")
    first = lab.node(coord.address, "a", epochs=3)
    wanted = "waiting for share 1 of 2 of the checkpoint of step 52, last seen with b;"
    lab.wait_status(lambda s: wanted in (s["reason"] or ""), "the reason")
    lab.finish(coord, first, lab.node(coord.address, "b", workers=0), epochs=3)
    assert "resuming from the checkpoint of step 52 " in coord.err


def test_an_absent_share_is_waited_for_until_the_operator_goes_back(lab):
    train(lab)
    for path in files_of(lab.dir, 52, SHARE):
        path.unlink()
    assert lab.verify(1).count(f"{SHARE} is missing") == 2
    run = lab.run(nodes=2, epochs=3)
    status = lab.wait_status(lambda s: "--resume-from 30" in (s["reason"] or ""), "the reason")
    assert status["state"] == "waiting"
    assert "share 1 of 2 of the checkpoint of step 52" in status["reason"]
    run.press_ctrl_c()
    run.wait()
    resume(lab, 30, "--resume-from", 30)


@pytest.mark.parametrize("name", ["share-00000-of-00001.safetensors", "manifest.json"])
def test_a_file_that_cannot_be_read_is_not_taken_for_damaged(lab, name):
    train(lab, nodes=1)
    (path,) = files_of(lab.dir, 52, name)
    hidden = path.rename(lab.folder / "hidden")
    path.symlink_to(path)
    run = lab.run("--exact", epochs=3)
    wait_for(lambda: "Too many levels of symbolic links" in run.err, "the problem")
    lab.wait_status(lambda s: "step 52" in (s["reason"] or ""), "the job wait for it")
    hidden.replace(path)
    lab.finish(run, epochs=3)
    assert "resuming from the checkpoint of step 52 " in run.err


def test_a_new_database_adopts_the_complete_checkpoints(lab):
    train(lab)
    remove_database(lab)
    assert [checkpoint["step"] for checkpoint in lab.checkpoints()] == [30, 52]
    assert "the seed is 2, but the job's is 1" in lab.run(seed=2).wait(1).err
    partial = shutil.copytree(lab.dir, lab.folder / "partial")
    assert "adopted the 2 complete checkpoints" in resume(lab, 52, "--keep", 2, nodes=3)
    assert saved_steps(lab.dir) == [52, 78]
    remove_database(lab)
    resume(lab, 78)

    lab.dir = partial
    for path in files_of(lab.dir, 52, SHARE):
        path.unlink()
    assert "the checkpoint of step 52 is incomplete" in resume(lab, 30)


def test_a_database_that_is_lost_within_a_run(lab):
    run = lab.run("--exact", "--checkpoint-every", 20, nodes=2, hold="n0.0:45")
    coordinator = lab.wait_checkpoint(40)["coordinator"]["pid"]
    lab.wait_held("n0.0")
    lab.kill(coordinator, signal.SIGSTOP)
    remove_database(lab)
    lab.kill(coordinator)
    wait_for(lambda: "going on with the job that the nodes are running" in run.err, "the recovery")
    lab.release()
    lab.finish(run)
    assert "resuming from" not in run.err


def test_an_old_database_gives_way_to_newer_checkpoints(lab):
    lab.run(epochs=1).wait()
    old = shutil.copytree(lab.dir, lab.folder / "old")
    lab.run("--keep", 1, epochs=2).wait()
    remove_database(lab)
    for path in old.glob("job.db*"):
        shutil.copy(path, lab.dir)
    assert "resuming from the checkpoint of step 52 " in lab.run(epochs=3).wait().err
    assert saved_steps(lab.dir) == [52, 78]


@pytest.mark.parametrize("lost", ["manifest.json", "share-*"])
def test_what_is_left_of_checkpoints_is_no_fresh_start(lab, lost):
    lab.run(epochs=1).wait()
    remove_database(lab)
    files_of(lab.dir, 26, lost)[0].unlink()
    assert "lacks its manifest or its shares" in lab.run().wait(1).err
    assert "lacks its manifest" in lab.ask("checkpoint", "verify", "--dir", lab.dir).stderr


def test_copies_of_a_job_name_their_checkpoints_apart(lab, other_lab):
    lab.run(epochs=1).wait()
    shutil.copytree(lab.dir, other_lab.dir)
    for one in (lab, other_lab):
        one.run("--keep", 1, epochs=2).wait()
    names = [{path.name for path in one.dir.rglob("step-*")} for one in (lab, other_lab)]
    assert len(names[0]) == 1
    assert names[0] != names[1]


@pytest.mark.sample
def test_the_volume_alone_is_enough(lab):
    volume = lab.folder / "a volüme"
    train(lab, "--checkpoint-dir", volume, nodes=3)
    shutil.rmtree(lab.dir)
    moved = volume.rename(lab.folder / "moved")
    lab.do("checkpoint", "verify", "--checkpoint-dir", moved)
    assert "give the folder above" in lab.run("--checkpoint-dir", moved / "checkpoints").wait(2).err
    assert "give it as --checkpoint-dir" in lab.run("--dir", moved).wait(2).err
    resume(lab, 52, "--checkpoint-dir", moved, "--keep", 2, nodes=2, workers=2)
    assert saved_steps(moved) == saved_steps(lab.dir) == [52, 78]
    assert "that copy falls behind" in resume(lab, 78, "--keep", 1)
    assert saved_steps(lab.dir) == [78]


def test_two_jobs_in_one_volume_are_not_mixed(lab, other_lab):
    volume = lab.folder / "volume"
    train(lab, "--checkpoint-dir", volume)
    other_lab.run(epochs=1, seed=2).wait()
    said = other_lab.run("--checkpoint-dir", volume, "--keep", 1, epochs=3, seed=2).wait().err
    assert "it is not used, and never removed" in said
    assert saved_steps(volume) == [30, 52, 78]
    shutil.rmtree(lab.dir)
    assert "of different jobs" in lab.run("--checkpoint-dir", volume).wait(1).err


def test_nodes_that_drain_hand_their_shares_on(lab):
    lab.slow_down()
    coord = lab.coord("--exact", "--min-nodes", 4)
    nodes = [lab.node(coord.address, name, **LONG) for name in "abcd"]
    status = lab.wait_training(4)
    lab.do("checkpoint", "save", "--dir", lab.dir)
    for name in "abc":
        lab.kill(nodes_of(status)[name]["pid"], signal.SIGTERM)
    for node in nodes[:3]:
        node.wait()
    lab.kill_everything()
    # If d was a step behind, the others saved again before they left.
    step = max(checkpoint["step"] for checkpoint in lab.checkpoints())
    coord = lab.coord("--exact")
    last = lab.node(coord.address, "d", **LONG)
    lab.wait_training(1, step=step + 2)
    lab.stop(coord, last, **LONG)
    assert f"resuming from the checkpoint of step {step} " in coord.err
