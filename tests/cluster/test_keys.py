"""Keys, and what callers without them can do."""

import contextlib
import os
import random
import socket
import stat
from pathlib import Path

import pytest
from harness import nodes_of, wait_for

SETTINGS = {"epochs": 30, "ballast": 36_000, "dawdle_ms": 20}
COMMANDS = [["status"], ["events"], ["logs"], ["stop"], ["drain", "a"], ["checkpoint", "save"]]


def start(lab, *flags):
    key = lab.keygen("key")
    lab.slow_down()
    coord = lab.coord("--exact", "--key", key, "--min-nodes", 2, *flags)
    nodes = [lab.node(coord.address, name, PACELINE_KEY=key, **SETTINGS) for name in "ab"]
    lab.wait_training(2)
    return coord, nodes


def assert_undisturbed(lab, *processes):
    lab.wait_steps(3)
    lab.finish(*processes, workers=["a.0", "b.0"], **SETTINGS)
    kinds = {event["kind"] for event in lab.events()}
    assert not kinds & {"node_lost", "node_excluded", "worker_died", "job_stopping", "node_left"}


def connect(address):
    host, port = address.rsplit(":", 1)
    return socket.create_connection((host, int(port)), timeout=60)


def zmtp_greeting(mechanism):
    return b"\xff" + bytes(8) + b"\x7f\x03\x00" + mechanism.ljust(52, b"\0")


def mechanism_of(address):
    with connect(address) as connection:
        connection.sendall(zmtp_greeting(b"NULL")[:11])
        return connection.makefile("rb").read(32)[12:].rstrip(b"\0")


def command(name, body):
    return bytes([4, 1 + len(name) + len(body), len(name)]) + name + body


def read_to_the_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while block := connection.recv(4096):
            received += block
    return received


def is_refused(connection):
    """libzmq answers with ZAP's status, and hangs up only when the handshake's time is over."""
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while not received.endswith(b"\x03400") and (block := connection.recv(4096)):
            received += block
            if b"WELCOME" in received:
                return False
    return True


def test_keygen_makes_a_private_file_and_replaces_none(lab):
    key = lab.keygen("key")
    text = key.read_text()
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    assert text != lab.keygen("other").read_text()
    again = lab.ask("keygen", key)
    assert (again.returncode, "exists" in again.stderr) == (1, True)
    lab.do("keygen", "--if-missing", key)
    assert key.read_text() == text


@pytest.mark.sample
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda key: key.chmod(0o644), "chmod 600"),
        (lambda key: key.chmod(0o640), "chmod 600"),
        (lambda key: key.write_text(key.read_text()[:-2]), "is not a key"),
        (lambda key: key.unlink(), "paceline keygen"),
    ],
)
def test_a_bad_key_is_refused_and_never_quoted(lab, spoil, message):
    key = lab.keygen("key")
    secret = key.read_text().split()[1][:20]
    spoil(key)
    address = f"{lab.host}:7400"
    for words, status in [
        (["coord", "--listen", address], 2),
        (["node", "--coord", address, "--workers", 0], 2),
        (["status", "--coord", address], 1),
    ]:
        answer = lab.ask(*words, "--key", key)
        assert answer.returncode == status
        assert message in answer.stderr
        assert secret not in answer.stderr


def test_status_names_a_bad_key_that_it_found_through_the_folder(lab):
    key = lab.keygen("key")
    lab.coord("--key", key)
    key.chmod(0o644)
    answer = lab.ask("status", "--dir", lab.dir)
    assert (answer.returncode, "chmod 600" in answer.stderr) == (1, True)


def test_a_key_in_place_of_its_path_is_never_quoted(lab):
    heading, secret = lab.keygen("key").read_text().split()
    for words in [[heading, secret], [f"{heading} {secret}"], [secret]]:
        answer = lab.ask("status", "--key", *words)
        assert (answer.returncode, "not the key itself" in answer.stderr) == (2, True)
        assert secret not in answer.stderr
    lab.coord("--key", lab.keygen(heading).name)


@pytest.mark.parametrize("wrong", [False, True])
def test_a_stranger_can_neither_join_nor_read_nor_command(lab, wrong):
    coord, nodes = start(lab)
    variables = {"PACELINE_KEY": lab.keygen("wrong")} if wrong else {}
    message = "wrong key for" if wrong else "asks for a key"
    assert message in lab.node(coord.address, "c", **variables).wait(1).err
    for words in COMMANDS:
        answer = lab.ask(*words, "--coord", coord.address, **variables)
        assert (answer.returncode, answer.stdout) == (1, "")
        assert message in answer.stderr
    if wrong:
        assert message in lab.ask("status", "--dir", lab.dir, **variables).stderr
    assert list(nodes_of(lab.status())) == ["a", "b"]
    assert not lab.checkpoints()
    assert_undisturbed(lab, coord, *nodes)


@pytest.mark.sample
@pytest.mark.parametrize(("flags", "bulk"), [([], b"CURVE"), (["--plain-bulk"], b"PLAIN")])
def test_only_tensors_may_go_unencrypted(lab, flags, bulk):
    coord, nodes = start(lab, *flags)
    address = nodes_of(lab.status())["a"]["address"]
    assert (mechanism_of(coord.address), mechanism_of(address)) == (b"CURVE", bulk)
    for password in [b"", bytes(8), os.urandom(8), os.urandom(100)]:
        with connect(address) as connection:
            hello = command(b"HELLO", bytes([0, len(password)]) + password)
            connection.sendall(zmtp_greeting(b"PLAIN") + hello)
            assert is_refused(connection)
    assert_undisturbed(lab, coord, *nodes)


def test_run_keeps_its_job_from_other_users(lab):
    job = lab.run(nodes=2, hold="n0.0:3")
    lab.wait_held("n0.0")
    key = lab.dir / "run.key"
    assert stat.S_IMODE(lab.dir.stat().st_mode) == 0o700
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    address = (lab.dir / "contact").read_text().split()[0]
    assert "asks for a key" in lab.ask("stop", "--coord", address).stderr
    lab.do("status", "--coord", address, "--key", key)
    assert mechanism_of(nodes_of(lab.status())["n0"]["address"]) == b"PLAIN"
    secret = key.read_text().split()[1]
    shown = [
        Path(f"/proc/{pid}/{part}") for pid in lab.live_pids() for part in ("cmdline", "environ")
    ]
    assert not [path for path in shown if secret.encode() in path.read_bytes()]
    lab.release()
    job.wait()
    written = [path for path in lab.folder.rglob("*") if path.is_file() and path != key]
    forms = [secret.encode(), bytes.fromhex(secret)]
    assert not [path for path in written for form in forms if form in path.read_bytes()]


def test_run_refuses_a_folder_that_anyone_can_change(lab):
    lab.dir.mkdir()
    (lab.dir / "notes").touch()
    lab.dir.chmod(0o777)
    assert "chmod o-w" in lab.run().wait(1).err
    lab.dir.chmod(0o755)
    lab.run().wait()
    assert stat.S_IMODE(lab.dir.stat().st_mode) == 0o755


def peak_kib(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0])


def send_and_hold(stack, address, data):
    connection = stack.enter_context(connect(address))
    with contextlib.suppress(ConnectionError):
        connection.sendall(data)
    return connection


def frame_heading(size):
    return b"\x06" + size.to_bytes(8, "big")


@pytest.mark.parametrize("flags", [[], ["--plain-bulk"]])
def test_noise_on_the_ports_leaves_training_and_memory_alone(lab, flags):
    coord, nodes = start(lab, *flags)
    status = lab.wait_steps(5)
    ports = {coord.pid: coord.address} | {n["pid"]: n["address"] for n in status["nodes"]}
    chance = random.Random(1)
    for pid, address in ports.items():
        before = peak_kib(pid)
        greeting = zmtp_greeting(mechanism_of(address))
        with contextlib.ExitStack() as stack:
            for _ in range(200):
                send_and_hold(stack, address, b"")
            for prefix in [b"", greeting] * 25:
                send_and_hold(stack, address, prefix + chance.randbytes(50_000))
            for size in [2 << 20, 1 << 32, (1 << 64) - 1]:
                data = greeting + frame_heading(size) + bytes(1 << 20)
                read_to_the_end(send_and_hold(stack, address, data))
            # The sanitizer keeps what is freed.
            sanitized = b"libasan" in Path(f"/proc/{pid}/maps").read_bytes()
            assert sanitized or peak_kib(pid) - before < 16 * 1024
            # Frames within the limit are buffered, but only for a few callers.
            for _ in range(300):
                send_and_hold(stack, address, greeting + frame_heading(1 << 20) + bytes(1_000_000))
            lab.wait_steps(2)
            assert sanitized or peak_kib(pid) - before < 128 * 1024
    nodes.append(lab.node(coord.address, "c", workers=0, PACELINE_KEY=lab.folder / "key"))
    wait_for(lambda: "c" in nodes_of(lab.status()), "c join")
    assert_undisturbed(lab, coord, *nodes)


def test_a_node_with_a_key_joins_no_job_without_one(lab):
    coord = lab.coord()
    node = lab.node(coord.address, "a", PACELINE_KEY=lab.keygen("key"))
    assert "runs without a key" in node.wait(1).err


def test_the_first_process_of_a_container_reaps_orphans_and_goes_on(lab):
    user = [] if os.geteuid() == 0 else ["--map-root-user"]
    orphan = 'while [ ! -e "$TEST_DIR/go" ]; do sleep 0.02; done & exec "$@"'
    lab.near_coord = ["unshare", *user, "--pid", "--fork", "sh", "-c", orphan, "sh"]
    coord = lab.coord()
    lab.near_coord = []
    first = Path(f"/proc/{coord.pid}/task/{coord.pid}/children").read_text().strip()
    children = Path(f"/proc/{first}/task/{first}/children")
    orphan = children.read_text().split()[0]
    assert Path(f"/proc/{orphan}/comm").read_text() == "sh\n"
    (lab.folder / "go").touch()
    wait_for(lambda: orphan not in children.read_text().split(), "the orphan be reaped")
    lab.node(coord.address, "a").wait()
    coord.wait()
    assert lab.status()["state"] == "finished"


def test_new_folders_are_closed_to_other_users(lab):
    coord = lab.coord()
    lab.node(coord.address, "a").wait()
    coord.wait()
    assert [path.stat().st_mode & 0o077 for path in (lab.dir, lab.folder / "a")] == [0, 0]


def test_no_node_can_pass_for_the_coordinators_copy(lab):
    assert "give another --name" in lab.node("127.0.0.1:1", "coordinator-copy").wait(2).err
