"""Takes an IterableDataset of Hugging Face's `datasets` as a sharded stream."""

import sys
from collections.abc import Iterator
from typing import Any

from paceline._data.sharded_stream import ShardedStream

# Each shard of these gives its own part of the whole. That is not so for skip(), take() or
# interleave_datasets(), which would choose other samples in each shard than in the whole.
_SHARDWISE = {"", "Arrow", "RebatchedArrow", "SelectColumns", "Mapped", "Filtered", "Formatted"}
_SHARDWISE |= {"BufferShuffled", "ShuffledDataSources", "ShuffledDataSourcesArrow", "Typed"}
_SHARDWISE |= {"VerticallyConcatenatedMultiSources"}


def is_iterable_dataset(data: Any) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), "IterableDataset", ()))


def _stages(stage: Any) -> Iterator[str]:
    yield type(stage).__name__.removesuffix("ExamplesIterable")
    for inner in (getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())):
        if inner is not None:
            yield from _stages(inner)


def as_stream(dataset: Any) -> ShardedStream:
    """Its own epoch stays as it is, so that each shard keeps its samples."""
    if getattr(getattr(dataset, "_distributed", None), "world_size", 1) > 1:
        raise ValueError(
            "the dataset has been through split_dataset_by_node(), so it has only one rank's "
            "samples; give the whole of it, since the job shares it among the workers"
        )
    is_shardwise = _SHARDWISE.issuperset(_stages(getattr(dataset, "_ex_iterable", None)))
    count = dataset.num_shards if is_shardwise else 1
    return ShardedStream(range(count), lambda number: dataset.shard(count, number))
