"""Takes an IterableDataset of Hugging Face's `datasets` as a sharded stream."""

import sys
import warnings
from collections.abc import Iterator
from typing import Any

from paceline._data.sharded_stream import ShardedStream

# Each shard of these gives its own part of the whole. That is not so for skip(), take() or
# interleave_datasets(), which would choose other samples in each shard than in the whole.
_SHARDWISE = {"", "Arrow", "RebatchedArrow", "SelectColumns", "Mapped", "Filtered", "Formatted"}
_SHARDWISE |= {"BufferShuffled", "InterleavedShards", "VerticallyConcatenatedMultiSources"}


def is_iterable_dataset(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _stages(stage: Any) -> Iterator[str]:
    """An index, as add_column() uses, would begin again in each shard."""
    name = type(stage).__name__.removesuffix("Iterable").removesuffix("Examples")
    yield f"{name} with indices" if getattr(stage, "with_indices", False) else name
    for inner in (getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())):
        if inner is not None:
            yield from _stages(inner)


def is_shuffled(dataset: Any) -> bool:
    return any("Shuffled" in each for each in _stages(dataset._ex_iterable))


def as_stream(dataset: Any) -> ShardedStream:
    """Its own epoch stays as it is, so that each shard keeps its samples."""
    if getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1:
        raise ValueError(
            "the dataset has been through split_dataset_by_node(), so it has only one rank's "
            "samples; give the whole of it, since the job shares it among the workers"
        )
    count = dataset.num_shards
    if count > 1 and (others := set(_stages(dataset._ex_iterable)) - _SHARDWISE):
        warnings.warn(
            f"the dataset has a stage that needs all its shards ({min(others)}), so every worker "
            "reads all of them; for speed, leave out skip(), take(), interleave_datasets() and "
            "with_indices, and split the data by its files",
            stacklevel=4,
        )
        count = 1
    return ShardedStream(range(count), lambda number: dataset.shard(count, number))
