"""Disks, checkpoint services and workers that fail during a save. Training goes on."""

import signal
from pathlib import Path

import pytest
from checks import LONG, saved_steps
from harness import GROWING, TRIPWIRED, nodes_of, on_a_disk_of_its_own, pids_of, wait_for

FLAGS = ["--exact", "--checkpoint-every", 10]


def fill(folder, pid):
    filler = Path(f"/proc/{pid}/root{folder}/filler")
    with pytest.raises(OSError, match="No space"), filler.open("ab") as file:
        file.write(bytes(32 << 20))
    return filler


def wait_problem(lab, words):
    status = lab.wait_status(lambda s: words in (s["checkpoint_problem"] or ""), "the problem")
    assert status["state"] == "running"
    assert words in status["reason"]
    lab.wait_steps(12)


@pytest.mark.sample
def test_a_full_disk_keeps_what_is_committed_and_is_used_again(lab):
    folder = lab.folder / "a/checkpoints"
    lab.slow_down()
    coord = lab.coord(*FLAGS, "--keep", 1)
    node = lab.node(coord.address, "a", on=on_a_disk_of_its_own(folder, "size=16m"), **LONG)
    lab.wait_checkpoint(10)
    # Pruning makes room again, until no save gets through.
    wait_for(lambda: fill(folder, node.pid) and lab.status()["checkpoint_problem"], "the problem")
    wait_for(lambda: any("No space left" in event["text"] for event in lab.events()), "the event")
    lab.wait_steps(12)
    assert "sound" in lab.verify()
    fill(folder, node.pid).unlink()
    wait_for(lambda: "a: the checkpoint service works again" in coord.err, "the disk be used")
    lab.wait_checkpoint(lab.status()["step"])
    lab.stop(coord, node, **LONG)


def test_a_node_with_a_read_only_folder_saves_through_the_others(lab):
    lab.slow_down()
    coord = lab.coord(*FLAGS, "--min-nodes", 3)
    read_only = on_a_disk_of_its_own(lab.folder / "b/checkpoints", "ro")
    nodes = [lab.node(coord.address, n, on=read_only if n == "b" else (), **LONG) for n in "abc"]
    wait_problem(lab, "Read-only file system")
    lab.wait_checkpoint(20)
    # The third is the coordinator's.
    assert {checkpoint["copies"] for checkpoint in lab.checkpoints()} == {3}
    lab.stop(coord, *nodes, **LONG)


@pytest.mark.parametrize("what", ["safetensors", "manifest"])
def test_nothing_is_committed_on_a_failed_fsync(lab, what):
    lab.paceline = TRIPWIRED
    lab.slow_down()
    run = lab.run(*FLAGS, nodes=2, **LONG)
    lab.wait_checkpoint(10)
    (lab.folder / "eio").write_text(what)
    lab.wait_status(lambda s: s["checkpoint_problem"] and not s["saving"], "both disks fail")
    wait_problem(lab, "Input/output error")
    last = lab.status()["checkpoint"]
    if what == "manifest":
        answer = lab.ask("checkpoint", "save", "--dir", lab.dir)
        assert answer.returncode == 1
        assert "Input/output error" in answer.stderr
    lab.wait_steps(25)
    assert lab.status()["checkpoint"] == last
    (lab.folder / "eio").unlink()
    lab.stop(run, **LONG)
    lab.verify()


def test_a_broken_volume_keeps_its_last_checkpoint_and_holds_nothing_up(lab):
    volume = lab.folder / "volume"
    lab.paceline = TRIPWIRED
    run = lab.run(*FLAGS, "--keep", 1, "--checkpoint-dir", volume, hold="*:15")
    lab.wait_checkpoint(10)
    (lab.folder / "eio").write_text("/volume/")
    lab.release()
    assert "step 104 is saved in the nodes' folders, but not in the" in run.wait(1).err
    assert lab.events("checkpoint")[-1]["text"].endswith("but not in the --checkpoint-dir")
    assert lab.do("checkpoint", "verify", "--dir", volume) == "step 10: sound, in 1 file\n"


def test_a_full_disk_under_the_database_is_shown(lab):
    lab.slow_down()
    lab.near_coord = on_a_disk_of_its_own(lab.dir, "size=16m")
    coord = lab.coord(*FLAGS)
    lab.near_coord = []
    lab.dir = Path(f"/proc/{coord.pid}/root{lab.dir}")
    node = lab.node(coord.address, "a", **LONG)
    lab.wait_checkpoint(10)
    filler = fill(lab.folder / "job", coord.pid)
    wait_problem(lab, "disk is full")
    filler.unlink()
    lab.wait_checkpoint(lab.status()["step"])
    lab.do("stop", "--coord", coord.address)
    coord.wait()
    node.wait()


def test_the_last_save_is_tried_until_the_disk_works(lab):
    blocker = lab.dir / "nodes/n0/checkpoints"
    blocker.parent.mkdir(parents=True)
    blocker.touch()
    run = lab.run(epochs=1)
    status = lab.wait_status(lambda s: "saving the state" in (s["reason"] or ""), "the wait")
    assert "is a file, not a folder" in status["reason"]
    blocker.unlink()
    run.wait()
    assert saved_steps(lab.dir) == [26]


def test_slow_disks_skip_saves_and_still_complete_some(lab):
    lab.paceline = TRIPWIRED
    lab.slow_down()
    lab.run("--checkpoint-every", 1, nodes=2, slow_disk_ms=100, program=[GROWING])
    slowed = lab.wait_event("checkpoint_problem")
    assert "cannot keep up" in slowed["text"]

    lab.wait_checkpoint(lab.wait_checkpoint(1)["checkpoint"]["step"] + 2)


def test_a_frozen_service_is_replaced_and_its_save_completed(lab):
    run = lab.run("--exact", hold="*:100")
    lab.wait_held("n0.0")
    frozen = nodes_of(lab.status())["n0"]["checkpoint_pid"]
    lab.kill(frozen, signal.SIGSTOP)
    lab.release()
    lab.finish(run)
    assert "n0: the checkpoint service has hung for 10 seconds, and is replaced" in run.err
    assert saved_steps(lab.dir) == [104]


def test_a_disk_that_hangs_for_good_holds_up_no_checkpoint(lab):
    lab.paceline = TRIPWIRED
    (lab.folder / "hang").write_text("/n1/")
    run = lab.run("--exact", nodes=2, epochs=1)
    lab.wait_status(lambda s: s["state"] == "finished", "the end")
    (lab.folder / "hang").unlink()
    lab.finish(run, epochs=1)
    assert "n1: the checkpoint service has hung" in run.err
    assert lab.events("checkpoint")[0]["text"].endswith("only one copy of some shares on the nodes")


@pytest.mark.parametrize("fate", ["dies", "stalls", "exits"])
def test_a_save_that_loses_a_worker_is_made_up_for(lab, fate):
    # The worker is held after step 19, when it has been asked for its share and has not copied it.
    flags = ["--exact", "--checkpoint-every", 20, "--keep", 9]
    patience = ["--patience", 0.5] if fate == "stalls" else []
    run = lab.run(
        *flags,
        *patience,
        nodes=2,
        evaluate="n1.0:19",
        exit_after_step=f"n1.0:{19 if fate == 'exits' else 999}",
        hold="n0.0:30",
    )
    lab.wait_held("n1.0")
    if fate == "dies":
        lab.kill(pids_of(lab.wait_status(lambda s: s["step"] == 20, "step 20"))["n1.0"])
    if fate == "exits":
        lab.release()
    lab.wait_event("checkpoint")
    assert lab.checkpoints()[0]["step"] == 20
    lab.release()
    lab.finish(run)
    lab.verify()


def test_shares_outlive_the_workers_that_copied_them(lab):
    lab.paceline = TRIPWIRED
    run = lab.run(
        "--exact", "--checkpoint-every", 20, nodes=2, slow_disk_ms=300, exit="*:20"
    ).wait()
    assert "resume from step 20" in run.err
    assert not lab.events("state_lost")
