"""A small job with everything that has state. It misbehaves on cue."""

import contextlib
import os
import random
import signal
import sys

import numpy as np
from cues import await_file, cue, dawdle, setting, write_final
from kits import kit_of, weights_of
from pretend import pretend


class Noisy:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        noise = np.random.normal(size=2) + random.random()
        return np.int64(index % 7), np.float32([index / 50, index % 3] + noise / 10)


class Average:
    def __init__(self):
        self.values = {"mean": np.float64(0), "scores": [], "large": 2**100, "best": np.inf}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values


class Trainer:
    def __init__(self, kit, steps=None):
        nn, self.device = kit.nn, kit.choose_device()
        kit.seed(0 if setting("founder") in (None, os.environ.get("PACELINE_WORKER")) else 1)
        self.kit, self.average = kit, Average()
        self.model = nn.Sequential(
            nn.Embedding(7, 4, sparse=True),
            nn.Sequential(nn.Linear(4, 8), kit.BatchNorm(8), nn.Dropout(0.2), nn.Linear(8, 2)),
            nn.Linear(2, int(setting("late_width", 2))),
        )
        self.model.to(self.device)
        adam, self.scheduler, given = kit.adam(self.model[1:].parameters())
        self.optimizers = [adam, kit.sgd(self.model[0].parameters(), 0.05, 0.9)]
        self.scaler = None
        if kit.name == "torch":
            self.scaler = kit.core.amp.GradScaler(
                str(self.device).partition(":")[0], growth_interval=3, growth_factor=1.1
            )
        self.job = kit.api.Job(
            self.model,
            self.optimizers,
            given,
            data=Noisy(),
            batch_size=12,
            micro_batch=4,
            steps=steps or int(setting("steps", 10**6)),
            drop_last=True,
            loaders=int(setting("loaders", 0)),
            scaler=self.scaler,
            state={"average": self.average},
        )

    def compute(self, step, batch):
        rows, targets = (each.to(self.device) for each in batch.data)
        output = self.model[1](self.model[0](rows))
        # The last layer gets its optimizer's state only later, and not in every step.
        if step.number > 10 and step.number % 2:
            output = self.model[2](output)[:, :2]
        batch.backward(((output - targets) ** 2).mean(), weight=1 + batch.indices[0] % 3)

    def score(self, number):
        self.model.eval()
        output = self.model[1](self.model[0](self.kit.tensor([number]).to(self.device)))
        return {"output": output, "draw": random.random()}

    def update(self, step):
        for optimizer in self.optimizers:
            self.scaler.step(optimizer) if self.scaler else optimizer.step()
            # The released fixtures were trained with no gradient for the unused layer.
            optimizer.zero_grad() if self.kit.name == "torch" else optimizer.clear_grad(False)
        if cue("raise_in_update", step.number):
            raise KeyError("a mistake in the script")
        if self.scaler:
            self.scaler.update()
        self.scheduler.step()
        values = self.average.values
        values["mean"] = 0.9 * values["mean"] + step.loss + np.random.random()
        if step.number % 8 == 4:
            scores = self.job.map(self.score, 3)
            values["scores"] = [each["output"].sum().item() + each["draw"] for each in scores]

    def misbehave(self, number):
        if cue("kill", number):
            os.kill(os.getpid(), signal.SIGKILL)
        if cue("preempt", number):
            os.killpg(os.getpid(), signal.SIGTERM)
        if cue("freeze", number):
            await_file("release")
        if cue("raise", number):
            raise KeyError("a mistake in the script")
        if cue("fork", number):
            if (child := os.fork()) == 0:
                sys.exit(0)
            os.waitpid(child, 0)

    def drift(self, number):
        if cue("drift_weights", number):
            self.model[2].bias.detach().add_(self.kit.core.ones([2]))
        if cue("drift_settings", number):
            self.scheduler.step()
        if cue("drift_frozen", number):
            self.kit.freeze(self.model[2].bias)
        if cue("drift_mode", number):
            self.model[2].eval()

    def loop(self):
        """Returns whether to come back."""
        for step in self.job.steps():
            leaves = False
            for batch in step:
                self.compute(step, batch)
                self.misbehave(step.number)
                dawdle()
                if (leaves := cue("break_both", step.number)) or cue("break_inner", step.number):
                    break
            if leaves or cue("break_unapplied", step.number):
                return True
            if cue("quit_unapplied", step.number):
                return False
            self.update(step)
            self.drift(step.number)
            if cue("stop", step.number):
                self.job.stop()
            if cue("evaluate", step.number):
                break
            if cue("quit", step.number):
                return False
            if cue("interrupt", step.number):
                raise KeyboardInterrupt
        else:
            return False
        await_file("release")
        return True

    def run(self):
        with contextlib.suppress(KeyboardInterrupt if setting("interrupt") else ()):
            while self.loop():
                pass
        if setting("spoil"):
            self.model[2].bias.detach().add_(self.kit.core.ones([2]))
        return {
            "weights": weights_of(self.kit, self.model),
            "average": repr(self.average.values),
            "scale": self.scaler and self.scaler.get_scale(),
        }


if __name__ == "__main__":
    if setting("pretend"):
        pretend(kit_of(setting("kit")))
    trainer = Trainer(kit_of(setting("kit")))
    try:
        state = trainer.run()
    except KeyError:
        if not setting("own_exit"):
            raise
        sys.exit(3)
    write_final(state=state, finished=trainer.job.finished, leader=trainer.job.leader)
