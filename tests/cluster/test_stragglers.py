"""Workers that are alive but late. Nobody waits for them, and they come back."""

import re
import signal
import time

import pytest
from checks import FOUR, LONG
from harness import nodes_of, pids_of, states_of, wait_for, workers_of
from watching import tick

THREE = ["n0.0", "n0.1", "n1.1"]
PATIENCE = 0.2
PATIENT = ["--exact", "--patience", PATIENCE]


def workers_in(events):
    return {event["worker"] for event in events}


def only(worker):
    return lambda s: [w for w, its in states_of(s).items() if its == "training"] == [worker]


@pytest.mark.parametrize("how", ["leave", pytest.param("evaluate", marks=pytest.mark.sample)])
def test_three_evaluate_while_the_fourth_trains(lab, how):
    lab.slow_down()
    cue = {how: f"{','.join(THREE)}:10"}
    run = lab.run(*PATIENT, "--servers", 2, nodes=2, workers=2, dawdle_ms=10, epochs=32, **cue)
    lab.wait_held(*THREE)
    before = pids_of(lab.wait_status(only("n1.0"), "the fourth train alone"))
    # More than the log keeps, in at least 15 times the patience.
    assert only("n1.0")(lab.wait_steps(300))
    lab.release()
    assert pids_of(lab.wait_training(4)) == before
    lab.wait_steps(5)
    finals = lab.finish(run, workers=FOUR, epochs=32)
    assert all(finals[name]["computed"] > 2 * 11 for name in THREE), "they had slots again"
    assert not lab.events("worker_died")
    assert not lab.events("state_lost")
    if how == "evaluate":
        assert workers_in(lab.events("worker_benched")) >= set(THREE)


def test_three_exit_for_good_while_the_fourth_trains(lab):
    run = lab.run("--exact", "--servers", 2, nodes=2, workers=2, exit=f"{','.join(THREE)}:10")
    lab.finish(run, workers=["n1.0"])
    assert workers_in(lab.events("worker_left")) == set(THREE)


@pytest.mark.parametrize("where", ["leave", "leave_in_slot", "leave_unapplied"])
def test_leaving_needs_no_patience_and_loses_no_step(lab, where):
    lab.slow_down()
    run = lab.run("--exact", "--patience", 1000, nodes=2, **{where: "n0.0:7"}, **LONG)
    lab.wait_status(lambda s: only("n1.0")(s) and s["step"] > 12, "the other go on")
    assert "n0.0 has left the loop" in lab.events("slots_moved")[0]["text"]
    lab.release()
    lab.wait_training(2)
    assert lab.finish(run, workers=["n0.0", "n1.0"], **LONG)["n0.0"]["replayed"] >= 4


@pytest.mark.parametrize("where", ["leave", "leave_in_slot", "leave_unapplied"])
def test_everyone_leaves_and_comes_back(lab, where):
    run = lab.run("--exact", nodes=2, workers=2, **{where: "*:7"})
    lab.wait_held(*FOUR)
    lab.wait_status(lambda s: "to come back to the loop" in (s["reason"] or ""), "the reason")
    lab.release()
    lab.finish(run, workers=FOUR)
    assert not lab.events("state_lost")


def test_a_worker_that_is_away_when_the_job_ends_gets_the_final_state(lab):
    run = lab.run("--exact", nodes=2, leave="n1.0:7", **LONG)
    status = lab.wait_status(lambda s: s["reason"] == "waiting for n1.0 to exit", "the end")
    assert status["state"] == "finished"
    lab.release()
    assert lab.finish(run, workers=["n0.0", "n1.0"], **LONG)["n0.0"]["leader"]


def test_a_stuck_worker_is_benched_and_at_last_replaced(lab):
    lab.slow_down()
    run = lab.run(*PATIENT, "--hang-timeout", 4, nodes=2, workers=2, hold="n0.1:9", **LONG)
    died = lab.wait_event("worker_died")
    assert died["text"] == "n0.1 was ended because it hung in step 9; restarting it (1 of 3)"
    assert died["step"] > 20, "the others had gone on"
    assert "n0.1" in workers_in(lab.events("worker_benched"))
    lab.wait_training(4)
    lab.finish(run, workers=FOUR, **LONG)


def test_a_worker_that_stays_stuck_does_not_keep_the_job_from_ending(lab):
    run = lab.run(*PATIENT, nodes=2, hold="n0.0:9")
    lab.finish(run, workers=["n1.0"])
    assert "n0.0 was ended because it hung" in run.err


def test_a_follower_takes_over_from_the_only_worker_with_slots(lab):
    lab.slow_down()
    run = lab.run(*PATIENT, nodes=2, micro=40, **LONG)
    status = lab.wait_status(lambda s: workers_of(s).get("n1.0", {}).get("step"), "it follow")
    lab.kill(pids_of(status)["n0.0"], signal.SIGSTOP)
    lab.wait_status(only("n1.0"), "the follower take over")
    lab.wait_steps(5)
    lab.kill(pids_of(status)["n0.0"], signal.SIGCONT)
    lab.finish(run, workers=["n0.0", "n1.0"], micro=40, **LONG)


def test_a_ten_times_slower_worker_is_benched_for_ever_longer(lab):
    lab.slow_down()
    run = lab.run(*PATIENT, nodes=2, workers=2, dawdle_ms=40, straggle="n1.0:0", **LONG)

    def own(kind):
        return [event for event in lab.events(kind) if event["worker"] == "n1.0"]

    lab.wait_job()
    joins = wait_for(lambda: (found := own("worker_joined"))[3:] and found, "four returns")
    for times, (benched, joined) in enumerate(zip(own("worker_benched"), joins, strict=False)):
        assert joined["time"] - benched["time"] >= PATIENCE * 2**times
        assert joined["step"] > benched["step"]
    lab.finish(run, workers=FOUR, **LONG)


def test_the_default_patience_has_a_floor_and_follows_the_steps(lab):
    lab.slow_down()
    settings = {"PACELINE_PATIENCE": "", "dawdle_ms": 500, "hold": "n1.0:3", **LONG}
    run = lab.run("--exact", nodes=2, **settings)
    benched = lab.wait_event("worker_benched")
    assert benched["time"] - (lab.folder / "held-n1.0").stat().st_mtime >= 4 * 0.5
    lab.release()
    lab.finish(run, workers=["n0.0", "n1.0"], **LONG)


@pytest.mark.parametrize("where", ["hold", "evaluate"])
def test_nobody_is_benched_when_all_pause_together(lab, where):
    step = 9 if where == "hold" else 10
    run = lab.run(*PATIENT, nodes=2, workers=2, **{where: "*:9"})
    # A worker that a busy machine had benched before comes to no slot, so it may not be held.
    stalled = lab.wait_status(lambda s: s["step"] == step and s["reason"], "the pause")
    until = time.monotonic() + 12 * PATIENCE
    status = lab.wait_status(lambda s: time.monotonic() > until, "the longest patience pass")
    assert (status["plan"], states_of(status)) == (stalled["plan"], states_of(stalled))
    assert step not in [event["step"] for event in lab.events("worker_benched")]
    lab.release()
    lab.finish(run, workers=FOUR)


def test_when_everyone_hangs_the_job_goes_back_to_its_checkpoint(lab):
    run = lab.run("--exact", "--hang-timeout", 2, "--checkpoint-every", 10, nodes=2, hold="*:15")
    lab.finish(run)
    assert "was ended because it hung in step 15" in run.err


def test_a_frozen_node_is_left_out_after_the_patience(lab):
    lab.slow_down()
    run = lab.run("--exact", "--patience", 1, nodes=2, workers=2, **LONG)
    frozen = nodes_of(lab.wait_training(4, step=3))["n0"]["pid"]
    lab.kill(frozen, signal.SIGSTOP)
    lab.wait_training(2, step=lab.wait_event("node_lost")["step"] + 20)
    lab.kill(frozen, signal.SIGCONT)
    lab.wait_training(4)
    lab.finish(run, workers=FOUR, **LONG)
    assert not lab.events("worker_died")


def test_a_node_that_was_left_out_is_awaited_before_going_back_to_a_checkpoint(lab):
    lab.slow_down()
    # Without the hold, n0 could complete a step that n1 then does again, which voids its state.
    run = lab.run("--exact", "--patience", 1, nodes=2, hold="n0.0:9", **LONG)
    lab.wait_held("n0.0")
    status = lab.wait_status(lambda s: all_beyond(s, 5), "both workers pass step 5")
    frozen = nodes_of(status)["n0"]["pid"]
    lab.kill(frozen, signal.SIGSTOP)
    lab.wait_training(1, step=lab.wait_event("node_lost")["step"] + 10)
    lab.kill(pids_of(status)["n1.0"])
    lab.wait_status(lambda s: "60 seconds for n0" in (s["reason"] or ""), "it wait for n0")
    lab.kill(frozen, signal.SIGCONT)
    lab.wait_event("state_lost")
    lab.release()
    lab.finish(run, **LONG)
    assert int(re.search(r"going back to step (\d+)", run.err)[1]) > 5


def all_beyond(status, step):
    return [worker["step"] > step for worker in workers_of(status).values()] == [True, True]


def slots_of(status):
    return [worker["slots"] for worker in workers_of(status).values()]


def test_a_steadily_slow_worker_gets_fewer_slots_until_it_recovers(lab):
    tick(lab, nodes=2, workers=2, slots=16, straggle="n0.1:0", straggle_times=3, dawdle_ms=15)
    status = lab.wait_status(lambda s: slots_of(s) == [5, 1, 5, 5], "the slots move")
    assert lab.wait_steps(50)["plan"] == status["plan"]
    (lab.folder / "recovered").touch()
    lab.wait_status(lambda s: slots_of(s) == [4, 4, 4, 4], "the slots come back")
    first, second = lab.events("slots_balanced")
    assert first["text"].startswith("n0.1 takes ")
    assert first["text"].endswith(
        " times as long for a slot as the fastest, so its 4 slots become 1"
    )
    assert second["text"].endswith("is no faster than the others, so its 5 slots become 4")
    assert not lab.events("fault")


def test_uneven_slots_change_no_bit(lab):
    lab.slow_down()
    settings = {"micro": 3, **LONG}
    run = lab.run("--exact", nodes=2, workers=2, straggle="n0.1:0", dawdle_ms=10, **settings)
    lab.wait_event("slots_balanced")
    lab.wait_steps(5)
    lab.finish(run, workers=FOUR, **settings)
