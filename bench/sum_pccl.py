"""Times PCCL's all_reduce: sum_pccl.py BYTES... Without arguments, it is PCCL's master."""

import functools
import importlib.util  # noqa: F401 (PCCL uses it without importing it.)
import os
import signal
import sys
import time

import pccl
from sum_rounds import time_sums

MASTER = "127.0.0.1:48148"

if len(sys.argv) == 1:
    master = pccl.MasterNode(MASTER)
    master.run()
    print("the master runs", flush=True)
    signal.pause()

rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
peers = pccl.Communicator(MASTER)
peers.connect()
while peers.get_attribute(pccl.Attribute.GLOBAL_WORLD_SIZE) < size:
    time.sleep(0.05)
    peers.update_topology()
time_sums(
    lambda values: functools.partial(peers.all_reduce, values, values, op=pccl.ReduceOp.SUM),
    rank,
    size,
    sys.argv[1:],
    most_rounds=50,  # Even its smallest sums take tens of milliseconds.
)
