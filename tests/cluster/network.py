"""Hosts in network namespaces of their own, joined by a bridge in yet another.

Each namespace lasts as long as one process of the lab, so nothing is left behind.
"""

import json
import os
import subprocess
from pathlib import Path

from harness import wait_for

AS_ROOT = os.geteuid() == 0
# The packet filter and `ip` are not on an ordinary user's path.
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"


class Host:
    def __init__(self, lab, unshare, address=None):
        self.address = address
        self.pid = lab.start(*unshare, "--net", "sleep", "infinity").pid
        name = Path(f"/proc/{self.pid}/comm")
        wait_for(lambda: name.read_text() == "sleep\n", "a network namespace")
        user = [] if AS_ROOT else ["--user", "--preserve-credentials"]
        self.enter = ["nsenter", "--target", str(self.pid), *user, "--net"]

    def do(self, script):
        words = [*self.enter, "sh", "-ec", script]
        return subprocess.check_output(words, env={"PATH": PATH}, text=True)

    def knowing(self, hosts_file, name="host"):
        """Like `enter`, with a host name and an /etc/hosts of its own."""
        script = f'mount --bind "$0" /etc/hosts; hostname {name}; exec "$@"'
        return [*self.enter, "unshare", "--mount", "--uts", "sh", "-ec", script, hosts_file]

    def add_hidden_host(self, lab, ports):
        """A host behind this one's NAT. `ports` maps this one's to its own."""
        hidden = Host(lab, [*self.enter, "unshare"], "192.168.9.2")
        self.do(f"""
            ip link add inside type veth peer name eth0 netns {hidden.pid}
            ip address add 192.168.9.1/24 dev inside
            ip link set inside up
            echo 1 > /proc/sys/net/ipv4/ip_forward
            nft add table ip nat
            nft 'add chain ip nat inward {{ type nat hook prerouting priority -100; }}'
            nft 'add chain ip nat outward {{ type nat hook postrouting priority 100; }}'
            nft add rule ip nat outward oifname eth0 masquerade""")
        for outer, inner in ports.items():
            rule = f"iifname eth0 tcp dport {outer} dnat to {hidden.address}:{inner}"
            self.do(f"nft add rule ip nat inward {rule}")
        hidden.do(f"""
            ip link set lo up
            ip address add {hidden.address}/24 dev eth0
            ip link set eth0 up
            ip route add default via 192.168.9.1""")
        return hidden

    def drop(self, rule=""):
        """Drops the packets that come in from other hosts and match the rule."""
        self.do(f"nft 'add rule ip faults input iifname eth0 {rule} counter drop'")

    def drop_from(self, other):
        self.drop(f"ip saddr {other.address}")

    def throttle(self, rate, others):
        """Limits what this host sends to each of the others."""
        self.do("tc qdisc add dev eth0 root handle 1: htb")
        for number, other in enumerate(others, 1):
            match = f"protocol ip u32 match ip dst {other.address}"
            self.do(f"""
                tc class add dev eth0 parent 1: classid 1:{number} htb rate {rate} quantum 1514
                tc filter add dev eth0 parent 1: {match} flowid 1:{number}""")

    def heal(self):
        """Returns how many packets were dropped."""
        items = json.loads(self.do("nft --json list chain ip faults input"))["nftables"]
        self.do("nft flush chain ip faults input")
        parts = [part for item in items for part in item.get("rule", {}).get("expr", [])]
        return sum(part["counter"]["packets"] for part in parts if "counter" in part)


class Network:
    def __init__(self, lab, switch=None):
        """The bridge may be in a namespace that outlasts the lab. Call close() then."""
        self.lab = lab
        self.hosts = []
        unshare = ["unshare"] if AS_ROOT else ["unshare", "--map-root-user"]
        self.switch = switch or Host(lab, unshare)
        self.switch.do("ip link add switch type bridge; ip link set switch up")

    def address_of_switch(self):
        self.switch.do("ip address add 10.77.0.254/24 dev switch")
        return "10.77.0.254"

    def close(self):
        for name in ["switch", *(f"port{number + 1}" for number in range(len(self.hosts)))]:
            self.switch.do(f"ip link delete {name}")

    def add_host(self, ipv6=False):
        """With `ipv6`, it has no other address but loopback's."""
        number = len(self.hosts) + 1
        address = f"fd77::{number}" if ipv6 else f"10.77.0.{number}"
        host = Host(self.lab, [*self.switch.enter, "unshare"], address)
        self.switch.do(f"""
            ip link add port{number} type veth peer name eth0 netns {host.pid}
            ip link set port{number} master switch up""")
        host.do(f"""
            ip link set lo up
            ip address add {address}/{"64 nodad" if ipv6 else 24} dev eth0
            ip link set eth0 up
            nft add table ip faults
            nft 'add chain ip faults input {{ type filter hook input priority 0; }}'""")
        self.hosts.append(host)
        return host
