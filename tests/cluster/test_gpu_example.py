"""The example trainer for GPUs, as far as a machine without one can check it."""

import re

import numpy as np
import pytest
from harness import BUILD, EXAMPLE
from reader import read_checkpoint
from safetensors.numpy import load_file

GPU_EXAMPLE = BUILD / "fashion-mnist-gpu"
ON_HOST = BUILD / "test-fashion-mnist-on-host"

needs_cublas = pytest.mark.skipif(not GPU_EXAMPLE.exists(), reason="built without CUDA or cuBLAS")


def exported(lab):
    path = lab.folder / "model.safetensors"
    answer = lab.ask("checkpoint", "export", "--dir", lab.dir, path)
    assert answer.returncode == 0, answer.stderr
    return load_file(path)


@needs_cublas
@pytest.mark.parametrize(
    ("batch_size", "epochs"),
    [
        pytest.param(233, 2, id="a last batch of one sample"),
        pytest.param(256, 2, id="a short last batch", marks=pytest.mark.sample),
        pytest.param(8192, 6, id="a slot of several blocks of threads"),
    ],
)
def test_the_gpu_model_learns_what_the_cpu_model_does(lab, other_lab, data, batch_size, epochs):
    flags = ["--data", data, "--batch-size", batch_size, "--epochs", epochs]
    on_cpu = other_lab.run("--exact", program=[EXAMPLE, *flags])
    on_gpu = lab.run("--exact", workers=2, program=[ON_HOST, *flags])
    assert on_gpu.wait().out == on_cpu.wait().out
    assert on_gpu.out.startswith("test accuracy")
    ours, theirs = lab.status(), other_lab.status()
    assert ours["loss"] == pytest.approx(theirs["loss"], rel=1e-5)

    weights, expected = exported(lab), exported(other_lab)
    assert len(weights) == len(expected) == 6
    for name, values in expected.items():
        # Each step moves a weight by about 1e-3.
        np.testing.assert_allclose(weights[name], values, rtol=0, atol=2e-5, err_msg=name)

    # Adam's steps hide a gradient's scale, but its moments do not.
    state, expected = (read_checkpoint(each.dir, ours["step"])[1] for each in (lab, other_lab))
    for name, values in expected.items():
        assert np.linalg.norm(state[name] - values) < 1e-4 * np.linalg.norm(values), name


@needs_cublas
@pytest.mark.parametrize("folder", ["data", "nowhere"])
def test_a_missing_gpu_is_explained_with_or_without_data(lab, data, folder):
    process = lab.start(GPU_EXAMPLE, "--data", data.parent / folder, CUDA_VISIBLE_DEVICES="")
    assert process.wait(1).out == ""
    assert re.search(r"no NVIDIA driver.*; install|no GPU.*CUDA_VISIBLE_DEVICES", process.err)


@needs_cublas
def test_a_failed_cuda_call_is_named(lab, data):
    error = lab.start(ON_HOST, "--data", data, no_device=1).wait(1).err
    assert "cudaSetDevice failed: invalid device ordinal" in error


def test_the_cpu_example_refuses_a_gpu(lab, data):
    process = lab.start(EXAMPLE, "--data", data, PACELINE_GPU=0).wait(1)
    assert process.out == ""
    assert "run fashion-mnist-gpu" in process.err
