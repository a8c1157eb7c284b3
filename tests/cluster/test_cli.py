"""What users type, and what they see."""

import os
import pty
import re
import select
import subprocess
from datetime import datetime, timedelta, timezone

import pytest
from checks import LONG
from harness import BUILD, COUNTER, DEADLINE, PACELINE, ROOT, wait_for, workers_of

COMMANDS = ["run", "coord", "node", "status", "events", "logs", "stop", "drain"]
COMMANDS += ["doctor", "ping", "keygen"]
COMMANDS += [f"checkpoint {name}" for name in ("save", "list", "verify", "export")]


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(lab, command):
    answer = lab.ask(*command.split(), "--help")
    assert answer.returncode == 0
    assert f"Usage: paceline {command} " in answer.stdout
    for flag in ("  --dir DIR", "  --key FILE"):
        assert (flag in answer.stdout) == (command != "keygen")
    assert re.search(rf"^  {command} +\w", lab.do("--help"), re.MULTILINE)


@pytest.mark.sample
@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "Usage: paceline COMMAND"),
        ("rnu", "there is no command 'rnu'"),
        ("run", "run needs a program"),
        ("run --node 2 -- true", "unknown flag --node; did you mean --nodes?"),
        ("run -n 2 true", "unknown flag -n"),
        ("run --nodes", "--nodes needs a value"),
        ("run --dir --nodes 2 true", "--dir needs a value"),
        ("run --nodes 0 true", "--nodes: it must be at least 1"),
        ("run --nodes -1 true", "'-1' is not a whole number"),
        ("run --nodes=two true", "'two' is not a whole number"),
        ("run --keep 99999999999999999999 true", "it must be at most 1000"),
        ("run --exact=maybe true", "'maybe' is neither 1 nor 0"),
        ("run --patience 0 true", "--patience: it must be at least 0.001"),
        ("run --patience 2s true", "'2s' is not a number of seconds"),
        ("run --chaos nan true", "'nan' is not a number of seconds"),
        ("run --hang-timeout 99999999999 true", "it must be at most"),
        ("drain", "drain needs a node's name"),
        ("checkpoint", "Usage: paceline checkpoint COMMAND"),
        ("checkpoint lst", "there is no command 'checkpoint lst'"),
        ("checkpoint export", "checkpoint export needs a file to write"),
        ("drain a b", "drain does not take 'b'"),
        ("coord --listen 7400", "'7400' is not HOST:PORT"),
        ("coord --listen ::1:7400", "put IPv6 in brackets"),
        ("coord --listen tcp://localhost:7400", "leave out the part up to //"),
        ("coord --listen 127.0.0.1:70000", "a number up to 65535"),
        ("coord --listen 0.0.0.0:7400", "pass --insecure"),
        ("node true", "node needs --coord"),
        ("node --coord 127.0.0.1:7400 --name ../a true", "cannot be a node's name"),
        ("status extra", "status does not take 'extra'"),
        ("logs a b", "logs does not take 'b'"),
    ],
)
def test_wrong_usage_exits_2_and_leaves_nothing(lab, line, message):
    answer = lab.ask(*line.split())
    assert (answer.returncode, answer.stdout) == (2, "")
    assert message in answer.stderr
    assert not list(lab.folder.iterdir())


def test_flags_come_from_variables_and_the_command_line_wins(lab):
    assert "PACELINE_NODES: 'x' is not" in lab.ask("run", "true", PACELINE_NODES="x").stderr
    variables = {"PACELINE_DIR": lab.dir, "PACELINE_NODES": 3, "PACELINE_WORKERS_PER_NODE": 2}
    lab.do("run", "--nodes=1", "true", "--help", **variables)
    assert list(workers_of(lab.status())) == ["n0.0", "n0.1"]


@pytest.mark.parametrize("command", ["status", "events", "logs", "stop"])
def test_a_folder_without_a_job_is_named(lab, command):
    answer = lab.ask(command, "--dir", "nowhere")
    assert answer.returncode == 1
    assert "nowhere" in answer.stderr


@pytest.mark.sample
def test_status_while_running_and_after(lab):
    lab.slow_down()
    run = lab.run("--checkpoint-every", 5, nodes=2, workers=2, **LONG)
    status = lab.wait_status(lambda s: s["step"] > 26 and s["checkpoint"], "the second epoch")
    assert (status["state"], status["reason"], status["total_steps"]) == ("running", None, 520)
    assert (status["epoch"], status["lr"], status["plan"]) == (status["step"] // 26, 0.002, 1)
    assert {worker["commits"] for worker in workers_of(status).values()} == {None}
    assert status["loss"] > 0
    assert status["samples_per_second"] > 0
    assert status["checkpoint"]["step"] % 5 == 0
    assert [(node["name"], node["state"]) for node in status["nodes"]] == [
        ("n0", "up"),
        ("n1", "up"),
    ]
    pids = [node[key] for node in status["nodes"] for key in ("pid", "checkpoint_pid")]
    pids += [status["coordinator"]["pid"], *(w["pid"] for w in workers_of(status).values())]
    assert len(set(pids) & lab.live_pids()) == 9
    assert re.search(r"n1\.1 +training +\d+ +\d+ +2 +\d+\.\d s", lab.do("status", "--dir", lab.dir))

    watch = lab.start(PACELINE, "status", "--watch", "--dir", lab.dir)
    wait_for(lambda: "running" in watch.out and "samples/s" in run.err, "progress")
    lab.speed_up()
    assert "\x1b" not in run.wait().err
    assert "\r" not in run.err
    assert "finished" in watch.wait().out
    status = lab.status()
    assert (status["state"], status["step"], status["checkpoint"]) == (
        "finished",
        520,
        {"step": 520},
    )
    assert {worker["step"] for worker in workers_of(status).values()} == {520}
    assert lab.events()[-1]["kind"] == "job_finished"


def test_a_terminal_gets_a_bar_and_a_line_for_each_fault(lab):
    screen, terminal = pty.openpty()
    seen = bytearray()

    def read_until(pattern):
        while not re.search(pattern, seen.decode()):
            assert select.select([screen], [], [], DEADLINE)[0], seen
            seen.extend(os.read(screen, 4096))

    lab.slow_down()
    streams = {"stdout": terminal, "stderr": terminal}
    run = lab.run(workers=2, program=[COUNTER], streams=streams, TERM="xterm", **LONG)
    read_until(r"\r\[[#.]+\] \d+/520  loss [\d.]+  \d+ samples/s  2 workers  [\d:]+ left")
    lab.kill(workers_of(lab.status())["n0.1"]["pid"])
    read_until(r"paceline: n0\.1 was killed by signal 9.*\n")
    read_until(r"paceline: n0\.1 has joined.*\n")
    lab.speed_up()
    read_until("finished all 520 steps")
    run.wait()
    os.close(terminal)
    os.close(screen)


def test_the_library_exports_only_its_header_and_needs_no_zeromq():
    def output(*words):
        return subprocess.run(words, capture_output=True, text=True, check=True).stdout

    library = BUILD / "libpaceline.so"
    header = (ROOT / "worker/paceline.h").read_text()
    declared = set(re.findall(r"^[a-z].*\b(pace_\w+)\(", header, re.MULTILINE))
    assert set(re.findall(r" T (\w+)", output("nm", "-D", library))) == declared
    used = set(re.findall(r" U (\w+)", output("nm", "-D", library)))
    assert not used & {"exit", "abort", "stdout", "stderr"}
    assert "zmq" not in output("readelf", "-d", library)


def test_lines_that_go_to_no_terminal_have_a_time_and_a_level(lab):
    before = datetime.now(timezone.utc) - timedelta(seconds=1)
    coord = lab.coord("--max-restarts", 0)
    node = lab.node(coord.address, "a", program=["sh", "-c", "exit 3"])
    coord.wait(1)
    node.wait(1)
    run = lab.run("--max-restarts", 0, program=["sh", "-c", "exit 3"]).wait(1)
    for process in (coord, node, run):
        lines = [line.split(" ", 3) for line in process.err.splitlines()]
        for time, _, name, _ in lines:
            assert before <= datetime.fromisoformat(time) <= datetime.now(timezone.utc)
            assert name == "paceline:"
        levels = {text.partition(":")[0].partition(";")[0]: level for _, level, _, text in lines}
        assert levels["the job failed"] == "error"
    assert f" info paceline: listening on {coord.address}" in coord.err
    assert " warning paceline: a.0 exited with status 3" in coord.err
