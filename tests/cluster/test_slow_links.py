"""States and checkpoints cross slow, long links once, while steps and heartbeats go on."""

import hashlib
import re
import sys
from pathlib import Path

import pytest
from checks import LONG, files_of
from harness import BUILD, COUNTER, PACELINE, wait_for
from reader import read_checkpoint
from safetensors.numpy import load_file
from wires import Wires

MIB = 1 << 20
MOST_SENT = 1.2
NODES = ["a", "b"]
TROUBLE = {"node_lost", "node_excluded", "worker_died", "state_lost", "checkpoint_problem"}

# Python cannot load a library that is built with sanitizers, so `sample` cases use the counter.
HEAVY = [sys.executable, Path(__file__).with_name("heavy.py"), BUILD / "libpaceline.so"]

# Mbit/s, the round trip in ms, and a state in MiB that keeps the link busy for 5 seconds or more.
on_each_link = pytest.mark.parametrize(
    ("mbit", "round_trip_ms", "mib"),
    [
        (10, 300, 8),
        pytest.param(20, 150, 16, marks=pytest.mark.full),
        pytest.param(20, 0, 16, marks=pytest.mark.full),
        pytest.param(100, 150, 64, marks=pytest.mark.full),
        pytest.param(100, 0, 64, marks=pytest.mark.full),
    ],
)


class Cluster:
    """A coordinator, nodes and a user's desk, each on a host of its own behind a slow link."""

    def __init__(self, lab, network, mbit, round_trip_ms, mib, gradient_bytes=64, slot_ms=50):
        self.lab = lab
        self.wires = Wires(network, mbit, round_trip_ms)
        self.size = mib * MIB
        self.program = [*HEAVY, self.size, gradient_bytes, slot_ms]
        self.key = lab.keygen("key")
        self.hosts = {name: self.wires.add_host() for name in ("hub", "a", "b", "desk")}
        self.address = f"{self.hosts['hub'].address}:7400"
        lab.near_coord = self.hosts["hub"].enter
        self.reset_counts()

    def start(self, names, *flags, **settings):
        flags = ["--key", self.key, "--min-nodes", len(names), *flags]
        coord = self.lab.coord(*flags, listen=self.address)
        return [coord, *(self.add(name, **settings) for name in names)]

    def add(self, name, **settings):
        place = {"on": self.hosts[name].enter, "PACELINE_KEY": self.key}
        return self.lab.node(self.address, name, program=self.program, **place, **settings)

    def save(self):
        self.lab.do("checkpoint", "save", "--dir", self.lab.dir)

    def export(self):
        """Starts an export that sees none of the job's folders."""
        script = 'for dir in job a b; do mkdir -p $dir; mount -t tmpfs none $dir; done; exec "$@"'
        away = [*self.hosts["desk"].enter, "unshare", "--mount", "sh", "-ec", script, "sh"]
        job = ["--coord", self.address, "--key", self.key]
        return self.lab.start(*away, PACELINE, "checkpoint", "export", *job, "exported")

    def exported(self, name):
        return load_file(self.lab.folder / "exported")[name].tobytes()

    def reset_counts(self):
        self.before = self.wires.sent()

    def states_sent(self, senders, receivers):
        """All bytes count: those of steps, heartbeats and headers too."""
        sent = self.wires.sent() - self.before
        pairs = [(self.hosts[one], self.hosts[other]) for one in senders for other in receivers]
        ratio = sum(sent[pair] for pair in pairs) / self.size
        print(f"from {senders} to {receivers}: {ratio:.3f} times the state")
        return ratio

    def digest(self, name):
        path = self.lab.folder / f"digest-{name}.0"
        return wait_for(lambda: path.exists() and path.read_text(), f"{name} apply a step")

    def assert_nobody_was_left_out(self):
        assert [event for event in self.lab.events() if event["kind"] in TROUBLE] == []

    def assert_both_train(self):
        assert self.digest("a") == self.digest("b")
        self.lab.wait_training(2)
        self.assert_nobody_was_left_out()


def state_transfer(status):
    return next((each for each in status["transfers"] if each["kind"] == "state"), {"bytes": 0})


@on_each_link
def test_a_start_each_copy_and_an_export_send_the_state_once(
    lab, network, mbit, round_trip_ms, mib
):
    cluster = Cluster(lab, network, mbit, round_trip_ms, mib)
    cluster.start(NODES)
    cluster.assert_both_train()
    assert 1 <= cluster.states_sent(NODES, NODES) <= MOST_SENT, "the start"

    cluster.reset_counts()
    cluster.save()
    assert 1 <= cluster.states_sent(NODES, NODES) <= MOST_SENT, "the second copy"
    assert 1 <= cluster.states_sent(NODES, ["hub"]) <= MOST_SENT, "the coordinator's copy"

    cluster.reset_counts()
    cluster.export().wait()
    assert 1 <= cluster.states_sent(["hub"], ["desk"]) <= MOST_SENT, "the export"
    assert cluster.states_sent(NODES, ["hub"]) <= MOST_SENT, "the export's way to the coordinator"
    assert hashlib.sha256(cluster.exported("bytes")).hexdigest() == cluster.digest("a")
    cluster.assert_both_train()


@on_each_link
def test_a_resume_sends_a_fresh_node_the_checkpoint_once(lab, network, mbit, round_trip_ms, mib):
    """The same bytes serve its worker, and become the second copy."""
    cluster = Cluster(lab, network, mbit, round_trip_ms, mib)
    coord, node = cluster.start(["a"])
    lab.wait_training(1)
    lab.do("stop", "--dir", lab.dir)
    node.wait()
    assert "waiting for the coordinator" not in coord.wait().err, "a slow farewell is no fault"
    step = lab.status()["step"]

    cluster.reset_counts()
    cluster.start(NODES)
    lab.wait_training(2, step + 1)
    wait_for(lambda: files_of(lab.folder / "b", step, "manifest.json"), "the second copy")
    assert 1 <= cluster.states_sent(["a", "hub"], ["b"]) <= MOST_SENT
    cluster.assert_both_train()


@on_each_link
def test_a_joiner_gets_the_state_once(lab, network, mbit, round_trip_ms, mib):
    cluster = Cluster(lab, network, mbit, round_trip_ms, mib)
    cluster.start(["a"])
    lab.wait_training(1)
    cluster.add("b")
    cluster.assert_both_train()
    assert 1 <= cluster.states_sent(["a"], ["b"]) <= MOST_SENT


@pytest.mark.parametrize("round_trip_ms", [pytest.param(0, marks=pytest.mark.full), 150])
def test_a_state_on_its_way_outlasts_a_change_of_plan(lab, network, round_trip_ms):
    """Results that the change drops are fetched again, from the few that the donor keeps."""
    cluster = Cluster(lab, network, 20, round_trip_ms, 32, slot_ms=250)
    cluster.start(["a"])
    lab.wait_training(1)
    cluster.add("b")
    before = lab.wait_status(lambda s: state_transfer(s)["bytes"] > 8 * MIB, "a quarter arrive")
    cluster.add("desk", workers=0)
    lab.wait_status(lambda s: s["plan"] > before["plan"], "a new plan")
    assert cluster.digest("a") == cluster.digest("b")
    assert 1 <= cluster.states_sent(["a"], ["b"]) <= MOST_SENT


def test_the_job_waits_for_a_state_that_outlasts_the_log(lab, network):
    """The log holds 256 steps, which take far less time than this state."""
    cluster = Cluster(lab, network, 10, 0, 128, slot_ms=5)
    cluster.start(["a"])
    lab.wait_training(1)
    cluster.add("b")
    waiting = r"step \d+ is waiting for b\.0 to get the state: it has [\d.]+ of 128\.0 MiB"
    lab.wait_status(lambda s: re.fullmatch(waiting, s["reason"] or ""), "the job wait")
    cluster.wires.set_rate(1000)
    cluster.assert_both_train()
    assert 1 <= cluster.states_sent(["a"], ["b"]) <= MOST_SENT


def test_a_join_a_save_and_an_export_share_the_slowest_link_with_steps(lab, network):
    cluster = Cluster(lab, network, 10, 300, 4, gradient_bytes=32 << 10)
    cluster.start(["a"])
    lab.wait_training(1)
    cluster.save()
    export = cluster.export()
    cluster.add("b")
    cluster.save()
    export.wait()
    assert hashlib.sha256(cluster.exported("bytes")).hexdigest() == cluster.digest("a")
    cluster.assert_both_train()
    wait_for(lambda: [each["copies"] for each in lab.checkpoints()] == [3, 3], "every copy")
    assert cluster.states_sent(["a"], ["hub"]) <= 3 * MOST_SENT, "two checkpoints and the export"
    cluster.assert_nobody_was_left_out()


def test_a_start_ends_though_the_first_gradient_fills_the_link(lab, network):
    cluster = Cluster(lab, network, 20, 0, 14, gradient_bytes=7 * MIB)
    cluster.start(NODES)
    cluster.assert_both_train()


@pytest.mark.parametrize(
    ("mbit", "round_trip_ms", "mib", "gradient_mib"),
    [(20, 0, 3, 3), pytest.param(50, 50, 24, 8, marks=pytest.mark.full)],
)
def test_a_node_joins_though_results_are_made_faster_than_its_link_carries_them(
    lab, network, mbit, round_trip_ms, mib, gradient_mib
):
    cluster = Cluster(lab, network, mbit, round_trip_ms, mib, gradient_mib * MIB)
    cluster.start(["a"])
    lab.wait_training(1)
    cluster.add("b")
    cluster.assert_both_train()


def test_status_shows_a_transfer_advance_beside_steps(lab, network):
    """The state would take most of a minute, so no look comes too late."""
    cluster = Cluster(lab, network, 10, 0, 64, slot_ms=250)
    cluster.start(["a"])
    lab.wait_training(1)
    cluster.add("b")
    first = lab.wait_status(lambda s: state_transfer(s)["bytes"] > 0, "the transfer begin")
    transfer = state_transfer(first)
    assert (transfer["from"], transfer["to"]) == ("a", "b")
    assert transfer["total_bytes"] == pytest.approx(cluster.size, rel=0.01)
    # This takes longer than the time after which a joiner that gets nothing is named.
    later = lab.wait_status(
        lambda s: state_transfer(s)["bytes"] > transfer["bytes"] + 8 * MIB, "the transfer advance"
    )
    assert later["step"] > first["step"]
    assert "b.0" not in (later["reason"] or ""), "a slow joiner is not a stuck one"
    line = r"^transfer +the state to b, from a: [\d.]+ of 64\.0 MiB"
    assert re.search(line, lab.do("status", "--dir", lab.dir), re.MULTILINE)

    cluster.wires.set_rate(1000)
    cluster.assert_both_train()
    assert lab.status()["transfers"] == []


def test_status_shows_a_transfer_that_cannot_begin(lab, network):
    """The only worker with the state is busy after a step, so it cannot make a copy."""
    cluster = Cluster(lab, network, 20, 0, 1)
    cluster.program = [COUNTER]
    lab.slow_down()
    cluster.start(["a"], evaluate="a.0:3", **LONG)
    lab.wait_held("a.0")
    cluster.add("b", **LONG)
    lab.wait_status(lambda s: state_transfer(s).get("stalled_seconds", 0) >= 2, "a stall")
    shown = lab.do("status", "--dir", lab.dir)
    assert re.search(r"^transfer +the state to b.*, no progress for ", shown, re.MULTILINE)
    lab.release()
    lab.wait_training(2)
    lab.wait_status(lambda s: s["transfers"] == [], "the transfer end")


def test_status_names_a_joiner_whose_link_breaks_in_the_transfer(lab, network):
    cluster = Cluster(lab, network, 10, 0, 64)
    cluster.start(["a"])
    lab.wait_training(1)
    cluster.add("b")
    lab.wait_status(lambda s: state_transfer(s)["bytes"] > 0, "the transfer begin")
    cluster.hosts["b"].drop_from(cluster.hosts["a"])
    named = "b.0 is joining, and has got none of the state for 5 seconds or more"
    status = lab.wait_status(lambda s: named in (s["reason"] or ""), "the joiner be named")
    assert "too slow" not in status["reason"], "a broken link has another remedy"
    assert lab.wait_event("node_excluded")["node"] == "b"
    assert cluster.hosts["b"].heal() > 0
    cluster.wires.set_rate(1000)
    lab.wait_training(2)
    assert cluster.digest("a") == cluster.digest("b")


@pytest.mark.sample
def test_an_exact_job_keeps_its_bits_through_each_kind_of_transfer(lab, network):
    settings = {"ballast": 20_000, **LONG}
    cluster = Cluster(lab, network, 20, 50, 1)
    cluster.program = [COUNTER]
    lab.slow_down()
    processes = cluster.start(["a"], "--exact", **settings)
    lab.wait_training(1)
    processes.append(cluster.add("b", **settings))
    lab.wait_training(2)
    cluster.save()
    cluster.export().wait()
    saved = read_checkpoint(lab.dir, lab.checkpoints()[-1]["step"])[1]
    assert cluster.exported("ballast") == saved["model/ballast"].tobytes()
    lab.stop(*processes, **settings)
    cluster.assert_nobody_was_left_out()
