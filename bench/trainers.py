"""The trainers that are compared, each behind one interface."""

import dataclasses
import os
import signal
from argparse import Namespace
from collections.abc import Sequence

import launchers
from launchers import HERE, Layout
from trial import Trial, new_trial

TWO_BY_TWO = Layout(2, 2)


@dataclasses.dataclass(frozen=True)
class Workload:
    """mlp.py reads each of these from a variable."""

    widths: str = "256 128"
    steps: int = 500
    batch_size: int = 256
    slots: int = 4
    sleep_seconds: float = 0
    sample_seconds: float = 0
    lowest_accuracy: float = 0.78

    def variables(self) -> dict[str, str]:
        return {f"BENCH_{k.upper()}": str(v) for k, v in dataclasses.asdict(self).items()}


class Trainer:
    script = ""

    def __init__(self, options: Namespace, layout: Layout = TWO_BY_TWO, *flags: object) -> None:
        self.options, self.layout, self.flags = options, layout, flags
        self.program: Sequence[object] = [options.python, HERE / f"{self.script}.py"]

    def launch(self, trial: Trial) -> None:
        raise NotImplementedError

    def start(self, trial: Trial, workload: Workload) -> None:
        trial.variables |= {**workload.variables(), "OMP_NUM_THREADS": "1"}
        self.launch(trial)

    def kill(self, trial: Trial, rank: int, pid: int) -> None:
        os.kill(pid, signal.SIGKILL)

    def time_steps(self, workload: Workload, warm_up: int) -> tuple[float, float]:
        """The mean step in milliseconds, and the test accuracy."""
        with new_trial(signal.SIGTERM) as trial:
            self.start(trial, workload)
            if (accuracy := trial.finish()) < workload.lowest_accuracy:
                trial.fail(f"the test accuracy is only {accuracy}")
            (ticks,) = trial.ticks("0").values()
            first, last = ticks[-(workload.steps - warm_up) :][0], ticks[-1]
            self.check(trial)
            steps = (last.samples - first.samples) / workload.batch_size
            return (last.time - first.time) / steps * 1000, accuracy

    def check(self, trial: Trial) -> None:
        if "is out" in trial.output() or "kept the others waiting" in trial.output():
            trial.fail("some steps ran on fewer workers")


class Paceline(Trainer):
    script = "paceline_trainer"

    def launch(self, trial: Trial) -> None:
        launchers.under_paceline(trial, self.options, self.layout, self.program, *self.flags)


class PacelineWithPaddle(Paceline):
    script = "paddle_trainer"


class Ddp(Trainer):
    script = "ddp_trainer"

    def launch(self, trial: Trial) -> None:
        program = [*self.program, *self.flags]
        if self.layout.hosts:
            launchers.unsupervised(trial, self.layout, program)
        else:
            launchers.under_torchrun(trial, self.options, self.layout, program)


class Torchft(Trainer):
    script = "torchft_trainer"

    def launch(self, trial: Trial) -> None:
        launchers.start_lighthouse(trial, self.options)
        launchers.unsupervised(trial, self.layout, self.program)

    def kill(self, trial: Trial, rank: int, pid: int) -> None:
        """torchft leaves the restart to a scheduler. This one takes no time."""
        os.kill(pid, signal.SIGKILL)
        trial.forget(pid)
        launchers.start_rank(trial, self.layout, self.program, rank)


class PaddleLauncher(Trainer):
    script = "paddle_trainer"

    def launch(self, trial: Trial) -> None:
        flags = ["--nproc_per_node", self.layout.size, "--log_dir", trial.folder / "logs"]
        launcher = [self.options.python, "-m", "paddle.distributed.launch", *flags]
        variables = {"PADDLE_DISTRI_BACKEND": "gloo", "GLOO_SOCKET_IFNAME": "lo"}
        trial.start(*launcher, self.program[1], **variables)
