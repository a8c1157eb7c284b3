"""A job's folder on a read-only mount, and on a file system that other hosts share."""

import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from checks import LONG
from harness import COUNTER, PACELINE, ROOT, TRIPWIRED, pids_of, wait_for

AS_ROOT = os.geteuid() == 0
UNSHARE = ["unshare", "--mount", *([] if AS_ROOT else ["--map-root-user"])]
READ_ONLY = 'mount --bind "$0" "$0"; mount -o remount,bind,ro "$0"; exec "$@"'


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def read_with_every_command(lab):
    said = {}
    for command in (
        "status --json",
        "events --json",
        "report report.html",
        "checkpoint list --json",
        "checkpoint verify",
        "checkpoint export model.safetensors",
    ):
        answer = lab.ask(*command.split(), PACELINE_DIR=lab.dir)
        assert answer.returncode == 0, answer.stderr
        said[command] = answer.stdout
    return said, (lab.folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize("job", ["format-1", "format-1-async", "finished", "killed"])
def test_a_folder_is_read_whole_and_left_as_it_is_also_on_a_read_only_mount(lab, job):
    if job == "finished":
        lab.run(epochs=1).wait()
    elif job == "killed":
        lab.slow_down()
        lab.run("--checkpoint-every", 5, **LONG)
        lab.wait_checkpoint(10)
        lab.kill_everything()
        assert (lab.dir / "job.db-wal").stat().st_size > 0
    else:
        shutil.copytree(ROOT / "tests/fixtures" / job, lab.dir)
    before = contents(lab.dir)
    lab.near_coord = [*UNSHARE, "sh", "-ec", READ_ONLY, lab.dir]
    read_only = read_with_every_command(lab)
    lab.near_coord = []
    assert read_with_every_command(lab) == read_only
    assert contents(lab.dir) == before

    told = [(event["kind"], event["text"]) for event in lab.events()]
    steps = [checkpoint["step"] for checkpoint in lab.checkpoints()]
    with closing(sqlite3.connect(lab.dir / "job.db")) as database:
        assert told == database.execute("SELECT kind, text FROM events ORDER BY id").fetchall()
        record = json.loads(database.execute("SELECT record FROM job").fetchone()[0])
    assert steps == [checkpoint["id"]["state"]["step"] for checkpoint in record["checkpoints"]]


def test_a_job_on_a_shared_file_system_is_watched_from_another_host(lab):
    """Like NFS, a ramfs is not known to be a local disk."""
    shared = lab.folder / "shared"
    shared.mkdir()
    lab.dir = shared / "job"
    lab.slow_down()
    mount = 'mount -t ramfs none "$0"; ip link set lo up; exec "$@"'
    flags = ["--dir", lab.dir, "--exact", "--workers-per-node", 2, "--checkpoint-every", 5]
    words = [PACELINE, "run", *flags, "--", COUNTER]
    path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
    run = lab.start(*UNSHARE, "--net", "sh", "-ec", mount, shared, *words, PATH=path, **LONG)
    wait_for(lambda: "training for" in run.err, "the job start")
    user = [] if AS_ROOT else ["--user", "--preserve-credentials"]
    enter = ["nsenter", "--target", run.pid, *user, "--mount"]
    lab.near_coord = [*enter, "--net"]
    elsewhere = [*enter, "unshare", "--net", PACELINE]
    status = lab.start(*elsewhere, "status", "--json", "--dir", lab.dir)
    follower = lab.start(*elsewhere, "events", "--follow", "--dir", lab.dir)
    wait_for(lambda: "training for" in follower.out, "the first events")

    lab.kill(follower.pid, signal.SIGSTOP)
    lab.kill(pids_of(lab.wait_training(2))["n0.1"])
    lab.wait_event("fault")
    lab.kill(lab.wait_training(2)["coordinator"]["pid"])
    lab.wait_checkpoint(lab.wait_steps(5)["step"])
    lab.kill(follower.pid, signal.SIGCONT)
    assert json.loads(status.wait().out)["total_steps"] == lab.status()["total_steps"]

    seen = Path(f"/proc/{run.pid}/root{lab.dir}")
    assert not (seen / "job.db-shm").exists(), "no host may share SQLite's memory"
    query = "import sqlite3, sys; sqlite3.connect(sys.argv[1], 0).execute('SELECT * FROM job')"
    other = lab.start(*enter, sys.executable, "-c", query, lab.dir / "job.db")
    assert "database is locked" in other.wait(1).err
    lab.speed_up()
    run.wait()
    assert "n0.1 was killed" in follower.wait().out
    assert "finished all" in follower.out


def test_a_file_system_that_cannot_sync_a_folder_takes_checkpoints_and_exports(lab):
    lab.paceline = TRIPWIRED
    lab.run("--checkpoint-dir", lab.folder / "volume", epochs=1, no_folder_sync=1).wait()
    assert "step 26: sound" in lab.verify()
    out = lab.folder / "model.safetensors"
    lab.start(TRIPWIRED, "checkpoint", "export", "--dir", lab.dir, out, no_folder_sync=1).wait()
    assert out.stat().st_size > 0
