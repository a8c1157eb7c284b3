"""--gpus, and NVIDIA's real libraries on a machine that has no GPU for them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from gpus import needs_cuda, only
from harness import BUILD, COUNTER, DOUBLE, PACELINE, ROOT

SHOW = ["sh", "-c", 'echo "$PACELINE_WORKER=$PACELINE_GPU"']
NO_GPU = r"no NVIDIA driver.*libcuda\.so\.1.*; install|no GPU.*CUDA_VISIBLE_DEVICES"


def real_nccl():
    """The library that belongs to the header that the build has found."""
    cache = (BUILD / "CMakeCache.txt").read_text()
    header = Path(re.search(r"^NCCL_INCLUDE_DIR:PATH=(.*)", cache, re.M)[1]) / "nccl.h"
    root = header.resolve().parents[1]
    return next(iter([*root.glob("lib*/libnccl.so.2"), *root.glob("lib/*/libnccl.so.2")]))


def assigned(lab, gpus, *flags, **variables):
    words = [PACELINE, "run", "--dir", lab.dir, *flags, "--", *SHOW]
    run = lab.start(*words, **{**gpus.variables, **variables}).wait()
    return " ".join(sorted(re.findall(r"n\d\.\d=\d*", run.out)))


@pytest.mark.sample
@needs_cuda
@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("--gpus 3,1", {}, "n0.0=3 n0.1=1"),
        ("--selected_gpus=0,1,2,3 --nodes 2", {}, "n0.0=0 n0.1=1 n1.0=2 n1.1=3"),
        ("--gpus 4,5 --workers-per-node 3", {}, "n0.0=4 n0.1=5 n0.2=4"),
        ("--gpus all", {"CUDA_VISIBLE_DEVICES": "6,2"}, "n0.0=0 n0.1=1"),
        ("", {"PACELINE_GPUS": "2"}, "n0.0=2"),
        ("", {"PACELINE_GPU": "2"}, "n0.0="),
    ],
)
def test_workers_take_the_gpus_in_turn(lab, gpus, flags, variables, expected):
    assert assigned(lab, gpus, *flags.split(), **variables) == expected


@needs_cuda
def test_a_node_starts_a_worker_for_each_gpu(lab, gpus):
    coord = lab.coord()
    words = ["node", "--coord", coord.address, "--name", "n0", "--gpus", "5,2", "--", *SHOW]
    node = lab.start(PACELINE, *words, **gpus.variables).wait()
    assert sorted(re.findall(r"n0\.\d=\d", node.out)) == ["n0.0=5", "n0.1=2"]


@needs_cuda
@pytest.mark.parametrize(
    ("flags", "visible", "status", "words"),
    [
        ("--gpus 0,2", "4,7", 1, "no GPU 2: the NVIDIA driver finds 2 GPUs, numbered from 0; only"),
        ("--gpus all", "", 1, "there is no GPU: the NVIDIA driver finds none"),
        ("--gpus 0,1,2 --nodes 2", "0,1,2", 2, "3 GPUs cannot be divided evenly among 2 nodes"),
    ],
)
def test_a_gpu_that_is_not_there_is_named(lab, gpus, flags, visible, status, words):
    variables = {**gpus.variables, "CUDA_VISIBLE_DEVICES": visible}
    answer = lab.ask("run", "--dir", lab.dir, *flags.split(), "--", "true", **variables)
    assert answer.returncode == status
    assert words in answer.stderr
    assert not lab.dir.exists()


@pytest.mark.sample
@pytest.mark.parametrize("text", ["0,", ",1", "a", "0 1", "-1", "0;1", "256", "1" * 30])
def test_a_list_that_is_none_is_wrong_usage(lab, text):
    answer = lab.ask("run", f"--gpus={text}", "--", "true")
    assert answer.returncode == 2
    assert "such as 0,1" in answer.stderr


@needs_cuda
def test_a_machine_without_a_gpu_gets_a_clean_error(lab):
    for command in (["run"], ["node", "--coord", f"{lab.host}:1"]):
        answer = lab.ask(*command, "--gpus", 0, "--", COUNTER, CUDA_VISIBLE_DEVICES="")
        assert answer.returncode == 1
        assert re.search(NO_GPU, answer.stderr)
    assert re.search(
        NO_GPU, lab.start(COUNTER, PACELINE_GPU=0, CUDA_VISIBLE_DEVICES="").wait(1).err
    )
    assert not list(lab.folder.glob("final-*"))


@needs_cuda
def test_the_real_nccl_is_loaded_and_its_failure_is_survived(lab, gpus):
    """The double's driver is none to the real NCCL."""
    folder = only(lab, real_nccl(), DOUBLE / "libcuda.so.1")
    lab.slow_down()
    run = gpus.run("--exact", epochs=64, LD_LIBRARY_PATH=folder, LSAN_OPTIONS="detect_leaks=0")
    assert "NCCL says: unhandled cuda error" in lab.wait_event("nccl_failed")["text"]
    lab.wait_steps(5)
    lab.stop(run, epochs=64)
    assert not lab.events("worker_died")


@needs_cuda
@pytest.mark.parametrize(
    ("needs", "settings", "status", "words"),
    [
        ("2.999 1 75", {}, 1, "needs glibc 2.999, and this machine has glibc 2."),
        ("2.4 13 75", {"driver_version": 12080}, 1, "for CUDA 13, and this one is for 12.8"),
        ("2.4 1 75", {"CUDA_VISIBLE_DEVICES": ""}, 1, "the driver finds no GPU"),
        ("2.4 1 75", {"gpu_capability": 70}, 1, "needs sm_75 or later, and GPU 0 is sm_70"),
        ("2.4 1 75", {"gpu_capability": 75}, 0, "will fail without cuBLAS 1 (libcublas.so.1"),
    ],
    ids=["glibc", "driver", "no GPU", "old GPU", "cuBLAS"],
)
def test_gpu_check_says_what_a_machine_lacks(lab, gpus, needs, settings, status, words):
    # Python loads the double late, which a sanitized one must accept.
    settings = {**settings, "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0"}
    probe = gpus.alone(sys.executable, ROOT / "tests/gpu_machine.py", *needs.split(), **settings)
    assert words in probe.wait(status).err


@pytest.mark.parametrize("name", ["paceline", "libpaceline.so"])
def test_nothing_of_nvidias_is_linked(name):
    needed = subprocess.check_output(["readelf", "--dynamic", BUILD / name], text=True)
    assert "libc.so" in needed
    assert not re.search(r"lib(cuda|nccl|cublas)", needed)


def test_a_build_without_cuda_trains_and_refuses_gpus(lab, tmp_path):
    build = tmp_path / "build"
    options = ["-DPACELINE_CUDA=OFF", "-DPACELINE_TESTS=ON", "-DCMAKE_BUILD_TYPE=None"]
    subprocess.run(["cmake", "-G", "Ninja", "-S", ROOT, "-B", build, *options], check=True)
    subprocess.run(["ninja", "-C", build, "-j", "2", "paceline_cli", "test-counter"], check=True)
    lab.paceline, counter = build / "paceline", build / "test-counter"
    assert "built without CUDA" in lab.run("--gpus", 0, program=[counter]).wait(1).err
    assert "built without CUDA" in lab.start(counter, PACELINE_GPU=0).wait(1).err
    lab.finish(lab.run("--exact", workers=2, program=[counter], epochs=1), epochs=1)
