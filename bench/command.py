"""What the benchmarks' command lines and tables share."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

Value = TypeVar("Value")


def make_parser(name: str, description: str | None, runs: int = 0) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog=f"scripts/bench {name}", description=description)
    for given in ("--build", "--python", "--peers"):
        parser.add_argument(given, type=lambda text: Path(text).absolute(), help=argparse.SUPPRESS)
    if runs:
        parser.add_argument(
            "--runs", type=positive, default=runs, metavar="N", help=f"repeats (default: {runs})"
        )
    return parser


def parse_options(name: str, description: str | None, runs: int = 0) -> argparse.Namespace:
    return make_parser(name, description, runs).parse_args()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def in_turns(contenders: Mapping[str, Callable[[], Value]], runs: int) -> dict[str, list[Value]]:
    """A noisy machine then treats all alike."""
    results: dict[str, list[Value]] = {name: [] for name in contenders}
    for run in range(1, runs + 1):
        for name, measure in contenders.items():
            print(f"== run {run} of {runs}: {name}", file=sys.stderr)
            results[name].append(measure())
    return results


def figure(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def spread(values: Sequence[float]) -> str:
    """The median and the range."""
    median = figure(statistics.median(values))
    return (
        median if len(values) == 1 else f"{median} ({figure(min(values))} to {figure(max(values))})"
    )


def ratio(values: Sequence[float], others: Sequence[float]) -> str:
    return f"{statistics.median(values) / statistics.median(others):.2f}x"


def print_table(heads: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    print(f"\n| {' | '.join(heads)} |\n{'|---' * len(heads)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
