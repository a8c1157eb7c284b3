"""Times torch.distributed.all_reduce: sum_torch.py BACKEND BYTES..."""

import functools
import os
import sys

import torch
from sum_rounds import MOST_ROUNDS, time_sums
from torch import distributed

if sys.argv[1] == "paceline":
    import paceline.torch  # noqa: F401

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
store = f"file://{os.environ['STEP_CLOCKS']}/store"
distributed.init_process_group(sys.argv[1], store, rank=rank, world_size=size)
time_sums(
    lambda values: functools.partial(distributed.all_reduce, torch.from_numpy(values)),
    rank,
    size,
    sys.argv[2:],
    int(os.environ.get("SUM_ROUNDS", MOST_ROUNDS)),
)
distributed.destroy_process_group()
