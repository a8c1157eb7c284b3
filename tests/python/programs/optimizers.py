"""Trains one model that has a part for each optimizer and schedule, and writes its weights.

With TEST_PLAIN it is the framework's own loop over the same batches, without Paceline.
"""

import json
import os
from pathlib import Path

import numpy as np
from kits import kit_of, weights_of

kit = kit_of(os.environ["TEST_KIT"])
STEPS, BATCH, WORDS = 24, 4, 70


def torch_recipes():
    optim, schedules = kit.core.optim, kit.core.optim.lr_scheduler

    def warm_then_cosine(o):
        parts = [schedules.LinearLR(o, 0.1, total_iters=5), schedules.CosineAnnealingLR(o, 19)]
        return schedules.SequentialLR(o, parts, [5])

    def in_groups(p):
        groups = [{"params": p[:1], "lr": 0.2, "weight_decay": 0.3}, {"params": p[1:]}]
        return optim.AdamW(groups, 0.02, (0.8, 0.9), weight_decay=0)

    def polynomial(o):
        return schedules.PolynomialLR(o, 20, 2)

    return {
        "sgd": (lambda p: optim.SGD(p, 0.1, weight_decay=0.1), polynomial),
        "momentum": (lambda p: optim.SGD(p, 0.1, 0.8, 0.3), warm_then_cosine),
        "nesterov": (
            lambda p: optim.SGD(p, 0.1, 0.9, weight_decay=0.01, nesterov=True),
            lambda o: schedules.OneCycleLR(o, 0.1, total_steps=STEPS),
        ),
        "adam": (
            lambda p: optim.Adam(p, 0.05, weight_decay=0.1, eps=0.01),
            lambda o: schedules.MultiStepLR(o, [3, 11], 0.5),
        ),
        "adamw": (in_groups, lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step))),
        "adagrad": (
            lambda p: optim.Adagrad(p, 0.1, 0.05, 0.1, initial_accumulator_value=0.5),
            lambda o: schedules.ExponentialLR(o, 0.9),
        ),
        "maximize": (lambda p: optim.Adam(p, 0.001, maximize=True), None),
        "float64s": (lambda p: optim.Adam(p, 0.05), None),
        "now_and_then": (lambda p: optim.AdamW(p, 0.05), polynomial),
        "table_sgd": (lambda p: optim.SGD(p, 0.5), polynomial),
        "table_adam": (lambda p: optim.SparseAdam(p, 0.05, eps=0.01), None),
        "table_adagrad": (lambda p: optim.Adagrad(p, 0.1), polynomial),
    }


def paddle_recipes():
    optim, schedules = kit.core.optimizer, kit.core.optimizer.lr

    def in_groups(rate, p):
        groups = [{"params": p[:1], "learning_rate": 3.0, "weight_decay": 0.3}, {"params": p[1:]}]
        return optim.AdamW(rate, 0.8, 0.9, parameters=groups, weight_decay=0.0)

    def momentum_groups(rate, p):
        groups = [{"params": p[:1], "momentum": 0.5, "weight_decay": 0.2}, {"params": p[1:]}]
        return optim.Momentum(rate, 0.9, groups)

    def polynomial():
        return schedules.PolynomialDecay(0.1, 20, 0.01, 2)

    def warm_then_cosine():
        return schedules.LinearWarmup(schedules.CosineAnnealingDecay(0.1, 19), 5, 0.01, 0.1)

    clip = kit.nn.ClipGradByGlobalNorm(0.05)
    return {
        "sgd": (lambda r, p: optim.SGD(r, p, weight_decay=0.1), polynomial),
        "momentum": (momentum_groups, warm_then_cosine),
        "nesterov": (
            lambda r, p: optim.Momentum(r, 0.9, p, use_nesterov=True, weight_decay=0.05),
            lambda: schedules.PiecewiseDecay([3, 11], [0.1, 0.05, 0.02]),
        ),
        "adam": (lambda r, p: optim.Adam(r, epsilon=0.01, parameters=p, weight_decay=0.1), None),
        "adamw": (in_groups, lambda: schedules.LambdaDecay(0.02, lambda step: 1 / (1 + step))),
        "undecayed": (
            lambda r, p: optim.AdamW(
                r, parameters=p, weight_decay=0.5, apply_decay_param_fun=lambda n: ".b_" not in n
            ),
            None,
        ),
        "adagrad": (lambda r, p: optim.Adagrad(r, 0.01, p, initial_accumulator_value=0.5), None),
        "clipped": (lambda r, p: optim.SGD(r, p, grad_clip=clip), None),
        "now_and_then": (lambda r, p: optim.AdamW(r, parameters=p), polynomial),
        "table_sgd": (lambda r, p: optim.SGD(r, p), polynomial),
    }


class Model(kit.Module):
    def __init__(self, names):
        super().__init__()
        self.names = names
        for name in names:
            is_table = name.startswith("table")
            part = kit.nn.Embedding(WORDS, 2, sparse=True) if is_table else kit.nn.Linear(3, 2)
            setattr(self, name, part.double() if name == "float64s" else part)
        self.norm, self.frozen = kit.BatchNorm(3), kit.nn.Linear(3, 3)
        for parameter in self.frozen.parameters():
            kit.freeze(parameter)

    def forward(self, x, words, step):
        x, loss = self.frozen(self.norm(x)), 0
        for name in self.names:
            if name != "now_and_then" or step % 3 == 1:
                given = words if name.startswith("table") else x
                out = getattr(self, name)(given.double() if name == "float64s" else given)
                loss = loss + ((out - 1) ** 2).mean()
        return loss


def build():
    recipes = torch_recipes() if kit.name == "torch" else paddle_recipes()
    kit.seed(int(os.environ.get("TEST_SEED", 0)))
    model, optimizers, schedulers = Model(list(recipes)), [], []
    for name, (optimizer, schedule) in recipes.items():
        parameters = list(getattr(model, name).parameters())
        if kit.name == "torch":
            optimizers.append(optimizer(parameters))
            schedulers += [schedule(optimizers[-1])] if schedule else []
        else:
            schedulers += [schedule()] if schedule else []
            optimizers.append(optimizer(schedulers[-1] if schedule else 0.05, parameters))
    if kit.name == "torch":
        model.adam.weight.data = model.adam.weight.data.t().contiguous().t()
    return model, optimizers, schedulers


def update(step):
    if kit.name == "torch":
        kit.nn.utils.clip_grad_norm_(model.sgd.parameters(), 0.5)
    for optimizer in optimizers if step != 5 else ():
        optimizer.step()
    for scheduler in schedulers:
        scheduler.step()


rng = np.random.default_rng(0)
inputs = rng.normal(size=(STEPS * BATCH, 3)).astype("float32")
data = list(zip(inputs, rng.integers(WORDS, size=(len(inputs), 1)), strict=True))
model, optimizers, schedulers = build()
if "TEST_PLAIN" in os.environ:
    name = "plain"
    for step in range(STEPS):
        parts = zip(*data[step * BATCH : (step + 1) * BATCH], strict=True)
        model(*(kit.tensor(np.stack(part)) for part in parts), step).backward()
        update(step)
        for parameter in model.parameters():
            parameter.clear_gradient(False) if kit.name == "paddle" else kit.zero_grad(model)
else:
    sizes = {"batch_size": BATCH, "micro_batch": BATCH, "epochs": 1, "shuffle": False}
    outer = schedulers if kit.name == "torch" else None
    job = kit.api.Job(model, optimizers, outer, data=data, **sizes)
    name = job.name
    for step in job.steps():
        for batch in step:
            batch.backward(model(*batch.data, step.number))
        update(step.number)
        if str(step.number) == os.environ.get("TEST_STOP"):
            job.stop(resume=True)
Path(os.environ["TEST_DIR"], f"final-{name}").write_text(json.dumps(weights_of(kit, model)))
