"""Local steps with real processes: their arithmetic, their faults and their checkpoints."""

import signal
from collections import namedtuple

import numpy as np
import pytest
from harness import BUILD, nodes_of, pids_of, wait_for

MERGED = (BUILD / "test-merged",)
SAMPLES, FEATURES, STEPS_PER_EPOCH = 203, 6, 26
PLAIN = ["--outer-lr", 1, "--outer-momentum", 0]
LONG = {"epochs": 40}

Logged = namedtuple("Logged", "number merged weights samples")


def run(lab, steps, *flags, **settings):
    return lab.run("--local-steps", steps, *flags, program=MERGED, **settings)


def finish(lab, *processes):
    """Returns the final state, which all workers share, and in which each sample counts once."""
    (lab.folder / "slow").unlink(missing_ok=True)
    for process in processes:
        process.wait()
    first, *others = lab.take_finals().values()
    assert set(first["counts"]) == {1}
    assert all(each == first for each in others)
    assert not lab.events("replica_drift")
    return first


def read_log(lab, worker):
    steps = []
    for line in (lab.folder / f"log-{worker}").read_text().split("\n")[:-1]:
        number, merged, *words = line.split()
        samples = [int(each) for word in words[FEATURES:] for each in word.split(",")]
        steps.append(Logged(int(number), merged == "1", np.array(words[:FEATURES], float), samples))
    return steps


def gradient_of(weights, samples):
    sample, k = np.array(samples)[:, None], np.arange(FEATURES)
    features = np.sin(sample * 7 + k * k * 13 + sample * k)
    return (features @ (weights - k) - np.cos(samples)) @ features / len(samples)


class Node:
    def __init__(self, log):
        self.log, self.samples = log, 0
        self.weights, self.momentum, self.correction = (np.zeros(FEATURES) for _ in range(3))

    def take_step(self, logged):
        # Only the log tells when a merge that the node did not wait for has arrived.
        if not np.allclose(self.weights, logged.weights, rtol=1e-6, atol=1e-9):
            self.correct()
        if logged.samples:
            np.testing.assert_allclose(logged.weights, self.weights, rtol=1e-6, atol=1e-9)
            self.momentum = 0.5 * self.momentum + gradient_of(self.weights, logged.samples)
            self.weights = self.weights - 0.02 * self.momentum
            self.samples += len(logged.samples)

    def correct(self):
        self.weights, self.correction = self.weights + self.correction, np.zeros(FEATURES)


def reference(logs, steps, lr, mu):
    """DiLoCo on the samples that the nodes have logged. A short round spends less momentum."""
    nodes, shared, momentum, last = [Node(log) for log in logs], *np.zeros((2, FEATURES)), 0
    for done, logged in enumerate(zip(*logs, strict=True), 1):
        for node, each in zip(nodes, logged, strict=True):
            node.take_step(each)
        if not logged[0].merged and done != len(logs[0]) - 1:
            continue
        for node in nodes:
            node.correct()
        samples = [node.samples for node in nodes]
        change = np.average([node.weights - shared for node in nodes], 0, samples)
        fraction, last = (done - last) / steps, done
        shared = shared + lr * (change + mu * (change + fraction * mu * momentum))
        momentum = (1 - fraction * (1 - mu)) * momentum + change
        for node in nodes:
            node.correction, node.samples = shared - node.weights, 0
    return shared


@pytest.mark.sample
@pytest.mark.parametrize(
    ("steps", "flags", "layout", "momentum"),
    [
        (7, [], {"workers": 3}, 1),
        (1, PLAIN, {"nodes": 3}, 0),
        (1, PLAIN, {"nodes": 2, "workers": 2}, 0),
    ],
    ids=["one node", "one step", "one step with two workers"],
)
def test_the_weights_are_syncs_where_the_mathematics_is(lab, steps, flags, layout, momentum):
    final = finish(lab, run(lab, steps, *flags, **layout, momentum=momentum))
    alone = lab.alone(*MERGED, momentum=momentum)
    for name in "weights", "ballast", "average", "peak":
        np.testing.assert_allclose(final[name], alone[name], rtol=1e-5)


@pytest.mark.sample
@pytest.mark.parametrize("steps", [3, 10], ids=["waiting", "overlapping"])
def test_the_weights_are_those_of_a_reference(lab, steps):
    flags = ["--outer-lr", 0.7, "--outer-momentum", 0.6]
    final = finish(lab, run(lab, steps, *flags, nodes=3, momentum=1))
    logs = [read_log(lab, f"n{number}.0") for number in range(3)]
    np.testing.assert_allclose(final["weights"], reference(logs, steps, 0.7, 0.6), rtol=1e-6)
    ends = [n % steps == 0 or n % STEPS_PER_EPOCH == 0 for n in range(1, len(logs[0]) + 1)]
    assert all([each.merged for each in log] == ends for log in logs)
    starts = [{tuple(log[n].weights) for log in logs} for n in range(100)]
    assert len(starts[STEPS_PER_EPOCH]) == 1, "an epoch's end waits for its merge"
    overlaps = any(len(each) > 1 for each in starts[::steps])
    assert overlaps == (steps >= 4)


@pytest.mark.parametrize("wire", ["bfloat16", "int8", "int4"])
def test_what_rounding_leaves_out_of_a_merge_comes_with_a_later_one(lab, wire):
    final = finish(lab, run(lab, 1, *PLAIN, "--wire", wire, nodes=3, ballast=64 * 1000 + 5))
    # What is left is the last merge's error: half of a level, for a part and for the sum.
    np.testing.assert_allclose(
        final["ballast"], np.array([1, 0.01]) * 4 * STEPS_PER_EPOCH, atol=0.2
    )


@pytest.mark.sample
def test_maps_see_the_merged_weights(lab):
    finish(lab, run(lab, 10, nodes=2, workers=2, map_every=7))


def test_a_slow_node_merges_with_fewer_steps(lab):
    lab.slow_down()
    process = run(lab, 50, nodes=3, straggle="n2.0:0", **LONG)
    lab.wait_training(3, step=2 * STEPS_PER_EPOCH)
    finish(lab, process)
    slow, fast = read_log(lab, "n2.0"), read_log(lab, "n0.0")
    assert len(slow) == len(fast) == 40 * STEPS_PER_EPOCH
    assert sum(not each.samples for each in slow[:STEPS_PER_EPOCH]) > STEPS_PER_EPOCH / 2
    assert not lab.events("worker_benched")


def wait_for_restart(lab, worker, status):
    gone = (pids_of(status)[worker], None, 0)
    lab.wait_status(lambda s: pids_of(s).get(worker) not in gone, "a new worker")


@pytest.mark.sample
@pytest.mark.parametrize("victim", ["worker", "node"])
def test_each_sample_counts_once_through_kills(lab, victim):
    lab.slow_down()
    process = run(lab, 10, "--wire", "int8", nodes=2, workers=2, **LONG)
    for name in "n1", "n0":
        status = lab.wait_training(4, lab.wait_steps(5)["step"])
        pid = pids_of(status)[f"{name}.1"] if victim == "worker" else nodes_of(status)[name]["pid"]
        lab.kill(pid)
        wait_for_restart(lab, f"{name}.1", status)
    lab.wait_training(4)
    finish(lab, process)
    assert not lab.events("state_lost")


def test_the_others_go_on_without_a_frozen_worker(lab):
    lab.slow_down()
    process = run(
        lab, 10, nodes=2, workers=2, hold="n1.0:15", PACELINE_PATIENCE=1, momentum=1, **LONG
    )
    lab.wait_held("n1.0")
    lab.wait_event("worker_benched")
    lab.wait_status(lambda s: s["step"] >= 40, "steps without it")
    lab.release()
    lab.wait_training(4)
    finish(lab, process)
    late, sibling = (read_log(lab, name) for name in ("n1.0", "n1.1"))
    together = {each.number: each.weights for each in sibling if each.samples}
    shared = [e for e in late if e.samples and e.number > 40 and e.number in together]
    assert len(shared) > 100
    assert all((each.weights == together[each.number]).all() for each in shared), "one optimizer"


def test_nodes_come_are_cut_off_and_leave(lab, network):
    center, *hosts = (network.add_host() for _ in range(4))
    lab.near_coord = center.enter
    lab.slow_down()
    coord = lab.coord("--local-steps", 10, "--insecure", listen=f"{center.address}:0")
    nodes = []
    for name, host in zip("abc", hosts, strict=True):
        settings = {"on": host.enter, "PACELINE_INSECURE": 1, **LONG}
        nodes.append(lab.node(coord.address, name, program=MERGED, **settings))
        lab.wait_training(len(nodes), lab.wait_steps(5)["step"])
    hosts[1].drop()
    lab.wait_training(2)
    lab.wait_steps(20)
    assert hosts[1].heal() > 0
    lab.wait_training(3)
    nodes[0].popen.send_signal(signal.SIGTERM)
    nodes[0].wait()
    finish(lab, *nodes, coord)
    assert not lab.events("state_lost")


def test_a_node_that_is_lost_in_the_last_step_costs_only_that_step(lab):
    last = 4 * STEPS_PER_EPOCH - 1
    process = run(lab, 10, nodes=2, hold=f"n0.0:{last}")
    lab.wait_held("n0.0")
    status = lab.wait_status(lambda s: s["step"] == last, "the last step")
    wait_for(lambda: len(read_log(lab, "n1.0")) == last + 1, "the other node do that step")
    lab.kill(pids_of(status)["n0.0"])
    finish(lab, process)
    assert not lab.events("state_lost")


def start_with_owed_passes(lab):
    """The stop cuts the slow node's round short."""
    lab.slow_down()
    run(lab, 50, nodes=2, straggle="n1.0:0", stop="*:19").wait()
    lab.speed_up()
    counts = next(iter(lab.take_finals().values()))["counts"]
    assert lab.status()["step"] == 20
    assert 0 < sum(counts) < 20 * 8


@pytest.mark.sample
@pytest.mark.parametrize("flags", [[], ["--exact"], ["--local-steps", 4]], ids=str)
def test_a_resume_makes_up_for_what_the_checkpoint_owes(lab, flags):
    start_with_owed_passes(lab)
    finish(lab, lab.run(*flags, nodes=3, program=MERGED))


def test_async_mode_refuses_a_checkpoint_that_owes_passes(lab):
    start_with_owed_passes(lab)
    refused = lab.run("--mode", "async", "--max-restarts", 0, program=MERGED).wait(1)
    assert "first resume it for one step" in refused.err
    lab.run(program=MERGED, stop="*:20").wait()
    lab.drop_finals()
    finish(lab, lab.run("--mode", "async", workers=2, program=MERGED))


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_local_steps_go_on_from_the_other_modes(lab, mode):
    lab.run("--mode", mode, workers=3, program=MERGED, stop="*:30").wait()
    lab.drop_finals()
    finish(lab, run(lab, 10, nodes=2))
    assert lab.events("job_resumed")


def test_workers_that_all_leave_in_a_round_save_its_steps(lab):
    run(lab, 50, nodes=2, workers=2, quit="*:17").wait()
    assert lab.checkpoints()[-1]["step"] == 17


def test_a_signal_in_a_round_loses_no_step(lab):
    lab.slow_down()
    process = run(lab, 1000, nodes=2, **LONG)
    lab.wait_training(2, STEPS_PER_EPOCH)
    process.press_ctrl_c()
    process.wait()
    done = max(sum(bool(e.samples) for e in read_log(lab, name)) for name in ("n0.0", "n1.0"))
    assert lab.checkpoints()[-1]["step"] >= done
    lab.drop_finals()
    finish(lab, run(lab, 1000, nodes=2, **LONG))


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [({"unbound": 1}, "call pace_parameter_set()"), ({"stream": 1}, "or a ShardedStream")],
)
def test_a_program_that_cannot_merge_is_told_why(lab, settings, complaint):
    assert complaint in run(lab, 10, **settings).wait(1).err


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["--local-steps", 5, "--exact"], "--exact cannot"),
        (["--local-steps", 5, "--mode", "async"], "for sync mode"),
        (["--wire", "int8"], "add --local-steps"),
        (["--outer-lr", 1], "add --local-steps"),
        (["--local-steps", 5, "--outer-lr", "0,7"], "--outer-lr must be"),
        (["--local-steps", 5, "--outer-momentum", 1], "--outer-momentum must be"),
    ],
)
def test_flags_that_do_not_fit_are_refused(lab, flags, complaint):
    assert complaint in lab.run(*flags).wait(2).err
