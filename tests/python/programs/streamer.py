"""Workers that bring their own batches, through Job or through DataParallel."""

import os
import signal

import numpy as np
from cues import await_file, cue, dawdle, setting, write_final
from kits import kit_of, weights_of


def batch_of(kit, rank, number):
    x = np.random.default_rng([rank, number]).normal(size=(2 + rank, 3)).astype("float32")
    return kit.tensor(x), kit.tensor(x[:, :2] * 2)


def make(kit, seed):
    kit.seed(seed)
    model = kit.nn.Linear(3, 2)
    return model, kit.sgd(model.parameters(), 0.05, 0.9)


def loss_of(model, batch):
    return ((model(batch[0]) - batch[1]) ** 2).mean()


def batches(kit):
    rank = kit.api.rank()
    count = int(setting("counts").split(",")[rank])
    for number in range(count):
        if cue("kill", number):
            os.kill(os.getpid(), signal.SIGKILL)
        dawdle()
        yield *batch_of(kit, rank, number), number


def with_job(kit, model, optimizer, used):
    job = kit.api.Job(model, optimizer, data=batches(kit))
    for step in job.steps():
        for batch in step:
            if cue("freeze", step.number):
                await_file("release")
            batch.backward(loss_of(model, batch.data))
            used.append(batch.data[2])
        optimizer.step()
        if cue("damage", step.number):
            model.bias.detach().add_(kit.core.ones([2]))
    assert job.finished


def with_wrapper(kit, model, optimizer, used):
    parallel = kit.api.DataParallel(model)
    for batch in batches(kit):
        parallel.scale_loss(loss_of(parallel, batch)).backward()
        if parallel.apply_collective_grads():
            used.append(batch[2])
        optimizer.step()
        kit.zero_grad(optimizer)


if __name__ == "__main__":
    kit, used = kit_of(setting("kit")), []
    model, optimizer = make(kit, kit.api.rank())
    (with_wrapper if setting("wrapper") else with_job)(kit, model, optimizer, used)
    place = [kit.api.rank(), kit.api.world_size()]
    write_final(weights=weights_of(kit, model), used=used, place=place)
