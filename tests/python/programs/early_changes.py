"""A loop that changes every kind of state before its inner loop, in a job or as a plain loop."""

import os

import numpy as np
from cues import cue, setting, write_final
from kits import kit_of, weights_of

ROWS = np.random.default_rng(0).normal(size=(8, 3)).astype("float32")


class Average:
    def __init__(self, model):
        self.values = {"count": 0, "seen": [], "weight": model.weight.detach().clone()}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


class Script:
    def __init__(self, kit):
        kit.seed(0)
        self.kit, self.model = kit, kit.nn.Linear(3, 2)
        self.model.register_buffer("scale", kit.tensor([1.0]))
        self.model.register_buffer("shift", kit.tensor([0.0]))
        self.optimizer, self.scheduler, self.given = kit.adam(self.model.parameters())
        self.average = Average(self.model)

    def job(self, steps):
        sizes = {"batch_size": 8, "micro_batch": 4, "steps": steps, "shuffle": False}
        given = {"data": ROWS, "state": {"average": self.average}}
        return self.kit.api.Job(self.model, self.optimizer, self.given, **given, **sizes)

    def before(self, number):
        kit, model, values = self.kit, self.model, self.average.values
        self.scheduler.step()
        values["count"] += 1
        values["seen"].append(number)
        values["weight"].add_(model.weight.detach() / 10)
        model.scale.add_(kit.tensor([0.01]))
        model.shift = model.shift + 0.01
        kit.clamp_unseen(model.weight, float(abs(kit.array(model.weight)).max()) * 0.99)
        if kit.name == "torch":
            self.optimizer.param_groups[0]["eps"] *= 2
            for each in self.optimizer.state.values():
                each["exp_avg"].mul_(0.5)
        if number == int(setting("once", -1)):
            kit.clamp_unseen(model.bias, float(abs(kit.array(model.bias)).max()) / 2)

    def loss(self, rows):
        return ((self.model(rows) * self.model.scale + self.model.shift - 1) ** 2).mean()

    def update(self):
        self.optimizer.step()
        self.kit.zero_grad(self.optimizer)

    def result(self):
        values = self.average.values
        average = {**values, "weight": self.kit.array(values["weight"]).tolist()}
        return weights_of(self.kit, self.model) | average


def run_plain(kit, steps):
    script = Script(kit)
    for number in range(steps):
        script.before(number)
        script.loss(kit.tensor(ROWS)).backward()
        script.update()
    return script.result()


if __name__ == "__main__":
    script = Script(kit_of(setting("kit")))
    job = script.job(int(setting("steps")))
    for step in job.steps():
        script.before(step.number)
        if cue("quit", step.number):
            break
        for batch in step:
            batch.backward(script.loss(batch.data))
            if cue("crash", step.number):
                os._exit(1)
            if cue("break_inner", step.number):
                break
        script.update()
    write_final(result=script.result())
