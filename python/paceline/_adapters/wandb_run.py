"""Goes on with one run of Weights & Biases on whichever worker is the main one."""

import sys
from typing import Any


def current() -> dict[str, Any]:
    """What wandb.init() needs to resume the run that this process has, if any."""
    run = getattr(sys.modules.get("wandb"), "run", None)
    if run is None:
        return {}
    return {"wandb": {"id": run.id, "project": run.project or None, "entity": run.entity or None}}


def settings_to_resume(run: dict[str, Any]) -> dict[str, Any]:
    """Ends this process's own run, whose count of steps would be out of date."""
    wandb = sys.modules.get("wandb")
    if "wandb" not in run:
        return {}
    if wandb is not None and wandb.run is not None:
        wandb.finish()
    return {**run["wandb"], "resume": "allow"}


def resume(settings: dict[str, Any]) -> None:
    if settings:
        import wandb

        wandb.init(**settings)
