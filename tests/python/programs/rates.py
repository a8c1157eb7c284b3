"""Step s moves element s of the weights by its learning rate, which the script also reads."""

import json
import os
import time
from pathlib import Path

import numpy as np
from kits import kit_of

kit, folder = kit_of(os.environ["TEST_KIT"]), Path(os.environ["TEST_DIR"])
STEPS, HABIT = 60, os.environ.get("TEST_HABIT")

# Only the job's initial weights can make the workers agree.
kit.seed(os.getpid())
model = kit.nn.Linear(1, STEPS)
kit.freeze(model.weight)
model.register_buffer("seen", kit.tensor([0]))
if kit.name == "torch":
    kit.nn.init.zeros_(model.bias)
    optimizer = kit.core.optim.SGD([model.bias], 1)
    scheduler = outer = kit.core.optim.lr_scheduler.PolynomialLR(optimizer, 80, 2)
else:
    scheduler, outer = kit.core.optimizer.lr.PolynomialDecay(1.0, 80, 0.0, 2), None
    optimizer = kit.core.optimizer.SGD(scheduler, [model.bias])


def fall_behind():
    """The first worker to get here waits until its gradient is too stale."""
    if not (folder / "behind").exists():
        (folder / "behind").touch()
        while sum(path.read_text().count("\n") for path in folder.glob("log-*")) < 30:
            time.sleep(0.01)


data = iter([np.zeros(1)] * 10) if HABIT == "stream" else range(STEPS)
sizes = {} if HABIT == "stream" else {"batch_size": 1, "epochs": 1}
job = kit.api.Job(model, optimizer, outer, data=data, buffers={"seen": "sum"}, **sizes)
assert job.map(lambda index: index, 3) == [0, 1, 2]
with (folder / f"log-{job.name}").open("a") as log:
    for step in job.steps():
        for batch in step:
            model.seen += 1
            batch.backward(-model.bias[step.number])
        rate = optimizer.get_lr() if kit.name == "paddle" else scheduler.get_last_lr()[0]
        if HABIT == "skips" and step.number == 10:
            fall_behind()
        optimizer.step()
        if HABIT == "skips" and step.discarded:
            continue
        if HABIT != "epochs" or step.number % 20 == 19:
            scheduler.step()
        if not step.discarded:
            assert job.leader or job.mode == "sync"
            assert job.map(lambda index, number=step.number: number + index, 1) == [step.number]
            print(json.dumps([step.number, step.lr, rate]), file=log, flush=True)
        if str(step.number) == os.environ.get("TEST_STOP"):
            job.stop(resume=True)
        if step.number >= int(os.environ.get("TEST_BREAK", STEPS)):
            break
if HABIT == "vanishes":
    os._exit(0)
final = {"rates": kit.array(model.bias).tolist(), "frozen": kit.array(model.weight).tolist()}
final["seen"] = model.seen.item()
(folder / f"final-{job.name}").write_text(json.dumps(final))
