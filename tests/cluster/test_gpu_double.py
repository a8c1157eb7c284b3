"""The doubles of CUDA and NCCL are strict, and the product's GPU layer satisfies them."""

import os
import signal
from pathlib import Path

import pytest
from gpus import counters, needs_cuda
from harness import BUILD, DOUBLE, wait_for

MISUSE = BUILD / "test-gpu-misuse"
DEVICE = BUILD / "test-gpu-device"

pytestmark = needs_cuda

MISUSES = {
    "read_after_write": "unordered use",
    "write_after_read": "unordered use",
    "early_record": "unordered use",
    "lucky_timing": "unordered use",
    "legacy_stream": "unordered use",
    "shared_pinned_bytes": "unordered use",
    "unordered_input": "unordered use",
    "pageable": "not pinned memory",
    "read_only": "registered as read-only",
    "copy_bounds": "out of bounds",
    "kernel_bounds": "out of bounds",
    "kernel_alignment": "misaligned",
    "kernel_in_place": "buffers that overlap",
    "shifted_in_place": "buffers that overlap",
    "freed_memory": "not device memory",
    "host_buffer": "not device memory",
    "destroyed_stream": "stream that does not exist",
    "blocking": "a blocking communicator",
    "call_while_joining": "is in progress",
    "call_while_launching": "is in progress",
    "record_while_launching": "before NCCL's launch",
    "call_after_abort": "communicator that does not exist",
}
MISMATCHES = [
    "other_count",
    "other_type",
    "other_op",
    "other_kind",
    "other_receive",
    "missing_receive",
]


@pytest.fixture(autouse=True)
def _all_gpus_visible(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def start_rank(lab, *words, rank=0, **settings):
    name = f"w{rank}"
    return lab.start(*words, rank=rank, PACELINE_WORKER=name, LD_LIBRARY_PATH=DOUBLE, **settings)


def start(lab, *words, ranks, **settings):
    return [start_rank(lab, *words, rank=rank, ranks=ranks, **settings) for rank in range(ranks)]


def finish(processes):
    return [process.wait().out for process in processes]


def take_violations(lab):
    """Removes them, since these tests expect them."""
    path = lab.folder / "gpu-violations"
    text = path.read_text()
    path.unlink()
    return text


def is_stopped(process):
    return Path(f"/proc/{process.pid}/stat").read_text().rpartition(") ")[2][0] == "T"


@pytest.mark.sample
def test_each_misuse_is_rejected_and_its_twin_is_not(lab):
    for case, words in MISUSES.items():
        start_rank(lab, MISUSE, case).wait()
        refused = start_rank(lab, MISUSE, case, wrong=1).wait(-signal.SIGABRT)
        assert refused.err.startswith("gpu double: ")
        assert words in refused.err, case
        assert take_violations(lab) == refused.err


@pytest.mark.parametrize("case", MISMATCHES)
def test_mismatched_calls_are_rejected(lab, other_lab, case):
    finish(start(other_lab, MISUSE, case, ranks=2))
    ranks = start(lab, MISUSE, case, ranks=2, wrong=1)
    # The rank that notices first may leave the other waiting.
    wait_for(lambda: -signal.SIGABRT in [rank.popen.poll() for rank in ranks], "a rank abort")
    for rank in ranks:
        rank.popen.kill()
        rank.popen.wait()
    assert "mismatched calls" in take_violations(lab)


@pytest.mark.parametrize(
    ("settings", "count"),
    [
        ({}, 8),
        ({"gpus": 0}, 0),
        ({"CUDA_VISIBLE_DEVICES": ""}, 0),
        ({"CUDA_VISIBLE_DEVICES": "3,1"}, 2),
        ({"CUDA_VISIBLE_DEVICES": "1,2,0", "gpus": 2}, 1),
    ],
)
def test_visible_devices(lab, settings, count):
    assert int(start_rank(lab, MISUSE, "count", **settings).wait().out) == count


def test_the_driver_fails_as_the_real_one_does(lab):
    start_rank(lab, MISUSE, "memory", gpu_memory=65536).wait()
    start_rank(lab, MISUSE, "refusals").wait()
    start_rank(lab, MISUSE, "fault", gpu_fault="w0:2").wait()


def test_a_cue_fires_once_and_counters_add_up_over_restarts(lab):
    start_rank(lab, MISUSE, "fault", gpu_fault="*:2").wait()
    start_rank(lab, MISUSE, "legacy_stream", gpu_fault="*:2", ordinal=5).wait()
    assert (counters(lab, "w0").launches, counters(lab, "w0").ordinal) == (4, 5)


def test_copies_use_the_hosts_memory_only_when_they_run(lab):
    finish(start(lab, MISUSE, "late_copies", ranks=2))


@pytest.mark.parametrize("cue", ["nccl_kill", "nccl_stop", "nccl_stall"])
def test_peers_hang_silently_until_they_abort(lab, cue):
    ranks = start(lab, MISUSE, "silent_hang", ranks=3, **{cue: "w1:2"})
    finish(ranks[::2])
    if cue == "nccl_stop":
        wait_for(lambda: is_stopped(ranks[1]), "the rank stop")
        ranks[1].popen.kill()
    ranks[1].wait(0 if cue == "nccl_stall" else -signal.SIGKILL)
    assert [counters(lab, f"w{rank}").groups for rank in range(3)] == [1, 1, 1]


def test_freeing_waits_behind_a_hung_group(lab):
    ranks = start(lab, MISUSE, "free_behind_group", ranks=2, nccl_stop="w1:2")
    wait_for(lambda: is_stopped(ranks[1]) and counters(lab, "w0").device_waits, "the wait")
    assert not (lab.folder / "freed-w0").exists()
    os.kill(ranks[1].pid, signal.SIGCONT)
    finish(ranks)


def test_an_abort_can_let_peers_finish_with_garbage(lab):
    finish(start(lab, MISUSE, "false_success", ranks=3, nccl_error="w1:2"))


def test_an_abort_can_hang(lab):
    cues = {"nccl_stall": "w1:2", "nccl_hang_in_abort": "w0:1"}
    hung, other = start(lab, MISUSE, "silent_hang", ranks=2, **cues)
    wait_for((lab.folder / "aborting-w0").exists, "the abort")
    other.wait()
    hung.popen.kill()
    hung.wait(-signal.SIGKILL)


@pytest.mark.parametrize(
    ("cue", "status"), [("nccl_kill_in_init", -signal.SIGKILL), ("nccl_fail_init", 0)]
)
def test_peers_of_a_failed_init_stay_in_progress(lab, cue, status):
    peer, failed = start(lab, MISUSE, "lonely_join", ranks=2, **{cue: "w1:1"})
    peer.wait()
    failed.wait(status)


@pytest.mark.parametrize(
    ("ranks", "count", "no_pinning"), [(2, 1, 0), (3, 10007, 1), (3, 2_500_001, 0)]
)
def test_the_products_device_satisfies_the_double(lab, ranks, count, no_pinning):
    outputs = finish(start(lab, DEVICE, ranks=ranks, count=count, gpu_no_pinning=no_pinning))
    assert len(set(outputs)) == 1
    assert len(outputs[0].split()) == 2
    assert not list(lab.folder.glob("nccl-meeting-*"))
    for rank in range(ranks):
        expected = {"up": 4 * count * 3, "down": 4 * count * 2 * (4 + ranks), "launches": 8}
        expected |= {"groups": 4, "allreduces": 2, "sends": 2, "inits": 2, "aborts": 2}
        # Four of these give up the memory that is held in reserve for NCCL.
        expected |= {"device_waits": 10 if no_pinning else 14, "ordinal": rank}
        counted = counters(lab, f"w{rank}")._asdict()
        assert {name: counted[name] for name in expected} == expected


def test_the_products_device_goes_on_after_a_hung_group(lab):
    assert len(set(finish(start(lab, DEVICE, ranks=3, give_up=1, nccl_stall="w1:1")))) == 1
    assert (counters(lab, "w0").aborts, counters(lab, "w0").groups) == (3, 4)


def test_ranks_share_a_gpu_only_under_different_host_ids(lab, other_lab):
    for output in finish(start(lab, DEVICE, ranks=2, ordinal=0)):
        assert output.startswith("hopeless")
        assert "Duplicate GPU detected" in output
    apart = [
        start_rank(other_lab, DEVICE, rank=r, ranks=2, ordinal=0, NCCL_HOSTID=r) for r in (0, 1)
    ]
    finish(apart)
    assert counters(other_lab, "w0").groups == 4


def test_an_old_nccl_is_refused(lab):
    assert "older than" in start_rank(lab, DEVICE, nccl_version=21800).wait().out
