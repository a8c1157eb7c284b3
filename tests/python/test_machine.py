"""The turns that a machine's workers take at preparing their data."""

import socket
import uuid

import pytest

from paceline._adapters import first_start, machine
from paceline._errors import Error


@pytest.fixture(autouse=True)
def second_worker(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", uuid.uuid4().hex)
    monkeypatch.setattr(machine, "local_rank", lambda: 1)
    monkeypatch.setattr(machine, "_MOST_TRIES", 3)


def test_a_first_worker_that_never_comes_is_an_error():
    with pytest.raises(Error, match="first worker has not come"), machine.first_rank_first():
        pass


def test_a_first_worker_that_is_at_work_is_waited_for_without_a_limit(monkeypatch):
    answers = iter([*[False] * 10, True])
    monkeypatch.setattr(first_start, "ask", lambda: first_start.FirstStart(2, 0, next(answers), 0))
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as turn:
        assert machine._claim(turn)
        with machine.first_rank_first():
            assert next(answers, None) is None
