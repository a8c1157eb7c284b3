"""An ordinary DDP script on Fashion-MNIST. Only its import and its backend's name are Paceline's.

paceline run --nproc-per-node 2 -- python examples/torch_ddp.py

When a rank dies all are restarted, so it saves and loads its own state.
"""

from pathlib import Path

import torch
from fashion_data import Images, parse_options
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

import paceline.torch  # noqa: F401

CHECKPOINT = Path("ddp-checkpoint.pt")

options = parse_options(__doc__)
distributed.init_process_group("paceline")
model = nn.Sequential(nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
optimizer = torch.optim.Adam(model.parameters())
first_epoch = 0
if CHECKPOINT.exists():
    first_epoch, weights, moments = torch.load(CHECKPOINT)
    model.load_state_dict(weights)
    optimizer.load_state_dict(moments)
    if distributed.get_rank() == 0:
        print(f"resuming at epoch {first_epoch}; delete {CHECKPOINT} to start afresh")
parallel = nn.parallel.DistributedDataParallel(model)

images = Images(options.data, "train")
sampler = DistributedSampler(images)
loader = DataLoader(images, options.batch_size // distributed.get_world_size(), sampler=sampler)

for epoch in range(first_epoch, options.epochs):
    sampler.set_epoch(epoch)
    total = torch.zeros(())
    for x, y in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(parallel(x), y)
        loss.backward()
        optimizer.step()
        total += loss.detach()
    distributed.all_reduce(total, distributed.ReduceOp.AVG)
    if distributed.get_rank() == 0:
        print(f"epoch {epoch}: loss {total / len(loader):.3f}")
        unfinished = CHECKPOINT.with_suffix(".tmp")
        torch.save((epoch + 1, model.state_dict(), optimizer.state_dict()), unfinished)
        unfinished.replace(CHECKPOINT)
distributed.destroy_process_group()
