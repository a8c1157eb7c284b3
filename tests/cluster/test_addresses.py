"""Jobs on hosts whose addresses get in the way."""

import json
import sys

import pytest
from harness import nodes_of, wait_for

SETTINGS = {"epochs": 8, "ballast": 36_000, "dawdle_ms": 20}
SHOW = "import json, os; print(json.dumps(dict(os.environ)))"


@pytest.fixture
def key(lab):
    return {"PACELINE_KEY": lab.keygen("key")}


def write_hosts(lab, name, text):
    path = lab.folder / f"hosts-{name}"
    path.write_text(f"127.0.0.1 localhost\n{text}\n")
    return path


def start_coord(lab, on, listen, key):
    lab.slow_down()
    lab.near_coord = on
    return lab.coord("--exact", "--min-nodes", 2, listen=listen, **key)


def addresses(lab):
    return {name: node["address"] for name, node in nodes_of(lab.wait_training(2, 3)).items()}


def finish(lab, *processes):
    lab.finish(*processes, workers=["a.0", "b.0"], **SETTINGS)
    assert not lab.events("node_excluded")


def debian_hosts(lab, network):
    """Each host's own name is a loopback address there, as on Debian."""
    a, b = network.add_host(), network.add_host()
    return (
        a.knowing(write_hosts(lab, "a", f"127.0.1.1 a\n{b.address} b"), "a"),
        b.knowing(write_hosts(lab, "b", f"127.0.1.1 b\n{a.address} a"), "b"),
    )


@pytest.mark.parametrize("listen", ["a:7400", "0.0.0.0:7400"])
def test_a_host_name_that_resolves_to_loopback(lab, network, key, listen):
    a, b = debian_hosts(lab, network)
    coord = start_coord(lab, a, listen, key)
    nodes = [lab.node("a:7400", n, on=on, **key, **SETTINGS) for n, on in [("a", a), ("b", b)]]
    assert addresses(lab) == {"a": "127.0.0.1:7401", "b": "10.77.0.2:7401"}
    finish(lab, coord, *nodes)


def test_scripts_are_told_an_address_and_an_interface_that_work(lab, network, key):
    a, b = debian_hosts(lab, network)
    start_coord(lab, a, "a:7400", key)
    program = [sys.executable, "-c", SHOW + "; import time; time.sleep(600)"]
    nodes = [lab.node("a:7400", n, on=on, program=program, **key) for n, on in [("a", a), ("b", b)]]
    told = [
        json.loads(wait_for(lambda n=node: n.out.endswith("}\n") and n.out, "it")) for node in nodes
    ]
    assert [variables["MASTER_ADDR"] for variables in told] == ["127.0.0.1", "10.77.0.1"]
    assert [variables["GLOO_SOCKET_IFNAME"] for variables in told] == ["eth0", "eth0"]
    assert [variables["NCCL_SOCKET_IFNAME"] for variables in told] == ["lo", "lo"]


def test_the_same_bridge_address_on_every_host(lab, network, key):
    hosts = dict(zip("ab", [network.add_host(), network.add_host()], strict=True))
    for host in hosts.values():
        host.do("""
            ip link add docker0 type bridge
            ip address add 172.17.0.1/16 dev docker0
            ip link set docker0 up""")
    names = write_hosts(lab, "all", "172.17.0.1 host")
    coord = start_coord(lab, hosts["a"].enter, "0.0.0.0:7400", key)
    nodes = [
        lab.node("10.77.0.1:7400", name, on=host.knowing(names), **key, **SETTINGS)
        for name, host in hosts.items()
    ]
    assert addresses(lab) == {"a": "10.77.0.1:7401", "b": "10.77.0.2:7401"}
    finish(lab, coord, *nodes)


def test_nodes_of_one_host_take_its_ports_in_turn(lab, network, key):
    host = network.add_host()
    coord = start_coord(lab, host.enter, f"{host.address}:7400", key)
    nodes = [lab.node(coord.address, name, on=host.enter, **key, **SETTINGS) for name in "ab"]
    assert set(addresses(lab).values()) == {"10.77.0.1:7401", "10.77.0.1:7402"}
    finish(lab, coord, *nodes)


@pytest.mark.sample
def test_behind_a_port_mapping(lab, network, key):
    hub, gate = network.add_host(), network.add_host()
    hidden = gate.add_hidden_host(lab, {17401: 7401})
    coord = start_coord(lab, hub.enter, "0.0.0.0:7400", key)
    mapping = {"PACELINE_LISTEN": "0.0.0.0:7401", "PACELINE_ADVERTISE": f"{gate.address}:17401"}
    a = lab.node("10.77.0.1:7400", "a", on=hub.enter, **key, **SETTINGS)
    b = lab.node("10.77.0.1:7400", "b", on=hidden.enter, **key, **mapping, **SETTINGS)
    assert addresses(lab)["b"] == "10.77.0.2:17401"
    finish(lab, coord, a, b)


def test_a_joiner_that_cannot_be_dialled_is_named_with_its_link(lab, network, key):
    hub, gate = network.add_host(), network.add_host()
    hidden = gate.add_hidden_host(lab, {})
    lab.slow_down()
    lab.near_coord = hub.enter
    lab.coord(listen="0.0.0.0:7400", **key)
    lab.node("10.77.0.1:7400", "a", on=hub.enter, **key, epochs=64, dawdle_ms=20)
    lab.wait_training(1, 3)
    lab.node("10.77.0.1:7400", "b", on=hidden.enter, **key, epochs=64, dawdle_ms=20)
    event = lab.wait_event("node_excluded")
    assert (
        "b (192.168.9.2:7401) and a (10.77.0.1:7401) is broken (a cannot reach b)" in event["text"]
    )
    assert event["node"] == "b"
    lab.wait_steps(3)
    doctor = lab.ask("doctor", "--dir", lab.dir)
    assert doctor.returncode == 1
    assert "PROBLEM  a cannot reach b: cannot reach 192.168.9.2:7401" in doctor.stdout
    assert "ok       b to a: " in doctor.stdout


def test_ipv6_only(lab, network, key):
    hosts = dict(zip("ab", [network.add_host(ipv6=True) for _ in "ab"], strict=True))
    names = write_hosts(lab, "all", "10.77.0.1 hub\nfd77::1 hub")
    coord = start_coord(lab, hosts["a"].enter, "[::]:7400", key)
    a = lab.node("[fd77::1]:7400", "a", on=hosts["a"].enter, **key, **SETTINGS)
    b = lab.node("hub:7400", "b", on=hosts["b"].knowing(names), **key, **SETTINGS)
    assert addresses(lab) == {"a": "[fd77::1]:7401", "b": "[fd77::2]:7401"}
    finish(lab, coord, a, b)


def test_names_that_later_resolve_elsewhere(lab, network, key):
    first, second, host_a, host_b = (network.add_host() for _ in range(4))
    names = write_hosts(lab, "all", "")
    settings = {**SETTINGS, "epochs": 64}
    a = lab.node("hub:7400", "a", on=host_a.knowing(names), **key, **settings)
    wait_for(lambda: "cannot find the host 'hub'" in a.err, "it wait for the name")
    coord = start_coord(lab, first.enter, "0.0.0.0:7400", key)
    write_hosts(lab, "all", f"{first.address} hub\n{second.address} bee")
    named = {"PACELINE_ADVERTISE": "bee:7500"}
    b = lab.node("hub:7400", "b", on=host_b.knowing(names), **key, **named, **settings)
    assert "a cannot reach b" in lab.wait_event("node_excluded")["text"]
    write_hosts(lab, "all", f"{first.address} hub\n{host_b.address} bee")
    assert addresses(lab)["b"] == "bee:7500"

    lab.kill(coord.pid)
    coord.wait(-9)
    write_hosts(lab, "all", f"{second.address} hub\n{host_b.address} bee")
    coord = start_coord(lab, second.enter, "0.0.0.0:7400", key)
    for node in (a, b):
        wait_for(lambda n=node: f"hub is now at {second.address}" in n.err, "it follow the name")
    lab.wait_steps(3)
    lab.wait_training(2)
    lab.stop(coord, a, b, **settings)
    assert not lab.events("state_lost")


def test_a_node_without_a_key_opens_no_port(lab, network):
    host = network.add_host()
    lab.near_coord = host.enter
    coord = lab.coord("--insecure", listen=f"{host.address}:7400")
    assert "give the job a --key" in lab.node(coord.address, "a", on=host.enter).wait(2).err


def test_the_default_is_loopback_and_a_pool_names_the_nodes(lab, network):
    host = network.add_host()
    lab.near_coord = host.enter
    coord = lab.start(*host.enter, lab.paceline, "coord", "--dir", lab.dir, "--min-nodes", 3)
    flags = ["--coord", "localhost:7400", "--pool", lab.dir / "nodes", "--workers", 0]
    nodes = [lab.start(*host.enter, lab.paceline, "node", *flags) for _ in range(2)]
    status = lab.wait_status(lambda s: list(nodes_of(s)) == ["n0", "n1"], "both")
    assert "listening on 127.0.0.1:7400" in coord.err
    lab.kill(nodes_of(status)["n0"]["pid"])
    wait_for(lambda: any(node.popen.poll() for node in nodes), "its end")
    again = lab.start(*host.enter, lab.paceline, "node", *flags)
    status = lab.wait_status(lambda s: nodes_of(s)["n0"]["pid"] == again.pid, "n0 again")
    assert list(nodes_of(status)) == ["n0", "n1"]


def test_a_short_form_of_loopback_is_not_taken_for_a_name(lab, network, key):
    lab.near_coord = network.add_host().enter
    assert lab.coord(listen="127.1:7400", **key).address == "127.0.0.1:7400"


def test_a_node_advertises_no_ipv6_address_while_it_listens_on_ipv4(lab, network, key):
    host = network.add_host(ipv6=True)
    lab.near_coord = host.enter
    lab.coord(listen="[::]:7400", **key)
    node = lab.node("[fd77::1]:7400", "a", on=host.enter, PACELINE_LISTEN="0.0.0.0:7401", **key)
    assert "--listen [::]:7401" in node.wait(2).err


def test_a_node_names_the_range_when_every_port_is_taken(lab, network, key):
    host = network.add_host()
    lab.near_coord = host.enter
    lab.coord(listen="0.0.0.0:7400", **key)
    script = """if True:
        import signal, socket
        held = [socket.create_server(("", port)) for port in range(7401, 7433)]
        print("held", flush=True)
        signal.pause()"""
    holder = lab.start(*host.enter, sys.executable, "-c", script)
    wait_for(lambda: holder.out, "the ports held")
    node = lab.node("127.0.0.1:7400", "a", on=host.enter, **key)
    assert "the ports 7401 to 7432 of 0.0.0.0 are all in use" in node.wait(1).err
