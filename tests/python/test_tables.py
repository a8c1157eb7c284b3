"""Gradients in tables and flat buffers, on models that are large enough for buckets."""

import collections
import contextlib
import copy
import os

import pytest
from jobs import small_job

from paceline._binding.handle import Handle


@pytest.fixture
def torch(torch_kit):
    torch_kit.seed(0)
    return torch_kit.core


def triple(parameter):
    parameter.grad.mul_(3)


def assert_same_gradients(torch, model, plain):
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
        assert ours.grad.stride() == theirs.grad.stride()


def default_job(torch_kit, model, data, **settings):
    settings = {"batch_size": len(data), "micro_batch": None, "shuffle": False, **settings}
    return small_job(torch_kit, model, data=data, **settings)


def library_calls(torch, torch_kit, monkeypatch, layers):
    nn, width = torch.nn, int((2e6 / layers) ** 0.5)
    pairs = ((nn.Linear(width, width), nn.BatchNorm1d(width)) for _ in range(layers))
    model = nn.Sequential(*(each for pair in pairs for each in pair))
    job, _, optimizer = default_job(torch_kit, model, torch.randn(4, width))
    calls, call = collections.Counter(), Handle.call
    with monkeypatch.context() as patch:
        patch.setattr(Handle, "call", lambda *a: calls.update([a[1].__name__]) or call(*a))
        for step in job.steps():
            calls.clear()
            for batch in step:
                batch.backward(model(batch.data).square().mean())
            optimizer.step()
            counted = calls.copy()
    return counted


@pytest.mark.parametrize("layers", [40, 200])
def test_a_steps_library_calls_do_not_grow_with_its_tensors(torch, torch_kit, monkeypatch, layers):
    calls = library_calls(torch, torch_kit, monkeypatch, layers)
    assert 2 <= calls.pop("pace_add_table") <= 8
    assert calls.total() <= 17, calls


@pytest.mark.parametrize("way", ["plain", "reentrant", "twice reentrant", "hooked", "clipped"])
def test_gradients_that_leave_during_the_backward_pass_are_whole(torch, torch_kit, way):
    from torch.utils.checkpoint import checkpoint

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(torch.nn.Linear(600, 600) for _ in range(4))

        def forward(self, rows):
            rows = self.layers[0](rows)
            for layer in [*self.layers[1:]] * (2 if way == "twice reentrant" else 1):
                is_redone = "reentrant" in way
                rows = checkpoint(layer, rows, use_reentrant=True) if is_redone else layer(rows)
            return rows.square().mean()

    model, rows = Net(), torch.randn(4, 600)
    plain = copy.deepcopy(model)
    for each in (model, plain) if way == "hooked" else ():
        each.layers[3].weight.register_post_accumulate_grad_hook(triple)
    job, _, _ = default_job(torch_kit, model, rows)
    plain(rows).backward()
    if way == "clipped":
        torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.001)
    for step in job.steps():
        if way == "clipped":
            for batch in step:
                batch.backward(model(batch.data))
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.001)
        else:
            for batch in step:
                batch.backward(model(batch.data))
        assert_same_gradients(torch, model, plain)
        model.zero_grad()


def test_a_channels_last_gradient_has_its_parameters_strides(torch, torch_kit):
    nn = torch.nn
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 4, 1))
    plain = copy.deepcopy(model.to(memory_format=torch.channels_last))
    images = torch.randn(4, 3, 5, 5)
    plain(images).square().mean().backward()
    job, _, _ = default_job(torch_kit, model, images)
    for step in job.steps():
        for batch in step:
            batch.backward(model(batch.data).square().mean())
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            torch.testing.assert_close(ours.grad, theirs.grad)
            assert ours.grad.stride() == ours.stride()
        model.zero_grad()


@pytest.mark.parametrize(
    "keep",
    [lambda g: g, lambda g: g.detach(), lambda g: g.view(-1)[3:], lambda g: g.numpy()],
    ids=["itself", "detached", "a view", "an array"],
)
def test_a_gradient_that_the_script_keeps_stays_as_it_was(torch, torch_kit, keep):
    model = torch.nn.Linear(1100, 1000)
    job, _, optimizer = default_job(torch_kit, model, torch.randn(4, 1100), steps=6)
    kept = []
    for step in job.steps():
        for batch in step:
            batch.backward(model(batch.data).square().mean())
        if step.number >= 2:
            kept.append((each := keep(model.weight.grad), copy.deepcopy(each)))
        optimizer.step()
    assert len(kept) == 4
    assert all((each == then).all() for each, then in kept)


def test_gradients_are_in_the_same_memory_in_every_step(torch, torch_kit):
    model = torch.nn.Linear(1100, 1000)
    job, _, optimizer = default_job(torch_kit, model, torch.randn(4, 1100), steps=8)
    seen = set()
    for step in job.steps():
        for batch in step:
            batch.backward(model(batch.data).square().mean())
        seen.add(model.weight.grad.data_ptr())
        assert model.bias.grad.data_ptr() - model.weight.grad.data_ptr() == 4 * 1100 * 1000
        optimizer.step()
    assert len(seen) <= 2


def test_the_gpu_benchmarks_models_are_the_real_ones(torch, monkeypatch):
    import torchvision
    import transformers
    from harness import ROOT

    monkeypatch.syspath_prepend(ROOT / "bench")
    import gpu_models

    def shapes(make):
        with torch.device("meta"):
            tensors = [*(model := make()).parameters(), *model.buffers()]
        return sorted(sorted(each.shape) for each in tensors)

    assert shapes(gpu_models.ResNet50) == shapes(torchvision.models.resnet50)
    config = transformers.GPT2Config()
    assert shapes(gpu_models.Gpt2) == shapes(lambda: transformers.GPT2LMHeadModel(config))


def large_job(torch, torch_kit, steps=4):
    nn = torch.nn
    model = nn.Sequential(nn.Linear(8, 800), nn.Linear(800, 800), nn.Linear(800, 800))
    plain, rows = copy.deepcopy(model), torch.randn(4, 8)
    plain(rows).square().mean().backward()
    return default_job(torch_kit, model, rows, steps=steps)[0], model, plain


@pytest.mark.parametrize("habit", ["shares it", "adds a graph"])
def test_what_a_script_does_to_one_gradient_stays_out_of_the_next(torch, torch_kit, habit):
    job, model, plain = large_job(torch, torch_kit, 6)
    for step in job.steps():
        for batch in step:
            batch.backward(model(batch.data).square().mean())
        assert_same_gradients(torch, model, plain)
        assert not model[1].weight.grad.requires_grad
        if habit == "shares it":
            model[1].weight.grad.share_memory_().add_(1)
        else:
            model[1].weight.grad += model[1].weight.square()
        model.zero_grad()


def test_a_context_that_changes_gradients_as_it_ends_finds_them_all(torch, torch_kit):
    job, model, _ = large_job(torch, torch_kit)

    @contextlib.contextmanager
    def masked():
        yield
        for parameter in model.parameters():
            parameter.grad.zero_()

    for step in job.steps():
        for batch in step:
            with masked():
                batch.backward(model(batch.data).square().mean())
        assert not any(each.grad.any() for each in model.parameters())
        model.zero_grad()


def test_a_script_that_forks_in_each_step_still_gets_shared_batches(torch, torch_kit):
    model, rows = torch.nn.Linear(20_000, 2), torch.arange(24.0)[:, None].repeat(1, 20_000)
    job, _, _ = default_job(torch_kit, model, rows, batch_size=1, steps=24, loaders=1)
    for step in job.steps():
        for batch in step:
            batch.backward(model(batch.data).sum())
            assert batch.data[0, 0] == step.number
            assert not batch.data.untyped_storage().resizable()
        if (child := os.fork()) == 0:
            os._exit(0)
        os.waitpid(child, 0)
        model.zero_grad()


def test_a_forked_child_reads_the_gradients_and_the_batch_of_its_fork(torch, torch_kit):
    model, rows = torch.nn.Linear(20_000, 2), torch.arange(12.0)[:, None].repeat(1, 20_000)
    job, _, _ = default_job(torch_kit, model, rows, batch_size=1, steps=12, loaders=1)
    go, goes = os.pipe()
    for step in job.steps():
        for batch in step:
            batch.backward(model(batch.data).sum())
        if step.number == 1 and (child := os.fork()) == 0:
            os.read(go, 1)
            os._exit(int(batch.data[0, 0].item() + 10 * model.weight.grad[0, 0].item()))
        model.zero_grad()
    os.write(goes, b"!")
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 11
