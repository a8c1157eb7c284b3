"""Times plain TCP, one way on one connection: tcp_stream.py BYTES, with RANK as 0 and as 1."""

import os
import socket
import sys
import time

from launchers import FIRST_HOST

ADDRESS, WARM_UP_SECONDS, SECONDS = (FIRST_HOST, 7500), 3, 6


def receive(size: int) -> None:
    connection, _ = socket.create_server(ADDRESS).accept()
    buffer, counted, begins = bytearray(2**20), 0, time.monotonic() + WARM_UP_SECONDS
    while time.monotonic() < begins + SECONDS:
        count = connection.recv_into(buffer)
        counted += count if time.monotonic() > begins else 0
    print(f"sum {size} {1000 * SECONDS * size / counted:.3f}", flush=True)


def send() -> None:
    while (connection := socket.socket()).connect_ex(ADDRESS) != 0:
        time.sleep(0.1)
    block = bytes(2**20)
    try:
        while True:
            connection.sendall(block)
    except ConnectionError:
        return


if os.environ["RANK"] == "0":
    receive(int(sys.argv[1]))
else:
    send()
