"""The benchmarks' model in Paddle: under Paceline, or else with Paddle's own DataParallel."""

import gzip
import os
from pathlib import Path
from typing import Any

import numpy as np
import paddle
from paddle import distributed, nn
from step_clock import StepClock

DATA = Path("/usr/share/datasets/fashion-mnist")
STEPS, BATCH_SIZE, SLOTS = (int(os.environ[f"BENCH_{n}"]) for n in ("STEPS", "BATCH_SIZE", "SLOTS"))


def load(part: str) -> tuple[Any, Any]:
    images, labels = (
        np.frombuffer(
            gzip.decompress((DATA / f"{part}-{name}-ubyte.gz").read_bytes())[header:], "u1"
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 784), labels.astype("int64")


def predict(model: nn.Layer, some: Any) -> paddle.Tensor:
    return model(paddle.to_tensor(some.astype("float32") / 255))


def loss_of(model: nn.Layer, indices: Any) -> paddle.Tensor:
    output = predict(model, images[indices])
    return nn.functional.cross_entropy(output, paddle.to_tensor(labels[indices]))


def train_with_paceline() -> bool:
    import paceline.paddle

    sizes: dict[str, Any] = {"batch_size": BATCH_SIZE, "micro_batch": BATCH_SIZE // SLOTS}
    job = paceline.paddle.Job(
        model, optimizer, data=range(len(labels)), collate=np.array, steps=STEPS, **sizes
    )
    clock = StepClock(paceline.paddle.rank())
    for step in job.steps():
        for batch in step:
            batch.backward(loss_of(model, batch.data))
        optimizer.step()
        clock.tick((step.number + 1) * BATCH_SIZE)
    return job.leader


def train_with_paddle() -> bool:
    distributed.init_parallel_env()
    rank, size = distributed.get_rank(), distributed.get_world_size()
    parallel, clock = paddle.DataParallel(model), StepClock(rank)
    batches = np.random.default_rng(0).integers(len(labels), size=(STEPS, BATCH_SIZE))
    for step, batch in enumerate(batches):
        loss_of(parallel, batch[rank::size]).backward()
        optimizer.step()
        optimizer.clear_grad()
        clock.tick((step + 1) * BATCH_SIZE)
    distributed.barrier()
    return bool(rank == 0)


images, labels = load("train")
model = nn.Sequential(
    nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10)
)
optimizer = paddle.optimizer.Adam(0.001, parameters=model.parameters())
if train_with_paceline() if "PACELINE_WORKER" in os.environ else train_with_paddle():
    images, labels = load("t10k")
    print(f"test accuracy {(predict(model, images).argmax(1).numpy() == labels).mean():.3f}")
