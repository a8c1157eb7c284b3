"""A state of very many entries. Any quadratic pass over them would outlast the deadline."""

import sys

import pytest
from safetensors import safe_open

VALUES, TENSORS = 300_000, 30_000

SCRIPT = f"""
import sys, torch, paceline.torch

class History:
    def __init__(self):
        self.values = {{"losses": [], "rows": {{}}}}

    def state_dict(self):
        return self.values

    def load_state_dict(self, values):
        self.values = values

model, history = torch.nn.Linear(2, 1), History()
optimizer = torch.optim.SGD(model.parameters(), 0.01)
settings = {{"batch_size": 8, "steps": int(sys.argv[1]), "state": {{"history": history}}}}
job = paceline.torch.Job(model, optimizer, data=torch.ones(64, 2), **settings)
for step in job.steps():
    for batch in step:
        batch.backward(model(batch.data).square().mean())
    optimizer.step()
    if step.number == 0:
        history.values["losses"] = [i / 2 for i in range({VALUES})]
        history.values["rows"] = {{f"row{{i}}": torch.tensor([i]) for i in range({TENSORS})}}
print(sum(history.values["losses"]), int(sum(history.values["rows"].values())))
"""


@pytest.mark.full
def test_a_long_history_is_saved_resumed_and_exported(lab):
    sums = f"{VALUES * (VALUES - 1) / 4} {TENSORS * (TENSORS - 1) // 2}\n"
    for steps in (2, 3):
        run = lab.run(program=[sys.executable, "-c", SCRIPT, steps]).wait()
        assert run.out == sums
    assert "resuming from the checkpoint of step 2" in run.err
    out = lab.folder / "history.safetensors"
    assert (
        lab.ask("checkpoint", "export", "--dir", lab.dir, "--state", "history", out).returncode == 0
    )
    with safe_open(out, "numpy") as exported:
        assert len(exported.keys()) == TENSORS
        assert exported.get_tensor("rows.row77") == 77
        assert float(exported.metadata()[f"losses.{VALUES - 1}"]) == (VALUES - 1) / 2
