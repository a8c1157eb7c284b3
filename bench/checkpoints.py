"""Times saving and loading on two workers, beside a plain copy, the disk and async_save."""

import json
import mmap
import os
import signal
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

from command import make_parser
from trial import Trial, new_trial

MIB = 1 << 20
PIECE = 16 * MIB
EVERY = 100
COMPARED_MIB = 512
LAYOUTS = {"1 node of 2 workers": 1, "2 nodes of 1 worker": 2}

Figures = dict[str, list[float]]


def time_disk(folder: Path, mib: int) -> tuple[float, float]:
    """MiB/s of one sequential write with its fsync, and of reading that, past the page cache."""
    piece = mmap.mmap(-1, PIECE)
    piece.write(os.urandom(PIECE))
    pieces = -(-mib * MIB // PIECE)
    fd = os.open(folder / "plain", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    began = time.monotonic()
    for _ in range(pieces):
        os.write(fd, piece)
    os.fsync(fd)
    written = time.monotonic()
    for number in range(pieces):
        os.preadv(fd, [piece], number * PIECE)
    read = time.monotonic()
    os.close(fd)
    (folder / "plain").unlink()
    return pieces * PIECE / MIB / (written - began), pieces * PIECE / MIB / (read - written)


def used_mib() -> float:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return (
        sum(int(line.split()[1]) for line in lines if line.startswith(("AnonPages:", "Shmem:")))
        / 1024
    )


def spans(trial: Trial, kind: str, number: int = 0) -> list[tuple[float, float]]:
    rows = (line.split() for line in trial.output().splitlines())
    return [(float(row[2]), float(row[3])) for row in rows if row[:2] == [kind, str(number)]]


def longest(trial: Trial, step: int) -> float:
    return max(end - began for began, end in spans(trial, "step", step))


class Job:
    def __init__(self, trial: Trial, build: Path, nodes: int, mib: int, saves: int) -> None:
        self.trial, self.build, self.nodes, self.mib, self.saves = trial, build, nodes, mib, saves
        self.peak = self.idle = used_mib()

    def start(self, every: int) -> subprocess.Popen[bytes]:
        flags = ["--nodes", self.nodes, "--workers-per-node", 2 // self.nodes, "--patience", 600]
        flags += ["--dir", self.trial.folder / "job", "--checkpoint-every", EVERY, "--keep", 1000]
        flags += ["--accept-changes"]  # A load has another `every`.
        program = [
            self.build / "saver",
            self.mib,
            (self.saves + 1) * EVERY,
            every,
            self.trial.folder,
        ]
        return self.trial.start(self.build / "paceline", "run", *flags, "--", *program)

    def committed_at(self, step: int) -> float | None:
        self.peak = max(self.peak, used_mib())
        words = [
            str(self.build / "paceline"),
            "events",
            "--json",
            "--dir",
            f"{self.trial.folder}/job",
        ]
        events = map(json.loads, subprocess.check_output(words).splitlines())
        return next(
            (e["time"] for e in events if e["text"] == f"saved a checkpoint at step {step}"), None
        )

    def finish(self, run: subprocess.Popen[bytes]) -> None:
        if run.wait() != 0:
            self.trial.fail("the job failed")

    def time_save(self, step: int, figures: Figures) -> None:
        trial = self.trial
        trial.wait_for(lambda: len(spans(trial, "step", step - 8)) == 2, "the workers are ready")
        disk = time_disk(trial.folder, self.mib * self.nodes)[0]
        (trial.folder / f"go-{step}").touch()
        committed = trial.wait_for(lambda: self.committed_at(step), "the checkpoint")
        trial.wait_for(lambda: len(spans(trial, "step", step + EVERY - 8)) == 2, "further steps")
        seconds = committed - min(began for began, _ in spans(trial, "step", step))
        usual = statistics.median(longest(trial, n) for n in range(step - 40, step - 10))
        copies = spans(trial, "copy")[2 * (step // EVERY - 1) :][:2]
        figures["pause"].append(longest(trial, step) - usual)
        figures["copy"].append(max(end - began for began, end in copies))
        figures["after"].append(
            max(longest(trial, n) for n in range(step + 1, step + EVERY - 8)) - usual
        )
        figures["save"].append(seconds)
        figures["save share"].append(self.mib * self.nodes / seconds / disk)
        figures["disk writes"].append(disk)

    def time_load(self, figures: Figures) -> None:
        disk = time_disk(self.trial.folder, self.mib * self.nodes)[1]
        self.finish(self.start(every=1))
        waits = spans(self.trial, "end")[-2:]
        seconds = max(end for _, end in waits) - max(began for began, _ in waits)
        figures["load"].append(seconds)
        figures["load share"].append(self.mib * self.nodes / seconds / disk)
        figures["disk reads"].append(disk)


def time_paceline(build: Path, nodes: int, mib: int, runs: int) -> Figures:
    print(f"== {mib} MiB on {nodes} node(s)", file=sys.stderr)
    figures: Figures = defaultdict(list)
    with new_trial(signal.SIGKILL) as trial:
        job = Job(trial, build, nodes, mib, runs)
        run = job.start(EVERY)
        for save in range(1, runs + 1):
            job.time_save(save * EVERY, figures)
        figures["memory"].append(job.peak - job.idle)
        (trial.folder / f"go-{(runs + 1) * EVERY}").touch()
        job.finish(run)
        for _ in range(runs):
            job.time_load(figures)
    return figures


def time_pytorch(python: Path, runs: int) -> list[float]:
    """The first save is left out, since it sets things up."""
    print("== async_save", file=sys.stderr)
    with new_trial(signal.SIGKILL) as trial:
        script = Path(__file__).with_name("dcp_saver.py")
        ranks = [
            trial.start(
                python, script, rank, COMPARED_MIB, runs + 1, trial.folder, GLOO_SOCKET_IFNAME="lo"
            )
            for rank in (0, 1)
        ]
        if any(rank.wait() != 0 for rank in ranks):
            trial.fail("PyTorch failed")
        rows = [line.split() for line in trial.output().splitlines() if line.startswith("pause ")]
        return [max(float(row[2]) for row in rows if int(row[1]) == n) for n in range(1, runs + 1)]


def summary(values: list[float], scale: float = 1000) -> str:
    median, least, most = (
        f"{v * scale:,.0f}" for v in (statistics.median(values), min(values), max(values))
    )
    return f"{median} ({least} to {most})"


def print_comparison(results: dict[str, Figures], pytorch: list[float]) -> None:
    def row(title: str, cells: list[str]) -> None:
        print("|", " | ".join([title, *cells]), "|")

    def column(key: str, scale: float = 1000) -> list[str]:
        return [summary(figures[key], scale) for figures in results.values()]

    pauses = [statistics.median(figures["pause"]) for figures in results.values()]
    copies = [statistics.median(figures["copy"]) for figures in results.values()]
    row(f"{COMPARED_MIB} MiB of state", list(results))
    print("|---" * (1 + len(results)) + "|")
    row("Pause, ms", column("pause"))
    row("Plain copy of a share, ms", column("copy"))
    row("Pause, of the plain copy", [f"{a / b:.2f}" for a, b in zip(pauses, copies, strict=True)])
    row(
        f"Pause, of async_save's {summary(pytorch)} ms",
        [f"{pause / statistics.median(pytorch):.2f}" for pause in pauses],
    )
    row("Longest delay of one of the next 90 steps, ms", column("after"))
    row("The disk writes, MiB/s", column("disk writes", 1))
    row("Saving, % of that", column("save share", 100))
    row("The disk reads, MiB/s", column("disk reads", 1))
    row("Loading, % of that", column("load share", 100))


def print_growth(results: dict[int, Figures]) -> None:
    print(
        "\n| MiB of state, on 2 nodes | Pause, ms per GiB "
        "| Save, s per GiB | Load, s per GiB | Memory, in states |"
    )
    print("|---|---|---|---|---|")
    for mib, figures in sorted(results.items()):
        pause, save, load, memory = (
            statistics.median(figures[key]) / mib for key in ("pause", "save", "load", "memory")
        )
        print(
            f"| {mib} | {pause * 1024000:.0f} | {save * 1024:.1f} "
            f"| {load * 1024:.1f} | {memory:.1f} |"
        )


def main() -> None:
    parser = make_parser("checkpoints", __doc__, runs=5)
    parser.add_argument(
        "--sizes",
        type=int,
        nargs="*",
        default=[200, 2048],
        metavar="MIB",
        help="further sizes, which need 7 times that in memory (default: 200 2048)",
    )
    options = parser.parse_args()
    if any(size < 1 for size in options.sizes):
        parser.error("--sizes must be at least 1")
    build = options.build.resolve()
    compared = {
        name: time_paceline(build, nodes, COMPARED_MIB, options.runs)
        for name, nodes in LAYOUTS.items()
    }
    print_comparison(compared, time_pytorch(options.python, options.runs))
    grown = {mib: time_paceline(build, 2, mib, options.runs) for mib in options.sizes}
    print_growth({**grown, COMPARED_MIB: list(compared.values())[1]})


if __name__ == "__main__":
    main()
