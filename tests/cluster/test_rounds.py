"""Jobs of fixed ranks: their variables, and how all workers restart together."""

import json
import signal
import sys

import pytest
from groups import RANKS, entries, errors, play, wait_done
from harness import nodes_of, pids_of, states_of, wait_for, workers_of

HOLDS = ["* allreduce", "1 hold", "* allreduce count=400000", "* barrier"]

# What a script for torchrun does with the MASTER_PORT, without the time that PyTorch takes.
MEETING = """
import os, pathlib, signal, socket, sys, time
rank, size, start = (
    int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "TORCHELASTIC_RESTART_COUNT")
)
place = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
if rank == 0 and "TEST_CRASH" in os.environ:
    sys.exit("no such data")
if rank == 0:
    server = socket.create_server(place)
    peers = [server.accept()[0] for _ in range(size - 1)]
else:
    while (peer := socket.socket()).connect_ex(place) != 0:
        time.sleep(0.01)
folder = pathlib.Path(os.environ["TEST_DIR"])
signal.signal(signal.SIGTERM, lambda *_: sys.exit((folder / f"saved-{rank}").touch()))
(folder / f"held-{start}-{rank}").touch()
while not (folder / "release").exists():
    time.sleep(0.01)
"""


def restarts(lab):
    return [event["text"] for event in lab.events("workers_restarted")]


def test_workers_get_the_variables_of_torchrun_and_of_paddle(lab):
    show = "import json, os; print(json.dumps(dict(os.environ)))"
    words = ["run", "--dir", lab.dir, "--nnodes", 2, "--nproc-per-node=2", "--master_port", 29555]
    lab.start(lab.paceline, *words, sys.executable, "-c", show, RANK=7).wait()
    for rank, name in enumerate(["n0.0", "n0.1", "n1.0", "n1.1"]):
        out = lab.do("logs", "--dir", lab.dir, name)
        found = json.loads(out[out.index("{") :])
        wanted = {
            **{"RANK": rank, "LOCAL_RANK": rank % 2, "GROUP_RANK": rank // 2, "WORLD_SIZE": 4},
            **{"LOCAL_WORLD_SIZE": 2, "MASTER_PORT": 29555, "TORCHELASTIC_RESTART_COUNT": 0},
            **{"PADDLE_TRAINER_ID": rank, "PADDLE_TRAINERS_NUM": 4, "GLOO_SOCKET_IFNAME": "lo"},
            **{"PADDLE_RANK_IN_NODE": rank % 2, "NCCL_SOCKET_IFNAME": "lo"},
            "NCCL_RAS_ENABLE": 0,
        }
        assert {key: found[key] for key in wanted} == {k: str(v) for k, v in wanted.items()}
        endpoints = found["PADDLE_TRAINER_ENDPOINTS"].split(",")
        assert (len(set(endpoints)), endpoints[rank]) == (4, found["PADDLE_CURRENT_ENDPOINT"])
        assert found["MASTER_ADDR"].startswith("127.")


@pytest.mark.parametrize(("nodes", "workers"), [(1, 3), (3, 1)])
def test_a_death_fails_every_task_by_name_and_all_restart_together(lab, nodes, workers):
    lines = ["2 exit round=0", "* allreduce without=2 round=0", "1 hold round=0"]
    lines += ["0 receive async=1 round=0", "* allreduce async=1", "* wait", "* barrier"]
    run = play(lab, *lines, flags=["--max-restarts", 0], nodes=nodes, workers=workers)
    name = "n0.1" if nodes == 1 else "n1.0"
    status = lab.wait_status(lambda s: "receive" in str(workers_of(s).get("n0.0")), "rank 0 wait")
    lab.kill(pids_of(status)[name])
    run.wait()
    assert errors(lab, 0) == ["", *[f"rank 1 ({name}) was killed by signal 9 (Killed)"] * 3]
    assert all(errors(lab, rank, start=1) == ["", ""] for rank in range(3))
    assert restarts(lab) == ["the ranks are fixed: restarting 3 workers together"]


def test_errors_that_follow_from_a_kill_use_up_no_restart(lab):
    lines = ["* barrier", "1 die round=0", "2 die round=1", "* allreduce"]
    play(lab, *lines, flags=["--max-restarts", 0], nodes=2, workers=2, strict=1).wait()
    assert all(errors(lab, rank, start=2) == ["", ""] for rank in range(4))


def test_own_errors_count_for_the_whole_job_which_fails_with_the_cause(lab):
    lines = ["* barrier", "0 exit status=5 round=0", "1 exit status=6 round=1", "2 exit status=7"]
    run = play(lab, *lines, "* barrier", flags=["--max-restarts", 2], nodes=3, strict=1).wait(1)
    assert [text.split("together")[1] for text in restarts(lab)] == [" (1 of 2)", " (2 of 2)"]
    assert "the job failed: n2.0 exited with status 7" in run.err


def test_the_cause_is_found_although_the_coordinator_hears_of_all_deaths_at_once(lab):
    lines = ["* barrier", "2 hold", "2 exit status=7", "* barrier"]
    run = play(lab, *lines, flags=["--max-restarts", 0], nodes=3, strict=1)
    lab.wait_held("n2.0")
    status = lab.wait_status(lambda s: sum(map(bool, pids_of(s).values())) == 3, "three workers")
    lab.kill(status["coordinator"]["pid"], signal.SIGSTOP)
    lab.release()
    workers = set(pids_of(status).values())
    wait_for(lambda: workers.isdisjoint(lab.live_pids()), "the workers' end")
    lab.kill(status["coordinator"]["pid"], signal.SIGCONT)
    assert "the job failed: n2.0 exited with status 7" in run.wait(1).err


def test_a_rank_that_keeps_being_killed_ends_the_job(lab):
    run = play(lab, "* barrier", "1 die", "* barrier", workers=2).wait(1)
    assert "n0.1 was killed by signal 9 (Killed), and has died 10 times in a row" in run.err


def test_a_rank_that_ignores_the_failure_is_ended(lab):
    play(lab, "* barrier", "1 die round=0", "0 hold", "* barrier", nodes=2).wait()
    assert errors(lab, 0, start=1) == ["", ""]


@pytest.mark.sample
def test_a_killed_node_comes_back_with_its_ranks(lab):
    run = play(lab, *HOLDS, flags=["--max-restarts", 0], nodes=3, strict=1)
    lab.wait_held("n1.0")
    wait_done(lab, range(3), 1)
    lab.kill(nodes_of(lab.status())["n1"]["pid"])
    run.wait()
    assert errors(lab, 0) == ["", "the node of rank 1 (n1.0) has gone"]
    assert all(errors(lab, rank, start=1) == [""] * 3 for rank in range(3))
    assert [json.loads(line)["rank"] for line in (lab.folder / "log-n1.0").open()] == [1] * 4


def test_a_group_outlives_its_coordinator(lab):
    run = play(lab, "* barrier", "0 die round=0", *HOLDS, nodes=2, workers=2, strict=1)
    wait_done(lab, range(4), 2, start=1)
    before = lab.status()
    lab.kill(before["coordinator"]["pid"])
    lab.wait_status(lambda s: s["plan"] > before["plan"], "a new plan")
    lab.release()
    run.wait()
    assert all(errors(lab, rank, start=1) == [""] * 4 for rank in range(4))
    assert len(restarts(lab)) == 1


def by_hand(lab, *flags):
    coord = lab.coord("--min-nodes", 2, *flags)
    nodes = [lab.node(coord.address, n, program=[RANKS, *HOLDS]) for n in "ab"]
    wait_done(lab, range(2), 1)
    lab.wait_training(2, step=0)
    return coord, nodes


def test_a_spare_node_takes_over_from_one_that_is_frozen(lab):
    coord, nodes = by_hand(lab)
    spare = lab.node(coord.address, "c", program=[RANKS, *HOLDS])
    status = lab.wait_status(lambda s: len(s["nodes"]) == 3, "the spare")
    assert states_of(status)["c.0"] == "starting"
    lab.kill(nodes[1].pid, signal.SIGSTOP)
    lab.wait_held("c.0")
    lab.kill(nodes[1].pid, signal.SIGCONT)
    lab.wait_status(lambda s: not pids_of(s)["b.0"], "its old worker end")
    lab.release()
    for process in (coord, *nodes, spare):
        process.wait()
    assert errors(lab, 0, start=1) == errors(lab, 1, start=1) == [""] * 3
    assert max(entry["round"] for entry in entries(lab)) == 1


def test_a_missing_node_is_waited_for_until_the_hang_timeout(lab):
    coord, nodes = by_hand(lab, "--hang-timeout", 3)
    lab.kill(nodes[1].pid)
    status = lab.wait_status(lambda s: "has gone" in str(s["reason"]), "the reason")
    assert status["reason"].startswith("the node of rank 1 (b.0) has gone")
    coord.wait(1)
    assert "a job of fixed ranks needs all 2 of them" in lab.status()["reason"]


def test_a_drained_node_fails_a_job_on_one_machine(lab):
    run = play(lab, *HOLDS, nodes=2)
    wait_done(lab, range(2), 1)
    lab.do("drain", "--dir", lab.dir, "n1")
    assert "no other has taken its place" in run.wait(1).err


def test_a_node_whose_ranks_are_done_may_leave(lab):
    run = play(lab, "* barrier", "0 hold", nodes=2)
    lab.wait_status(lambda s: states_of(s).get("n1.0") == "left", "rank 1 end")
    lab.do("drain", "--dir", lab.dir, "n1")
    lab.release()
    assert "finished" in run.wait().err
    assert not restarts(lab)


def test_a_broken_link_is_named_and_the_operation_ends_once_it_heals(lab, network):
    hub, hosts = network.add_host(), [network.add_host() for _ in range(2)]
    lab.near_coord = hub.enter
    coord = lab.coord("--insecure", "--min-nodes", 2, listen=f"{hub.address}:7400")
    large = [f"* {verb} count=3000000 async=1" for verb in ("allreduce", "broadcast", "alltoall")]
    program = [RANKS, "* barrier", "* hold", *large, "* wait"]
    nodes = [
        lab.node(coord.address, name, program=program, on=host.enter, PACELINE_INSECURE=1)
        for name, host in zip("ab", hosts, strict=True)
    ]
    lab.wait_held("a.0", "b.0")
    hosts[0].drop_from(hosts[1])
    lab.release()
    lab.wait_status(lambda s: "is waiting for the broken link from" in str(s["reason"]), "the link")
    assert hosts[0].heal() > 0
    for process in (coord, *nodes):
        process.wait()
    assert errors(lab, 0) == errors(lab, 1) == [""] * 4


def test_a_script_that_uses_the_master_port_restarts_together(lab):
    run = lab.run(nodes=2, program=[sys.executable, "-c", MEETING])
    lab.wait_held("0-0", "0-1")
    lab.kill(pids_of(lab.wait_training(2, step=0))["n1.0"])
    lab.wait_held("1-0", "1-1")
    assert (lab.folder / "saved-0").exists()
    lab.release()
    assert "finished" in run.wait().err


def test_ranks_that_call_a_master_that_never_listened_do_not_wait(lab):
    run = lab.run("--max-restarts", 1, nodes=2, program=[sys.executable, "-c", MEETING], crash=1)
    assert "the job failed: n0.0 exited with status 1: no such data" in run.wait(1).err


def test_a_stop_gives_fixed_ranks_their_sigterm(lab):
    run = lab.run(workers=2, program=[sys.executable, "-c", MEETING])
    lab.wait_held("0-0", "0-1")
    run.press_ctrl_c()
    run.wait()
    assert len(list(lab.folder.glob("saved-*"))) == 2
    assert not restarts(lab)
