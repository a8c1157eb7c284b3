"""Sums across all workers, through the public API and real brokers."""

import pytest
from harness import BUILD, SUMMER, workers_of

TASKS = 20


@pytest.mark.parametrize(("nodes", "workers"), [(1, 1), (1, 3), (2, 1), (3, 2)])
def test_sums_of_every_type_and_size(lab, nodes, workers):
    lab.run("--servers", 1, nodes=nodes, workers=workers, program=[SUMMER]).wait()
    size = nodes * workers
    assert lab.take_finals() == {
        f"n{rank // workers}.{rank % workers}": {
            "rank": rank,
            "size": size,
            "done": TASKS,
            "error": "",
        }
        for rank in range(size)
    }


def test_a_group_of_one_without_a_broker(lab):
    assert lab.alone(SUMMER) == {"rank": 0, "size": 1, "done": TASKS, "error": ""}


@pytest.mark.parametrize(("nodes", "workers", "odd"), [(2, 1, "n1.0"), (1, 2, "n0.1")])
def test_ranks_that_disagree_get_an_error(lab, nodes, workers, odd):
    lab.run(nodes=nodes, workers=workers, program=[SUMMER], disagree=f"{odd}:3").wait()
    errors = [final["error"] for final in lab.take_finals().values()]
    assert len(errors) == 2
    assert all("disagree on the size or type of operation 3" in error for error in errors)


def test_what_a_rank_started_before_it_left_completes(lab):
    lab.run(nodes=2, program=[SUMMER], exit="n1.0:7").wait()
    stayed = lab.take_finals()["n0.0"]
    assert (stayed["done"], stayed["error"]) == (
        7,
        "rank 1 (n1.0) left the group before operation 7",
    )


def test_a_killed_rank_is_named(lab):
    run = lab.run(nodes=2, program=[SUMMER], hold="n1.0:4")
    lab.wait_held("n1.0")
    lab.kill(workers_of(lab.wait_training(2, step=0))["n1.0"]["pid"])
    run.wait()
    finals = lab.take_finals()
    assert "rank 1 (n1.0) left the group" in finals["n0.0"]["error"]
    assert "cannot form without n0.0" in finals["n1.0"]["error"]


def test_a_group_that_can_never_form_says_so(lab):
    lab.run(nodes=2, program=[SUMMER], absent="n0.0:0").wait()
    assert "cannot form without n0.0" in lab.take_finals()["n1.0"]["error"]


def test_the_benchmark_runs_and_checks_its_results(lab):
    run = lab.run(nodes=2, program=[BUILD / "sum-paceline", 16 << 20]).wait()
    assert run.out.split()[0] == str(16 << 20)
