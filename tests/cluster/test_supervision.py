"""Programs that fail or never load libpaceline, and what is left when a job is cut short."""

import os
import socket
import sys
from collections import Counter
from pathlib import Path

import pytest
from checks import LONG
from harness import COUNTER, DEADLINE, PACELINE, nodes_of, wait_for, workers_of

# Leaves a child in its own process group, and an orphan in a session of its own.
WITH_DESCENDANTS = ["sh", "-c", 'sleep 600 & (setsid sleep 600 &); exec "$@"', "sh"]


def test_a_program_that_cannot_start_fails_the_job_at_once(lab):
    run = lab.run(nodes=2, workers=2, program=["./no-such-program"]).wait(1)
    assert "cannot start ./no-such-program: No such file or directory" in run.err.splitlines()[0]
    status = lab.status()
    assert status["state"] == "failed"
    assert "cannot start ./no-such-program" in status["reason"]
    assert [worker["restarts"] for worker in workers_of(status).values()] == [0] * 4


@pytest.mark.sample
@pytest.mark.parametrize(
    ("ending", "how"),
    [("exit 3", "exited with status 3"), ("kill -SEGV $$", "crashed with signal 11")],
)
def test_a_program_that_crashes_shows_its_own_error_first(lab, ending, how):
    script = f"ulimit -c 0; printf 'bad learning rate \\377' >&2; {ending}"
    run = lab.run("--max-restarts", 2, nodes=2, program=["sh", "-c", script]).wait(1)
    lines = run.err.splitlines()
    assert lines[0][:-1] in ("[n0.0] bad learning rate ", "[n1.0] bad learning rate ")
    assert how in lines[-1]
    status = lab.status()
    assert status["state"] == "failed"
    assert status["reason"].endswith(": bad learning rate ?")
    assert [(w["state"], w["restarts"]) for w in workers_of(status).values()] == [("dead", 0)] * 2


def test_a_plain_program_is_supervised_and_its_output_kept(lab):
    script = 'echo "out of $PACELINE_WORKER"; echo "err of $PACELINE_WORKER" >&2'
    run = lab.run(nodes=2, program=["sh", "-c", script]).wait()
    assert sorted(run.out.splitlines()) == ["out of n0.0", "out of n1.0"]
    assert "[n1.0] err of n1.0\n" in run.err
    assert lab.status()["state"] == "stopped"
    one = lab.do("logs", "--dir", lab.dir, "n1.0")
    assert sorted(one.splitlines()) == ["err of n1.0", "out of n1.0"]
    assert lab.do("logs", "--dir", lab.dir).count("==> ") == 2
    assert lab.ask("logs", "--dir", lab.dir, "n7.0").returncode == 1


def test_a_kill_from_outside_uses_up_no_restart(lab):
    script = (
        'echo x >>"$TEST_DIR/starts"; [ "$(wc -l <"$TEST_DIR/starts")" -ge 3 ] || kill -KILL $$'
    )
    lab.run("--max-restarts", 0, program=["sh", "-c", script]).wait()
    assert workers_of(lab.status())["n0.0"]["restarts"] == 2


def test_a_second_job_on_a_folder_in_use_is_refused(lab):
    first = lab.run(hold="n0.0:3")
    lab.wait_held("n0.0")
    assert f"in use by another job (process {first.pid})" in lab.run().wait(1).err
    coord = lab.start(PACELINE, "coord", "--dir", lab.dir, "--listen", "127.0.0.1:0")
    assert "in use by another job" in coord.wait(1).err
    lab.release()
    first.wait()


def fact_of(pid, name):
    try:
        return Path(f"/proc/{pid}/{name}").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return ""


def sleepers(lab):
    return {pid for pid in lab.live_pids() if fact_of(pid, "comm") == "sleep\n"}


def is_free(address):
    host, port = address.rsplit(":", 1)
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((host, int(port)))
        except OSError:
            return False
        return True


class Footprint:
    """The ports and shared memory of a running job."""

    def __init__(self, lab, addresses):
        self.lab = lab
        self.addresses = addresses
        assert not any(map(is_free, self.addresses))
        mappings = "".join(fact_of(pid, "maps") for pid in lab.live_pids())
        # A memfd has no name to leave behind: it is gone with the last process that holds it.
        self.uses_memfds = "/memfd:paceline" in mappings
        assert "/dev/shm/" not in mappings
        assert "/SYSV" not in mappings

    def assert_gone(self, but=()):
        assert self.lab.live_pids() == set(but)
        wait_for(lambda: all(map(is_free, self.addresses)), "the ports close")


@pytest.mark.parametrize("how", ["ctrl-c", "sigkill"])
@pytest.mark.parametrize("program", [[COUNTER], ["sleep", "600"]], ids=["trainer", "plain"])
def test_nothing_outlives_run(lab, program, how):
    plain = program != [COUNTER]
    lab.slow_down()
    run = lab.run(nodes=2, workers=2, program=[*WITH_DESCENDANTS, *program], **LONG)
    status = lab.wait_status(
        lambda s: sum(bool(w["pid"]) for w in workers_of(s).values()) == 4 and (plain or s["step"]),
        "the workers",
    )
    wait_for(lambda: len(sleepers(lab)) == (12 if plain else 8), "the descendants")
    addresses = [node["address"] for node in status["nodes"]]
    footprint = Footprint(lab, [*addresses, (lab.dir / "contact").read_text().split()[0]])
    assert footprint.uses_memfds != plain
    if how == "ctrl-c":
        run.press_ctrl_c()
        run.wait()
    else:
        lab.kill(run.pid)
        wait_for(lambda: not lab.live_pids(), "everything end")
    footprint.assert_gone()


def test_nothing_outlives_a_killed_node(lab):
    lab.slow_down()
    coord = lab.coord("--checkpoint-dir", lab.folder / "volume")
    node = lab.node(coord.address, "a", 2, [*WITH_DESCENDANTS, COUNTER], **LONG)
    footprint = Footprint(lab, [nodes_of(lab.wait_training(2))["a"]["address"]])
    wait_for(lambda: len(sleepers(lab)) == 4, "the descendants")
    lab.kill(node.pid)
    wait_for(lambda: lab.live_pids() == {coord.pid}, "the node's processes end")
    footprint.assert_gone(but=[coord.pid])


@pytest.mark.parametrize("victim", ["worker", "subreaper"])
def test_a_dead_workers_descendants_are_ended(lab, victim):
    lab.run(program=[*WITH_DESCENDANTS, "sleep", "600"])
    status = lab.wait_status(lambda s: workers_of(s).get("n0.0", {}).get("pid"), "the worker")
    before = wait_for(lambda: len(pids := sleepers(lab)) == 3 and pids, "the descendants")
    pid = workers_of(status)["n0.0"]["pid"]
    subreaper = int(Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[1])
    lab.kill(pid if victim == "worker" else subreaper)
    wait_for(lambda: not before & lab.live_pids(), "them end")
    lab.wait_status(lambda s: workers_of(s)["n0.0"]["pid"] not in (None, pid), "a new worker")


def test_a_second_ctrl_c_ends_a_job_that_cannot_stop(lab):
    run = lab.run(nodes=2, hold="n1.0:3")
    lab.wait_held("n1.0")
    run.press_ctrl_c()
    lab.wait_event("job_stopping")
    run.press_ctrl_c()
    run.wait(1)
    assert not lab.live_pids()


def test_a_worker_that_ignores_sigterm_is_killed(lab):
    script = 'trap "" TERM; touch "$TEST_DIR/held-n0.0"; sleep 600'
    run = lab.run(program=["sh", "-c", script])
    lab.wait_held("n0.0")
    run.press_ctrl_c()
    run.wait()
    assert not lab.live_pids()


def test_an_error_after_the_loop_fails_the_job_but_keeps_its_work(lab):
    script = '"$0" || exit; [ $PACELINE_WORKER = n0.0 ] || { echo cannot export >&2; exit 3; }'
    run = lab.run(nodes=2, program=["sh", "-c", script, COUNTER]).wait(1)
    reason = "step 104 is done and saved, but then n1.0 exited with status 3: cannot export"
    assert run.err.splitlines()[-1].endswith(reason)
    status = lab.status()
    assert (status["state"], status["reason"]) == ("failed", reason)
    assert len(lab.take_finals()) == 2
    lab.run().wait()
    assert lab.take_finals()["n0.0"]["computed"] == 0


def test_a_program_that_is_always_killed_is_given_up(lab):
    run = lab.run(program=["sh", "-c", "kill -KILL $$"]).wait(1)
    assert "10 times in a row before doing a step; check whether memory runs out" in run.err


def test_a_finished_job_does_not_wait_for_a_restart(lab):
    script = 'if [ -e "$TEST_DIR/crashed-$PACELINE_WORKER" ]; then exec sleep 600; fi; exec "$0"'
    lab.run(nodes=2, program=["sh", "-c", script, COUNTER], crash="n1.0:3", **LONG).wait()
    assert lab.status()["state"] == "finished"


def test_a_workers_child_cannot_take_its_place(lab):
    script = """
        (until [ -e "$TEST_DIR/held-n0.0" ]; do sleep 0.01; done; "$0"; touch "$TEST_DIR/release") &
        exec "$0"
    """
    run = lab.run(program=["sh", "-c", script, COUNTER], hold="n0.0:3").wait()
    assert "this worker has had its job" in run.err
    assert not lab.events("worker_died")
    assert lab.take_finals()["n0.0"]["steps"] == 104


def test_long_lines_of_several_workers_stay_whole(lab):
    script = "import os\nfor _ in range(100): print(os.environ['PACELINE_WORKER'] * 20000)"
    run = lab.run(nodes=2, workers=2, program=[sys.executable, "-c", script]).wait()
    names = ["n0.0", "n0.1", "n1.0", "n1.1"]
    assert Counter(run.out.splitlines()) == {name * 20000: 100 for name in names}


def test_a_reader_that_has_stopped_does_not_deafen_run(lab):
    unread, pipe = os.pipe()
    script = 'head -c 1100000 /dev/zero; touch "$TEST_DIR/held-n0.0"; exec yes'
    run = lab.run(program=["sh", "-c", script], streams={"stdout": pipe, "stderr": pipe})
    lab.wait_held("n0.0")
    run.press_ctrl_c()
    lab.wait_event("job_stopped")
    run.press_ctrl_c()
    run.popen.wait(DEADLINE)
    assert not lab.live_pids()
    os.close(unread)
    os.close(pipe)
