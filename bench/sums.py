"""Times Paceline's float32 sum beside Open MPI's, in turns, and prints medians and ratios."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

KIB = 1024
MIB = 1024 * KIB
SIZES = [KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB]

Timings = dict[int, float]


def timings_of(command: list[str], sizes: list[int]) -> Timings:
    done = subprocess.run(
        [*command, *map(str, sizes)], capture_output=True, text=True, timeout=900, check=False
    )
    rows = [line.split() for line in done.stdout.splitlines()]
    if done.returncode != 0 or len(rows) != len(sizes):
        sys.exit(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return {int(size): float(milliseconds) for size, milliseconds in rows}


def time_paceline(build: Path, processes: int, across: bool, sizes: list[int]) -> Timings:
    layout = "--nodes" if across else "--workers-per-node"
    with tempfile.TemporaryDirectory() as folder:
        command = [str(build / "paceline"), "run", "--dir", folder, "--max-restarts", "0"]
        return timings_of(
            [*command, layout, str(processes), "--", str(build / "sum-paceline")], sizes
        )


def time_mpi(build: Path, processes: int, across: bool, sizes: list[int]) -> Timings:
    command = ["mpirun", "--allow-run-as-root", "-np", str(processes), "--mca", "pml", "ob1"]
    command += ["--mca", "oob_tcp_if_include", "lo", "--mca", "btl_tcp_if_include", "lo"]
    command += ["--mca", "btl", "self,tcp" if across else "self,vader"]
    if processes > len(os.sched_getaffinity(0)):
        command += ["--oversubscribe", "--mca", "mpi_yield_when_idle", "1"]
    return timings_of([*command, str(build / "sum-mpi")], sizes)


def size_name(size: int) -> str:
    if size % KIB != 0:
        return f"{size} B"
    return f"{size // MIB} MiB" if size % MIB == 0 else f"{size // KIB} KiB"


def summary(runs: list[Timings], size: int) -> tuple[float, str]:
    values = [run[size] for run in runs]
    median = statistics.median(values)
    return median, f"{median:.3g} ({min(values):.3g} to {max(values):.3g})"


def compare(build: Path, processes: int, across: bool, sizes: list[int], runs: int) -> None:
    ours, theirs = [], []
    for _ in range(runs):
        ours.append(time_paceline(build, processes, across, sizes))
        theirs.append(time_mpi(build, processes, across, sizes))
    where = "across nodes, over TCP" if across else "inside a node, over shared memory"
    print(f"\n{processes} processes {where}\n")
    print("| Size | Paceline, ms | Open MPI, ms | Paceline's speed |\n|---|---|---|---|")
    for size in sizes:
        our_median, our_text = summary(ours, size)
        their_median, their_text = summary(theirs, size)
        ratio = their_median / our_median
        print(f"| {size_name(size)} | {our_text} | {their_text} | {ratio:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench sums", description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help=argparse.SUPPRESS)
    parser.add_argument("--processes", type=int, nargs="+", default=[2, 4], metavar="N")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, metavar="BYTES")
    parser.add_argument("--runs", type=int, default=5, metavar="N")
    options = parser.parse_args()
    print(f"Median of {options.runs} runs' medians, and their range. Every result is checked.")
    for processes in options.processes:
        for across in (True, False):
            compare(options.build, processes, across, options.sizes, options.runs)


if __name__ == "__main__":
    main()
