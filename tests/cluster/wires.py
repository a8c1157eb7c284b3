"""Slow, long links for the hosts of a Network, and a count of what crosses them.

Many kernels lack netem, so this file, run as a program, is the delay: it joins two taps.
"""

import collections
import contextlib
import fcntl
import json
import os
import select
import struct
import sys
import time

from harness import wait_for

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TAP, IFF_NO_PI, IFF_VNET_HDR = 0x2, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 1, 2
LARGEST_FRAME = 70_000


class Wires:
    """Each host has `mbit` in each direction, and any two are `round_trip_ms` apart."""

    def __init__(self, network, mbit, round_trip_ms):
        self.network = network
        self.mbit = mbit
        self.round_trip_ms = round_trip_ms
        self.ports = {}

    def add_host(self):
        host = self.network.add_host()
        self.ports[host] = port = f"port{len(self.network.hosts)}"
        self.shape(host)
        counts = f"netdev counts {port}"
        hook = f"type filter hook ingress device {port} priority 0"
        self.network.switch.do(f"""
            nft add table netdev counts
            nft 'add set {counts} {{ type ipv4_addr; flags dynamic; counter; }}'
            nft 'add chain {counts} {{ {hook}; }}'
            nft 'add rule {counts} add @{port} {{ ip daddr }}'""")
        if self.round_trip_ms > 0:
            self.lengthen(port)
        return host

    def set_rate(self, mbit):
        self.mbit = mbit
        for host in self.ports:
            self.shape(host)

    def shape(self, host):
        shape = f"root tbf rate {self.mbit}mbit burst 80kb latency 50ms"
        host.do(f"tc qdisc replace dev eth0 {shape}")
        self.network.switch.do(f"tc qdisc replace dev {self.ports[host]} {shape}")

    def lengthen(self, port):
        switch = self.network.switch
        # A round trip passes the lines of both hosts twice.
        words = [sys.executable, __file__, f"{port}-in", f"{port}-out", self.round_trip_ms / 4000]
        line = self.network.lab.start(*switch.enter, *words)
        wait_for(lambda: line.out or line.popen.poll(), "the delay line start")
        assert line.out, line.err
        switch.do(f"""
            ip link add {port}-end up type bridge
            ip link set {port} master {port}-end
            ip link set {port}-in master {port}-end up
            ip link set {port}-out master switch up""")

    def sent(self):
        """IP bytes that have left each host for each other. What TCP sends again counts again."""
        hosts = {host.address: host for host in self.ports}
        counts = collections.Counter()
        for host, port in self.ports.items():
            listing = self.network.switch.do(f"nft --json list set netdev counts {port}")
            for item in json.loads(listing)["nftables"][-1]["set"].get("elem", []):
                counts[host, hosts[item["elem"]["val"]]] = item["elem"]["counter"]["bytes"]
        return counts


def open_tap(name):
    """With offloads, one frame carries 64 KB, so that Python keeps up at little cost."""
    tap = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    flags = IFF_TAP | IFF_NO_PI | IFF_VNET_HDR
    fcntl.ioctl(tap, TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    fcntl.ioctl(tap, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return tap


def delay(one, other, seconds):
    across = {one: other, other: one}
    frames = collections.deque()
    print("ready", flush=True)
    while True:
        wait = max(0, frames[0][0] - time.monotonic()) if frames else None
        for tap in select.select(list(across), [], [], wait)[0]:
            frames.append((time.monotonic() + seconds, across[tap], os.read(tap, LARGEST_FRAME)))
        while frames and frames[0][0] <= time.monotonic():
            # A tap that is not yet up refuses frames.
            with contextlib.suppress(OSError):
                os.write(*frames.popleft()[1:])


if __name__ == "__main__":
    delay(open_tap(sys.argv[1]), open_tap(sys.argv[2]), float(sys.argv[3]))
