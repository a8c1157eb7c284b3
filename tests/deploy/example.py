"""What the tests need to know of the example's runs."""

import re

from harness import workers_of

# Hours of steps, so that whatever a test does lands while the job is training.
ENDLESS = ["fashion-mnist", "--epochs", "1000"]


def is_training(status, workers, beyond=0):
    if status is None or status["state"] != "running" or status["step"] <= beyond:
        return False
    states = [worker["state"] for worker in workers_of(status).values()]
    return states.count("training") == workers


def saved_step(log):
    return int(re.findall(r"saved a checkpoint at step (\d+)", log)[-1])


def resumed_step(log):
    return int(re.findall(r"resuming from the checkpoint of step (\d+)", log)[-1])


def accuracy(log):
    (found,) = re.findall(r"test accuracy ([\d.]+)", log)
    return float(found)
