"""Sharded streams in one process: their readers, their marks, and sources that misbehave."""

import gzip
import os
import random
import weakref

import numpy as np
import pytest
import sharded

from paceline import Error, Refusal, ShardedStream
from paceline._data import cursors
from paceline._data.cursors import CHUNK, Shards
from paceline._data.hugging_face import as_stream
from paceline._data.readers import Part, Readers, Request, Start
from paceline._frameworks.torch import Torch


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(cursors, "RETRY_SECONDS", (0, 0))
    monkeypatch.setattr(cursors, "_SECONDS_BETWEEN_MARKS", 0)


def steps_of(kit, data, **settings):
    """Each step's epoch, whether it was said to end it before its passes, and its samples."""
    model = kit.nn.Linear(1, 1)
    settings = {"batch_size": 12, "epochs": 2, "collate": list, **settings}
    job, steps = kit.api.Job(model, kit.sgd(model.parameters()), data=data, **settings), []
    for step in job.steps():
        early = step._state.info.ends_epoch  # As a C program sees it.
        samples = [each for batch in step for each in batch.data]
        assert early == step.ends_epoch or step.number == 0
        steps.append((step.epoch, step.ends_epoch, samples))
    assert job.finished
    return steps


def epochs_of(kit, data, **settings):
    epochs = {}
    for epoch, _, samples in steps_of(kit, data, **settings):
        epochs.setdefault(epoch, []).extend(samples)
    return list(epochs.values())


def pairs(lengths, **settings):
    def read(shard):
        return ((shard, number) for number in range(lengths[shard]))

    return ShardedStream(range(len(lengths)), read, **settings)


@pytest.mark.parametrize("seed", range(30))
def test_each_epoch_has_every_sample_once_and_knows_its_end(torch_kit, seed):
    chance = random.Random(seed)
    sizes = (0, 1, 5, CHUNK - 1, CHUNK, 2 * CHUNK, 150)
    lengths = [3, *chance.choices(sizes, k=chance.randrange(12))]
    stream = pairs(lengths, shuffle_buffer=chance.choice((0, 1, 20, 1000)))
    batch_size = chance.randint(8, 90)
    settings = {"batch_size": batch_size, "micro_batch": chance.randint(4, batch_size)}
    steps = steps_of(torch_kit, stream, **settings, loaders=2 * (seed % 10 == 0), seed=seed)
    for epoch in range(2):
        own = [each for each in steps if each[0] == epoch]
        assert sorted(s for _, _, samples in own for s in samples) == list(stream)
        assert [ends for _, ends, _ in own] == [False] * (len(own) - 1) + [True]
        assert all(0 < len(samples) <= batch_size for _, _, samples in own)


@pytest.mark.parametrize("is_inside", [False, True])
def test_the_end_of_an_epoch_is_refused_until_the_inner_loop_has_ended(torch_kit, is_inside):
    model = torch_kit.nn.Linear(1, 1)
    settings = {"data": pairs([3]), "batch_size": 12, "epochs": 2, "collate": list}
    steps = torch_kit.api.Job(model, torch_kit.sgd(model.parameters()), **settings).steps()
    with pytest.raises(Refusal, match="read it after the inner loop"):
        any(step.ends_epoch for step in steps for _ in (step if is_inside else [None]))


def test_epochs_are_shuffled_anew_unless_that_is_turned_off(kit):
    stream = pairs([50] * 3)
    first, second = epochs_of(kit, stream, micro_batch=12)
    assert first != second
    assert first[:50] != sorted(first[:50])
    assert epochs_of(kit, stream, micro_batch=12, shuffle=False) == [list(stream)] * 2


def test_steps_alone_go_on_over_epochs(torch_kit):
    steps = steps_of(torch_kit, pairs([24]), epochs=None, steps=5)
    assert [epoch for epoch, _, _ in steps] == [0, 0, 1, 1, 2]


def test_a_shard_that_several_readers_share_is_read_once(torch_kit):
    opened = []
    stream = ShardedStream(["a", "b"], lambda name: opened.append(name) or range(2000))
    assert len(epochs_of(torch_kit, stream, batch_size=64, epochs=1)[0]) == 4000
    # The first four check that each repeats itself.
    assert len(opened) == 4 + 2


def readers_of(read, parts, window=10):
    shards = Shards(ShardedStream(range(9), read), Torch(), 0)
    return Readers(shards, 0, [parts], window, 0)


def take(readers, offset, count, part=0, taken=None, mark=None):
    start = Start(part, offset if taken is None else taken, mark, 0)
    return readers.read(Request(0, offset, count), start)


@pytest.mark.parametrize("seed", range(10))
def test_a_reader_that_begins_anywhere_gives_the_same_samples(seed):
    chance = random.Random(seed)
    lengths = chance.choices((0, 7, CHUNK, 200), k=4)
    parts = [Part(0, 1, 3, None), *(Part(shard, 0, 1, None) for shard in (1, 2, 3))]

    def new():
        return readers_of(
            lambda shard: (np.random.rand() for _ in range(lengths[shard])), parts, 5 + 9 * seed
        )

    whole = take(new(), 0, 1000).samples
    assert len(set(whole)) == len(range(1, lengths[0], 3)) + sum(lengths[1:])
    for offset in chance.sample(range(len(whole) + 9), 8):
        assert take(new(), offset, 9).samples == whole[offset : offset + 9]


class Counted(sharded.Resumable):
    reads = 0

    def __iter__(self):
        for sample in super().__iter__():
            Counted.reads += 1
            yield sample["id"]


class Lossy(Counted):
    def load_state_dict(self, state):
        self.next = state["next"] + 3


@pytest.mark.parametrize("offset", [1000, 10000])
def test_a_state_spares_the_skipping(offset):
    first, second = (readers_of(lambda _: Counted(0, 20000), [Part(0, 0, 1, None)]) for _ in "12")
    for at in range(0, offset, 50):
        mark = take(first, at, 50).mark
    Counted.reads = 0
    moved = take(second, offset, 50, mark=mark).samples
    assert Counted.reads <= 4 * CHUNK
    assert moved == take(first, offset, 50).samples


@pytest.mark.parametrize("window", [CHUNK, 125, 1000])
def test_a_moved_reader_goes_back_no_further_than_its_window(window):
    parts = [Part(0, 0, 1, None)]
    first, second = (readers_of(lambda _: Counted(0, 20000), parts, window) for _ in "12")
    mark = take(first, 0, 7 * window + 1).mark
    assert mark.chunk == 7 * window // CHUNK
    Counted.reads = 0
    moved = take(second, 7 * window + 1, 10, mark=mark).samples
    assert Counted.reads < window + 2 * CHUNK
    assert moved == take(first, 7 * window + 1, 10).samples


def test_a_sample_is_freed_once_it_is_taken():
    readers = readers_of(lambda _: (np.zeros(1) for _ in range(9000)), [Part(0, 0, 1, None)], 1000)
    taken = [weakref.ref(each) for each in take(readers, 0, 500).samples]
    # The cursor still has its last chunk.
    assert sum(each() is not None for each in taken) <= CHUNK


def test_a_state_that_fails_only_when_it_is_used_is_left_out():
    class Late(Counted):
        def load_state_dict(self, state):
            self.end = None

    first, second = (readers_of(lambda _: Late(0, 900), [Part(0, 0, 1, None)]) for _ in "12")
    mark = take(first, 0, 500).mark
    assert take(second, 500, 50, mark=mark).samples == take(first, 500, 50).samples


def test_a_shard_that_ends_sooner_than_it_has_is_read_again():
    lengths = [900, 300]
    readers = readers_of(lambda _: range(lengths.pop()), [Part(0, 0, 1, None)], window=0)
    assert readers.read(Request(0, 500, 3), Start(0, 500, None, 600)).samples == [500, 501, 502]


def test_a_state_that_loses_samples_is_not_used():
    first, second = (readers_of(lambda _: Lossy(0, 900), [Part(0, 0, 1, None)]) for _ in "12")
    mark = take(first, 0, 500).mark
    with pytest.warns(UserWarning, match="skips samples instead"):
        assert take(second, 500, 50, mark=mark).samples == take(first, 500, 50).samples


def test_a_shard_that_has_changed_before_its_position_is_refused():
    parts = [Part(0, 0, 1, None)]
    mark = take(readers_of(lambda _: range(900), parts), 0, 500).mark
    with pytest.raises(Refusal, match="shard 0 has given other samples than before"):
        take(readers_of(lambda _: range(1, 900), parts), 500, 50, mark=mark)


def test_a_source_that_shuffles_by_chance_is_refused_at_once(torch_kit):
    stream = ShardedStream(["a.txt"], lambda _: sorted(range(99), key=lambda _: os.urandom(4)))
    with pytest.raises(Refusal, match=r"shard a\.txt gives other samples each time"):
        steps_of(torch_kit, stream)


def test_a_source_that_swaps_two_samples_by_chance_is_refused_at_once(torch_kit):
    orders = iter([range(99), [0, 2, 1, *range(3, 99)]])
    stream = ShardedStream([("s3://me:secret@bucket/a?key=secret", 3)], lambda _: next(orders))
    with pytest.raises(Refusal, match="shard s3://bucket/a, 3 gives other samples each time"):
        steps_of(torch_kit, stream)


def test_a_failure_that_passes_loses_and_repeats_nothing(torch_kit):
    failures = [70, 70, 200]

    def read(_):
        for number in range(300):
            if failures and number == failures[0]:
                raise OSError(failures.pop(0))
            yield number

    assert sorted(epochs_of(torch_kit, ShardedStream([0], read))[0]) == list(range(300))
    assert not failures


@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_shard_that_cannot_be_read_is_named(torch_kit, tmp_path, damage):
    paths = [tmp_path / f"{number}.gz" for number in range(2)]
    whole = gzip.compress(os.urandom(9000).hex("\n", 9).encode())
    paths[0].write_bytes(whole)
    if damage == "cut":
        paths[1].write_bytes(whole[:-3000])

    def read(path):
        with gzip.open(path) as lines:
            yield from lines

    with pytest.raises(Error, match=r"shard \S+/1\.gz cannot be read, in 3 attempts: "):
        steps_of(torch_kit, ShardedStream(paths, read))


@pytest.mark.parametrize(
    ("make", "settings", "words"),
    [
        (lambda: ShardedStream([], range), {}, "no shards"),
        (lambda: ShardedStream("*.gz", range), {}, "give a list in a fixed order"),
        (lambda: ShardedStream({1, 2}, range), {}, "give a list in a fixed order"),
        (lambda: ShardedStream([1], str), {}, "has returned a str"),
        (lambda: pairs([0, 0]), {}, "no samples in any of its shards"),
        (lambda: pairs([9]), {"drop_last": True}, "drop_last does not fit"),
        (lambda: pairs([9]), {"batch_size": None}, "batch_size is missing"),
        (lambda: pairs([9]), {"sampler": [0]}, "a sampler needs"),
    ],
)
def test_a_wrong_stream_gets_a_clear_error(torch_kit, make, settings, words):
    with pytest.raises((TypeError, ValueError, Error), match=words):
        steps_of(torch_kit, make(), **settings)


CHANGES = {
    "plain": (5, lambda whole: whole.select_columns("id")),
    "shuffled": (5, lambda whole: whole.shuffle(seed=1, buffer_size=30)),
    "mapped": (5, lambda whole: whole.filter(lambda row: row["id"] % 3).map(dict, batched=True)),
    "skipped": (1, lambda whole: whole.skip(40)),
    "taken": (1, lambda whole: whole.shuffle(seed=1, buffer_size=30).take(90)),
    "indexed": (1, lambda whole: whole.filter(lambda _, index: index < 250, with_indices=True)),
    "labelled": (1, lambda whole: whole.add_column("label", list(range(300)))),
}


@pytest.mark.filterwarnings("ignore:the dataset has a stage that needs all its shards")
@pytest.mark.parametrize(("shards", "change"), CHANGES.values(), ids=CHANGES)
def test_a_dataset_of_hugging_face_gives_the_rows_of_its_own_iteration(torch_kit, shards, change):
    import datasets

    dataset = change(datasets.Dataset.from_dict({"id": range(300)}).to_iterable_dataset(5))
    assert len(as_stream(dataset).shards) == shards
    for epoch in epochs_of(torch_kit, dataset):
        assert sorted(map(str, epoch)) == sorted(map(str, dataset))
