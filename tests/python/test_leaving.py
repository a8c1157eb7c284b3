"""Which ways out of a loop count as the script's own choice."""

import contextlib
import itertools

import pytest
from jobs import program

from paceline._api.break_detection import is_left_on_purpose


def by_break(steps):
    for _ in steps():
        break


def by_return(steps):
    for _ in enumerate(steps()):
        return


def by_break_under_a_progress_bar(steps):
    def bar(items):
        for item in items:  # noqa: UP028 - as tqdm has it.
            yield item

    for _ in bar(steps()):
        break


def by_islice(steps):
    for _ in itertools.islice(steps(), 2):
        pass


def by_zip(steps):
    for _ in zip(range(2), steps(), strict=False):
        pass


def by_exception(steps):
    for _ in steps():
        int("no number")


def by_raise(steps):
    for _ in steps():
        raise ValueError


@pytest.mark.parametrize(
    "leave",
    [by_break, by_return, by_break_under_a_progress_bar, by_islice, by_zip, by_exception, by_raise],
)
def test_only_an_exception_is_no_choice(leave):
    seen = []

    def steps():
        try:
            yield from itertools.count()
        finally:
            seen.append(is_left_on_purpose())

    with contextlib.suppress(ValueError):
        leave(steps)
    assert seen == [leave not in (by_exception, by_raise)]


def test_a_break_does_not_hide_a_change_of_a_large_model(lab):
    assert "late has been added" in lab.start(*program("late_member")).wait(1).err
    error = lab.run(program=program("late_member")).wait(1).err
    assert "late has been added" in error.rpartition("the job failed")[2]
