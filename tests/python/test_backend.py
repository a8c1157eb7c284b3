"""The backend of torch.distributed, and scripts for other launchers under `paceline run`."""

import re
import sys

import pytest
from harness import DEADLINE, ROOT
from jobs import assert_close, program

OPERATIONS = {
    *("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather", "gather", "scatter"),
    *("all_to_all", "all_to_all_single", "send_and_receive"),
}


def finals_of(lab, name, nodes=1, workers=1, deadline=DEADLINE, **settings):
    layout = {"nodes": nodes, "workers": workers}
    lab.run("--max-restarts", 0, program=program(name), **layout, **settings).wait(0, deadline)
    finals = lab.take_finals()
    assert len(finals) == nodes * workers
    return finals


@pytest.mark.parametrize(
    ("nodes", "workers", "groups"),
    [
        (2, 2, [[1, 2, 3]]),
        *(
            pytest.param(*layout, marks=pytest.mark.full)
            for layout in [(1, 1, []), (1, 3, []), (2, 1, []), (5, 1, [])]
        ),
    ],
)
def test_every_operation_and_type_matches_gloo(lab, nodes, workers, groups):
    for final in finals_of(lab, "operations", nodes, workers, deadline=400, groups=groups).values():
        assert final["wrong"] == []
        assert set(final["matched"]) == OPERATIONS
        # Those are checked against the reference alone.
        assert all(re.search("int16|complex", name) for name in final["refused"])


@pytest.mark.parametrize(("nodes", "workers"), [(2, 1), (1, 3)])
def test_what_scripts_do_beside_plain_operations(lab, nodes, workers):
    finals = finals_of(lab, "habits", nodes=nodes, workers=workers)
    assert all(final["habits"] > 10 for final in finals.values())


@pytest.mark.parametrize(("nodes", "workers"), [pytest.param(2, 1, marks=pytest.mark.full), (2, 2)])
def test_a_stock_ddp_script_gives_gloos_weights_also_after_a_kill(lab, other_lab, nodes, workers):
    layout = {"nodes": nodes, "workers": workers}
    wanted = finals_of(other_lab, "stock_ddp", backend="gloo", **layout)
    found = finals_of(lab, "stock_ddp", backend="paceline", kill="n1.0:7", saves=1, **layout)
    for name, final in found.items():
        assert_close(final["state"], wanted[name]["state"])
        assert (final["objects"], final["restarts"]) == (wanted[name]["objects"], "1")
    assert "(n1.0) was killed by signal 9" in lab.do("logs", "--dir", lab.dir, "n0.0")
    assert lab.status()["state"] == other_lab.status()["state"] == "finished"


@pytest.mark.full
def test_a_script_on_gloo_is_restarted_as_under_torchrun(lab):
    finals = finals_of(lab, "stock_ddp", nodes=2, backend="gloo", kill="n1.0:7", saves=1)
    assert [final["restarts"] for final in finals.values()] == ["1", "1"]


def test_ranks_with_10_7_and_3_batches_finish(lab):
    finals_of(lab, "stock_ddp", workers=3, backend="paceline", batches="10,7,3")
    assert lab.status()["state"] == "finished"
    assert sorted(event["worker"] for event in lab.events("warning")) == ["n0.1", "n0.2"]


def test_a_script_for_paddles_launcher_runs(lab):
    one, other = finals_of(lab, "stock_paddle", nodes=2).values()
    assert one == other
    assert (one["size"], one["gradient"]) == (2, [[1.5]] * 3)


def test_the_backend_works_alone_and_names_the_launcher_that_more_ranks_need():
    import torch
    from torch import distributed as dist

    import paceline.torch

    with pytest.raises(paceline.Error, match="`paceline run --nproc-per-node 2 -- python"):
        dist.init_process_group("paceline", store=dist.HashStore(), rank=0, world_size=2)
    dist.init_process_group("paceline", store=dist.HashStore(), rank=0, world_size=1)
    try:
        tensor = torch.tensor([3.0])
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert tensor.item() == 3
        scales, copy = torch.tensor([[1.0, 2.0], [4.0, 8.0]]).to(torch.float8_e8m0fnu)
        dist.all_gather([copy], scales)
        assert copy.float().tolist() == [1, 2]
        with pytest.raises(ValueError, match="no sum of F8_E8M0; convert"):
            dist.all_reduce(scales)
    finally:
        dist.destroy_process_group()


@pytest.mark.full
def test_the_example_learns_and_resumes_from_its_own_file(lab, data):
    example = [sys.executable, ROOT / "examples/torch_ddp.py", "--data", data, "--epochs"]
    outs = [lab.run(workers=2, program=[*example, n]).wait().out for n in (2, 3)]
    epochs = [re.findall(r"epoch (\d+): loss (.*)", out) for out in outs]
    assert "resuming at epoch 2; delete ddp-checkpoint.pt" in outs[1]
    assert [[number for number, _ in run] for run in epochs] == [["0", "1"], ["2"]]
    assert float(epochs[1][0][1]) < float(epochs[0][0][1])
