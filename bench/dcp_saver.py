"""One of two ranks that hold the same state. Prints how long each async_save holds it up."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

TENSORS = 16


def main(rank: int, mib: int, saves: int, folder: Path) -> None:
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2
    )
    torch.manual_seed(0)
    state = {str(i): torch.rand((mib << 20) // 4 // TENSORS) for i in range(TENSORS)}
    for number in range(saves):
        dist.barrier()
        began = time.perf_counter()
        pending = dcp.async_save(state, checkpoint_id=folder / f"save-{number}")
        # In one write, since both ranks append to one file.
        os.write(1, f"pause {number} {time.perf_counter() - began}\n".encode())
        pending.result()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), Path(sys.argv[4]))
