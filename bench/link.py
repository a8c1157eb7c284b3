"""Times a sum of 16 MiB and the steps of a large model, between two hosts on a 1 Gbit/s link."""

from argparse import Namespace

import steps
import sums
from command import parse_options
from hosts import near_hosts
from launchers import Layout
from trainers import Ddp, Paceline, Workload
from trial import Trial

SIZE, BITS_PER_SECOND = 16 * sums.MIB, 10**9
BFLOAT16 = ["--wire", "bfloat16"]
# 21.7 million parameters. Each worker has one micro-batch, as under DDP.
LARGE = Workload("2560 2560 2560 2560", steps=14, batch_size=512, slots=2, lowest_accuracy=0.5)


def rounded(trial: Trial, options: Namespace, layout: Layout) -> None:
    trial.variables["SUM_TOLERANCE"] = str(2**-7)
    sums.own_buffers(trial, options, layout, *BFLOAT16)


def main() -> None:
    options = parse_options("link", __doc__, runs=3)
    options.sizes = [SIZE]
    with near_hosts(BITS_PER_SECOND) as layout:
        print(f"The bytes of the sum alone take {8000 * SIZE / BITS_PER_SECOND:.1f} ms.")
        starts: dict[str, sums.Start] = {"Gloo": sums.gloo, "Paceline": sums.own_buffers}
        sums.compare(starts | {"Paceline, `--wire bfloat16`": rounded}, options, layout, "Gloo")
        trainers = {
            "DDP": Ddp(options, layout),
            "Paceline": Paceline(options, layout),
            "Paceline, `--wire bfloat16`": Paceline(options, layout, *BFLOAT16),
            "DDP, with its float16 hook": Ddp(options, layout, "--halve"),
            "No communication at all": Ddp(options, layout, "--alone"),
        }
        steps.compare(trainers, LARGE, 4, options.runs)


if __name__ == "__main__":
    main()
