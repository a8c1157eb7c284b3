"""Scripts for tests/programs/ranks.c, and what came of them."""

import json

from harness import BUILD, wait_for

RANKS = BUILD / "test-ranks"

COLLECTIVES = [
    *("allreduce", "allreduce op=max", "reduce", "reduce_scatter", "broadcast", "allgather"),
    *("gather", "scatter", "alltoall", "alltoallv", "barrier"),
]


def play(lab, *lines, flags=(), **layout):
    return lab.run(*flags, program=[RANKS, *lines], **layout)


def entries(lab):
    lines = [line for path in lab.folder.glob("log-*") for line in path.open()]
    return [json.loads(line) for line in lines if line.endswith("\n")]


def errors(lab, rank, start=0):
    """One for each operation that the rank has finished, in that start of the workers."""
    return [e["error"] for e in entries(lab) if (e["rank"], e["round"]) == (rank, start)]


def wait_done(lab, ranks, count, start=0):
    wait_for(
        lambda: all(len(errors(lab, rank, start)) >= count for rank in ranks),
        f"{count} operations end",
    )


def everything(size, counts=(0, 1, 15, 300_001)):
    """Lines for which each rank finishes as many operations as the second value says."""
    lines = [
        f"* {verb} count={count} peer={(count + len(verb)) % size} tag={count % 7} async=1"
        for verb in COLLECTIVES
        for count in counts
    ]
    for rank in range(size if size > 1 else 0):
        for count in counts:
            lines += [f"{rank} send peer={(rank + 1) % size} count={count} tag={count} async=1"]
        for count in reversed(counts):
            lines += [f"{rank} receive peer={(rank - 1) % size} count={count} tag={count} async=1"]
    return [*lines, "* wait"], len(counts) * (len(COLLECTIVES) + 2 * (size > 1))
