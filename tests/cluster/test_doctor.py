"""`paceline doctor` and `paceline ping`, and what they find at an address."""

import http.server
import os
import re
import signal
import socket
import threading
from pathlib import Path

import pytest
from gpus import needs_cuda
from harness import ON_DOUBLE, PACELINE, TRIPWIRED, nodes_of, wait_for


@pytest.fixture
def web_server(lab):
    with http.server.HTTPServer((lab.host, 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"{lab.host}:{server.server_port}"
        server.shutdown()


def problems_of(answer):
    problems = re.findall(r"PROBLEM  (.*)", answer.stdout)
    assert answer.returncode == bool(problems), answer.stdout + answer.stderr
    return problems


@pytest.mark.sample
def test_each_wrong_thing_at_an_address_has_its_own_message(lab, web_server):
    key = lab.keygen("key")
    coord = lab.coord("--key", key)
    lab.node(coord.address, "a", workers=0, PACELINE_KEY=key)
    node = nodes_of(lab.wait_status(nodes_of, "a node"))["a"]["address"]
    folder = lab.dir
    lab.dir = lab.folder / "other-job"
    other_job = lab.coord("--key", key)
    lab.dir, lab.paceline = lab.folder / "other-version", TRIPWIRED
    other_version = lab.coord("--key", key, wire_version=99)
    for message, flags in {
        "nothing is listening": ["--coord", f"{lab.host}:1", "--key", key],
        "speaks another protocol": ["--coord", web_server, "--key", key],
        "runs another job": ["--coord", other_job.address, "--dir", folder],
        "runs another version": ["--coord", other_version.address, "--key", key],
        "wrong key": ["--coord", coord.address, "--key", lab.keygen("wrong")],
        "asks for a key": ["--coord", coord.address],
        "is the port of a node": ["--coord", node, "--key", key],
    }.items():
        (problem,) = problems_of(lab.ask("doctor", *flags))
        assert message in problem
        for command in ("ping", "stop"):
            answer = lab.ask(command, *flags)
            assert (answer.returncode, answer.stderr) == (1, f"paceline: {problem}\n")
    assert other_job.popen.poll() is None
    assert not [e for e in lab.events() if e["kind"] == "job_stopping"]
    assert "speaks another protocol" in lab.node(web_server, "b").wait(1).err


def test_ping_says_how_to_name_a_job(lab):
    answer = lab.ask("ping")
    assert (answer.returncode, "--dir, or give HOST:PORT" in answer.stderr) == (1, True)


def test_a_silent_port_is_not_taken_for_an_empty_one(lab):
    with socket.create_server((lab.host, 0)) as server:
        answer = lab.ask("ping", f"{lab.host}:{server.getsockname()[1]}")
    assert (answer.returncode, "takes connections but does not answer" in answer.stderr) == (
        1,
        True,
    )


@pytest.mark.parametrize("flags", [[], ["--plain-bulk"]])
def test_it_checks_every_node_and_times_a_link_of_each(lab, flags):
    key = lab.keygen("key")
    coord = lab.coord("--key", key, *flags)
    for name in "abc":
        lab.node(coord.address, name, workers=0, PACELINE_KEY=key)
    nodes = nodes_of(lab.wait_status(lambda s: len(s["nodes"]) == 3, "three nodes"))
    answer = lab.ask("doctor", "--dir", lab.dir)
    # How fast a link is on a busy machine is no concern here.
    assert not [problem for problem in problems_of(answer) if "MB/s" not in problem]
    links = re.findall(r"(\w) to (\w): [0-9.]+ MB/s (\w+)", answer.stdout)
    assert links == [
        (*pair, "unencrypted" if flags else "encrypted") for pair in ("ab", "bc", "ca")
    ]
    assert answer.stdout.count("reaches the 2 other nodes") == 3
    assert answer.stdout.count("GiB free for") == 4

    assert "a coordinator answers" in lab.do("ping", "--dir", lab.dir)
    assert "a node answers" in lab.do("ping", nodes["a"]["address"], "--key", key)
    lab.kill(nodes["a"]["pid"], signal.SIGSTOP)
    assert lab.ask("ping", nodes["a"]["address"], "--key", key).returncode == 1


def test_it_finds_two_nodes_that_advertise_one_address(lab):
    coord = lab.coord()
    lab.node(coord.address, "a", workers=0)
    address = nodes_of(lab.wait_status(nodes_of, "a node"))["a"]["address"]
    lab.node(
        coord.address, "b", workers=0, PACELINE_ADVERTISE=address, PACELINE_LISTEN=f"{lab.host}:0"
    )
    lab.wait_status(lambda s: len(s["nodes"]) == 2, "two nodes")
    problems = problems_of(lab.ask("doctor", "--dir", lab.dir))
    assert [problem for problem in problems if f"a and b both advertise {address}" in problem]


def test_it_says_that_a_lost_node_is_not_checked(lab):
    node = lab.node(lab.coord().address, "a", workers=0)
    lab.wait_status(nodes_of, "a node")
    assert "has lost" not in lab.do("doctor", "--dir", lab.dir)
    lab.kill(node.pid)
    lab.wait_status(lambda s: nodes_of(s)["a"]["state"] == "down", "it lost")
    assert "it has lost 1 node, which" in lab.do("doctor", "--dir", lab.dir)


def test_a_node_whose_check_dies_does_not_pass(lab):
    key = lab.keygen("key")
    coord = lab.coord("--key", key)
    node = lab.node(coord.address, "a", workers=0, PACELINE_KEY=key)
    lab.wait_status(nodes_of, "a node")
    # The node's check waits here, until it is killed.
    kept = key.rename(lab.folder / "kept")
    os.mkfifo(key)
    doctor = lab.start(PACELINE, "doctor", "--coord", coord.address, "--key", kept)

    def find_check():
        pids = Path(f"/proc/{node.pid}/task/{node.pid}/children").read_text().split()
        return [pid for pid in pids if "--for-node" in Path(f"/proc/{pid}/cmdline").read_text()]

    lab.kill(int(wait_for(find_check, "the node's check")[0]))
    assert "PROBLEM  the check of a was cut short" in doctor.wait(1).out


def test_it_finds_a_slow_link(lab, network):
    a, b = network.add_host(), network.add_host()
    a.do("tc qdisc add dev eth0 root tbf rate 16mbit burst 16kb latency 20ms")
    lab.near_coord = b.enter
    coord = lab.coord("--insecure", listen=f"{b.address}:7400")
    for name, host in {"a": a, "b": b}.items():
        lab.node(coord.address, name, workers=0, on=host.enter, PACELINE_INSECURE=1)
    lab.wait_status(lambda s: len(s["nodes"]) == 2, "two nodes")
    assert "a to b" in problems_of(lab.ask("doctor", "--dir", lab.dir))[0]


def test_it_checks_this_machine(lab):
    assert not problems_of(lab.ask("doctor"))
    lab.near_coord = ["prlimit", "--nofile=256"]
    assert "raise the hard limit" in problems_of(lab.ask("doctor"))[0]
    lab.near_coord = []
    (lab.folder / "file").touch()
    assert "choose another --dir" in problems_of(lab.ask("doctor", "--dir", "file/job"))[0]


@needs_cuda
def test_it_checks_gpus(lab):
    assert re.search(r"ok +\d+ GPUs\n +ok +NCCL 2\.\d+", lab.do("doctor", **ON_DOUBLE))
    assert "--gpus 200" in problems_of(lab.ask("doctor", "--gpus", 200, **ON_DOUBLE))[0]
