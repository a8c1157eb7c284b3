"""A script that was moved to a Job or a DataParallel, and has kept its process group."""

import os
import signal

import numpy as np
from cues import cue, dawdle, path, setting, write_final
from kits import kit_of, weights_of

import paceline

kit = kit_of(setting("framework"))
dist = kit.core.distributed
if kit.name == "torch":
    dist.init_process_group(setting("backend", "gloo"))
    dist.new_group(backend="gloo")
else:
    dist.init_parallel_env()
dist.barrier()
rank = dist.get_rank()


def attempt(place, function):
    """Notes what came of a collective, where a kill cannot lose it."""
    try:
        outcome = f"gave {function()}"
    except paceline.Error as error:
        outcome = f"{type(error).__name__}: {error}"
    path(f"{place}-{rank}").write_text(outcome)


def add_up():
    dist.all_reduce(one := kit.tensor([1.0]))
    return one.item()


def use_wrappers():
    if kit.name == "torch":
        from torch.distributed import _functional_collectives as functional

        attempt(
            "functional", lambda: functional.all_reduce(kit.tensor([1.0]), "sum", dist.group.WORLD)
        )
    attempt("wrapper", lambda: wrapper(kit.tensor(rows)))


def gather():
    if kit.name == "paddle":
        return dist.all_gather([], kit.tensor([1.0]))
    import torch.distributed.nn

    return torch.distributed.nn.all_gather(kit.tensor([1.0]))


is_first_start = not path(f"before-{rank}").exists()
attempt("before" if is_first_start else "again", add_up)
wrap = kit.nn.parallel.DistributedDataParallel if kit.name == "torch" else kit.core.DataParallel
wrapper = wrap(kit.nn.Linear(3, 1)) if is_first_start else None
model = kit.nn.Linear(3, 1)
optimizer = kit.sgd(model.parameters())
rows = np.random.default_rng(0).normal(size=(16, 3)).astype("float32")


def train_as_job():
    job = kit.api.Job(model, optimizer, data=rows, batch_size=4, micro_batch=1, steps=10**6)
    for step in job.steps():
        for batch in step:
            if not path(f"inner-{rank}").exists():
                use_wrappers()
                attempt("inner", gather)
            batch.backward((model(batch.data) ** 2).mean())
        optimizer.step()
        if not path(f"outer-{rank}").exists():
            attempt("outer", dist.barrier)
        if path("kill").exists() and cue("victim", 0):
            os.kill(os.getpid(), signal.SIGKILL)
        if path("release").exists():
            job.stop()
        dawdle()


def train_in_own_loop():
    parallel = kit.api.DataParallel(model, optimizer)
    for place in ("first", "second"):
        attempt(f"sum-{place}", add_up)
        (parallel(kit.tensor(rows)) ** 2).mean().backward()
        attempt(place, parallel.apply_collective_grads)
    parallel.close()


train_in_own_loop() if setting("own_loop") else train_as_job()
dist.barrier()
dist.destroy_process_group()
write_final(rank=rank, weights=weights_of(kit, model))
