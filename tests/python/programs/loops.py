"""A random model and loop body, made of common habits, which runs in a job or as a plain loop."""

import collections
import os
import random
import signal
import types

import numpy as np
from cues import WORKER, await_file, cue, dawdle, path, setting, write_final
from kits import kit_of

SAMPLES, BATCH, STEPS = 24, 8, 24

RIGHT = [
    *("critic", "clips", "clamps_gradients", "counters", "extremes", "queue", "freezes"),
    *("goes_eval", "unsaved_buffer", "unsaved_average", "epochs", "nested_state", "skips_steps"),
    *("skips_batches", "takes_turns", "halves_rate", "clamps_weights"),
    *("drops_layer", "holds_group", "wraps_optimizer", "grows_cache"),
    *("anneals", "sets_flag", "plain_tensor", "keeps_result", "resets_hidden", "given_teacher"),
    *("local_counter", "keeps_copy", "decays_early", "counts_early", "shrinks_once_early"),
]
# Each with the words that name it.
REFUSED = {
    "accumulates": "accumulate gradients",
    "accumulates_critic": "accumulate gradients",
    "clears_all": "nothing is trained",
    "clears_before_update": "would drop the step's gradients",
    "unruled_buffer": "changes the buffers unruled",
    "unruled_unsaved_buffer": "changes the buffers hidden",
    "changes_weights_in_pass": "changes the weights head.weight",
    "replaces_layer": "head.weight has been replaced",
    "adds_buffer": "late has been added",
    "new_optimizer": "was not given this",
    "other_model": "job was not given",
    "carries_hidden_state": "changes the buffers cache",
    "data_grows": "now has 25",
    "counts_in_attribute": "carries the attribute calls",
    "averages_in_attribute": "carries the attribute level",
    "carries_state_in_attribute": "carries the attribute memory",
    "unknown_average": "changes a Linear in every step",
    "unknown_target": "changes a Linear that the inner loop uses",
}

Moments = collections.namedtuple("Moments", "speed history")


class Data:
    epoch = shift = 0

    def __init__(self, seed):
        self.rows = np.random.default_rng(seed).normal(size=(SAMPLES + 1, 4)).astype("float32")
        self.length = SAMPLES

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.rows[index] + np.float32((self.epoch + self.shift) / 10)


class ToldData(Data):
    def set_epoch(self, epoch):
        self.shift = epoch


def nested_optimizer(torch, parameters):
    class Nested(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for each in (p for p in self.param_groups[0]["params"] if p.grad is not None):
                first = Moments(torch.zeros_like(each).double(), collections.deque(maxlen=2))
                moments = self.state[each].setdefault("nested", {"name": "x", "of": [first]})
                speed, history = moments["of"][0].speed, moments["of"][0].history
                assert (moments["name"], speed.dtype) == ("x", torch.float64)
                history.append(each.grad.double())
                each.sub_(speed.mul_(0.5).add_(sum(history)), alpha=self.param_groups[0]["lr"])

    return Nested(parameters, {"lr": 0.02, "kind": torch.float64})


def wrapper_of(torch, base):
    class Wrapper(torch.optim.Optimizer):
        def step(self):
            self.base.step()

    wrapper = Wrapper(base.param_groups, {})
    wrapper.base, base.param_groups = base, wrapper.param_groups
    return wrapper


class Script:
    def __init__(self, kit, seed, habits=None, waves=None):
        rng = random.Random(seed)
        chosen = rng.sample(RIGHT, rng.randint(2, len(RIGHT)))
        chosen += rng.sample(sorted(REFUSED), rng.random() < 0.3)
        self.habits = set(chosen if habits is None else habits)
        if self.habits & {"accumulates", "accumulates_critic"}:
            self.habits = (self.habits | {"critic"}) - {"takes_turns", "skips_steps"}
        self.kit, self.event, self.micro = kit, rng.randrange(1, 6), rng.choice([2, 3, 8])
        self.leaves_zeros = kit.name == "torch" and seed % 2 == 0
        self.data = (ToldData if "epochs" in self.habits and seed % 2 else Data)(seed)
        kit.seed(seed)
        self.model = self._make_model(rng.randint(2, 5), waves)
        self.other, self.teacher, self.copy = (kit.nn.Linear(4, 1) for _ in range(3))
        self.target = kit.nn.Linear(4, 1)
        own = [*self.model.body.parameters(), *self.model.head.parameters()]
        own += self.model.branch.parameters()
        self.optimizers = [kit.sgd(own, 0.05, 0.5), kit.sgd(self.model.critic.parameters(), 0.05)]
        if "nested_state" in self.habits and kit.name == "torch":
            self.optimizers[0] = nested_optimizer(kit.core, own)
        if "wraps_optimizer" in self.habits and kit.name == "torch":
            self.optimizers[0] = wrapper_of(kit.core, self.optimizers[0])
        self.group = getattr(self.optimizers[0], "param_groups", [None])[0]
        self.stray = kit.sgd(self.other.parameters())

    def _make_model(self, width, waves):
        kit, nn, model = self.kit, self.kit.nn, self.kit.Module()
        model.body = nn.Sequential(nn.Linear(4, width), nn.Tanh())
        model.head, model.critic = nn.Linear(width, 1), nn.Linear(1, 1)
        model.branch = nn.Linear(4, 1)
        for name in ("tokens", "unruled"):
            model.register_buffer(name, kit.tensor(np.int64([2**60])))
        model.register_buffer("mass", kit.tensor(np.float32([0, 0])))
        model.register_buffer("low", kit.tensor(np.float32([np.inf] * 4)))
        model.register_buffer("high", kit.tensor(np.float32([-np.inf] * 4)))
        model.register_buffer("lowest_index", kit.tensor(np.int32([99])))
        model.register_buffer("queue", kit.tensor(np.zeros((SAMPLES, 4), "float32")))
        # Each process draws its own, as without a seed.
        is_drawn = "unsaved_buffer" in self.habits
        drawn = np.random.default_rng(os.getpid()).normal(size=4) * is_drawn
        kit.register_unsaved(model, "waves", kit.tensor(np.float32(waves or drawn)))
        for name in ("average", "hidden", "cache"):
            kit.register_unsaved(model, name, kit.tensor(np.float32([0])))
        model.temperature, model.doubles, model.level = 1.0, False, 0.0
        model.calls = model.shown_calls = 0
        model.memory = model.scratch = model.result = None
        model.shift = kit.tensor(np.float32([0]))
        return model

    def job(self):
        rules = {"tokens": "sum", "*.mass": "sum", "low*": "min", "high": "max", "queue": "sum"}
        sizes = {"batch_size": BATCH, "micro_batch": self.micro, "steps": STEPS, "shuffle": False}
        given = {"buffers": rules | {"shown_calls": "local"}, "state": {"teacher": self.teacher}}
        return self.kit.api.Job(self.model, self.optimizers, data=self.data, **given, **sizes)

    def step(self, step):
        self._before(step)
        for batch in step:
            output = self._forward(batch)
            if "skips_batches" not in self.habits or batch.indices[0] != 8:
                self._backward(batch, output)
        self._update(step)
        self._after(step)

    def _before(self, step):
        has, model, kit = self.habits, self.model, self.kit
        if "epochs" in has and step.index == 0 and not isinstance(self.data, ToldData):
            self.data.epoch = step.epoch
        if "decays_early" in has and kit.name == "torch":
            self.optimizers[1].param_groups[0]["lr"] *= 0.95
        if "counts_early" in has:
            model.average = model.average + 0.01
        if step.number != self.event:
            return
        if "shrinks_once_early" in has:
            kit.clamp_unseen(model.head.weight, float(abs(kit.array(model.head.weight)).max()) / 2)
        if "replaces_layer" in has:
            model.head = kit.nn.Linear(max(model.head.weight.shape), 1)
        if "adds_buffer" in has:
            model.register_buffer("late", kit.tensor([0.0]))
        if "new_optimizer" in has:
            self.optimizers = [kit.sgd(model.parameters()), self.optimizers[1]]
        if "data_grows" in has:
            self.data.length += 1

    def _forward(self, batch):
        has, model, core, x = self.habits, self.model, self.kit.core, batch.data
        if "counters" in has:
            model.tokens += len(batch.indices)
            model.mass = model.mass + x[:, :2].abs().sum(0)
        if "extremes" in has:
            model.low = core.minimum(model.low, x.amin(0))
            model.high = core.maximum(model.high, x.amax(0))
            model.lowest_index = model.lowest_index.clip(max=min(batch.indices) - 3)
        if "queue" in has:
            model.queue[batch.indices] = x
        if "unruled_buffer" in has:
            model.unruled += 1
        if "unruled_unsaved_buffer" in has:
            model.hidden = x.mean().reshape([1])
        if "changes_weights_in_pass" in has:
            self.kit.clamp_unseen(model.head.weight, 0.01)
        if "carries_hidden_state" in has:
            model.cache = x.mean(0)
        elif "grows_cache" in has and model.cache.shape[0] <= max(batch.indices):
            model.cache = self.kit.tensor(np.arange(2 * max(batch.indices), dtype="float32"))
        output = model.head(model.body(x + model.waves)) + model.average
        output = self._use_attributes(x, output)
        if "drops_layer" not in has or batch.indices[0] // BATCH == 1:
            output = output + model.branch(x)
        output = output + self.other(x) if "other_model" in has else output
        return output if model.body.training else output / 2

    def _use_attributes(self, x, output):
        has, model = self.habits, self.model
        output = (output + model.shift) / model.temperature * (1 + model.doubles / 4)
        if "counts_in_attribute" in has:
            model.calls += len(x)
        if "local_counter" in has:
            model.shown_calls += 1
        if "averages_in_attribute" in has:
            model.level = 0.9 * model.level + 0.1 * float(x.mean())
        if "carries_state_in_attribute" in has:
            model.memory = x.mean(0) + (0 if model.memory is None else model.memory / 2)
        if "keeps_result" in has:
            model.result = x.mean(0)
            output = output + model.result[0] / 10
        if "resets_hidden" in has:
            model.scratch = (x.mean(0) * 0, x.mean(0))
            model.scratch = (model.scratch[0] + 1, model.scratch[1])
        for habit, module in (("given_teacher", self.teacher), ("unknown_target", self.target)):
            output = output + module(x).detach() / 10 if habit in has else output
        return output

    def _backward(self, batch, output):
        has, model, kit = self.habits, self.model, self.kit
        loss = ((output - batch.data[:, :1]) ** 2).mean()
        batch.backward(loss + model.critic(output).tanh().mean())
        if "critic" in has:
            kit.zero_grad(self.optimizers[1])
            batch.backward((model.critic(output.detach()) ** 2).mean())
        if "clips" in has:
            kit.clip_norm(model.parameters(), 0.5)
        if "clamps_gradients" in has:
            kit.clamp_unseen(model.head.weight.grad, 0.1)
        if "clears_all" in has:
            kit.zero_grad(model)

    def _update(self, step):
        has, kit, optimizers = self.habits, self.kit, self.optimizers
        if "skips_steps" in has and step.number % 7 == self.event:
            return
        if "accumulates" in has and step.number % (1 + self.event) != self.event:
            return
        if "clears_before_update" in has:
            kit.zero_grad(self.model)
        if "accumulates_critic" in has:
            optimizers = optimizers[step.number % 3 != 2 :]
        for each in [optimizers[step.number % 2]] if "takes_turns" in has else optimizers:
            each.step()
            each.zero_grad(False) if self.leaves_zeros else kit.zero_grad(each)
        if "other_model" in has:
            self.stray.step()

    def _after(self, step):
        has, model, kit = self.habits, self.model, self.kit
        if "clamps_weights" in has:
            kit.clamp_unseen(model.head.weight, 0.4)
        if "unsaved_average" in has:
            model.average = model.average / 2 + model.head.bias.detach() / 10
        if "holds_group" in has and kit.name == "torch":
            self.group["lr"] *= 0.95
        if "anneals" in has:
            model.temperature *= 1.02
        if "plain_tensor" in has:
            model.shift = model.shift / 2 + model.head.bias.detach() / 10
        for habit, module in (("given_teacher", self.teacher), ("unknown_average", self.copy)):
            if habit in has:
                kit.clamp_unseen(module.weight, 0.1 / (1 + step.number))
        if step.number != self.event:
            return
        if "sets_flag" in has:
            model.doubles = True
        for habit, module in (("unknown_target", self.target), ("keeps_copy", self.copy)):
            if habit in has:
                kit.clamp_unseen(module.weight, 0.09)
        if "freezes" in has:
            kit.freeze(model.body[0].weight)
        if "goes_eval" in has:
            model.body.eval()
        if "halves_rate" in has and kit.name == "torch":
            self.optimizers[0].param_groups[0]["lr"] /= 2
        elif "halves_rate" in has:
            self.optimizers[0].set_lr(self.optimizers[0].get_lr() / 2)

    def result(self):
        values = dict(self.model.state_dict(), waves=self.model.waves, average=self.model.average)
        values["tokens"] = values["tokens"] - 2**60
        return {name: self.kit.array(value).tolist() for name, value in values.items()}


class PlainStep:
    """The framework alone. It takes the mean of the micro-batches' gradients by hand."""

    def __init__(self, script, number):
        self._script, self.number = script, number
        self.epoch, self.index = divmod(number, SAMPLES // BATCH)

    def __iter__(self):
        script, kit = self._script, self._script.kit
        parameters, sums, count = list(script.model.parameters()), {}, 0
        # What zero_grad() leaves. A skipped step's gradients count as cleared.
        zeroes = script.leaves_zeros or kit.name == "paddle"
        left = [g * 0 if zeroes and g is not None else None for g in map(kit.gradient, parameters)]
        samples = range(self.index * BATCH, (self.index + 1) * BATCH)
        for first in range(0, BATCH, script.micro):
            indices, losses = list(samples[first : first + script.micro]), []
            for each in parameters:
                kit.set_gradient(each, None)
            yield types.SimpleNamespace(
                indices=indices,
                data=kit.tensor(np.stack([script.data[index] for index in indices])),
                backward=lambda loss, losses=losses: losses.append(loss.backward()),
            )
            count += len(indices) * bool(losses)
            for number, gradient in enumerate(map(kit.gradient, parameters)):
                if gradient is not None:
                    sums[number] = sums.get(number, 0) + gradient * len(indices)
        for number, each in enumerate(parameters):
            kit.set_gradient(each, sums[number] / count if number in sums else left[number])


def run_plain(script):
    for number in range(STEPS):
        step = PlainStep(script, number)
        if isinstance(script.data, ToldData):
            script.data.set_epoch(step.epoch)
        script.step(step)
    return script.result()


def main():
    """One worker is killed after the script's event and joins again. Then the job pauses."""
    habits = setting("habits")
    script = Script(kit_of(setting("kit")), int(setting("seed")), habits and habits.split(","))
    job = script.job()
    if path(f"kill-{WORKER}").exists():
        path("restarted").touch()
    for step in job.steps():
        if cue("kill", step.number):
            os.kill(os.getpid(), signal.SIGKILL)
        if setting("kill") and step.number == 9:
            await_file("restarted")
        script.step(step)
        dawdle()
        if cue("pause", step.number):
            job.stop(resume=True)
    write_final(result=script.result(), finished=job.finished)


if __name__ == "__main__":
    main()
