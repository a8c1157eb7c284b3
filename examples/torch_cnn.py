"""A CNN on Fashion-MNIST in PyTorch, with shared validation and early stopping.

paceline run --workers-per-node 2 -- python examples/torch_cnn.py
"""

import torch
from fashion_data import EarlyStopping, Images, parse_options
from torch import nn

import paceline.torch

VALIDATION_PARTS = 20

options = parse_options(__doc__)
training, validation = Images(options.data, "train", augment=True), Images(options.data, "t10k")
device = paceline.torch.device()

torch.manual_seed(0)
model = nn.Sequential(
    *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)),
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.002)
steps = paceline.torch.total_steps(len(training), options.batch_size, options.epochs)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
stopping = EarlyStopping(options.patience)


@torch.no_grad()
def count_correct(part: int) -> int:
    model.eval()  # job.map() puts the mode back.
    x, y = map(torch.from_numpy, validation.part(part, VALIDATION_PARTS))
    return int((model(x.to(device)).argmax(1) == y.to(device)).sum())


job = paceline.torch.Job(
    model,
    optimizer,
    scheduler,
    data=training,
    batch_size=options.batch_size,
    epochs=options.epochs,
    loaders=options.loaders,
    state={"stopping": stopping},
)
for step in job.steps():
    for batch in step:
        x, y = batch.data
        batch.backward(nn.functional.cross_entropy(model(x.to(device)), y.to(device)))
    optimizer.step()
    scheduler.step()
    if step.ends_epoch:
        accuracy = sum(job.map(count_correct, VALIDATION_PARTS)) / len(validation)
        job.log(accuracy=accuracy)
        if job.leader:
            print(f"epoch {step.epoch}: loss {step.loss:.3f}, validation accuracy {accuracy:.3f}")
        if stopping.has_had_enough(accuracy):
            job.stop()
if job.leader:
    print(f"best validation accuracy {stopping.best:.3f}")
