"""Whom the dashboard answers, and who can reach a script's store."""

import json
import sys

import pytest
from harness import PACELINE, wait_for
from ports import open_ports

ASK = """
import http.client, json, sys
answers = {}
for name in sys.argv[2:]:
    connection = http.client.HTTPConnection("127.0.0.1:7480")
    connection.request("GET", sys.argv[1], headers={"Host": name})
    answers[name] = connection.getresponse().status
print(json.dumps(answers))
"""

ALWAYS = {"localhost:8000", "10.1.2.3:7480", "[::1]:7480"}
PRIVATE = {"coord:7480", "paceline-coord.team.svc.cluster.local", "HOST.corp.example:7480"}
FOREIGN = {"elsewhere.example:7480", "host.elsewhere.example", "coord.example", "coor.d", "a:b:c"}


@pytest.mark.parametrize(
    ("flags", "answered"),
    [
        (["--http", 7480], ALWAYS),
        (["--http", "0.0.0.0:7480"], ALWAYS | PRIVATE),
        (["--http", "0.0.0.0:7480", "--http-names", "x,coord,"], ALWAYS | {"coord:7480"}),
        (["--http", 7480, "--http-names", "Coord.example"], ALWAYS | {"coord.example"}),
        (["--http", 7480, "--http-names", "*"], ALWAYS | PRIVATE | FOREIGN - {"a:b:c"}),
    ],
)
def test_the_dashboard_answers_to_no_name_that_a_web_site_could_have(lab, network, flags, answered):
    host = network.add_host()
    hosts = lab.folder / "hosts"
    hosts.write_text(f"{host.address} host.corp.example host\n")
    words = [PACELINE, "run", "--dir", lab.dir, *flags, "--", "sh", "-c", "echo up; sleep 1000"]
    run = lab.start(*host.knowing(hosts), *words)
    wait_for(lambda: run.out, "the worker start")

    def ask(path):
        names = ALWAYS | PRIVATE | FOREIGN
        return json.loads(
            lab.start(*host.enter, sys.executable, "-c", ASK, path, *names).wait().out
        )

    wait_for(lambda: set(ask("/healthz").values()) == {200}, "the dashboard be healthy")
    for path in ("/metrics", "/status.json"):
        answers = ask(path)
        assert answers == {name: 200 if name in answered else 403 for name in answers}


# As a framework's store does: it listens everywhere, and calls itself. It is then opened anew.
STORE = """
import os, socket, sys, time
port = int(os.environ["MASTER_PORT"])

def wait_for_cue(name):
    print(name)
    while not os.path.exists(name):
        time.sleep(0.01)

for turn in "12" if os.environ["RANK"] == "0" else ():
    with socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True) as store:
        print("listening")
        held = [store.accept()[0]] if turn == "1" else []
        own = socket.create_connection((sys.argv[1] or os.environ["MASTER_ADDR"], port))
        held.append(store.accept()[0])
        wait_for_cue(f"serving-{turn}")
        socket.create_connection(own.getpeername()).close()
        for connection in held:
            connection.close()
"""

EARLY_CALLER = "import socket, sys; assert not socket.create_connection(sys.argv[1:]).recv(1)"
PORT = 29500


def call_early(lab, process, host, stranger):
    wait_for(lambda: "listening" in process.out, "the store listen")
    caller = lab.start(*stranger.enter, sys.executable, "-c", EARLY_CALLER, host.address, PORT)
    wait_for(lambda: "serving-1" in process.out, "the store serve")
    return caller


def test_a_store_on_one_machine_is_closed_to_others_each_time_it_opens(lab, network):
    host, stranger = network.add_host(), network.add_host()
    worker = ["sh", "-c", '"$0" "$@"; exit', sys.executable, "-c", STORE, ""]
    flags = ["--dir", lab.dir, "--master-port", PORT, "--max-restarts", 0]
    run = lab.start(*host.enter, PACELINE, "run", *flags, "--", *worker)
    call_early(lab, run, host, stranger).wait()
    assert open_ports(lab, host, stranger) == []
    (lab.folder / "serving-1").touch()
    wait_for(lambda: "serving-2" in run.out, "the second store")
    wait_for(lambda: not open_ports(lab, host, stranger), "that one closed")
    (lab.folder / "serving-2").touch()
    run.wait()


@pytest.mark.parametrize("why", ["the script's own address", "a second machine"])
def test_a_store_that_is_needed_beyond_loopback_stays_open(lab, network, why):
    host, other = network.add_host(), network.add_host()
    store = [sys.executable, "-c", STORE, host.address if "own" in why else ""]
    if "own" in why:
        flags = ["--dir", lab.dir, "--master-port", PORT]
        first = lab.start(*host.enter, PACELINE, "run", *flags, "--", *store)
    else:
        lab.near_coord = host.enter
        settings = {"PACELINE_INSECURE": 1, "PACELINE_MASTER_PORT": PORT}
        lab.coord("--min-nodes", 2, "--insecure", listen="0.0.0.0:7400")
        first = lab.node("127.0.0.1:7400", "a", program=store, on=host.enter, **settings)
        lab.wait_event("node_joined")
        idle = ["sleep", 1000]
        lab.node(f"{host.address}:7400", "b", program=idle, on=other.enter, **settings)
    caller = call_early(lab, first, host, other)
    # Each of these takes about as long as the subreaper pauses between two looks.
    assert all(PORT in open_ports(lab, host, other) for _ in range(10))
    assert caller.popen.poll() is None


# Runs a command for which pidfd_getfd fails, as under Docker's default seccomp profile.
AS_IN_A_CONTAINER = """
import ctypes, errno, os, struct, sys
LOAD, JUMP_IF_EQUAL, RETURN, PIDFD_GETFD = 0x20, 0x15, 0x06, 438
rules = [(LOAD, 0, 0, 0), (JUMP_IF_EQUAL, 0, 1, PIDFD_GETFD),
         (RETURN, 0, 0, 0x50000 | errno.EPERM), (RETURN, 0, 0, 0x7FFF0000)]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *rule) for rule in rules))
prctl = ctypes.CDLL(None).prctl
assert prctl(38, 1, 0, 0, 0) == 0
assert prctl(22, 2, struct.pack("HP", len(rules), ctypes.addressof(code)), 0, 0) == 0
os.execv(sys.argv[1], sys.argv[1:])
"""

LISTEN = """
import os, socket, sys, time
port = int(os.environ["MASTER_PORT"])
with socket.create_server((sys.argv[1], port)), socket.create_connection((sys.argv[2], port)):
    print("listening")
    while not os.path.exists("release"):
        time.sleep(0.01)
"""


def listen_in_a_container(lab, host, address, *flags, dialled="127.0.0.1"):
    flags = ["--dir", lab.dir, "--master-port", PORT, *flags]
    container = [*host.enter, sys.executable, "-c", AS_IN_A_CONTAINER]
    worker = [sys.executable, "-c", LISTEN, address, dialled]
    return lab.start(*container, PACELINE, "run", *flags, "--", *worker)


def test_a_store_that_cannot_be_closed_fails_the_job_by_name(lab, network):
    error = listen_in_a_container(lab, network.add_host(), "0.0.0.0").wait(1).err
    assert "cannot be closed (Operation not permitted)" in error
    assert "--open-master-port" in error


@pytest.mark.parametrize(
    ("address", "flags", "ports"),
    [("127.0.0.1", [], []), ("0.0.0.0", ["--open-master-port"], [PORT]), ("", [], [PORT])],
    ids=["on loopback", "by the flag", "dialled at the machine's address"],
)
def test_a_store_that_need_not_be_closed_is_left_alone(lab, network, address, flags, ports):
    host, other = network.add_host(), network.add_host()
    dialled = "127.0.0.1" if address else host.address
    run = listen_in_a_container(lab, host, address, *flags, dialled=dialled)
    wait_for(lambda: "listening" in run.out, "the store listen")
    assert all(open_ports(lab, host, other) == ports for _ in range(10))
    lab.release()
    run.wait()
