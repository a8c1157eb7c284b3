"""Times Paceline's float32 sum in turns with Gloo's, Open MPI's and PCCL's."""

import functools
import os
import re
import signal
import statistics
import subprocess
from argparse import Namespace
from collections.abc import Callable

import launchers
from command import in_turns, make_parser, print_table, spread
from launchers import HERE, Layout
from trial import Trial, new_trial

KIB = 1024
MIB = 1024 * KIB
SIZES = [KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]

Timings = dict[int, float]
Start = Callable[[Trial, Namespace, Layout], None]


def own_buffers(trial: Trial, options: Namespace, layout: Layout, *flags: object) -> None:
    program = [options.build / "sum-paceline", *options.sizes]
    launchers.under_paceline(trial, options, layout, program, "--max-restarts", 0, *flags)


def users_tensor(trial: Trial, options: Namespace, layout: Layout) -> None:
    program = [options.python, HERE / "sum_torch.py", "paceline", *options.sizes]
    launchers.under_paceline(trial, options, layout, program, "--max-restarts", 0)


def gloo(trial: Trial, options: Namespace, layout: Layout) -> None:
    program = [options.python, HERE / "sum_torch.py", "gloo", *options.sizes]
    launchers.unsupervised(trial, layout, program)


def pccl(trial: Trial, options: Namespace, layout: Layout) -> None:
    program = [options.peers / "pccl/python", HERE / "sum_pccl.py"]
    trial.services.append(trial.start(*program))
    trial.wait_for(lambda: "the master runs" in trial.output(), "PCCL's master ran")
    launchers.unsupervised(trial, layout, [*program, *options.sizes])


def mpi(trial: Trial, options: Namespace, layout: Layout) -> None:
    command = ["mpirun", "--allow-run-as-root", "-np", layout.size, "--mca", "pml", "ob1"]
    command += ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]
    command += ["--mca", "btl", "self,tcp" if layout.nodes > 1 else "self,vader"]
    if layout.size > len(os.sched_getaffinity(0)):
        command += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    trial.start(*command, options.build / "sum-mpi", *options.sizes)


def time_sums(start: Start, options: Namespace, layout: Layout) -> Timings:
    with new_trial(signal.SIGTERM) as trial:
        trial.variables["OMP_NUM_THREADS"] = "1"
        start(trial, options, layout)
        trial.wait()
        rows = re.findall(r"^sum (\d+) (\S+)$", trial.output(), re.MULTILINE)
        if len(rows) != len(options.sizes):
            trial.fail("some sizes were not timed")
        return {int(size): float(milliseconds) for size, milliseconds in rows}


def size_name(size: int) -> str:
    if size % KIB != 0:
        return f"{size} B"
    return f"{size // MIB} MiB" if size % MIB == 0 else f"{size // KIB} KiB"


def compare(starts: dict[str, Start], options: Namespace, layout: Layout, base: str) -> None:
    """Each cell has the milliseconds, and the speed relative to `base`."""
    timers = {
        name: functools.partial(time_sums, its, options, layout) for name, its in starts.items()
    }
    results = in_turns(timers, options.runs)

    def cell(name: str, size: int) -> str:
        own, other = ([run[size] for run in results[each]] for each in (name, base))
        speed = statistics.median(other) / statistics.median(own)
        return spread(own) if name == base else f"{spread(own)}, **{speed:.2f}x**"

    print_table(
        [f"{layout.nodes} node(s) of {layout.workers}, ms", *map(size_name, options.sizes)],
        ([name, *(cell(name, size) for size in options.sizes)] for name in results),
    )


def main() -> None:
    parser = make_parser("sums", __doc__, runs=5)
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4], metavar="N")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, metavar="BYTES")
    options = parser.parse_args()
    across: dict[str, Start] = {"Gloo": gloo, "Open MPI": mpi, "PCCL": pccl}
    across |= {
        "Paceline, its own buffers": own_buffers,
        "Paceline, the user's tensor": users_tensor,
    }
    python = options.peers / "pccl/python"
    if (
        not python.exists()
        or subprocess.run([python, "-c", "import importlib.util, pccl"]).returncode
    ):
        print("PCCL does not run: it needs x86-64, micromamba, and CUDA's driver or toolkit")
        del across["PCCL"]
    for processes in options.processes:
        compare(across, options, Layout(processes, 1), "Gloo")
    for processes in options.processes:
        inside: dict[str, Start] = {"Open MPI": mpi, "Paceline, its own buffers": own_buffers}
        compare(inside, options, Layout(1, processes), "Open MPI")


if __name__ == "__main__":
    main()
