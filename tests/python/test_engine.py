"""The engine without a Job, as an adapter drives it from another framework's callbacks."""

import contextlib

import pytest
from jobs import points, run_inner, small_job, square_loss
from kits import weights_of

from paceline._binding.handle import Handle
from paceline._data.sources import Samples
from paceline._engine.engine import Engine
from paceline._replica.replica import Replica


def make_model(kit):
    kit.seed(0)
    return kit.nn.Sequential(kit.nn.Linear(3, 4), kit.nn.Dropout(0.2), kit.nn.Linear(4, 2))


def weights_from_a_job(kit):
    job, model, optimizer = small_job(kit, make_model(kit))
    for step in job.steps():
        run_inner(step, model)
        optimizer.step()
    return weights_of(kit, model)


@pytest.mark.parametrize("abandons", [False, True])
def test_plain_calls_train_as_a_job_does(kit, abandons):
    model, framework = make_model(kit), kit.api.Job._framework_class()
    optimizer = kit.sgd(model.parameters())
    handle = Handle(samples=24, batch_size=8, micro_batch=3, steps=3)
    source = Samples(handle, framework, points(), framework.collate, loaders=0)
    engine = Engine(Replica(handle, framework, model, optimizer, None, None, None), source)
    numbers = []
    while step := engine.begin_step():
        numbers.append(step.info.number)
        engine.begin_passes()
        while batch := engine.next_pass():
            loss = square_loss(model, batch.data)
            # A framework's callbacks before and after the backward pass can share such a stack.
            callbacks = contextlib.ExitStack()
            callbacks.enter_context(engine.backward(loss, len(batch.indices)))
            loss.backward()
            callbacks.close()
            if abandons and numbers == [0, 1]:
                engine.abandon_passes()
                break
        if step.is_discarded or not engine.receive_result():
            engine.begin_dry_run()
            model[0].bias.detach().add_(kit.core.ones([4]))
        engine.before_update(optimizer)
        optimizer.step()
        engine.after_update()
        engine.finish_step()
    assert numbers == ([0, 1, 1, 2] if abandons else [0, 1, 2])
    assert weights_of(kit, model) == weights_from_a_job(kit)
