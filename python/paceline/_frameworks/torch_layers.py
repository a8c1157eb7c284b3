"""What Paceline knows of PyTorch's own layers, whose forward pass does more than compute."""

from torch import nn

from paceline._frameworks.base import SYNCHRONIZED_NORM, Buffer, Model

_STATISTICS = {"running_mean": "mean", "running_var": "mean", "num_batches_tracked": "max"}
_EXTREMES = {"min_val": "min", "max_val": "max"}


def _is_a(module: Model, *names: str) -> bool:
    """Goes by name, since some of these classes are private, and others have several homes."""
    return any(each.__name__ in names for each in type(module).__mro__)


def rule_for(buffer: Buffer) -> str | None:
    owner, attribute = buffer.owner, buffer.attribute
    if attribute in _STATISTICS:
        return _STATISTICS[attribute]
    has_vectors = attribute.endswith(("_u", "_v"))
    if has_vectors and (_is_a(owner, "_SpectralNorm") or hasattr(owner, f"{attribute[:-2]}_orig")):
        return "mean"
    if _is_a(owner, "MinMaxObserver", "PerChannelMinMaxObserver") and attribute in _EXTREMES:
        return "mean" if hasattr(owner, "averaging_constant") else _EXTREMES[attribute]
    if _is_a(owner, "FakeQuantizeBase"):
        return {"scale": "mean", "zero_point": "max"}.get(attribute)
    return None


def problem_with(module: Model, has_one_slot: bool) -> str | None:
    if isinstance(module, nn.SyncBatchNorm) and module.training and not has_one_slot:
        return SYNCHRONIZED_NORM
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm is not None:
        return (
            "has a max_norm, which changes its weights in the forward pass, on one worker alone; "
            "leave that out, and normalise its output, or in sync mode call "
            "weight.data.renorm_(2, 0, max_norm) after optimizer.step()"
        )
    if _is_a(module, "PerChannelMinMaxObserver") and module.min_val.numel() == 0:
        return "has not learnt its shape yet; run one forward pass before the job"
    return None
