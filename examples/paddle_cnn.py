"""A CNN on Fashion-MNIST in PaddlePaddle, with shared validation and early stopping.

paceline run --workers-per-node 2 -- python examples/paddle_cnn.py
"""

import paddle
from fashion_data import EarlyStopping, Images, parse_options
from paddle import nn

import paceline.paddle

VALIDATION_PARTS = 20

options = parse_options(__doc__)
training, validation = Images(options.data, "train", augment=True), Images(options.data, "t10k")
paddle.set_device(paceline.paddle.device())

paddle.seed(0)
model = nn.Sequential(
    *(nn.Conv2D(1, 16, 3, padding=1), nn.BatchNorm2D(16), nn.ReLU(), nn.MaxPool2D(2)),
    *(nn.Conv2D(16, 32, 3, padding=1), nn.BatchNorm2D(32), nn.ReLU(), nn.MaxPool2D(2)),
    *(nn.Flatten(), nn.Linear(32 * 7 * 7, 128), nn.ReLU(), nn.Dropout(0.25), nn.Linear(128, 10)),
)
steps = paceline.paddle.total_steps(len(training), options.batch_size, options.epochs)
scheduler = paddle.optimizer.lr.CosineAnnealingDecay(0.002, steps)
optimizer = paddle.optimizer.AdamW(scheduler, parameters=model.parameters())
stopping = EarlyStopping(options.patience)


@paddle.no_grad()
def count_correct(part: int) -> int:
    model.eval()  # job.map() puts the mode back.
    x, y = map(paddle.to_tensor, validation.part(part, VALIDATION_PARTS))
    return int((model(x).argmax(1) == y).sum())


job = paceline.paddle.Job(
    model,
    optimizer,
    data=training,
    batch_size=options.batch_size,
    epochs=options.epochs,
    loaders=options.loaders,
    state={"stopping": stopping},
)
for step in job.steps():
    for batch in step:
        x, y = batch.data
        batch.backward(nn.functional.cross_entropy(model(x), y))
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
