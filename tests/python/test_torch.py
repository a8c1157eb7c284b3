"""What only PyTorch has."""

import math

import pytest
from jobs import assert_close, points, run_inner, small_job, square_loss, stacked
from kits import weights_of

import paceline


@pytest.fixture
def kit(torch_kit):
    return torch_kit


def test_channels_last_and_transposed_parameters(kit):
    torch = kit.core
    model = torch.nn.Sequential(
        torch.nn.Conv2d(3, 4, 2), torch.nn.Flatten(), torch.nn.Linear(16, 2)
    )
    model.to(memory_format=torch.channels_last)
    model[2].weight.data = torch.randn(16, 2).t()
    images = torch.randn(8, 3, 3, 3)
    model(images).square().mean().backward()
    expected = [each.grad.clone() for each in model.parameters()]
    job, _, _ = small_job(kit, model, data=images, steps=1)
    for step in job.steps():
        for batch in step:
            batch.backward(model(batch.data).square().mean())
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert parameter.grad.stride() == parameter.stride()
        assert_close(parameter.grad, gradient)


def test_a_scaler_takes_the_unscaled_loss_and_skips_an_overflow(kit):
    scaler = kit.core.amp.GradScaler("cpu", init_scale=1024.0)
    job, model, optimizer = small_job(kit, scaler=scaler)
    for step in job.steps():
        for batch in step:
            batch.backward(square_loss(model, batch.data) * (math.inf if step.number == 1 else 1))
        assert step.number == 1 or step.loss < 10
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    job, plain, optimizer = small_job(kit)
    for step in job.steps():
        run_inner(step, plain)
        if step.number != 1:
            optimizer.step()
    assert scaler.get_scale() == 512
    assert weights_of(kit, model) == weights_of(kit, plain)


def test_a_plain_backward_raises_at_once_but_autograd_grad_works(kit):
    job, model, _ = small_job(kit, steps=1)
    for step in job.steps():
        for batch in step:
            loss = square_loss(model, batch.data)
            (slope,) = kit.core.autograd.grad(loss, model.weight, create_graph=True)
            batch.backward(loss + slope.square().sum())
        with pytest.raises(paceline.Error, match="plain loss.backward"):
            square_loss(model, stacked(kit, [0])).backward()


def test_compile_wrappers_are_unwrapped(kit):
    inner = kit.core.compile(kit.nn.Linear(3, 2), backend="eager")
    model = kit.core.compile(kit.nn.Sequential(inner), backend="eager")
    job, _, optimizer = small_job(kit, model, steps=1)
    stateful = job._engine.replica.state.parts["model"]
    assert list(stateful.get()) == ["0.weight", "0.bias"]
    stateful.set({name: value * 0 for name, value in stateful.get().items()})
    assert not inner.weight.any()
    for step in job.steps():
        run_inner(step, model)
        optimizer.step()
    assert inner.weight.any()


def test_a_ddp_wrapper_is_refused(kit):
    distributed = kit.core.distributed
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        model = kit.nn.parallel.DistributedDataParallel(kit.nn.Linear(3, 2))
        with pytest.raises(TypeError, match="DistributedDataParallel.*remove the wrapper"):
            small_job(kit, model)
    finally:
        distributed.destroy_process_group()


def test_models_that_cannot_be_read_are_refused(kit):
    nn = kit.nn
    with pytest.raises(TypeError, match=r"model\['weight'\] is on meta"):
        small_job(kit, nn.Linear(3, 2, device="meta"))
    with pytest.raises(ValueError, match="run one forward pass"):
        small_job(kit, nn.LazyLinear(2))
    other = kit.sgd(nn.Linear(3, 2).parameters())
    with pytest.raises(ValueError, match="none of the model's parameters"):
        kit.api.Job(nn.Linear(3, 2), other, data=points(), batch_size=8, steps=1)
    job, model, _ = small_job(kit)
    model.half()
    with pytest.raises(paceline.Error, match="type or device of weight has changed"):
        [run_inner(step, lambda x: model(x.half())) for step in job.steps()]


def test_a_scheduler_that_the_job_was_not_given_is_named(kit):
    job, _, optimizer = small_job(kit)
    scheduler = kit.core.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    with pytest.raises(paceline.Refusal, match="pass it as `scheduler`"):
        job.steps()
    assert scheduler.last_epoch == 0


def test_an_optimizers_closure_is_refused(kit):
    def train():
        for step in job.steps():
            run_inner(step, model)
            optimizer.step(lambda: square_loss(model, stacked(kit, [0])).backward())

    job, model, optimizer = small_job(kit)
    with pytest.raises(paceline.Error, match="plain loss.backward"):
        train()


def test_schedulers_inside_the_given_one_and_dropped_ones_are_not_refused(kit):
    model, schedulers = kit.nn.Linear(3, 2), kit.core.optim.lr_scheduler
    optimizer = kit.sgd(model.parameters())
    dropped = schedulers.StepLR(optimizer, 1)
    dropped.cycle = dropped
    del dropped
    inner = [schedulers.ConstantLR(optimizer), schedulers.ExponentialLR(optimizer, 0.5)]
    inner[0].shape = abs
    scheduler = schedulers.SequentialLR(optimizer, inner, [1])
    job = kit.api.Job(model, optimizer, scheduler, data=points(), batch_size=8, steps=2)
    for step in job.steps():
        run_inner(step, model)
        optimizer.step()
        scheduler.step()
    assert optimizer.param_groups[0]["lr"] == pytest.approx(0.05)


def test_an_optimizer_of_an_adversarial_input_is_not_refused(kit):
    job, model, optimizer = small_job(kit)
    for step in job.steps():
        for batch in step:
            x, y = batch.data
            noise = kit.core.zeros_like(x, requires_grad=True)
            attacker = kit.core.optim.SGD([noise], 0.1, maximize=True)
            (noise.grad,) = kit.core.autograd.grad(square_loss(model, (x + noise, y)), noise)
            attacker.step()
            batch.backward(square_loss(model, (x + noise, y)))
        optimizer.step()
    assert job.finished


def test_unscaling_in_the_inner_loop_is_refused(kit):
    scaler = kit.core.amp.GradScaler("cpu")
    job, model, optimizer = small_job(kit, scaler=scaler, steps=1)
    for step in job.steps():
        for batch in step:
            batch.backward(square_loss(model, batch.data))
            with pytest.raises(paceline.Refusal, match="unscale and clip them after that loop"):
                scaler.unscale_(optimizer)


def test_layers_that_cannot_work_are_refused_when_the_job_is_made(kit):
    nn = kit.nn
    with pytest.raises(paceline.Refusal, match="module 1 is a SyncBatchNorm.*GroupNorm"):
        small_job(kit, nn.Sequential(nn.Linear(3, 2), nn.SyncBatchNorm(2)))
    small_job(kit, nn.SyncBatchNorm(2), micro_batch=8)
    with pytest.raises(paceline.Refusal, match="has a max_norm.*after optimizer.step"):
        small_job(kit, nn.Embedding(3, 2, max_norm=1))


def test_a_dtensor_is_refused_with_a_pointer_to_groups(kit, monkeypatch):
    from torch.distributed.tensor import DeviceMesh, distribute_module

    distributed = kit.core.distributed
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(TypeError, match="is a DTensor.*groups.md"):
            small_job(kit, distribute_module(kit.nn.Linear(3, 2), DeviceMesh("cpu", [0])))
    finally:
        distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
def test_the_buffers_of_pytorchs_own_layers_need_no_rule(kit):
    from torch.ao import quantization

    nn = kit.nn
    model = nn.Sequential(quantization.QuantStub(), nn.Linear(3, 2), quantization.DeQuantStub())
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    quantization.prepare_qat(model, inplace=True)
    model.append(nn.utils.spectral_norm(nn.Linear(2, 2)))
    model.append(nn.utils.parametrizations.spectral_norm(nn.Linear(2, 2)))
    model.insert(0, observer := quantization.MinMaxObserver())
    with pytest.raises(paceline.Refusal, match="run one forward pass before the job"):
        small_job(kit, model)
    model(stacked(kit, [0, 1])[0])
    job, _, optimizer = small_job(kit, model)
    for step in job.steps():
        run_inner(step, model)
        optimizer.step()
    inputs = stacked(kit, range(24))[0]
    assert (observer.min_val, observer.max_val) == (inputs.min(), inputs.max())


@pytest.mark.parametrize("name", ["float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_every_float8_type_travels(kit, name):
    values = kit.tensor([0.5, 4.0]).to(getattr(kit.core, name))
    model = kit.nn.Linear(3, 2)
    model.register_buffer("scales", values)
    job, _, _ = small_job(kit, model)
    (back,) = job.map(lambda _: values, 1)
    assert (back.dtype, back.float().tolist()) == (values.dtype, [0.5, 4.0])
