"""Is it learning, who holds it up, and what went wrong first: `status`, `events` and `trace`."""

import itertools
import json
import re
import signal

import pytest
from groups import play
from harness import PACELINE, nodes_of, pids_of, wait_for, workers_of
from served import run_async
from watching import TICKER, curves_of, report_of, stop, tick


def wait_bottleneck(lab, kind):
    def found(status):
        return status["bottleneck"] and status["bottleneck"]["kind"] == kind

    return lab.wait_status(found, f"a bottleneck of the kind '{kind}'")


def test_status_names_a_slow_worker_while_it_is_slow(lab):
    tick(lab, nodes=2, workers=2, straggle="n1.0:0", dawdle_ms=20)
    status = wait_bottleneck(lab, "worker")
    assert status["bottleneck"]["name"] == "n1.0"
    workers = workers_of(status)
    slow = workers.pop("n1.0")
    for other in workers.values():
        assert slow["computing_seconds"] > other["computing_seconds"]
        assert slow["waiting_seconds"] < other["waiting_seconds"]
    assert "\nbottleneck  n1.0 computes " in lab.do("status", "--dir", lab.dir)
    lab.speed_up()
    lab.wait_status(lambda s: (s["bottleneck"] or {}).get("name") != "n1.0", "n1.0 be cleared")


def test_status_blames_no_worker_for_an_uneven_share(lab):
    tick(lab, workers=3, slots=4, dawdle_ms=100)
    assert "has 2 slots to the others' 1" in wait_bottleneck(lab, "slots")["bottleneck"]["text"]


def test_status_names_a_slow_worker_in_async_mode(lab):
    lab.slow_down()
    run_async(lab, "--patience", 2, nodes=3, straggle="n2.0:0", dawdle_ms=50, epochs=30)
    status = wait_bottleneck(lab, "worker")
    assert status["bottleneck"]["name"] == "n2.0"
    (lab.folder / "recovered").touch()
    lab.kill(pids_of(status)["n1.0"], signal.SIGSTOP)
    lab.wait_status(lambda s: "n1.0 has been stuck" in str(s["bottleneck"]), "the frozen one")


@pytest.mark.parametrize(
    ("slowed", "culprit"),
    [
        ("c", {"kind": "link", "name": "b", "peer": "c"}),
        ("ac", {"kind": "node", "name": "b", "peer": None}),
    ],
)
def test_status_names_a_slow_link(lab, network, slowed, culprit):
    lab.slow_down()
    hub = network.add_host()
    lab.near_coord = hub.enter
    coord = lab.coord("--insecure", "--min-nodes", 3, listen=f"{hub.address}:7400")
    hosts = {name: network.add_host() for name in "abc"}
    hosts["b"].throttle("8mbit", [hosts[name] for name in slowed])
    settings = {"PACELINE_INSECURE": 1, "slots": 3, "size": 200_000, "dawdle_ms": 5}
    for name, host in hosts.items():
        lab.node(coord.address, name, program=[TICKER], on=host.enter, **settings)
    found = lab.wait_status(lambda s: s["bottleneck"], "a bottleneck")["bottleneck"]
    if found["kind"] == "link":
        found["name"], found["peer"] = sorted([found["name"], found["peer"]])
    assert culprit.items() <= found.items(), found["text"]
    assert re.search(r"bfloat16 halves the bytes, and --local-steps \d+ --wire int8", found["text"])


@pytest.mark.sample
def test_a_fault_is_told_with_cause_action_and_cost(lab):
    run = tick(lab, nodes=2)
    pids = pids_of(lab.wait_training(2, step=10))
    following = lab.start(PACELINE, "events", "--follow", "--dir", lab.dir)
    lab.kill(pids["n1.0"])
    fault = lab.wait_event("fault")
    assert (fault["worker"], fault["lost_steps"]) == ("n1.0", 0)
    assert fault["cause"].startswith("n1.0 was killed by ")
    assert "training goes on with" in fault["action"]
    wait_for(lambda: f"cause   {fault['cause']}\n" in following.out, "the follower tell it")
    lab.wait_training(2)
    lab.kill(pids["n0.0"])
    lab.wait_event("fault", 2)
    stop(lab, run)
    assert following.wait().out == lab.do("events", "--dir", lab.dir)
    status = lab.status()
    assert (status["faults"], status["first_fault"]) == (2, fault["cause"])
    assert f"faults      2, the first: {fault['cause']}" in lab.do("status", "--dir", lab.dir)


def test_steps_that_are_done_again_count_against_goodput_and_leave_the_curves(lab):
    tick(lab, "--checkpoint-every", 10, slots=1, dawdle_ms=40, steps=30, hold="n0.0:19")
    lab.wait_held("n0.0")
    status = lab.wait_status(lambda s: s["step"] == 19 and s["checkpoint"], "step 19")
    lab.kill(pids_of(status)["n0.0"])
    fault = lab.wait_event("fault")
    assert fault["lost_steps"] == 9
    assert fault["action"].startswith("the job went back to step 10")
    assert fault["lost_seconds"] > 0
    status = lab.wait_status(lambda s: s["state"] == "finished", "the end")
    assert status["lost_seconds"] >= fault["lost_seconds"] - 1e-6
    assert status["goodput"] == pytest.approx(1 - status["lost_seconds"] / status["seconds"])
    lab.processes[0].wait()
    assert curves_of(report_of(lab)["history"])["twice"] == {n: 2 * n for n in range(1, 31)}


def test_a_stall_is_named_and_counts_against_goodput(lab):
    run = tick(lab, nodes=2, hold="n1.0:100")
    lab.wait_held("n1.0")
    status = lab.wait_status(lambda s: s["lost_seconds"] > 2 and s["reason"], "the stall count")
    assert "n1.0" in status["reason"]
    assert workers_of(status)["n1.0"]["heartbeat_seconds"] > 1
    lab.release()
    lab.wait_steps(5)
    stop(lab, run)
    assert lab.status()["lost_seconds"] > 2


def test_history_and_goodput_outlast_the_coordinator_and_the_run(lab):
    run = tick(lab, nodes=2)
    lab.kill(pids_of(lab.wait_training(2, step=5))["n1.0"])
    cause = lab.wait_event("fault")["cause"]
    coordinator = lab.wait_training(2)["coordinator"]["pid"]
    stored = wait_for(lambda: curves_of(report_of(lab)["history"]).get("twice"), "a curve")
    lab.kill(coordinator)
    assert "coordinator" in lab.wait_event("fault", 2)["cause"]
    stop(lab, run)
    first = lab.status()
    assert (first["faults"], first["first_fault"]) == (2, cause)
    run = tick(lab)
    later = lab.wait_training(1, step=first["step"] + 50)
    assert later["seconds"] > first["seconds"] > 0
    assert later["faults"] == 0
    stop(lab, run)
    twice = curves_of(report_of(lab)["history"])["twice"]
    assert min(twice) <= max(stored)
    assert max(twice) == lab.status()["step"]
    assert "of 1 node " in lab.do("trace", "--dir", lab.dir, "trace.json")


def test_steps_that_go_on_without_the_coordinator_are_not_lost(lab):
    run = tick(lab, nodes=2)
    coordinator = lab.wait_training(2, step=50)["coordinator"]["pid"]
    lab.kill(coordinator, signal.SIGSTOP)
    wait_for(lambda: "the coordinator is silent" in run.err, "the nodes miss it")
    lab.kill(coordinator, signal.SIGCONT)
    lab.wait_steps(50)
    stop(lab, run)
    assert lab.status()["lost_seconds"] < 2


def test_a_failed_job_has_lost_what_it_had_not_saved(lab):
    tick(lab, "--max-restarts", 0, fail="n0.0:25", last_words="").wait(1)
    assert lab.events("fault")[0]["lost_steps"] == 25


def test_following_ends_in_an_error_when_the_job_is_killed(lab):
    tick(lab)
    lab.wait_training(1)
    lab.kill_everything()
    answer = lab.ask("events", "--follow", "--dir", lab.dir)
    assert answer.returncode == 1
    assert "the job has not ended, but nothing runs" in answer.stderr


def test_the_restart_of_a_group_has_a_cost(lab):
    play(lab, "* barrier", "1 hold", "* barrier", nodes=2)
    lab.wait_held("n1.0")
    lab.kill(pids_of(lab.wait_training(2, step=0))["n1.0"])
    fault = lab.wait_event("fault")
    assert "repeat all that they have not saved; the fault cost at least" in fault["text"]
    assert fault["lost_seconds"] > 0
    assert "cost    at least" in lab.ask("events", "--dir", lab.dir).stdout


def test_too_many_metrics_bring_one_warning(lab):
    run = tick(lab, steps=20, more_metrics=150).wait()
    assert len(lab.status()["metrics"]) == 100
    assert run.err.count("are not kept, since a job has at most 100") == 1


def trace_of(lab, *flags):
    """The slices of each lane, by its name."""
    answer = lab.ask("trace", "--dir", lab.dir, *flags, "trace.json")
    assert answer.returncode == 0, answer.stderr
    events = json.loads((lab.folder / "trace.json").read_text())["traceEvents"]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    lanes = {}
    for tid, name in names.items():
        own = sorted(
            (e for e in events if e["ph"] == "X" and e["tid"] == tid), key=lambda e: e["ts"]
        )
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(own))
        lanes.setdefault(name, []).extend(own)
    return lanes


def time_in(lane, name):
    return sum(each["dur"] for each in lane if each["name"] == name)


@pytest.mark.sample
def test_a_trace_shows_who_waited_for_whom(lab):
    run = tick(lab, nodes=2, workers=2, straggle="n1.1:0", dawdle_ms=10, size=300_000)
    first = lab.wait_training(4, step=2)["step"] + 2
    steps = ["--steps", f"{first}-{first + 4}"]
    live = trace_of(lab, *steps)
    stop(lab, run)
    for lanes in [live, trace_of(lab, *steps)]:
        assert lanes.keys() == {"broker", "n0.0", "n0.1", "n1.0", "n1.1"}
        computed = [each["args"]["step"] for each in lanes["n0.0"] if each["name"] == "compute"]
        assert computed == list(range(first, first + 5))
        assert time_in(lanes["n1.1"], "compute") >= 5 * 100_000
        assert time_in(lanes["n0.0"], "waiting") > time_in(lanes["n1.1"], "waiting")
        assert time_in(lanes["n1.1"], "network") > 0
        assert time_in(lanes["broker"], "in-node sum") > 0
    assert trace_of(lab)["n0.0"]
    refused = lab.ask("trace", "--dir", lab.dir, "--steps", "900000-900001", "none.json")
    assert "have done none of those steps" in refused.stderr
    assert not (lab.folder / "none.json").exists()


def test_a_trace_leaves_out_a_frozen_node(lab):
    tick(lab, "--patience", 0.5, nodes=2)
    lab.kill(nodes_of(lab.wait_training(2, step=5))["n1"]["pid"], signal.SIGSTOP)
    lab.wait_event("node_lost")
    assert trace_of(lab).keys() <= {"broker", "n0.0"}


def test_a_group_has_a_trace_too(lab):
    play(lab, *["* allreduce count=1000"] * 5, nodes=2).wait()
    assert time_in(trace_of(lab)["n1.0"], "waiting") > 0


@pytest.mark.parametrize(
    ("words", "status", "error"),
    [
        (["stack", "n0.0"], 1, "n0.0 has no stack to show"),
        (["stack", "n0.9"], 1, "there is no such worker"),
        (["stack"], 2, "stack needs a worker's name"),
        (["trace", "--steps", "9-2", "out.json"], 2, "'9-2' is not FIRST-LAST"),
        (["report", "no/such/folder.html"], 1, "No such file or directory"),
    ],
)
def test_a_wrong_request_is_refused_and_the_job_goes_on(lab, words, status, error):
    tick(lab)
    lab.wait_training(1)
    answer = lab.ask(words[0], "--dir", lab.dir, *words[1:])
    assert (answer.returncode, answer.stdout) == (status, "")
    assert error in answer.stderr
    assert lab.wait_steps(3)["faults"] == 0
