"""Groups' operations, through the public API and real brokers."""

import signal

import pytest
from gpus import needs_cuda
from groups import COLLECTIVES, RANKS, errors, everything, play, wait_done
from harness import BUILD, wait_for, workers_of

LAYOUTS = pytest.mark.parametrize(("nodes", "workers"), [(1, 2), (2, 1)])


@pytest.mark.parametrize(
    ("nodes", "workers"),
    [(1, 1), (1, 3), (2, 1), (5, 1), pytest.param(3, 2, marks=pytest.mark.sample)],
)
def test_every_operation_in_flight_at_once(lab, nodes, workers):
    lines, count = everything(nodes * workers)
    run = play(lab, *lines, flags=["--servers", 1], nodes=nodes, workers=workers).wait()
    for rank in range(nodes * workers):
        assert errors(lab, rank) == [""] * count
    assert "finished: every worker has exited with status 0" in run.err
    assert lab.status()["total_steps"] is None
    assert not lab.events("warning")


def test_a_group_ends_in_a_folder_with_a_job_s_checkpoints_and_leaves_them(lab):
    lab.run(epochs=1).wait()
    before = lab.checkpoints()
    play(lab, "* allreduce", workers=2).wait()
    assert errors(lab, 0) == [""]
    assert lab.checkpoints() == before
    assert "resuming from the checkpoint of step 26 " in lab.run(epochs=2).wait().err


def test_a_group_of_one_without_a_broker(lab):
    lines, count = everything(1)
    lab.start(RANKS, *lines, "* allreduce lent=1").wait()
    assert errors(lab, 0) == [""] * (count + 1)


@needs_cuda
def test_every_operation_in_the_memory_of_gpus(lab, gpus):
    lines, count = everything(4, counts=(0, 3, 70_001))
    gpus.run(nodes=2, program=[RANKS, *lines, "* allgather lent=1"]).wait()
    for rank in range(4):
        assert errors(lab, rank) == [""] * (count + 1)


def test_more_tasks_than_may_be_in_flight(lab):
    lines = ["* allreduce times=700 async=1", "* allgather times=700 async=1", "* wait"]
    play(lab, *lines, nodes=2, workers=2).wait()
    assert all(errors(lab, rank) == [""] * 1400 for rank in range(4))


def test_a_call_does_not_wait_and_its_operation_goes_on_without_the_caller(lab):
    lines = ["0 allreduce count=3000000 async=1", "0 hold", "0 wait", "1 allreduce count=3000000"]
    run = play(lab, *lines, nodes=2)
    wait_done(lab, [1], 1)
    assert (errors(lab, 0), errors(lab, 1)) == ([], [""])
    lab.release()
    run.wait()
    assert errors(lab, 0) == [""]


def test_subgroups_in_any_order_of_ranks_and_from_threads(lab):
    lines = [
        *("0,1,3 subset group=1 ranks=3,0,1", "1,2 subset group=2 ranks=1,2"),
        *("1,2 subset group=3 ranks=1,2", "1,3 subset group=4 parent=1 ranks=2,0"),
        *("0,1,3 alltoallv group=1 times=50 thread=1", "1,3 scatter group=4 times=50 thread=1"),
        *("1 allreduce group=2 async=1", "1 broadcast group=3", "1 wait"),
        *("2 broadcast group=3 async=1", "2 allreduce group=2", "2 wait", "* allreduce times=50"),
    ]
    play(lab, *lines, nodes=2, workers=2).wait()
    assert [errors(lab, rank) for rank in range(4)] == [[""] * n for n in (100, 152, 52, 150)]


def test_a_receive_from_any_rank_takes_each_ranks_sends_in_order(lab):
    lines = ["1,2 send times=3 async=1", "1,2 send tag=9", "0 receive tag=9 peer=2"]
    lines += ["0 receive peer=2 times=3", "0 receive tag=9", "0 receive times=3", "* wait"]
    play(lab, *lines, nodes=3).wait()
    assert [errors(lab, rank) for rank in range(3)] == [[""] * n for n in (8, 4, 4)]


DISAGREEMENTS = [
    ("allreduce", "broadcast", "allreduce(sum of 5 I32)", "broadcast(5 I32, root 0)"),
    ("allreduce count=900000", "allreduce count=900001", "of 900000 I32", "of 900001 I32"),
    ("allgather count=0", "allgather", "allgather(0 I32)", "allgather(5 I32)"),
    ("allreduce", "allreduce type=u32", "sum of 5 I32", "sum of 5 U32"),
    ("allreduce", "allreduce op=max", "sum of 5", "max of 5"),
    ("broadcast", "broadcast peer=1", "root 0", "root 1"),
    ("alltoall", "alltoallv", "(5 I32 to rank 1, 5 from it)", "(5 I32 to rank 0, 10 from it)"),
    ("send peer=1", "receive count=6", "send(5 I32 to rank 1)", "receive(6 I32 from any rank)"),
    ("send peer=1", "barrier", "send(5 I32 to rank 1)", "barrier()"),
    ("send peer=1", "send peer=0", "send(5 I32 to rank 1)", "send(5 I32 to rank 0)"),
    ("send peer=1 tag=2", "receive peer=0", "to rank 1, tag 2)", "receive(5 I32 from rank 0)"),
]


@pytest.mark.sample
@LAYOUTS
def test_ranks_that_disagree_get_both_calls(lab, nodes, workers):
    lines = []
    for zero, one, *_ in DISAGREEMENTS:
        lines += ["* subset group=1 ranks=0,1", f"0 {zero} group=1", f"1 {one} group=1"]
        lines += ["* barrier group=1", "* close group=1"]
    play(lab, *lines, "* allreduce", nodes=nodes, workers=workers).wait()
    names = ["n0.0", "n0.1" if nodes == 1 else "n1.0"]
    for rank in (0, 1):
        found = errors(lab, rank)
        for number, (_, _, *calls) in enumerate(DISAGREEMENTS):
            error = found[2 * number]
            assert "the ranks disagree" in error
            assert found[2 * number + 1] == error, "the group has failed for good"
            for who, call in enumerate(calls):
                assert call in error.split(f"rank {who} ({names[who]}) called")[1].split(", but")[0]
        assert found[-1] == "", "other groups go on"


def test_a_disagreement_does_not_wait_for_a_slow_rank(lab):
    lines = ["1 hold", "0,1 allreduce", "2 barrier"]
    run = play(lab, *lines, nodes=2, workers=2)
    wait_done(lab, [0, 2], 1)
    lab.release()
    run.wait()
    assert all("disagree on operation 0" in errors(lab, rank)[0] for rank in range(3))


def test_ranks_that_wait_for_each_other_in_different_groups_are_told(lab):
    lines = ["* subset group=1 ranks=1,0", "0 barrier", "1 barrier group=1"]
    play(lab, *lines, nodes=2).wait()
    assert all("in another group" in errors(lab, rank)[0] for rank in (0, 1))


@LAYOUTS
def test_ranks_whose_sends_leave_no_room_for_a_receive_are_told(lab, nodes, workers):
    lines = [f"{rank} send peer={1 - rank} times=257 async=1" for rank in (0, 1)]
    play(lab, *lines, "* wait", nodes=nodes, workers=workers).wait()
    for rank in (0, 1):
        (error,) = set(errors(lab, rank))
        assert error.count("and has the 256 tasks in flight that a rank may have") == 2


def test_a_wait_for_room_that_a_third_rank_will_end_is_no_deadlock(lab):
    lines = ["2 hold"]
    for rank in (0, 1):
        lines += [f"{rank} send peer={1 - rank} times=255 async=1", f"{rank} send peer=2 async=1"]
        lines += [f"{rank} receive peer={1 - rank} times=255", f"2 receive peer={rank}"]
    run = play(lab, *lines, "* wait", workers=3)
    lab.wait_status(
        lambda s: sum((w["operation_seconds"] or 0) > 1 for w in workers_of(s).values()) == 2,
        "both wait",
    )
    lab.release()
    run.wait()
    assert errors(lab, 0) == errors(lab, 1) == [""] * 511


def test_a_wait_that_another_thread_will_end_is_no_deadlock(lab):
    lines = [
        "* subset group=1 ranks=0,1",
        "0 subset group=2 ranks=0",
        "0 barrier group=2 thread=1",
        "0 send peer=1 group=1 thread=1 held=1",
        *("0 receive peer=1", "1 receive peer=0 group=1", "1 send peer=0"),
    ]
    run = play(lab, *lines, nodes=2)
    lab.wait_status(
        lambda s: [(w["operation_seconds"] or 0) > 1 for w in workers_of(s).values()] == [True] * 2,
        "both wait",
    )
    lab.release()
    run.wait()
    assert errors(lab, 0) + errors(lab, 1) == [""] * 5


@pytest.mark.parametrize("how", ["exit", "close"])
@pytest.mark.parametrize(("nodes", "workers"), [(1, 3), (3, 1)])
def test_sums_and_barriers_go_on_without_a_rank_that_has_left(lab, nodes, workers, how):
    lines = ["* allreduce count=400000 async=1", "1 send peer=0 async=1", f"1 {how}", "1 exit"]
    lines += ["0,2 wait", "0 receive peer=1"]
    lines += [f"0,2 {verb} count=400000 without=1" for verb in COLLECTIVES]
    lines += [
        "0,2 broadcast peer=1",
        "0 send peer=1",
        "2 receive peer=1",
        "0,2 allreduce without=1",
    ]
    play(lab, *lines, nodes=nodes, workers=workers).wait()
    name = "n0.1" if nodes == 1 else "n1.0"
    spared = {"allreduce", "reduce", "reduce_scatter", "broadcast", "scatter", "barrier"}
    for found in (errors(lab, 0)[1:], errors(lab, 2)):
        fails = [False, *(verb not in spared for verb in COLLECTIVES), True, True, False]
        assert [f"needs rank 1 ({name}), which has exited" in each for each in found] == fails
        assert [each != "" for each in found] == fails
    (warning,) = lab.events("warning")
    assert f"rank 1 ({name}) has exited or closed its group" in warning["text"]


MEANS = ["allreduce", "allreduce lent=1", "reduce", "reduce_scatter"]
UNEVEN_MEANS = [
    "* allreduce op=mean",
    "1 exit",
    *(f"0,2,3 {verb} op=mean count=70001 without=1" for verb in MEANS),
]


def test_a_mean_divides_by_the_ranks_that_took_part(lab):
    play(lab, *UNEVEN_MEANS, nodes=3).wait()
    assert errors(lab, 0) == errors(lab, 2) == [""] * 5


@needs_cuda
def test_a_mean_on_gpus_divides_by_the_ranks_that_took_part(lab, gpus):
    gpus.run(nodes=2, program=[RANKS, *UNEVEN_MEANS]).wait()
    assert errors(lab, 0) == errors(lab, 2) == [""] * 5


def test_a_rank_counts_that_has_come_and_gone_before_its_broker_looked(lab):
    lines = ["* allreduce async=1", "1,2 send peer=0 async=1", "1 close", "1,2 exit"]
    lines += ["0 wait", "0 receive peer=1", "0 receive peer=2"]
    gate = """cd "$TEST_DIR"; touch held-$PACELINE_WORKER
        until [ -e release ]; do sleep 0.01; done; exec "$@" """
    run = lab.run(program=["sh", "-c", gate, "-", RANKS, *lines], workers=3)
    lab.wait_held("n0.0", "n0.1", "n0.2")
    status = lab.wait_status(lambda s: all(w["pid"] for w in workers_of(s).values()), "the pids")
    (node,) = status["nodes"]
    leavers = {worker["pid"] for worker in node["workers"][1:]}
    lab.kill(node["pid"], signal.SIGSTOP)
    lab.release()
    wait_for(lambda: not leavers & lab.live_pids(), "both exit")
    lab.kill(node["pid"], signal.SIGCONT)
    run.wait()
    assert errors(lab, 0) == [""] * 3


@LAYOUTS
def test_a_rank_that_never_opened_its_group_counts_as_zero(lab, nodes, workers):
    lines = ["0 exit", "1 allreduce count=400000 without=0", "1 receive"]
    play(lab, *lines, nodes=nodes, workers=workers).wait()
    done, failed = errors(lab, 1)
    assert done == ""
    assert "receive(5 I32 from any rank) needs rank 0 (n0.0)" in failed


def test_an_abort_fails_the_group_by_name(lab):
    play(lab, "1 abort", "* barrier", nodes=2).wait()
    assert errors(lab, 0) == ["rank 1 (n1.0) has aborted the group: it was told to"]
    assert errors(lab, 1) == ["this rank has aborted the group: it was told to"]


def test_programs_that_a_wrapper_runs_in_turn_each_have_their_groups(lab):
    script = '"$0" "* allreduce"; "$0" "* barrier" "1 exit" "0 barrier"; "$0" "* allgather"'
    lab.run(nodes=2, program=["sh", "-c", script, RANKS]).wait()
    found = errors(lab, 0)
    assert "rank 1 (n1.0) has ended without closing its group" in found.pop(2)
    assert found == errors(lab, 1) == [""] * 3


def test_a_slow_rank_is_waited_for_and_the_status_says_so(lab):
    lines = ["* barrier", "1,2 hold", "* allreduce count=9"]
    run = play(lab, *lines, flags=["--patience", 0.1], nodes=2, workers=2)
    lab.wait_held("n0.1", "n1.0")
    frozen = workers_of(lab.wait_training(4, step=0))["n1.0"]["pid"]
    lab.kill(frozen, signal.SIGSTOP)
    status = lab.wait_status(lambda s: s["reason"], "a reason")
    assert status["state"] == "running"
    assert "is waiting for n0.1, n1.0 in operation 1, allreduce(sum of 9 I32)" in status["reason"]
    waiter, slow = (workers_of(status)[name] for name in ("n1.1", "n0.1"))
    assert (waiter["waiting_for"], slow["waiting_for"]) == ("n0.1, n1.0", None)
    assert waiter["operation_seconds"] > 1
    shown = lab.do("status", "--dir", lab.dir)
    assert "waits for n0.1, n1.0 in operation 1, allreduce(sum of 9 I32), since " in shown
    lab.kill(frozen, signal.SIGCONT)
    lab.release()
    run.wait()
    assert all(errors(lab, rank) == ["", ""] for rank in range(4))


def test_wrong_arguments_are_refused_and_change_nothing(lab):
    lines = ["0 broadcast peer=2", "0 send peer=0", "0 subset group=1 ranks=0,0"]
    play(lab, *lines, "0 subset group=1 ranks=1", "* allreduce", workers=2).wait()
    wanted = ["there is no rank 2", "cannot send to itself", "rank 0 twice", "not in the subset"]
    found = errors(lab, 0)
    assert found.pop() == ""
    assert all(part in error for part, error in zip(wanted, found, strict=True))


@pytest.mark.full
@LAYOUTS
def test_a_sum_and_a_broadcast_of_over_2_gib(lab, nodes, workers):
    count = 2**29 + 1001
    lines = [f"* allreduce count={count} lent=1", f"* broadcast count={count} peer=1"]
    # It touches gigabytes, and shares the cores with other long tests.
    play(lab, *lines, nodes=nodes, workers=workers).wait(deadline=600)
    assert errors(lab, 0) == errors(lab, 1) == ["", ""]


def test_the_benchmark_runs_and_checks_its_results(lab):
    run = lab.run(nodes=2, program=[BUILD / "sum-paceline", 16 << 20]).wait()
    assert run.out.split()[:2] == ["sum", str(16 << 20)]
