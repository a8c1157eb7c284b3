"""Machines that go with their disks: nodes, the coordinator, or all of them."""

import re
import shutil
import signal

import pytest
from checks import saved_steps
from harness import DEADLINE, nodes_of, pids_of, wait_for
from reader import read_checkpoint
from safetensors.numpy import load_file
from served import SERVED, assert_nothing_was_taken_back, assert_weights

# Slowed, it outlasts the coordinator's longest wait.
ENDLESS = {"epochs": 64}
TAKEN_UP = "going on with the job that the nodes are running"


class Fleet:
    """A slowed job with `coord` and `node`. In async mode it cannot end before finish()."""

    def __init__(self, lab, names, mode="sync", **settings):
        self.lab, self.nodes, self.is_async = lab, {}, mode == "async"
        self.flags = ["--mode", "async"] if self.is_async else ["--exact"]
        self.settings = ENDLESS | settings
        if self.is_async:
            self.settings = {"program": [SERVED], "epochs": 30, "hold": "*:880", "dawdle_ms": 200}
        lab.slow_down()
        self.coord = lab.coord(*self.flags, "--min-nodes", len(names))
        self.add(*names)
        lab.wait_training(len(names), step=3)

    def add(self, *names):
        for name in names:
            self.nodes[name] = self.lab.node(self.coord.address, name, **self.settings)

    def lose(self, *names):
        """All are stopped first, so that none can act on another's death."""
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for name in names:
                self.lab.kill(self.nodes[name].pid, number)
        for name in names:
            self.nodes.pop(name).wait(-signal.SIGKILL)
            shutil.rmtree(self.lab.folder / name)

    def save(self):
        self.lab.do("checkpoint", "save", "--dir", self.lab.dir)
        return self.lab.status()["checkpoint"]["step"]

    def back_up(self):
        self.lab.kill(self.coord.pid, signal.SIGSTOP)
        shutil.copytree(self.lab.dir, self.lab.folder / "backup")
        self.lab.kill(self.coord.pid, signal.SIGCONT)

    def kill_coord(self):
        self.lab.kill(self.coord.pid)
        self.coord.wait(-signal.SIGKILL)

    def start_coord(self, *flags, folder=None):
        if folder is not None:
            self.lab.dir = self.lab.folder / folder
        self.coord = self.lab.coord(*self.flags, *flags, listen=self.coord.address)

    def finish(self):
        processes = [self.coord, *self.nodes.values()]
        if not self.is_async:
            self.lab.stop(*processes, **ENDLESS)
            return
        self.lab.speed_up()
        self.lab.release()
        for process in processes:
            process.wait()
        assert_weights(self.lab, epochs=30)


def resumed_at(coord):
    said = wait_for(lambda: re.search(r"from the checkpoint of step (\d+)", coord.err), "a resume")
    return int(said[1])


def test_a_checkpoint_that_is_gone_is_said_to_be_and_replaced(lab):
    fleet = Fleet(lab, "ab")
    step = fleet.save()
    fleet.nodes["c"] = lab.node(fleet.coord.address, "c", hold_on_trip="c.0:0", **ENDLESS)
    lab.wait_training(3)
    # While the worker that stays is held, nothing can take the checkpoint's place.
    (lab.folder / "trip").touch()
    lab.wait_held("c.0")
    lab.kill(fleet.coord.pid, signal.SIGSTOP)
    fleet.lose("a", "b")
    shutil.rmtree(lab.dir / "nodes/coordinator-copy/checkpoints")
    lab.kill(fleet.coord.pid, signal.SIGCONT)

    gone = f"the checkpoint of step {step} is gone"
    wait_for(lambda: any(gone in e["text"] for e in lab.events("checkpoint_problem")), "the event")
    assert lab.status()["checkpoint"] is None
    assert [(c["step"], c["gone"]) for c in lab.checkpoints()] == [(step, True)]
    assert "gone: a share is lost" in lab.do("checkpoint", "list", "--dir", lab.dir)
    refusal = lab.ask("checkpoint", "export", lab.folder / "model", "--dir", lab.dir)
    assert (refusal.returncode, "every checkpoint is gone" in refusal.stderr) == (1, True)

    lab.release()
    new = lab.wait_checkpoint(step + 1)["checkpoint"]["step"]
    wait_for(lambda: [c["step"] for c in lab.checkpoints()] == [new], "only the new one listed")
    lab.verify()
    lab.kill(pids_of(lab.status())["c.0"])
    assert f"step {new}" in lab.wait_event("state_lost")["text"]
    lab.wait_training(1, step=new + 1)
    fleet.finish()


def test_a_stop_waits_for_a_worker_to_save_what_the_servers_have(lab):
    fleet = Fleet(lab, "a", mode="async")
    server = lab.node(fleet.coord.address, "server", workers=0)
    lab.wait_status(lambda s: nodes_of(s).get("server", {}).get("shard"), "the server's shard")
    step = lab.wait_training(1, step=lab.status()["step"] + 3)["step"]
    fleet.lose("a")
    stop = lab.start(lab.paceline, "stop", "--dir", lab.dir)
    wait_for(lambda: "wait for a worker to save it; start one" in stop.err, "the advice")
    fleet.add("b")
    for process in (stop, fleet.coord, server, fleet.nodes["b"]):
        process.wait()
    assert lab.status()["checkpoint"]["step"] >= step
    assert_nothing_was_taken_back(lab)


def test_a_stop_does_not_succeed_without_the_coordinator(lab):
    fleet = Fleet(lab, "a")
    step = fleet.save()
    fleet.kill_coord()
    refusal = lab.ask("stop", "--dir", lab.dir)
    assert (refusal.returncode, refusal.stdout) == (1, "")
    assert f"the steps from {step} on are not saved" in refusal.stderr
    fleet.start_coord()
    lab.wait_event("coordinator_restarted")
    lab.wait_training(1, step=step + 1)
    fleet.finish()


def test_advice_names_only_a_checkpoint_that_is_whole(lab):
    lab.run("--checkpoint-every", 20, "--keep", 3, nodes=2, epochs=2).wait()
    assert saved_steps(lab.dir) == [20, 40, 52]

    def lose_a_share(step):
        for path in lab.dir.glob(f"nodes/*/checkpoints/step-{step:09}-*/share-00001-*"):
            path.unlink()

    def advice():
        run = lab.run(nodes=2, epochs=3)
        status = lab.wait_status(lambda s: "for share 1" in (s["reason"] or ""), "the reason")
        run.press_ctrl_c()
        run.wait()
        return re.findall(r"--resume-from \d+", status["reason"])

    lose_a_share(52)
    lose_a_share(40)
    assert advice() == ["--resume-from 20"]
    assert "the job has those of step 20\n" in lab.run("--resume-from", 7, nodes=2).wait(1).err
    lose_a_share(20)
    assert advice() == []


@pytest.mark.parametrize(
    ("mode", "saved"),
    [
        pytest.param("sync", True, marks=pytest.mark.sample),
        ("sync", False),
        ("async", True),
        ("async", False),
    ],
)
def test_a_coordinator_with_an_empty_folder_takes_up_the_running_job(lab, mode, saved):
    fleet = Fleet(lab, "ab", mode)
    steps = [fleet.save()] if saved else []
    before = lab.wait_steps(3)
    fleet.kill_coord()
    fleet.start_coord(folder="empty")
    assert TAKEN_UP in lab.wait_event("coordinator_restarted")["text"]
    assert pids_of(lab.wait_training(2, step=before["step"] + 3)) == pids_of(before)
    wait_for(lambda: [c["step"] for c in lab.checkpoints()] == steps, "the checkpoints")
    fleet.add("c")
    lab.wait_training(3)
    fleet.finish()
    assert not lab.events("state_lost") + lab.events("job_resumed") + lab.events("worker_died")
    if mode == "async":
        assert_nothing_was_taken_back(lab)


def outgrow_a_backup(fleet):
    """Afterwards the job has other nodes, a later plan and a newer checkpoint than the backup."""
    fleet.save()
    fleet.back_up()
    fleet.add("c")
    fleet.lab.wait_training(3)
    fleet.lab.kill(fleet.nodes["b"].pid, signal.SIGTERM)
    fleet.nodes.pop("b").wait()
    fleet.lab.wait_steps(3)
    return fleet.save()


def living_pids(status):
    return {name: pid for name, pid in pids_of(status).items() if name != "b.0"}


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_coordinator_from_a_backup_takes_up_the_running_job(lab, mode):
    fleet = Fleet(lab, "ab", mode)
    step = outgrow_a_backup(fleet)
    before = lab.wait_steps(3)
    fleet.kill_coord()
    fleet.start_coord(folder="backup")
    assert TAKEN_UP in lab.wait_event("coordinator_restarted", 2)["text"]
    assert living_pids(lab.wait_training(2, step=before["step"] + 3)) == living_pids(before)
    lab.wait_checkpoint(step)
    fleet.finish()
    assert not lab.events("state_lost") + lab.events("job_resumed") + lab.events("worker_died")
    if mode == "async":
        assert_nothing_was_taken_back(lab)


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("folder", ["empty", "backup"])
def test_with_no_live_state_such_a_coordinator_finds_the_newest_checkpoint(lab, folder, mode):
    fleet = Fleet(lab, "ab", mode)
    step = outgrow_a_backup(fleet)
    lab.kill_everything()
    fleet.start_coord("--min-nodes", 3, folder=folder)
    fleet.add("a", "b", "c")
    assert resumed_at(fleet.coord) == step
    lab.wait_training(3, step=step + 1)
    fleet.finish()


@pytest.mark.parametrize("mode", ["sync", "async"])
@pytest.mark.parametrize("folder", ["job", "empty"])
def test_a_node_that_must_leave_without_a_coordinator_saves_first(lab, folder, mode):
    fleet = Fleet(lab, "a", mode)
    fleet.save()
    reached = lab.wait_steps(3)["step"]
    fleet.kill_coord()
    node = fleet.nodes["a"]
    lab.kill(node.pid, signal.SIGTERM)
    wait_for(lambda: "has saved the state of step" in node.err, "the save")
    lab.kill(node.pid, signal.SIGTERM)
    assert "its folder has a checkpoint of its last step" in node.wait().err
    step = saved_steps(lab.folder / "a")[-1]
    assert step >= reached
    lab.drop_finals()
    fleet.start_coord(folder=folder)
    fleet.add("a")
    assert resumed_at(fleet.coord) == step
    lab.wait_training(1, step=step + 1)
    fleet.finish()
    if mode == "async":
        assert_nothing_was_taken_back(lab)


@pytest.mark.parametrize("damaged", [False, True])
def test_what_two_nodes_save_without_a_coordinator_is_used_only_if_it_agrees(lab, damaged):
    fleet = Fleet(lab, "ab", hold="*:23", **({"damage": "b.0:20"} if damaged else {}))
    lab.wait_held("b.0")
    fleet.kill_coord()
    lab.release()
    for node in fleet.nodes.values():
        lab.kill(node.pid, signal.SIGTERM)
    wait_for(
        lambda: all("has saved the state of step" in node.err for node in fleet.nodes.values()),
        "the saves",
    )
    for node in fleet.nodes.values():
        lab.kill(node.pid, signal.SIGTERM)
        node.popen.wait(DEADLINE)
    lab.drop_finals()
    fleet.start_coord("--min-nodes", 2)
    fleet.add("a", "b")
    lab.wait_training(2, step=max(saved_steps(lab.folder), default=0) + 1)
    assert bool(lab.events("replica_drift")) == damaged
    assert bool(lab.events("job_resumed")) != damaged
    fleet.finish()


@pytest.mark.full
def test_nodes_that_wait_in_vain_for_a_coordinator_leave_with_the_state_saved(lab):
    fleet = Fleet(lab, "abc")
    reached = lab.status()["step"]
    fleet.kill_coord()
    for node in fleet.nodes.values():
        lab.kill(node.pid, signal.SIGTERM)
    for node in fleet.nodes.values():
        node.wait()
    step = saved_steps(lab.folder)[-1]
    assert step >= reached
    lab.drop_finals()
    fleet.start_coord("--min-nodes", 3)
    fleet.add("a", "b", "c")
    assert resumed_at(fleet.coord) == step
    lab.wait_training(3, step=step + 1)
    fleet.finish()


# Under other names, the lost nodes are first awaited for a minute.
@pytest.mark.parametrize(
    ("mode", "names"),
    [("sync", "ab"), ("async", "ab"), pytest.param("sync", "x", marks=pytest.mark.full)],
)
def test_new_nodes_resume_from_the_coordinators_copy(lab, mode, names):
    fleet = Fleet(lab, "ab", mode)
    step = fleet.save()
    reached = lab.wait_steps(3)["step"]
    fleet.lose("a", "b")
    fleet.add(*names)
    assert f"step {step}" in lab.wait_event("state_lost")["text"]
    lab.wait_training(len(names), step=reached + 1)
    fleet.finish()


@pytest.mark.sample
def test_the_coordinators_folder_alone_is_enough_to_export_and_to_resume(lab):
    coord = lab.coord("--exact", "--min-nodes", 2)
    lab.finish(coord, *[lab.node(coord.address, name, epochs=1) for name in "ab"], epochs=1)
    _, tensors = read_checkpoint(lab.folder / "a", 26)
    for name in "ab":
        shutil.rmtree(lab.folder / name)
    lab.dir = lab.dir.rename(lab.folder / "moved")
    assert [c["places"] for c in lab.checkpoints()] == [["coordinator-copy"]]
    lab.do("checkpoint", "export", lab.folder / "model", "--dir", lab.dir)
    assert load_file(lab.folder / "model")["table"].tobytes() == tensors["model/table"].tobytes()
    coord = lab.coord("--exact")
    lab.finish(coord, lab.node(coord.address, "x", epochs=2), epochs=2)
    assert resumed_at(coord) == 26


@pytest.mark.parametrize("count", [24, pytest.param(1000, marks=pytest.mark.full)])
def test_the_status_stays_short_while_nodes_come_and_go(lab, count):
    coord = lab.coord("--exact")
    lab.node(coord.address, "a", hold="a.0:3")
    lab.wait_held("a.0")
    for first in range(0, count, 8):
        names = [f"spot{number}" for number in range(first, first + 8)]
        nodes = [lab.node(coord.address, name) for name in names]
        for name in names:
            wait_for(lambda name=name: f"{name} joined" in coord.err, f"{name} join")
        for node in nodes:
            lab.kill(node.pid)
            node.wait(-signal.SIGKILL)
    status = lab.wait_status(
        lambda s: [n["name"] for n in s["nodes"] if n["state"] != "down"] == ["a"], "them down"
    )
    assert sorted(nodes_of(status)) == sorted(["a", *names])
    text = lab.do("status", "--dir", lab.dir)
    assert f"and {count - 8} earlier nodes" in text
    assert len(text.splitlines()) < 35
    lab.release()
    lab.finish(*lab.processes[:2], workers=["a.0"])
