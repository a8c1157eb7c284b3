"""The method of sum.c, for sums that are called from Python and made in place."""

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import numpy as np

WARM_UP, FEWEST_ROUNDS, MOST_ROUNDS, SPOT_CHECKS = 4, 15, 1000, 16
BYTES_PER_SIZE = 1 << 30

Array = np.ndarray[Any, np.dtype[np.float32]]
Prepare = Callable[[Array], Callable[[], object]]


def median_ms(prepare: Prepare, rank: int, size: int, count: int, most_rounds: int) -> float:
    """Checks a few elements of every result, and all of the last. The others stay 0 until then."""
    rounds = min(max(BYTES_PER_SIZE // (4 * count), FEWEST_ROUNDS), most_rounds)
    values = np.full(count, 0, np.float32)
    spots, add_up = values[:: count // SPOT_CHECKS + 1], prepare(values)
    times, ranks = [time.perf_counter()], size * (size - 1) // 2
    for number in range(WARM_UP + rounds):
        spots[:] = rank + number
        add_up()
        times.append(time.perf_counter())
        if spots.tolist() != [ranks + size * number] * len(spots):
            sys.exit(f"rank {rank} got a wrong sum")
    pattern = (np.arange(count, dtype=np.int32) % 1021).astype(np.float32)
    values[:] = pattern + rank
    add_up()
    if not np.array_equal(values, size * pattern + ranks):
        sys.exit(f"rank {rank} got a wrong sum")
    return 1000 * float(statistics.median(np.diff(times)[WARM_UP:]))


def time_sums(
    prepare: Prepare, rank: int, size: int, sizes: list[str], most_rounds: int = MOST_ROUNDS
) -> None:
    for text in sizes:
        median = median_ms(prepare, rank, size, int(text) // 4, most_rounds)
        if rank == 0:
            print(f"sum {text} {median:.6f}", flush=True)
