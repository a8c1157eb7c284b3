"""A script for torchrun, which saves its own state. Only the import and the backend are ours."""

import contextlib
import os
import signal

import torch
from cues import cue, path, setting, write_final
from torch import distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

if setting("backend") == "paceline":
    import paceline.torch  # noqa: F401


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(6, 64), nn.BatchNorm1d(64), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(64, 1) for _ in range(3))

    def forward(self, rows, head):
        return self.heads[head](self.body(rows))


def exchange_objects(rank, size):
    everyone, at_root, mine, note = [None] * size, [None] * size, [None], [{"from": rank}, "é"]
    dist.all_gather_object(everyone, "x" * rank)
    dist.broadcast_object_list(note, src=size - 1)
    dist.gather_object([rank] * rank, at_root if rank == 0 else None)
    dist.scatter_object_list(mine, [-each for each in range(size)])
    letter = [rank]
    if rank == 0:
        dist.send_object_list(["dear 1"], dst=1)
    if rank == 1:
        dist.recv_object_list(letter, src=0)
    return [everyone, note, at_root, mine, letter]


def main():
    dist.init_process_group(setting("backend"))
    rank, size = dist.get_rank(), dist.get_world_size()
    objects = exchange_objects(rank, size)
    torch.manual_seed(rank)
    model = DistributedDataParallel(Net(), find_unused_parameters=True, bucket_cap_mb=0.001)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    first = 0
    if path("saved").exists():
        first, weights, moments = torch.load(path("saved"))
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    batches = setting("batches", "12," * size).split(",")
    for batch in range(first, int(batches[rank])):
        if cue("kill", batch):
            os.kill(os.getpid(), signal.SIGKILL)
        rows = torch.randn(8, 6, generator=torch.Generator().manual_seed(batch * size + rank))
        syncs = batch % 2 == 1 or setting("batches")
        with contextlib.nullcontext() if syncs else model.no_sync():
            (model(rows, (batch + rank) % 2) - rows.sum(1, True)).square().mean().backward()
        if syncs:
            optimizer.step()
            optimizer.zero_grad()
        if syncs and rank == 0 and setting("saves"):
            torch.save((batch + 1, model.state_dict(), optimizer.state_dict()), path("saving"))
            path("saving").rename(path("saved"))
    state = {name: value.tolist() for name, value in model.state_dict().items()}
    write_final(state=state, objects=objects, restarts=os.environ["TORCHELASTIC_RESTART_COUNT"])
    if setting("backend") == "gloo":
        os._exit(0)  # Its threads can abort a Python that is shutting down.
    if rank != 1:
        dist.destroy_process_group()


main()
