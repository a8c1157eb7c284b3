"""What a model keeps outside its parameters and buffers, and modules that the job was not given."""

import copy
import pickle

import numpy as np
import pytest
from jobs import small_job, square_loss

from paceline import Refusal


def model_with(kit, body, **attributes):
    """`body(module, x)` runs in the forward pass."""

    class Model(kit.Module):
        def __init__(self):
            super().__init__()
            self.linear = kit.nn.Linear(3, 2)
            for name, value in attributes.items():
                setattr(self, name, value)

        def forward(self, x):
            body(self, x)
            return self.linear(x)

    return Model()


def train(kit, model, called=None, in_pass=None, after=None, **settings):
    job, model, optimizer = small_job(kit, model, **{"steps": 20, **settings})
    for step in job.steps():
        for batch in step:
            if in_pass:
                in_pass(batch.data[0])
            batch.backward(square_loss(called or model, batch.data))
        optimizer.step()
        if after:
            after(step.number)
    return job


def carries(module, x):
    module.hidden = x.mean(0) + (0 if module.hidden is None else module.hidden / 2)


def keeps(module, x):
    module.hidden = x.mean(0)
    module.size = x.shape[0]


def counts_lazily(module, _):
    module.calls = getattr(module, "calls", 0) + 1


def caches(module, x):
    if module.hidden is None or module.hidden.shape[0] != x.shape[0]:
        module.hidden = x * 0


def test_a_value_that_passes_carry_is_refused_unless_it_is_local(kit):
    for body, name in ((carries, "hidden"), (counts_lazily, "calls")):
        model = model_with(kit, body, hidden=None)
        with pytest.raises(Refusal, match=f"carries the attribute {name}"):
            train(kit, model)
        assert name not in vars(type(model))
    assert train(kit, model_with(kit, carries, hidden=None), buffers={"hidden": "local"}).finished


@pytest.mark.parametrize("body", [keeps, caches])
def test_a_result_or_a_cache_is_not_refused(kit, body):
    assert train(kit, model_with(kit, body, hidden=None)).finished


def test_a_hidden_state_that_the_inner_loop_resets_is_not_refused(kit):
    model = model_with(kit, carries, hidden=None)
    assert train(kit, model, in_pass=lambda x: setattr(model, "hidden", x[0] * 0)).finished


def test_compiled_models_are_told_apart_too(torch_kit):
    def compiled(model):
        called = torch_kit.core.compile(model, backend="eager", fullgraph=True)
        return train(torch_kit, model, called, micro_batch=4)

    with pytest.raises(Refusal, match="carries the attribute hidden"):
        compiled(model_with(torch_kit, carries, hidden=None))
    assert compiled(model_with(torch_kit, keeps, hidden=None)).finished


def test_a_tensor_in_a_plain_attribute_takes_a_rule(kit):
    def counts(module, x):
        module.seen += x.shape[0]

    with pytest.raises(Refusal, match="seen"):
        train(kit, model_with(kit, counts, seen=kit.tensor([0])))
    model = model_with(kit, counts, seen=kit.tensor([0]))
    train(kit, model, buffers={"seen": "sum"})
    assert model.seen.item() == 160


def test_a_map_leaves_the_attributes_as_they_were(kit):
    model = model_with(kit, keeps, rate=1.0)
    job, *_ = small_job(kit, model)
    for step in job.steps():
        for batch in step:
            batch.backward(square_loss(model, batch.data))
        model.rate /= 2
        job.map(lambda _: setattr(model, "rate", 7.0), 1)
    assert model.rate == 1 / 8


def test_a_loss_with_a_buffer_of_its_own_must_be_given(kit):
    criterion = kit.Module()
    criterion.register_buffer("center", kit.tensor([0.0] * 3))

    def centers(x):
        criterion.center = criterion.center / 2 + x.mean(0)

    with pytest.raises(Refusal, match="that the inner loop uses"):
        train(kit, None, in_pass=centers)
    given = {"state": {"loss": criterion}, "buffers": {"loss.center": "mean"}}
    assert train(kit, None, in_pass=centers, **given).finished


def test_other_modules_that_nothing_depends_on_are_not_refused(kit):
    """A frozen teacher in train mode, a copy that each pass adapts, and one of the best model."""
    norm = kit.nn.BatchNorm1d if kit.name == "torch" else kit.nn.BatchNorm1D
    teacher = kit.nn.Sequential(kit.nn.Linear(3, 3), norm(3))
    adapted, best = kit.nn.Linear(3, 2), kit.nn.Linear(3, 2)
    rng = np.random.default_rng(0)

    def draw(module):
        module.bias.set_value(
            rng.random(2, "f")
        ) if kit.name == "paddle" else module.reset_parameters()

    def in_pass(x):
        teacher(x)
        draw(adapted)
        adapted(x)

    def after(number):
        if number % 3 == 0:
            draw(best)
        pickle.dumps(copy.deepcopy(best) if kit.name == "torch" else None)

    assert train(kit, None, in_pass=in_pass, after=after, micro_batch=4).finished


@pytest.mark.parametrize("replaces_another", [False, True])
def test_an_average_that_is_made_in_a_later_step_is_found(torch_kit, replaces_another):
    held = [torch_kit.nn.Linear(3, 2) if replaces_another else None]

    def after(number):
        if number == 5:
            held[0] = torch_kit.nn.Linear(3, 2)
        if number >= 5:
            held[0].weight.data.mul_(0.9)

    with pytest.raises(Refusal, match="changes a Linear in every step"):
        train(torch_kit, None, after=after, steps=40)


def test_an_average_inside_an_object_in_the_state_is_not_refused(torch_kit):
    class Average:
        def __init__(self):
            self.parts = {"module": torch_kit.nn.Linear(3, 2)}
            self.state_dict = self.parts["module"].state_dict
            self.load_state_dict = self.parts["module"].load_state_dict

    average = Average()

    def after(_):
        average.parts["module"].weight.data.mul_(0.9)

    assert train(torch_kit, None, after=after, state={"average": average}).finished
    with pytest.raises(Refusal, match="changes a Linear in every step"):
        train(torch_kit, None, after=after)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("wrapper", ["weight_norm", "spectral_norm", "prune"])
def test_a_weight_that_a_hook_computes_is_no_attribute(torch_kit, wrapper):
    from torch.nn.utils import prune

    torch = torch_kit.core
    model = model_with(torch_kit, lambda module, _: module.linear.weight.dtype)
    wrap = getattr(torch.nn.utils, wrapper)
    prune.l1_unstructured(model.linear, "weight", 0.5) if wrap is prune else wrap(model.linear)
    with torch.no_grad():
        model(torch.ones(3))
    job = train(torch_kit, model, in_pass=torch.no_grad()(model))
    state = job._engine.replica.state
    model.eval()
    before = state.digest([])
    torch.no_grad()(model)(torch.ones(3))
    assert state.digest([]) == before


def test_a_load_keeps_a_tensor_that_the_script_holds_too(torch_kit):
    temperature = torch_kit.tensor([1.0])
    model = model_with(torch_kit, keeps, temperature=temperature)
    part = train(torch_kit, model)._engine.replica.state.parts["(unsaved buffers)"]
    part.set({"temperature": torch_kit.tensor([0.5])})
    assert model.temperature is temperature
    assert temperature.item() == 0.5


def test_only_what_a_modules_own_forward_pass_assigns_stays_local(kit):
    def decorated(forward):
        def note(self):
            self.longest = 9

        def wrapper(self, x):
            note(self)
            return forward(self, x)

        return wrapper

    class Inner(kit.Module):
        scale = longest = 0

        @decorated
        def forward(self, x):
            self.scale = 2
            return x

    model = model_with(kit, keeps, scale=1.0, inner=Inner())
    model.inner.scale = model.inner.longest = 0
    job, *_ = small_job(kit, model)
    job.steps()
    model.scale = 0.5
    model.inner(None)
    assert job._engine.replica.attributes.part.get() == {"scale": ["1.0", 0.5]}


def test_a_state_that_is_asked_for_in_the_passes_is_that_of_the_steps_start(kit):
    """Whoever loads it runs the whole step, and would otherwise halve the rate twice."""
    model = model_with(kit, keeps, rate=1.0)
    job, *_ = small_job(kit, model)
    part = job._engine.replica.attributes.part
    for step in job.steps():
        model.rate /= 2
        for batch in step:
            assert part.get().get("rate", ["1.0", 1.0]) == ["1.0", 2 * model.rate]
            batch.backward(square_loss(model, batch.data))
        assert part.get() == {"rate": ["1.0", model.rate]}
