"""The limits on cores and memory are those of the process's own cgroup, and of those above it."""

import contextlib
import os
import re
from pathlib import Path

import pytest
from harness import PACELINE, wait_for

GIB = 1 << 30
CORES = len(os.sched_getaffinity(0))
NO_LIMIT = 9223372036854771712

MEMINFO = f"MemTotal: {64 << 20} kB\nMemFree: 1 kB\nMemAvailable: {40 << 20} kB\n"
SWAP = f"SwapCached: 0 kB\nSwapTotal: {16 << 20} kB\nSwapFree: {10 << 20} kB\n"

UNIFIED = ["/ {top} rw shared:4 - cgroup2 cgroup2 rw"]
SEPARATE = [
    "{root} {top}/cpuset rw - cgroup cgroup rw,cpuset",
    "{root} {top}/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct",
    "{root} {top}/memory rw - cgroup cgroup rw,memory",
    "/ {top}/unified rw - cgroup2 cgroup2 rw",
]


def version_2(folder, limit, used, cache=0, shared=0):
    return {
        f"{folder}/memory.max": limit * GIB,
        f"{folder}/memory.current": used * GIB,
        f"{folder}/memory.stat": f"anon 1\nfile {(cache + shared) * GIB}\n"
        f"inactive_file {cache * GIB // 4}\nactive_file {cache * GIB // 4 * 3}",
    }


def version_1(folder, limit, used, cache=0, above=None, with_swap=None):
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit * GIB if limit else NO_LIMIT,
        f"memory/{folder}/memory.usage_in_bytes": used * GIB,
        f"memory/{folder}/memory.memsw.usage_in_bytes": used * GIB,
        f"memory/{folder}/memory.stat": "inactive_file 0\n"
        f"hierarchical_memory_limit {(above or limit) * GIB}\n"
        f"hierarchical_memsw_limit {with_swap * GIB if with_swap else NO_LIMIT}\n"
        f"total_inactive_file {cache * GIB}\ntotal_active_file 0",
    }


def quota_1(folder, quota):
    return {
        f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": quota,
        f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000,
    }


# The cgroup, the mounts and their root, the files, the swap, and the cores, memory and free memory.
MACHINES = {
    "no cgroups": ("/", [], "/", {}, SWAP, (CORES, 80, 50)),
    "no limits": (
        "/user",
        UNIFIED,
        "/",
        {"user/cpu.max": "max 100000", "user/memory.max": "max"},
        "",
        (CORES, 64, 40),
    ),
    "a container": (
        "/",
        UNIFIED,
        "/",
        {"cpu.max": "150000 100000", **version_2(".", 8, 7, cache=4, shared=2)},
        "",
        (min(CORES, 2), 8, 5),
    ),
    "the lower limit is ours, and the fuller one above": (
        "/slurm/job/step/task",
        UNIFIED,
        "/",
        {
            "slurm/job/cpu.max": "50000 100000",
            "slurm/job/step/task/cpu.max": "max 100000",
            "slurm/other/memory.max": GIB,
            **version_2("slurm/job/step", 8, 1),
            **version_2("slurm/job", 12, 10),
        },
        "",
        (1, 8, 2),
    ),
    "over its limit": ("/a", UNIFIED, "/", version_2("a", 2, 3), "", (CORES, 2, 0)),
    "the machine is fuller": ("/a", UNIFIED, "/", version_2("a", 50, 1), "", (CORES, 50, 40)),
    "some swap": (
        "/a",
        UNIFIED,
        "/",
        {"a/memory.swap.max": 3 * GIB, "a/memory.swap.current": GIB, **version_2("a", 8, 7)},
        SWAP,
        (CORES, 11, 3),
    ),
    "version 1, under Slurm": (
        "/slurm/job/task",
        SEPARATE,
        "/",
        {
            **quota_1("slurm/job/task", -1),
            **quota_1("slurm/job", 100000),
            **version_1("slurm/job/task", None, 1, above=8, with_swap=9),
            **version_1("slurm/job", 8, 7, cache=2, with_swap=9),
        },
        SWAP,
        (1, 9, 4),
    ),
    "version 1, in a container below a limit that it cannot see": (
        "/task/a\\x2db.scope",
        SEPARATE,
        "/task/a\\134x2db.scope",
        {
            **quota_1(".", 100000),
            **version_1(".", None, 1, above=4),
            "memory/memory.swappiness": 0,
        },
        SWAP,
        (1, 4, 3),
    ),
}


def seen_by_the_doctor(lab, *before):
    doctor = lab.start(*before, PACELINE, "doctor")
    doctor.popen.wait()
    found = re.search(r"(\d+) cores? and (\S+) GiB of memory to use, of which (\S+)", doctor.out)
    assert found, doctor.out + doctor.err
    return tuple(map(float, found.groups()))


@pytest.mark.parametrize("machine", MACHINES)
def test_the_limits_on_each_kind_of_machine(lab, machine):
    name, mounts, root, files, swap, expected = MACHINES[machine]
    top = lab.folder / "cgroups"
    for path, text in files.items():
        (top / path).parent.mkdir(parents=True, exist_ok=True)
        (top / path).write_text(f"{text}\n")
    separate = f"3:cpuset:/other\n2:cpu,cpuacct:{name}\n1:memory:{name}\n0::/other\n"
    (lab.folder / "cgroup").write_text(separate if mounts is SEPARATE else f"0::{name}\n")
    point = str(top).replace(" ", "\\040")
    lines = ["/ / rw - ext4 /dev/sda rw", *(line.format(top=point, root=root) for line in mounts)]
    (lab.folder / "mountinfo").write_text("".join(f"2 1 0:1 {line}\n" for line in lines))
    (lab.folder / "meminfo").write_text(MEMINFO + swap)
    script = """
        mount --bind meminfo /proc/meminfo
        mount --bind cgroup /proc/$$/cgroup
        mount --bind mountinfo /proc/$$/mountinfo
        exec "$0" "$@"
    """
    unshare = ["unshare", "--mount", *([] if os.geteuid() == 0 else ["--map-root-user"])]
    assert seen_by_the_doctor(lab, *unshare, "sh", "-ec", script) == expected


@pytest.fixture
def limited(lab):
    """Words that run a command in a real cgroup, whose parent has half a core and 1 GiB."""
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = {part: line.split(":")[2] for line in lines for part in line.split(":")[1].split(",")}
    limits = {
        "cpu": {"cpu.cfs_quota_us": 50000},
        "memory": {"memory.limit_in_bytes": GIB, "memory.swappiness": 0},
    }
    if "memory" not in own:
        limits = {"": {"cpu.max": "50000 100000", "memory.max": GIB, "memory.swap.max": 0}}

    def is_removed(folder):
        with contextlib.suppress(OSError):
            folder.rmdir()
        return not folder.exists()

    made = []
    try:
        for controller, files in limits.items():
            folder = Path(f"/sys/fs/cgroup/{controller}{own[controller]}/paceline-test-{lab.mark}")
            folder.mkdir()
            made.append(folder)
            for name, value in files.items():
                (folder / name).write_text(str(value))
            (folder / "task").mkdir()
    except (OSError, KeyError) as error:
        pytest.skip(f"cannot make a cgroup: {error}")
    else:
        moves = [f"echo $$ > '{folder}/task/cgroup.procs'" for folder in made]
        yield ["sh", "-ec", "; ".join([*moves, 'exec "$0" "$@"'])]
    finally:
        lab.kill_everything()
        for folder in [below for top in made for below in (top / "task", top)]:
            wait_for(lambda folder=folder: is_removed(folder), "the cgroup empty")


def test_in_a_real_cgroup_shared_memory_is_taken_and_page_cache_is_not(lab, limited):
    script = """
        mkdir memory; mount -t tmpfs none memory; fallocate -l 280M memory/taken
        truncate -s 300M cached; cat cached > /dev/null
        exec "$0" "$@"
    """
    seen = seen_by_the_doctor(lab, *limited, "unshare", "--mount", "sh", "-ec", script)
    assert seen == (1, 1.0, 0.7)


def test_a_workers_threads_follow_a_real_quota(lab, limited):
    worker = ["sh", "-c", "echo $OMP_NUM_THREADS"]
    run = ["env", "-u", "OMP_NUM_THREADS", PACELINE, "run", "--dir", lab.dir, "--", *worker]
    assert lab.start(*limited, *run).wait().out == "1\n"
