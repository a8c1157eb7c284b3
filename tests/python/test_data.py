"""Which samples a slot holds, how they are loaded, and what is random."""

import os
import random
import signal
import subprocess
import types
import warnings
from pathlib import Path

import numpy as np
import pytest
from harness import BUILD, wait_for
from jobs import points, small_job


def slots_of(job):
    return [[batch.indices for batch in step] for step in job.steps()]


@pytest.mark.parametrize("shuffle", [True, False])
def test_slots_hold_the_samples_that_they_hold_in_c(kit, shuffle):
    settings = dict(data=range(45), batch_size=10, micro_batch=3, steps=12, seed=2**63 + 5)
    job, _, _ = small_job(kit, **settings, shuffle=shuffle)
    words = [BUILD / "test-slots", 45, 10, 3, 12, 2**63 + 5, int(shuffle)]
    lines = subprocess.check_output(list(map(str, words)), text=True).splitlines()
    from_c = [[int(word) for word in line.split()] for line in lines]
    assert [slot for step in slots_of(job) for slot in step] == from_c
    assert (from_c[0] == [0, 1, 2]) != shuffle


@pytest.mark.parametrize("data", [range(21), list(range(21)), np.arange(21)], ids=type)
def test_each_epoch_collates_every_sample_once(kit, data):
    job, _, _ = small_job(kit, data=data, steps=None, epochs=2)
    seen, places = [[], []], []
    for step in job.steps():
        for batch in step:
            assert isinstance(batch.data, kit.core.Tensor)
            assert batch.data.tolist() == batch.indices
            seen[step.epoch] += batch.indices
        places.append((step.number, step.epoch, step.index, step.ends_epoch, step.replaying))
        assert job.leader
    assert sorted(seen[0]) == sorted(seen[1]) == list(range(21))
    assert seen[0] != seen[1]
    assert places == [(n, n // 3, n % 3, n % 3 == 2, False) for n in range(6)]
    assert job.finished
    assert (job.name, job.total_steps) == ("solo", kit.api.total_steps(21, 8, 2))
    assert (kit.api.rank(), kit.api.world_size(), str(kit.api.device())) == (0, 1, "cpu")


def test_drop_last_collate_and_the_default_micro_batch(kit):
    settings = dict(batch_size=20, micro_batch=None, steps=None, epochs=1, drop_last=True)
    job, _, _ = small_job(kit, data=range(50), collate=len, **settings)
    assert [[batch.data for batch in step] for step in job.steps()] == [[20]] * 2
    assert kit.api.total_steps(50, 20, 1, drop_last=True) == 2


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"batch_size": None}, TypeError, "batch_size is missing"),
        ({"batch_size": -1}, ValueError, "batch_size is -1"),
        ({"batch_size": 2.5}, TypeError, "give a whole number"),
        ({"micro_batch": 9}, ValueError, "micro_batch is 9"),
        ({"steps": None}, ValueError, "give epochs or steps"),
        ({"data": []}, ValueError, "0 samples"),
        ({"data": 7}, TypeError, "data is a int"),
        (
            {"data": iter([]), "epochs": 2, "batch_size": None, "micro_batch": None},
            ValueError,
            "once",
        ),
    ],
)
def test_bad_settings_are_named(kit, settings, error, message):
    with pytest.raises(error, match=message):
        small_job(kit, **settings)


def test_a_step_is_a_whole_number_of_a_data_loaders_batches(kit):
    class Numbers(kit.data.Dataset):
        def __len__(self):
            return 4

    with pytest.raises(ValueError, match="batch_size is 8, and each pass has 3 samples"):
        small_job(kit, data=kit.data.DataLoader(Numbers(), batch_size=3))


def draws(kit):
    return kit.core.rand([1]).item(), np.random.random(), random.random()


class Probe:
    def __init__(self, kit, fail=None):
        self.kit, self.fail, self.parent = kit, fail, os.getpid()

    def __len__(self):
        return 20

    def __getitem__(self, index):
        if self.fail and index == 9:
            self.fail(self)
        return {"draws": draws(self.kit), "pid": os.getpid(), "x": self.kit.core.rand([3, 2]).t()}


def record(kit, loaders, waste=0, fail=None):
    job, _, _ = small_job(kit, data=Probe(kit, fail), loaders=loaders, collate=list, steps=5)
    values, pids = [], set()
    for step in job.steps():
        values.append(draws(kit))
        for batch in step:
            pids |= {sample["pid"] for sample in batch.data}
            values += [sample["draws"] for sample in batch.data] + [draws(kit)]
            values += [tuple(sample["x"].flatten().tolist()) for sample in batch.data]
            for _ in range(waste):
                draws(kit)
        values.append(draws(kit))
    return values, pids


def test_randomness_depends_only_on_the_slot_with_or_without_loaders(kit):
    values, _ = record(kit, loaders=0)
    in_loaders, pids = record(kit, loaders=2, waste=3)
    assert in_loaders == values
    assert len({number for value in values for number in value}) == sum(map(len, values))
    assert len(pids - {os.getpid()}) == len(pids) == 2 * 2
    assert not any(os.path.exists(f"/proc/{pid}") for pid in pids)


def test_loaders_work_ahead_of_the_script(kit, tmp_path):
    class Marking(list):
        def __getitem__(self, index):
            (tmp_path / str(index)).touch()
            return index

    job, _, _ = small_job(kit, data=Marking(range(24)), loaders=2, shuffle=False)
    for step in job.steps():
        for _ in step:
            wait_for((tmp_path / "8").exists, "a sample of the next step loaded")


def test_loaders_see_each_epochs_changes_to_the_dataset(kit):
    data = [0] * 16
    job, _, _ = small_job(kit, data=data, loaders=2, steps=6, collate=set)
    for step in job.steps():
        data[:] = [step.epoch] * 16
        assert [batch.data for batch in step] == [{step.epoch}] * 3


def test_a_slot_of_one_sample_is_announced_to_batch_norm(kit):
    with pytest.warns(UserWarning, match="may have one sample"):
        small_job(kit, kit.BatchNorm(3), data=range(20))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        small_job(kit, kit.BatchNorm(3), data=range(20), drop_last=True)


def test_a_loader_that_dies_costs_nothing(kit):
    def die_in_child(probe):
        if os.getpid() != probe.parent:
            os.kill(os.getpid(), signal.SIGKILL)

    with pytest.warns(UserWarning, match="a loader has died"):
        values, _ = record(kit, loaders=1, fail=die_in_child)
    assert values == record(kit, loaders=0)[0]


@pytest.mark.parametrize("deaths", [1, 3])
def test_a_file_that_the_dataset_opens_is_never_shared(kit, tmp_path, deaths):
    class Lazy:
        opened_in = None

        def __len__(self):
            return 24

        def __getitem__(self, index):
            if len(marks := list(tmp_path.iterdir())) < deaths and index == 0:
                (tmp_path / str(len(marks))).touch()
                os._exit(9)
            self.opened_in = self.opened_in or os.getpid()
            return self.opened_in == os.getpid()

    job, _, _ = small_job(kit, data=Lazy(), loaders=2, collate=all, steps=7, shuffle=False)
    with pytest.warns(UserWarning, match="a loader has died"):
        assert {batch.data for step in job.steps() for batch in step} == {True}
    assert len(list(tmp_path.iterdir())) == deaths


def test_set_epoch_reaches_a_wrapped_dataset_with_seeded_generators(kit):
    class Resampled(kit.data.Dataset):
        def set_epoch(self, epoch):
            self.value = epoch + random.random()

        def __len__(self):
            return 24

        def __getitem__(self, index):
            return self.value

    def values():
        data = kit.data.Subset(Resampled(), range(16))
        job, _, _ = small_job(kit, data=data, loaders=1, collate=set, steps=6)
        return sorted(set().union(*(batch.data for step in job.steps() for batch in step)))

    assert values() == values()
    assert [int(value) for value in values()] == [0, 1, 2]


@pytest.mark.filterwarnings("ignore:this worker starts new loaders")
def test_an_error_in_a_loader_has_its_own_traceback(kit):
    with pytest.raises(ZeroDivisionError) as caught:
        record(kit, loaders=1, fail=lambda _: 1 / 0)
    assert "__getitem__" in [entry.name for entry in caught.traceback]


def stream_job(kit, data, **settings):
    return small_job(
        kit, data=data, batch_size=None, micro_batch=None, **{"steps": None, **settings}
    )


def test_an_iterable_dataset_is_a_stream_even_with_a_length(kit):
    class Batches(kit.data.IterableDataset):
        def __len__(self):
            return 99

        def __iter__(self):
            yield from ("a", "b", "c")

    job, _, _ = stream_job(kit, Batches(), epochs=2)
    seen = [[(batch.data, batch.indices) for batch in step] for step in job.steps()]
    assert seen == [[(letter, None)] for letter in "abcabc"]
    assert job.finished
    assert job.total_steps is None


@pytest.mark.parametrize(("count", "limit", "steps"), [(0, None, 0), (5, 2, 2), (2, 5, 2)])
def test_a_stream_ends_when_it_is_dry_or_at_the_limit(kit, count, limit, steps):
    job, _, _ = stream_job(kit, iter(range(count)), steps=limit)
    assert len(slots_of(job)) == steps


def test_a_stream_loses_no_batch_to_a_break_and_keeps_its_own_generators(kit):
    def batches():
        np.random.seed(3)
        for _ in range(4):
            yield np.random.random()

    job, _, optimizer = stream_job(kit, batches())
    offered, applied = [], []
    for step in job.steps():
        for batch in step:
            offered.append(batch.data)
            break
        break
    for step in job.steps():
        offered += [batch.data for batch in step]
        break
    for step in job.steps():
        offered += [batch.data for batch in step]
        optimizer.step()
        applied.append(step.number)
    expected = list(batches())
    assert (offered, applied) == ([expected[0], *expected], [0, 1, 2, 3])


def test_settings_that_a_stream_ignores_are_named(kit):
    with pytest.warns(UserWarning, match="no effect on a stream"):
        small_job(kit, data=iter(points()))


def test_a_datasets_own_generator_is_seeded_for_each_slot(torch_kit):
    class Noisy:
        def __init__(self, seed):
            self.transforms = [types.SimpleNamespace(rng=np.random.default_rng(seed))]

        def __len__(self):
            return 8

        def __getitem__(self, index):
            return self.transforms[0].rng.random()

    def draws(seed, loaders):
        job, *_ = small_job(torch_kit, data=Noisy(seed), loaders=loaders)
        return [each for step in job.steps() for batch in step for each in batch.data.tolist()]

    first = draws(0, 0)
    assert first == draws(1, 2)
    assert len(set(first)) == 24

    def digest(seed):
        job, *_ = small_job(torch_kit, data=Noisy(seed))
        described = []
        job._handle.describe = lambda topic, name, text: described.append(text)
        job._engine._source.describe()
        return described[0][:6]

    assert digest(0) == digest(1) != "??????"


@pytest.mark.parametrize("keeps", [False, True], ids=["dropped", "kept"])
def test_loaders_fill_a_ring_but_never_a_batch_that_the_script_keeps(torch_kit, keeps):
    torch = torch_kit.core

    class Growing:
        def __len__(self):
            return 40

        def __getitem__(self, index):
            return torch.full((20_000 + index // 20 * 20_000,), index), torch.tensor(index % 3 == 0)

    settings = {"batch_size": 2, "micro_batch": None, "steps": 20, "shuffle": False}
    job, model, _ = small_job(torch_kit, data=Growing(), loaders=1, **settings)
    kept, buffers = [], set()
    for step in job.steps():
        for batch in step:
            kept = [*(kept if keeps else ()), (batch.indices, batch.data)]
            for indices, (rows, flags) in kept:
                assert (rows == torch.tensor(indices)[:, None]).all()
                assert flags.tolist() == [each % 3 == 0 for each in indices]
            buffers.add(mapping_of(batch.data[0].data_ptr()))
            batch.backward(model(torch.ones(3)).sum())
    assert len(kept) == (20 if keeps else 1)
    assert (None in buffers) == keeps
    assert 2 <= len(buffers - {None}) <= 12


def mapping_of(address):
    """The inode of the loader's buffer that has the address."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, _, _, _, inode, *name = line.split()
        begin, end = (int(each, 16) for each in span.split("-"))
        if begin <= address < end and "paceline-batch" in "".join(name):
            return inode
    return None
