"""The adapters on GPUs. scripts/gpu-check runs some of these on real ones."""

import contextlib

import pytest
from gpus import REAL_GPUS, counters, needs_cuda, only
from harness import DOUBLE, pids_of, wait_for
from jobs import program, small_job

import paceline
from paceline._replica import tree

# A worker that does without its loaders gets the same bits.
LOADER_FAILED = "has loaded a slot itself"

without_gpus = pytest.mark.skipif(REAL_GPUS, reason="it is about a machine without a GPU")


def settings_for(lab, kit):
    if REAL_GPUS:
        return {"kit": kit.name, "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
    settings = {"pretend": 1, "LD_LIBRARY_PATH": only(lab, DOUBLE / "libcuda.so.1")}
    # PyTorch cannot be imported without its own NCCL. Paddle gets the double, where pip puts one.
    if kit.name == "paddle":
        folder = lab.folder / "site/nvidia/nccl/lib"
        folder.mkdir(parents=True)
        (folder / "libnccl.so.2").symlink_to(DOUBLE / "libnccl.so.2")
        settings["PYTHONPATH"] = lab.folder / "site"
    return {"kit": kit.name, **settings}


def state_alone(lab, gpus, program, **settings):
    process = gpus.alone(*program, PACELINE_GPU=0, PACELINE_EXACT=1, **settings).wait()
    assert LOADER_FAILED not in process.err
    return lab.take_finals()["solo"]["state"]


@needs_cuda
def test_one_process_gives_the_same_bits_with_and_without_loaders(lab, gpus, torch_kit):
    """If it does not, no recovery can."""
    settings = {"program": program("trainer"), "steps": 30, **settings_for(lab, torch_kit)}
    plain, loaded = (state_alone(lab, gpus, loaders=count, **settings) for count in (0, 2))
    assert loaded == plain


@needs_cuda
@pytest.mark.parametrize(
    ("kit", "nodes"),
    [
        pytest.param("torch", 2, id="torch-two-nodes"),
        pytest.param("torch", 1, id="torch-one-node"),
        pytest.param("paddle", 1, id="paddle-one-node"),
    ],
    indirect=["kit"],
)
def test_a_kill_and_a_resume_on_gpus_change_no_bit(lab, gpus, kit, nodes):
    """Nodes of one worker each need no NCCL."""
    settings = {"program": program("trainer"), **settings_for(lab, kit)}
    lab.slow_down()
    layout = {"nodes": nodes, "workers": 2 // nodes}
    run = gpus.run("--exact", loaders=1, break_inner="n0.0:2", **layout, **settings)
    if nodes == 2:
        lab.wait_status(lambda s: [n["sum"] for n in s["nodes"]] == ["one GPU"] * 2, "the GPUs sum")
    elif REAL_GPUS or kit.name == "paddle":
        gpus.wait_nccl(2)
    else:
        assert "NCCL says" in lab.wait_event("nccl_failed")["text"], "it has found PyTorch's own"
    victim = "n1.0" if nodes == 2 else "n0.1"
    lab.kill(pids_of(lab.wait_training(2, step=14))[victim])
    # The worker that left its inner loop has joined too.
    (back,) = wait_for(
        lambda: [each for each in lab.events("worker_joined") if each["worker"] == victim],
        f"{victim} come back",
    )
    lab.wait_training(2, step=back["step"] + 10)
    lab.do("stop", "--dir", lab.dir)
    run.wait()
    assert not lab.events("replica_drift")
    assert REAL_GPUS or counters(lab, "n0.0").launches > 0
    stopped = lab.take_finals()
    assert stopped[victim]["state"] == stopped["n0.0"]["state"]

    lab.speed_up()
    steps = lab.status()["step"] + 10
    resumed = gpus.run("--exact", workers=1, loaders=2, steps=steps, **settings).wait()
    assert f"resuming from the checkpoint of step {steps - 10} " in resumed.err
    assert LOADER_FAILED not in run.err + resumed.err
    state = lab.take_finals()["n0.0"]["state"]
    assert state == state_alone(lab, gpus, steps=steps, **settings)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_gradients_on_a_stream_of_the_scripts_match_pytorchs(torch_kit, dtype):
    torch, dtype = torch_kit.core, getattr(torch_kit.core, dtype)
    device = "cuda" if REAL_GPUS else "cpu"
    with torch.cuda.stream(torch.cuda.Stream()) if REAL_GPUS else contextlib.nullcontext():
        model = torch.nn.Linear(2048, 2048).to(device, dtype)
        rows = torch.randn(64, 2048, device=device, dtype=dtype)
        model(rows).float().square().mean().backward()
        expected = model.weight.grad.clone()
        job, _, _ = small_job(torch_kit, model, data=rows, batch_size=64, micro_batch=16, steps=1)
        for step in job.steps():
            for batch in step:
                batch.backward(model(batch.data).float().square().mean())
            error = (model.weight.grad - expected).float().norm() / expected.float().norm()
        assert error < (1e-4 if dtype == torch.float32 else 2e-2)


@pytest.mark.full
def test_the_backend_takes_tensors_on_gpus(lab, gpus):
    """Without a GPU it shows only that the program suits this version of PyTorch."""
    run = gpus.run if REAL_GPUS else lab.run
    run("--max-restarts", 0, nodes=2, workers=1, program=program("habits")).wait(deadline=300)
    assert [final["habits"] > 10 for final in lab.take_finals().values()] == [True, True]


def test_a_model_that_is_not_on_the_given_gpu_is_refused(kit, monkeypatch):
    monkeypatch.setenv("PACELINE_GPU", "0")
    with pytest.raises(ValueError, match=r"given this worker GPU 0, but the model is on .*cpu"):
        small_job(kit)


@without_gpus
def test_a_framework_that_has_no_gpu_says_so(kit, monkeypatch):
    monkeypatch.setenv("PACELINE_GPU", "63")
    with pytest.raises(paceline.Error, match=r"given GPU 63, but .*; install"):
        kit.api.device()


def test_a_loaded_tensor_goes_where_its_template_is(torch_kit):
    torch = torch_kit.core

    class Labels(torch_kit.api.Job._framework_class):
        gpu = 5

        def gpu_of(self, tensor):
            return tensor.label

        def empty(self, dtype, shape, gpu=None):
            return labelled(gpu, *shape)

    def labelled(gpu, *shape):
        tensor = torch.zeros(shape)
        tensor.label = gpu
        return tensor

    incoming = {
        "s": {"a": [torch.ones(2), torch.ones(3)], "new": torch.ones(2), "n": torch.ones(())}
    }
    nodes = tree.flatten(incoming, torch_kit.api.Job._framework_class())
    # As they come from the library, no tensor holds their values yet.
    is_tensor = [each.kind == tree.Kind.TENSOR for each in nodes]
    nodes = [
        n._replace(value=n.value._replace(owner=None)) if t else n
        for n, t in zip(nodes, is_tensor, strict=True)
    ]
    templates = {"s": {"a": [labelled(None, 2), labelled(5, 3)]}}
    for given, expected in [(templates, [None, 5, 5, None]), (None, [None] * 4)]:
        built = tree.build(nodes, lambda *_: None, Labels(), given)["s"]
        assert [each.label for each in (*built["a"], built["new"], built["n"])] == expected


@pytest.mark.parametrize("most", [None, 6])
def test_many_tensors_leave_a_gpu_in_one_copy(torch_kit, most):
    torch, framework = torch_kit.core, torch_kit.api.Job._framework_class()
    tensors = [
        torch.randn(3, 4).t(),
        torch.tensor(7),
        torch.randn(5).bfloat16()[1::4],
        torch.tensor([True, False, True]),
        torch.nn.Parameter(torch.randn(2, 2).double()),
    ]
    there = [each.cuda() if REAL_GPUS else each for each in tensors]
    assert framework.bytes_in_one_copy(there, most) == framework.bytes_of(tensors, most)
