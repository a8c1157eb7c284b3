"""The mathematics of a step against the plain framework, and the rules around it."""

import contextlib
import copy
import math
import pickle

import numpy as np
import pytest
from jobs import assert_close, points, run_inner, small_job, square_loss, stacked
from kits import weights_of

import paceline
from paceline._binding import abi


def test_training_matches_the_plain_framework(kit):
    def make():
        kit.seed(1)
        model = kit.nn.Sequential(kit.nn.Linear(3, 8), kit.nn.Tanh(), kit.nn.Linear(8, 2))
        return model, *kit.adam(model.parameters())

    model, optimizer, scheduler, given = make()
    plain, plain_optimizer, plain_scheduler, _ = make()
    job = kit.api.Job(
        model, optimizer, given, data=points(21), batch_size=8, micro_batch=3, epochs=3
    )
    rates = []
    for step in job.steps():
        indices = []
        for batch in step:
            indices += batch.indices
            batch.backward(square_loss(model, batch.data))
        optimizer.step()
        scheduler.step()
        rates.append(step.lr)
        kit.zero_grad(plain_optimizer)
        loss = square_loss(plain, stacked(kit, indices, points(21)))
        loss.backward()
        plain_optimizer.step()
        plain_scheduler.step()
        assert step.loss == pytest.approx(loss.item(), rel=1e-5)
    assert rates == pytest.approx([0.01] * 2 + [0.005] * 3 + [0.0025] * 4)
    assert_close(weights_of(kit, model), weights_of(kit, plain))


def test_uneven_token_counts_weigh_each_token_the_same(kit):
    lengths = [1, 9, 2, 30, 1, 1, 5, 17]
    texts = [np.random.default_rng(n).integers(11, size=n + 1) for n in lengths]
    model = kit.nn.Sequential(kit.nn.Embedding(11, 4), kit.nn.Linear(4, 11))

    def loss_and_tokens(rows):
        inputs = kit.tensor(np.concatenate([row[:-1] for row in rows]))
        targets = kit.tensor(np.concatenate([row[1:] for row in rows]))
        return kit.nn.functional.cross_entropy(model(inputs), targets), (targets >= 0).sum()

    plain_loss, _ = loss_and_tokens(texts)
    plain_loss.backward()
    expected = [kit.gradient(each) for each in model.parameters()]
    job, _, _ = small_job(kit, model, data=texts, collate=list, steps=1)
    for step in job.steps():
        for batch in step:
            batch.backward(*loss_and_tokens(batch.data))
    assert step.loss == pytest.approx(plain_loss.item())
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert_close(kit.gradient(parameter), gradient)


def gradient_with(kit, compute, **settings):
    job, model, _ = small_job(kit, steps=1, shuffle=False, **settings)
    for step in job.steps():
        for batch in step:
            compute(batch, square_loss(model, batch.data))
    return kit.gradient(model.weight), step.loss


def test_repeated_calls_add_up_and_the_weight_counts_once(kit):
    def twice(batch, loss):
        batch.backward(loss, weight=1 + batch.indices[0], retain_graph=True)
        batch.backward(2 * loss)
        with pytest.raises(ValueError, match="give each call the same"):
            batch.backward(loss, weight=99)

    once = gradient_with(kit, lambda batch, loss: batch.backward(3 * loss, 1 + batch.indices[0]))
    for value, expected in zip(gradient_with(kit, twice), once, strict=True):
        assert_close(value, expected)


def test_a_slot_without_backward_or_weight_adds_nothing(kit):
    def some(batch, loss):
        if batch.indices[0] == 0:
            batch.backward(loss)
        elif batch.indices[0] == 3:
            batch.backward(loss * math.nan, weight=0)

    first = gradient_with(kit, lambda batch, loss: batch.backward(loss), batch_size=3)
    assert [np.array(v).tolist() for v in gradient_with(kit, some)] == [first[0].tolist(), first[1]]
    gradient, loss = gradient_with(kit, lambda *_: None)
    assert gradient is None
    assert math.isnan(loss)


def test_a_parameter_that_no_slot_touched_has_no_gradient(kit):
    model = kit.nn.Sequential(kit.nn.Linear(3, 2), kit.nn.Linear(3, 2), kit.nn.Linear(3, 2))
    square_loss(model[1], stacked(kit, range(3))).backward()
    rare = kit.gradient(model[1].weight) * 3 / 8
    job, _, optimizer = small_job(kit, model, shuffle=False, steps=2)
    for step in job.steps():
        for batch in step:
            batch.backward(square_loss(model[int(batch.indices[0] == 0)], batch.data))
        assert model[2].weight.grad is None
        if step.number == 0:
            assert_close(kit.gradient(model[1].weight), rare)
        else:
            assert model[1].weight.grad is None
        optimizer.step()


@pytest.mark.parametrize("way", ["module", "function", "tied"])
def test_sparse_gradients_come_back_as_the_framework_gives_them(kit, way):
    table = kit.nn.Embedding(30, 2, sparse=way != "function")

    def loss_of(rows):
        if way == "function":
            return (kit.nn.functional.embedding(rows, table.weight, sparse=True) ** 2).mean()
        return (table(rows) ** 2).mean() + ((table.weight**2).sum() if way == "tied" else 0)

    data = [1, 4, 4, 29, 4, 0, 1, 7]
    loss_of(kit.tensor(data)).backward()
    expected = kit.gradient(table.weight)
    job, _, optimizer = small_job(kit, table, data=data, steps=1)
    before = kit.array(table.weight)
    for step in job.steps():
        for batch in step:
            batch.backward(loss_of(batch.data))
        assert kit.is_sparse(table.weight.grad) == (way != "tied")
        assert_close(kit.gradient(table.weight), expected)
        optimizer.step()
    assert_close(kit.array(table.weight), before - 0.1 * expected)


def test_zero_grad_changes_nothing_where_it_finds_nothing_to_drop(kit):
    job, model, optimizer = small_job(kit)
    for step in job.steps():
        kit.zero_grad(optimizer)
        for batch in step:
            kit.zero_grad(optimizer)
            batch.backward(square_loss(model, batch.data))
        optimizer.step()
        kit.zero_grad(model)
    job, plain, optimizer = small_job(kit)
    for step in job.steps():
        run_inner(step, plain)
        optimizer.step()
    assert weights_of(kit, model) == weights_of(kit, plain)


def test_a_pass_sees_the_gradient_of_its_own_micro_batch(kit):
    job, model, _ = small_job(kit, steps=1)
    plain = copy.deepcopy(model)
    for step in job.steps():
        for batch in step:
            assert kit.gradient(model.weight) is None
            batch.backward(square_loss(model, batch.data))
            kit.zero_grad(plain)
            square_loss(plain, batch.data).backward()
            assert_close(kit.gradient(model.weight), kit.gradient(plain.weight), 0)


def test_complex_parameters_train_as_in_the_plain_framework(torch_kit):
    torch = torch_kit.core
    model = torch.nn.Linear(3, 2, dtype=torch.complex64)
    model.register_buffer("turns", torch.tensor([1j, -1]))
    plain, inputs = copy.deepcopy(model), torch.randn(8, 3, dtype=torch.complex64)

    def loss_of(net, x):
        return (x @ net.weight.conj().T * net.turns + net.bias).abs().mean()

    job, _, _ = small_job(torch_kit, model, data=inputs, steps=1)
    for step in job.steps():
        for batch in step:
            batch.backward(loss_of(model, batch.data))
    loss_of(plain, inputs).backward()
    torch.testing.assert_close(model.weight.grad, plain.weight.grad)


def test_a_step_that_is_not_finite_can_be_skipped(kit):
    job, model, optimizer = small_job(kit)
    before = weights_of(kit, model)
    for step in job.steps():
        for batch in step:
            batch.backward(square_loss(model, batch.data) * math.inf)
        if math.isfinite(step.loss):
            optimizer.step()
        kit.zero_grad(optimizer)
    assert (step.number, weights_of(kit, model)) == (2, before)


def plain_backward(step, model, optimizer):
    for batch in step:
        square_loss(model, batch.data).backward()


def step_inside(step, model, optimizer):
    for _ in step:
        optimizer.step()


def late_backward(step, model, optimizer):
    for batch in list(step):
        batch.backward(square_loss(model, batch.data))


def many_losses(step, model, optimizer):
    for batch in step:
        batch.backward(model(batch.data[0]))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (plain_backward, r"call batch.backward\(loss\)"),
        (step_inside, "call it after the inner loop"),
        (late_backward, "this batch is over"),
        (many_losses, "mean loss"),
        (lambda step, *_: step.loss, "read it after the inner loop"),
        (lambda step, *_: [*step, *step], "only one inner loop"),
        (lambda *_: None, "without its inner loop"),
        (lambda step, *_: next(iter(step)), "is left each time"),
    ],
)
def test_mistakes_raise_with_the_remedy(kit, body, message):
    job, model, optimizer = small_job(kit)
    with pytest.raises((paceline.Error, TypeError), match=message):
        [body(step, model, optimizer) for step in job.steps()]


@pytest.mark.parametrize("updates_before", [0, 1])
def test_a_plain_backward_after_the_inner_loop_raises(kit, updates_before):
    def train():
        for step in job.steps():
            run_inner(step, model)
            for _ in range(updates_before):
                optimizer.step()
            (model.weight**2).sum().backward()
            optimizer.step()

    job, model, optimizer = small_job(kit)
    with pytest.raises(paceline.Error, match="plain loss.backward"):
        train()


def test_unfreezing_needs_the_parameter_in_an_optimizer(kit):
    def train(parameters):
        kit.freeze(model.bias)
        job = kit.api.Job(model, kit.sgd(parameters), data=points(), batch_size=8, steps=1)
        kit.freeze(model.bias, False)
        for step in job.steps():
            run_inner(step, model)

    model = kit.nn.Linear(3, 2)
    train([model.weight, model.bias])
    assert model.bias.grad is not None
    with pytest.raises(paceline.Error, match="bias has a gradient, but was frozen"):
        train([model.weight])


def test_parameters_outside_the_model_and_lists_of_optimizers(kit):
    model, head = kit.nn.Linear(3, 4), kit.nn.Linear(4, 2)
    square_loss(lambda x: head(model(x)), stacked(kit, range(8))).backward()
    expected = kit.array(head.weight) - 0.1 * kit.gradient(head.weight)
    optimizers = [kit.sgd(model.parameters()), kit.sgd(head.parameters())]
    job = kit.api.Job(model, optimizers, data=points()[:8], batch_size=8, steps=1)
    for step in job.steps():
        run_inner(step, lambda x: head(model(x)))
        for optimizer in optimizers:
            optimizer.step()
            kit.zero_grad(optimizer)
    assert_close(kit.array(head.weight), expected)


def test_every_slot_starts_from_the_steps_buffers(kit):
    model = kit.nn.Sequential(kit.nn.Linear(3, 2), kit.BatchNorm(2))
    constant = np.random.default_rng(0).normal(size=99).astype("float32")
    model.register_buffer("constant", kit.tensor(constant))
    model.register_buffer("largest", kit.tensor([-5]))
    job, _, _ = small_job(kit, model, shuffle=False, steps=2, buffers={"largest": "max"})
    for step in job.steps():
        start, ends, sizes = kit.statistics(model[1]), [], []
        for batch in step:
            assert np.array_equal(kit.statistics(model[1]), start)
            assert model.largest.item() == (-5, 7)[step.number]
            batch.backward(square_loss(model, batch.data))
            model.largest = kit.tensor([max(batch.indices)])
            ends.append(kit.statistics(model[1]))
            sizes.append(len(batch.indices))
        assert_close(kit.statistics(model[1]), np.average(ends, axis=0, weights=sizes))
        assert not np.array_equal(kit.statistics(model[1]), start)
    assert model.largest.item() == 15
    assert model.constant.numpy().tobytes() == constant.tobytes()


def test_models_of_mixed_types(kit):
    names = ["float32", "float64", "float16", "bfloat16"]

    def cast(tensor, name):
        return tensor.to(getattr(kit.core, name)) if kit.name == "torch" else tensor.astype(name)

    model = kit.nn.Sequential(*(kit.nn.Linear(3, 2) for _ in names))
    for layer, name in zip(model, names, strict=True):
        layer.to(dtype=getattr(kit.core, name))
    job, _, _ = small_job(kit, model, data=[1.0, 2.0, 3.0], batch_size=3, micro_batch=1, steps=1)
    for step in job.steps():
        for batch in step:
            total = sum(cast(layer.weight, "float64").sum() for layer in model)
            # In float16 the weighted gradient would overflow, and in bfloat16 the sum would be off.
            batch.backward(total * batch.data.item(), weight=100_000)
    for layer in model:
        assert layer.weight.grad.dtype == layer.weight.dtype
        assert np.all(kit.gradient(layer.weight) == 2)


def test_a_copy_of_the_model_is_free_of_the_job(kit):
    job, model, optimizer = small_job(kit)
    for step in job.steps():
        run_inner(step, model)
        twin = copy.deepcopy(model)
        square_loss(twin, stacked(kit, [0])).backward()
        kit.zero_grad(twin)
        assert np.any(kit.gradient(model.weight))
        optimizer.step()
    assert b"paceline" not in pickle.dumps(model)


def test_the_wrapper_alone_is_the_plain_framework(kit):
    models = []
    for wrap in (True, False):
        kit.seed(0)
        model = kit.nn.Sequential(kit.nn.Linear(3, 2), kit.BatchNorm(2))
        optimizer = kit.sgd(model.parameters())
        used = kit.api.DataParallel(model, optimizer) if wrap else model
        for start in (0, 4, 8):
            loss = square_loss(used, stacked(kit, range(start, start + 4)))
            (used.scale_loss(loss) if wrap else loss).backward()
            assert not wrap or used.apply_collective_grads()
            optimizer.step()
            kit.zero_grad(optimizer)
        models.append(weights_of(kit, used))
    assert models[0] == models[1]


@pytest.mark.parametrize("give_optimizer", [False, True])
def test_the_wrapper_refuses_an_update_without_an_exchange(kit, give_optimizer):
    def train():
        for _ in range(2):
            square_loss(parallel, stacked(kit, [0, 1])).backward()
            optimizer.step()

    model = kit.nn.Linear(3, 2)
    optimizer = kit.sgd(model.parameters())
    parallel = kit.api.DataParallel(model, optimizer if give_optimizer else None)
    twin = copy.deepcopy(parallel)
    data = stacked(kit, [0])
    assert square_loss(twin, data).item() == square_loss(model, data).item()
    with pytest.raises(paceline.Error, match="call apply_collective_grads"):
        train()


def test_buffers_of_a_module_in_the_state_start_each_slot_alike(kit):
    outside, inside = kit.BatchNorm(3), kit.nn.Sequential(kit.BatchNorm(3), kit.nn.Linear(3, 2))
    job, _, _ = small_job(kit, inside, state={"outside": outside})
    for step in job.steps():
        for batch in step:
            outside(batch.data[0])
            batch.backward(square_loss(inside, batch.data))
    assert_close(kit.statistics(outside), kit.statistics(inside[0]), 0)


def wide_model(kit):
    """So large that its gradients can be added while the backward pass runs."""
    kit.seed(3)
    layers = [kit.nn.Linear(3, 1100), kit.nn.Tanh(), kit.nn.Linear(1100, 1100)]
    return kit.nn.Sequential(*layers, kit.nn.Linear(1100, 2))


def assert_plain_gradients(kit, model, indices):
    plain = wide_model(kit)
    square_loss(plain, stacked(kit, indices)).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert_close(kit.gradient(ours), kit.gradient(theirs))


@pytest.fixture
def as_if_between_nodes(monkeypatch):
    monkeypatch.setattr(abi.Batch, "sends_early", True)


@pytest.mark.parametrize("change", ["clears", "adds", "clamps"])
@pytest.mark.parametrize("first", [0, 6])
def test_an_early_send_is_withdrawn_if_the_script_changes_a_gradient(kit, change, first):
    def train():
        job, model, _ = small_job(kit, wide_model(kit), steps=1, shuffle=False)
        offered = []
        for step in job.steps():
            for batch in step:
                offered.append(batch.indices[0])
                batch.backward(square_loss(model, batch.data))
                if batch.indices[0] < first:
                    continue
                if change == "clears":
                    kit.zero_grad(model[2])
                elif change == "adds":
                    batch.backward(model[2].weight.mean())
                else:
                    kit.clamp_unseen(model[2].weight.grad, 1e-3)
        return offered, [np.array(kit.gradient(each)).tolist() for each in model.parameters()]

    _, late = train()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(abi.Batch, "sends_early", True)
        offered, early = train()
    assert early == late
    # The first slot only watches, so a script that always changes its gradients repeats none.
    assert offered.count(6) == (2 if first else 1)


def test_a_backward_pass_that_fails_half_way_adds_nothing(kit, as_if_between_nodes):
    job, model, _ = small_job(kit, wide_model(kit), steps=1, shuffle=False)

    def fail(_):
        raise OverflowError

    for step in job.steps():
        for batch in step:
            hidden = model[0](batch.data[0])
            if 3 in batch.indices:
                hidden.register_hook(fail)
            # Paddle turns the exception into one of its own.
            with contextlib.suppress(OverflowError, OSError):
                batch.backward(square_loss(model[1:], [hidden, batch.data[1]]))
    assert_plain_gradients(kit, model, [0, 1, 2, 6, 7])


def test_the_hooks_of_the_script_find_the_gradient_in_place(kit, as_if_between_nodes):
    job, model, _ = small_job(kit, wide_model(kit), steps=1, shuffle=False)
    weight, found = model[2].weight, []

    def look(*_):
        found.append(weight.grad is not None)

    if kit.name == "torch":
        weight.register_post_accumulate_grad_hook(look)
        node = kit.core.autograd.graph.get_gradient_edge(weight).node
        node.register_hook(look)
    else:
        weight._register_backward_hook(look)
    for step in job.steps():
        run_inner(step, model)
    assert set(found) == {True}
    assert_plain_gradients(kit, model, range(8))


@pytest.mark.parametrize("name", ["spectral_norm", "weight_norm"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_layer_that_computes_its_weight_needs_no_rule(kit, name):
    model = getattr(kit.nn.utils, name)(kit.nn.Linear(3, 2))
    with kit.core.no_grad():
        model(stacked(kit, [0])[0])
    job, _, optimizer = small_job(kit, model)
    for step in job.steps():
        run_inner(step, model)
        optimizer.step()
    assert job.finished


@pytest.mark.parametrize("skipped", [{0, 1, 3}, {2, 4, 5, 6}, set(range(8))])
def test_steps_may_be_skipped_now_and_then(kit, skipped):
    job, model, optimizer = small_job(kit, steps=12)
    for step in job.steps():
        run_inner(step, model)
        if step.number not in skipped:
            optimizer.step()
            kit.zero_grad(optimizer)
    assert job.finished
