"""How scripts/gpu-check runs its parts. A shell script stands in for the programs that it runs."""

import os
import re
import shutil

import pytest
from harness import ROOT, wait_for

PARTS = ["probe", "single", "resume", "workers", "speed", "nccl-sums", "nccl-faults"]

PYTHON = """#!/bin/sh
case "$*" in
*--count) [ -z "$TEST_NO_GPU" ] && echo 1 || { echo "the driver finds no GPU" >&2; exit 1; } ;;
"-m pytest"*)
    echo "a worker's last words" > "${NCCL_DEBUG_FILE%/*}/process-0.err"
    echo "on $TEST_REAL_GPUS GPU: $*"
    case "$*" in *"${TEST_FAILS:-nothing}"*) exit 1 ;; esac
    [ -z "$TEST_HANGS" ] || exec sleep 600
    ;;
esac
"""


@pytest.fixture
def check(lab):
    bundle = lab.folder / "bundle"
    shutil.copytree(ROOT / "scripts", bundle / "scripts")
    for name in ("site", "bin"):
        (bundle / name).mkdir()
    (bundle / "needs").write_text("2.34\n13\n75\n")
    (bundle / "commit").write_text("abc\n")
    for name in ("python3", "paceline", "nvidia-smi"):
        (bundle / "bin" / name).write_text(PYTHON)
        (bundle / "bin" / name).chmod(0o755)

    def start(*words, **settings):
        script, path = bundle / "scripts/gpu-check", f"{bundle}/bin:{os.environ['PATH']}"
        return lab.start(script, "--logs", "the logs", *words, PATH=path, **settings)

    return start


def outcomes(process):
    return re.findall(r"^(\w+): (\S+) \(\d+ s\)$", process.out, re.M)


def logs_of(lab):
    return {path.stem: path.read_text() for path in lab.folder.glob("the logs/*")}


def test_a_part_that_fails_hides_no_other_and_each_keeps_its_log(lab, check):
    process = check(fails="torch-two-nodes").wait(1)
    expected = [("FAILED" if part == "resume" else "passed", part) for part in PARTS]
    assert outcomes(process) == expected
    logs = logs_of(lab)
    assert logs.keys() == set(PARTS)
    for words in ("on 1 GPU: -m pytest", "a worker's last words", "FAILED: resume"):
        assert words in logs["resume"]


def test_parts_run_alone_by_name(lab, check):
    assert outcomes(check("workers").wait()) == [("passed", "workers")]
    assert "nccl-faults  a kill" in check("wrokers").wait(2).err
    assert list(logs_of(lab)) == ["workers"]


def test_without_a_gpu_no_test_runs_on_the_double_instead(lab, check):
    assert outcomes(check("single", no_gpu=1).wait(1)) == [("FAILED", "single")]
    assert "the driver finds no GPU" in logs_of(lab)["single"]
    assert "pytest" not in logs_of(lab)["single"]


def test_ctrl_c_ends_the_check_and_keeps_the_log(lab, check):
    process = check("single", "resume", hangs=1)
    wait_for(lambda: "on 1 GPU" in process.out, "the tests begin")
    process.press_ctrl_c()
    assert outcomes(process.wait(1)) == [("FAILED", "single")]
    assert "a worker's last words" in logs_of(lab)["single"]
    assert not lab.live_pids()


def test_the_parts_name_each_test_of_jobs_on_gpus_and_none_that_is_gone(check):
    named = set(re.findall(r"(tests/\S+\.py)::(\w+)", check().wait().out))

    def tests_in(file):
        return {(file, name) for name in re.findall(r"def (test_\w+)", (ROOT / file).read_text())}

    assert named <= {test for file, _ in named for test in tests_in(file)}
    assert named >= tests_in("tests/cluster/test_gpus.py")
