"""A script that exits while its last step is open, after doing something to its model."""

import copy
import importlib

import numpy as np
from cues import setting, write_final
from kits import kit_of, weights_of

STEPS = 5
kit = kit_of(setting("kit"))
kit.seed(0)
model = kit.nn.Sequential(kit.nn.Linear(3, 4), kit.BatchNorm(4), kit.nn.Linear(4, 1))
kit.freeze(model[2].bias)
optimizer = kit.sgd(model.parameters(), 0.05, 0.9)
rows = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")
first = copy.deepcopy(model.state_dict())


def update():
    optimizer.step()
    kit.zero_grad(optimizer)
    if setting("follows"):
        model[2].bias.add_(model[0].bias.detach().sum())


def passed_on(items):
    for item in items:  # noqa: UP028 - as tqdm has it.
        yield item


def train_in_own_loop():
    parallel = kit.api.DataParallel(model, optimizer)
    for steps in (3, STEPS - 3):
        for _ in range(steps):
            model.to("cpu")
            (parallel(kit.tensor(rows)) ** 2).mean().backward()
            parallel.apply_collective_grads()
            update()
        if setting("scales"):
            model[0].weight.data.mul_(0.5)
    return parallel


def train_without_a_plain_loop():
    parallel = kit.api.DataParallel(model, optimizer)

    def take_step():
        (parallel(kit.tensor(rows)) ** 2).mean().backward()
        parallel.apply_collective_grads()
        update()

    def steps():
        for _ in range(STEPS):
            yield take_step()

    list(steps()) if setting("way") == "generator" else [take_step() for _ in range(STEPS)]


def train_with_a_batch_left_over():
    parallel = kit.api.DataParallel(model.eval(), optimizer)
    parallel.training = model.training = True
    for number in range(2 * STEPS + 1):
        (parallel(kit.tensor(rows)) ** 2).mean().backward()
        if number % 2:
            parallel.apply_collective_grads()
            update()


def train_as_job():
    job = kit.api.Job(model, optimizer, data=rows, batch_size=8, micro_batch=4, steps=100)
    kept = enumerate(passed_on(job.steps()))
    for _, step in kept:
        for batch in step:
            batch.backward((model(batch.data) ** 2).mean())
        update()
        if step.number == STEPS - 1:
            break
    return kept


def main():
    ways = {"wrapper": train_in_own_loop, "accumulates": train_with_a_batch_left_over}
    ways |= dict.fromkeys(("generator", "comprehension"), train_without_a_plain_loop)
    kept = ways.get(setting("way"), train_as_job)()
    write_final(weights=weights_of(kit, model))
    after = setting("after") if kit.api.rank() == 0 else None
    if after == "loads":
        (model.load_state_dict if kit.name == "torch" else model.set_state_dict)(first)
    if after == "converts":
        model.to(dtype=kit.core.float64)
    if after == "masks":
        importlib.import_module("torch.nn.utils.prune").l1_unstructured(model[0], "weight", 0.5)
    if after == "measures":
        kept(kit.tensor(rows)).mean().backward()
    if after in ("prunes", "measures"):
        kit.clamp_unseen(model[2].weight, 0)
    if after:
        evaluate = kept if setting("way") == "wrapper" and after != "measures" else model
        with kit.core.no_grad():
            evaluate(kit.tensor(rows.astype("float64" if after == "converts" else "float32")))
    if after and setting("way") == "wrapper":
        kit.sgd(kit.nn.Linear(1, 1).parameters()).step()
    return kept if setting("way") == "kept" else None


kept_until_exit = main()
