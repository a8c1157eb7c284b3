"""Which of a host's ports another host can reach."""

import sys

CALL = """
import socket, sys
print(*(p for p in sys.argv[2:] if socket.socket().connect_ex((sys.argv[1], int(p))) == 0))
"""


def listeners(host):
    """Each as ADDRESS:PORT."""
    return [line.split()[3] for line in host.do("ss -Htln").splitlines()]


def open_ports(lab, host, stranger):
    ports = [listener.rpartition(":")[2] for listener in listeners(host)]
    call = lab.start(*stranger.enter, sys.executable, "-c", CALL, host.address, *ports)
    return [int(port) for port in call.wait().out.split()]
