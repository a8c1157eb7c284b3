"""Real jobs whose workers bring their own batches."""

import pytest
import streamer
from jobs import assert_close, program
from kits import weights_of

from paceline import Refusal

COUNTS = (10, 7, 0)


def run(lab, kit, counts, *flags, **settings):
    settings = {"nodes": len(counts), "counts": ",".join(map(str, counts)), **settings}
    return lab.run(*flags, program=program("streamer"), kit=kit.name, **settings)


def plain_training(kit, seed, by_samples):
    """The weights after each step."""
    model, optimizer = streamer.make(kit, seed)
    history = [weights_of(kit, model)]
    for number in range(max(COUNTS)):
        batches = [streamer.batch_of(kit, r, number) for r, n in enumerate(COUNTS) if number < n]
        weights = [len(batch[0]) if by_samples else 1 for batch in batches]
        losses = [streamer.loss_of(model, batch) for batch in batches]
        kit.zero_grad(optimizer)
        (sum(w * loss for w, loss in zip(weights, losses, strict=True)) / sum(weights)).backward()
        optimizer.step()
        history.append(weights_of(kit, model))
    return history


def values_of(kit, name, epochs):
    class Batches:
        def __iter__(self):
            return (kit.tensor([[float(number)]]) for number in range(2))

    model, values = kit.nn.Linear(1, 1), []
    job = kit.api.Job(model, kit.sgd(model.parameters()), data=Batches(), epochs=epochs)
    for step in job.steps():
        list(step)
        values.append(getattr(step, name))
    return values


@pytest.mark.parametrize(("name", "epochs"), [("ends_epoch", 1), ("ends_epoch", 2), ("epoch", 2)])
def test_epochs_that_the_ranks_do_not_share_are_refused(torch_kit, name, epochs):
    with pytest.raises(Refusal, match=f"step.{name} is not known"):
        values_of(torch_kit, name, epochs)


def test_a_single_epoch_has_its_number(torch_kit):
    assert values_of(torch_kit, "epoch", 1) == [0, 0]


def test_uneven_streams_use_every_batch_and_agree(lab, kit):
    err = run(lab, kit, COUNTS, "--exact").wait().err
    assert "--exact has no effect" in err
    status, finals = lab.status(), lab.take_finals()
    assert (status["state"], status["step"], status["checkpoint"]["step"]) == ("finished", 10, 10)
    assert [finals[f"n{r}.0"]["used"] for r in range(3)] == [list(range(n)) for n in COUNTS]
    assert finals["n0.0"]["weights"] == finals["n1.0"]["weights"] == finals["n2.0"]["weights"]
    assert_close(finals["n0.0"]["weights"], plain_training(kit, 0, by_samples=True)[-1])


def test_the_wrapper_takes_the_mean_over_those_that_contribute(lab, kit):
    run(lab, kit, COUNTS, wrapper=1).wait()
    finals, history = lab.take_finals(), plain_training(kit, 0, by_samples=False)
    for rank, count in enumerate(COUNTS):
        final = finals[f"n{rank}.0"]
        assert (final["place"], final["used"]) == ([rank, 3], list(range(count)))
        assert_close(final["weights"], history[count])
    assert lab.status()["checkpoint"]["step"] == 10
    assert not lab.events("replica_drift")


def test_a_benched_worker_keeps_its_batch_and_the_others_wait_for_its_stream(lab, kit):
    process = run(lab, kit, (6, 5), "--patience", 0.5, freeze="n1.0:2")
    lab.wait_status(lambda s: s["step"] == 6, "the first stream run dry")
    lab.release()
    process.wait()
    finals = lab.take_finals()
    assert (lab.status()["step"], finals["n1.0"]["used"]) == (9, [0, 1, 2, 2, 3, 4])
    assert finals["n0.0"]["weights"] == finals["n1.0"]["weights"]


def test_a_stream_that_has_run_dry_is_not_read_again(lab, kit):
    for used in ([0, 1, 2], []):
        run(lab, kit, (3,)).wait()
        assert (lab.status()["step"], lab.take_finals()["n0.0"]["used"]) == (3, used)


def test_a_restarted_worker_needs_its_optimizer(lab, kit):
    err = run(lab, kit, (20, 20), wrapper=1, kill="n1.0:10").wait(1).err
    assert "give the optimizer to DataParallel" in err.rpartition("the job failed")[2]
    assert lab.status()["checkpoint"]["step"] == 20


def test_damage_fails_a_job_whose_batches_cannot_be_done_again(lab, kit):
    err = run(lab, kit, (6, 6), damage="n1.0:4").wait(1).err
    assert "A stream's batches cannot be done again" in err
    assert lab.checkpoints() == []
