"""Three nodes and their coordinator, each on a host of its own, and a network that fails."""

import pytest
from checks import LONG
from harness import nodes_of, states_of

NAMES = "abc"
WORKERS = ["a.0", "b.0", "c.0"]
SETTINGS = {"epochs": 8, "ballast": 36_000, "dawdle_ms": 50}


def start(lab, network, **settings):
    lab.slow_down()
    hub = network.add_host()
    lab.near_coord = hub.enter
    coord = lab.coord("--exact", "--insecure", "--min-nodes", 3, listen=f"{hub.address}:7400")
    hosts = {name: network.add_host() for name in NAMES}
    nodes = [
        lab.node(coord.address, name, on=host.enter, PACELINE_INSECURE=1, **settings)
        for name, host in hosts.items()
    ]
    lab.wait_training(3, step=3)
    return hosts, [coord, *nodes]


def goes_on_without(lab, name, state):
    lab.wait_status(lambda s: nodes_of(s)[name]["state"] == state, f"{name} be {state}")
    status = lab.wait_steps(10)
    assert [w for w, its in states_of(status).items() if its != "training"] == [f"{name}.0"]


def finish(lab, processes, **settings):
    lab.wait_training(3)
    lab.finish(*processes, workers=WORKERS, **settings)
    assert not lab.events("state_lost")
    assert not lab.events("worker_died")


@pytest.mark.parametrize("ways", ["both", pytest.param("in", marks=pytest.mark.sample), "out"])
def test_a_partition_heals(lab, network, ways):
    hosts, processes = start(lab, network, **SETTINGS)
    cut = hosts["a"]
    filters = {
        "in": [cut],
        "out": [host for host in network.hosts if host is not cut],
        "both": network.hosts,
    }[ways]
    for host in filters:
        host.drop("" if host is cut else f"ip saddr {cut.address}")
    goes_on_without(lab, "a", "down")
    assert sum(host.heal() for host in filters) > 0
    finish(lab, processes, **SETTINGS)


@pytest.mark.parametrize("ways", ["both", "one"])
def test_one_end_of_a_broken_link_is_left_out_until_it_heals(lab, network, ways):
    hosts, processes = start(lab, network, **SETTINGS)
    hosts["a"].drop_from(hosts["b"])
    if ways == "both":
        hosts["b"].drop_from(hosts["a"])
    event = lab.wait_event("node_excluded")
    assert event["node"] in "ab"
    assert all(f"{name} ({hosts[name].address}:" in event["text"] for name in "ab")
    goes_on_without(lab, event["node"], "excluded")
    assert hosts["a"].heal() + hosts["b"].heal() > 0
    finish(lab, processes, **SETTINGS)
    assert not lab.events("node_lost"), "both always reached the coordinator"


def test_a_job_ends_though_a_link_stays_broken(lab, network):
    hosts, processes = start(lab, network, **LONG)
    for other in "ac":
        hosts["b"].drop_from(hosts[other])
    assert lab.wait_event("node_excluded")["node"] == "b", "it has the most broken links"
    lab.finish(*processes, workers=["a.0", "c.0"], **LONG)
    assert "the job ended while this worker was behind" in processes[2].err


def test_five_percent_of_packets_are_lost(lab, network):
    _, processes = start(lab, network, **SETTINGS)
    for host in network.hosts:
        host.drop("numgen random mod 100 < 5")
    lab.wait_steps(40)
    assert sum(host.heal() for host in network.hosts) >= 20
    finish(lab, processes, **SETTINGS)
