"""A copy of the state that cannot be allocated is put off, and never costs a holder its life."""

import contextlib
import re
import resource
from pathlib import Path

import pytest
from harness import COUNTER, nodes_of, pids_of, wait_for

MIB = 1 << 20
STATE_MIB = 64
LARGE = {"epochs": 64, "bulk_mib": STATE_MIB}


class AddressSpace:
    """What `ulimit -v` limits, in a worker or in its node's broker."""

    on = ()

    def __init__(self, lab, process):
        self.lab, self.process = lab, process

    def squeeze(self):
        status = self.lab.status()
        self.pid = (
            pids_of(status)["a.0"] if self.process == "worker" else nodes_of(status)["a"]["pid"]
        )
        used = re.search(r"VmSize:\s+(\d+)", Path(f"/proc/{self.pid}/status").read_text())
        self.limit(int(used[1]) * 1024 + STATE_MIB // 3 * MIB)

    def relieve(self):
        self.limit(resource.RLIM_INFINITY)

    def limit(self, size):
        resource.prlimit(self.pid, resource.RLIMIT_AS, (size, resource.RLIM_INFINITY))


class Cgroup:
    """A real one around a whole node. Beyond its limit the kernel kills, and refuses nothing."""

    def __init__(self, lab):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        own = {part: line.split(":")[2] for line in lines for part in line.split(":")[1].split(",")}
        self.is_unified = "memory" not in own
        top = "" if self.is_unified else "memory"
        self.folder = Path(f"/sys/fs/cgroup/{top}{own[top]}/paceline-test-{lab.mark}")
        self.on = ["sh", "-ec", f'echo $$ > \'{self.folder}/cgroup.procs\'; exec "$0" "$@"']

    def create(self):
        self.folder.mkdir()
        (self.folder / ("memory.swap.max" if self.is_unified else "memory.swappiness")).write_text(
            "0"
        )
        self.relieve()

    def used(self):
        name = "memory.current" if self.is_unified else "memory.usage_in_bytes"
        return int((self.folder / name).read_text())

    def squeeze(self):
        self.limit(self.used() + STATE_MIB // 3 * MIB)

    def relieve(self):
        self.limit(32 * STATE_MIB * MIB)

    def limit(self, size):
        name = "memory.max" if self.is_unified else "memory.limit_in_bytes"
        (self.folder / name).write_text(str(size))

    def is_removed(self):
        with contextlib.suppress(OSError):
            self.folder.rmdir()
        return not self.folder.exists()


@pytest.fixture
def cgroup(lab):
    made = Cgroup(lab)
    try:
        made.create()
    except OSError as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    else:
        yield made
    finally:
        lab.kill_everything()
        wait_for(made.is_removed, "the cgroup empty")


@pytest.fixture(params=["worker", "broker", "cgroup"])
def memory(request, lab):
    if request.param == "cgroup":
        return request.getfixturevalue("cgroup")
    return AddressSpace(lab, request.param)


def start(lab, memory):
    """The limit comes before the first step, in which a worker sets memory aside for its share."""
    lab.slow_down()
    coord = lab.coord("--exact")
    node = lab.node(coord.address, "a", on=memory.on, hold_at_start="a.0:0", **LARGE)
    lab.wait_held("a.0")
    lab.wait_status(lambda s: pids_of(s).get("a.0"), "its pid")
    memory.squeeze()
    lab.release()
    lab.wait_training(1, step=5)
    return coord, node


def assert_nobody_died(lab):
    assert not lab.events("worker_died") + lab.events("node_lost") + lab.events("state_lost")


def test_a_joiner_waits_until_the_holder_has_memory(lab, memory):
    coord, node = start(lab, memory)
    joiner = lab.node(coord.address, "b", **LARGE)
    cause = "a.0 has no memory for a copy of the state"
    lab.wait_status(lambda s: cause in (s["reason"] or ""), "the cause")
    assert cause in lab.wait_event("warning")["text"]
    lab.wait_steps(5)
    memory.relieve()
    assert cause not in (lab.wait_training(2)["reason"] or "")
    lab.stop(coord, node, joiner, **LARGE)
    assert_nobody_died(lab)


def test_a_joiner_waits_until_its_own_node_has_memory(lab, cgroup):
    lab.slow_down()
    coord = lab.coord("--exact")
    holder = lab.node(coord.address, "b", **LARGE)
    lab.wait_training(1)
    joiner = lab.node(coord.address, "a", on=cgroup.on, hold_at_start="a.0:0", **LARGE)
    lab.wait_held("a.0")
    cgroup.squeeze()
    lab.release()
    status = lab.wait_status(lambda s: "of memory are left" in (s["reason"] or ""), "the cause")
    assert status["reason"].startswith("a.0 is joining")
    cgroup.relieve()
    lab.wait_training(2)
    lab.stop(coord, holder, joiner, **LARGE)
    assert_nobody_died(lab)


def has_mapped_a_whole_copy(pid):
    spans = re.findall(
        r"^(\w+)-(\w+) .*memfd:paceline", Path(f"/proc/{pid}/maps").read_text(), re.M
    )
    return any(int(end, 16) - int(begin, 16) >= STATE_MIB * MIB for begin, end in spans)


def test_a_restarted_worker_waits_until_the_one_beside_it_has_memory(lab):
    lab.slow_down()
    coord = lab.coord("--exact")
    node = lab.node(coord.address, "a", 2, **LARGE)
    pids = pids_of(lab.wait_training(2, step=5))
    wait_for(lambda: not has_mapped_a_whole_copy(pids["a.0"]), "the start's copy given back")
    memory = AddressSpace(lab, "worker")
    memory.squeeze()
    lab.kill(pids["a.1"])
    cause = "a.0 has no memory for a copy of the state"
    lab.wait_status(lambda s: cause in (s["reason"] or ""), "the cause")
    memory.relieve()
    assert pids_of(lab.wait_training(2))["a.0"] == pids["a.0"]
    lab.stop(coord, node, **LARGE)


def test_a_save_is_put_off_until_there_is_memory(lab, memory):
    coord, node = start(lab, memory)
    cause = "a.0 has no memory for a copy of its share"
    answer = lab.ask("checkpoint", "save", "--dir", lab.dir)
    assert (answer.returncode, cause in answer.stderr) == (1, True), answer
    assert cause in lab.wait_steps(5)["reason"]
    assert [cause in event["text"] for event in lab.events("checkpoint_problem")] == [True]
    memory.relieve()
    assert not lab.wait_checkpoint(1)["checkpoint_problem"]
    lab.stop(coord, node, **LARGE)
    assert_nobody_died(lab)


def test_a_stop_waits_until_there_is_memory(lab, memory):
    coord, node = start(lab, memory)
    stop = lab.start(lab.paceline, "stop", "--dir", lab.dir)
    wait_for(lambda: "is tried until there is memory for it" in stop.err, "the cause")
    memory.relieve()
    for process in (stop, coord, node):
        process.wait()
    assert lab.status()["checkpoint"]["step"] == lab.take_finals()["a.0"]["steps"]
    assert_nobody_died(lab)


def test_holders_that_allocate_at_once_do_not_count_on_the_same_memory(lab, cgroup):
    mib = 2 * STATE_MIB
    settings = {**LARGE, "bulk_mib": mib}
    lab.slow_down()
    coord = lab.coord("--exact", "--min-nodes", 2)
    node = lab.node(coord.address, "a", 2, on=cgroup.on, **settings)
    other = lab.node(coord.address, "b", 2, **settings)
    lab.wait_training(4, step=5)
    # Two states and two of four shares stay, once the copy for the start has been given back.
    wait_for(lambda: cgroup.used() < 3 * mib * MIB, "the node's memory settle")
    # Each worker's share doubles, and there is room for only one of the new ones.
    cgroup.limit(cgroup.used() + mib * MIB * 7 // 8)
    lab.kill(other.pid)
    lab.wait_training(2)
    lab.wait_steps(20)
    cgroup.relieve()
    lab.stop(coord, node, **settings)
    assert not lab.events("worker_died") + lab.events("state_lost")


def test_the_check_at_the_start_counts_the_state(lab, cgroup):
    cgroup.limit(STATE_MIB * MIB * 7 // 4)
    run = lab.start(*cgroup.on, lab.paceline, "run", "--dir", lab.dir, "--", COUNTER, **LARGE)
    said = run.wait(1).err
    assert f"its state {STATE_MIB + 1} MiB" in said
    assert f"has {STATE_MIB * 7 // 4} MiB of memory" in said
