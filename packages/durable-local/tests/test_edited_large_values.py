"""A large value that is bound to a step is compared in full, or else the retry refuses."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import durable_parallel as dp
from durable_core._history import reading_budget
from durable_local import RunnerError
from support import NEVER, run, runner_for

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

world = SimpleNamespace(log=[], is_broken=True, amount=1)


@pytest.fixture(autouse=True)
def _new_world(monkeypatch):
    world.log = []
    world.is_broken = True
    world.amount = 1
    # No test may depend on how fast the machine is.
    monkeypatch.setattr(reading_budget, "ALLOWANCE_SECONDS", 60)


@pytest.fixture
def _time_for_one_reading(monkeypatch, _new_world):
    monkeypatch.setattr(reading_budget, "ALLOWANCE_SECONDS", 0)
    monkeypatch.setattr(reading_budget, "SHARE_OF_TIME", 0)


def charge(value):
    world.log.append(len(value))


def ship():
    if world.is_broken:
        raise OSError("a bug")


def finish(ctx):
    ctx.step(ship, name="ship", retry=NEVER)


def assert_only_a_change_is_refused(handler, path):
    failed = run(handler)
    effects = len(world.log)
    world.is_broken = False
    world.amount = 2
    with pytest.raises(RunnerError, match=rf"at: {path}\. These values differ: value\."):
        failed.retry()
    world.amount = 1
    assert failed.retry().status == "SUCCEEDED"
    assert len(world.log) == effects


LARGE_VALUES = {
    "list": lambda last: [*range(100), last],
    "set": lambda last: {*range(100), -last},
    "array": lambda last: np.array([0] * 50_000 + [last]),
}


@pytest.mark.parametrize("make", LARGE_VALUES.values(), ids=LARGE_VALUES)
@pytest.mark.parametrize(("name", "changed"), [(None, 12), ("charge", 12), ("charge", 1)])
def test_the_end_of_any_batch_of_a_loop_is_compared(make, name, changed):
    def handler(ctx):
        for number in range(1, 14):
            batch = make(world.amount if number == changed else 1)
            ctx.step(partial(charge, batch), name=name)
        finish(ctx)

    assert_only_a_change_is_refused(handler, name or f"step#{changed}")


def set_last_cell(table, amount):
    table.iloc[-1, 0] = amount


def set_last(array, amount):
    array[-1] = amount


CHANGES_IN_PLACE = {
    "list": (lambda: [0] * 100, set_last),
    "small table": (lambda: pd.DataFrame({"amount": [0] * 3}), set_last_cell),
    "large table": (lambda: pd.DataFrame({"amount": [0] * 50_000}), set_last_cell),
    "array": (lambda: np.zeros(50_000), set_last),
    "array in a list": (
        lambda: [*range(100), np.zeros(2)],
        lambda rows, amount: set_last(rows[-1], amount),
    ),
}


@pytest.mark.parametrize(("make", "change"), CHANGES_IN_PLACE.values(), ids=CHANGES_IN_PLACE)
def test_a_change_in_place_between_two_steps_is_seen(make, change):
    def handler(ctx):
        value = make()
        for number in range(1, 12):
            change(value, world.amount if number == 10 else 0)
            ctx.step(partial(charge, value))
        finish(ctx)

    assert_only_a_change_is_refused(handler, "step#10")


def test_an_array_that_the_steps_fill_is_no_edit():
    def handler(ctx):
        totals = np.zeros(50_000)
        for number in range(1, 12):
            ctx.step(partial(set_last, totals, number))
        finish(ctx)

    failed = run(handler)
    world.is_broken = False
    assert failed.retry().status == "SUCCEEDED"


def three_charges(names, ctx):
    rows = list(range(100))
    for name in names:
        ctx.step(partial(charge, rows), name=name)
    finish(ctx)


@pytest.mark.usefixtures("_time_for_one_reading")
@pytest.mark.parametrize("name", [None, "charge"])
def test_a_value_that_there_was_no_time_to_read_is_refused_until_it_is_kept(name):
    failed = run(partial(three_charges, [name] * 3))
    world.is_broken = False
    with pytest.raises(RunnerError, match=r"too large to compare: value\..*--keep.*--from"):
        failed.retry()
    assert failed.retry(keep=True).status == "SUCCEEDED"
    assert len(world.log) == 3


@pytest.mark.usefixtures("_time_for_one_reading")
def test_steps_with_names_of_their_own_need_no_reading():
    failed = run(partial(three_charges, "abc"))
    world.is_broken = False
    assert failed.retry().status == "SUCCEEDED"


@pytest.mark.usefixtures("_time_for_one_reading")
def test_a_large_log_that_the_steps_add_to_needs_no_reading():
    def handler(ctx):
        lines = list(range(100))
        for number in range(3):
            ctx.step(partial(lines.append, number))
        finish(ctx)

    failed = run(handler)
    world.is_broken = False
    assert failed.retry().status == "SUCCEEDED"


@pytest.mark.usefixtures("_time_for_one_reading")
def test_a_value_that_was_not_read_does_not_block_a_resume():
    def handler(ctx):
        three_charges([None] * 3, ctx)
        return ctx.create_callback(name="go").result()

    world.is_broken = False
    runner_for(handler, store="runs.db").run({}, "r").callback("go").succeed("yes")
    assert runner_for(handler, store="runs.db").run({}, "r").result == "yes"


@pytest.mark.usefixtures("_time_for_one_reading")
def test_a_value_that_was_not_read_fails_the_loop_over_a_retried_stream():
    def handler(ctx):
        rows = list(range(100))
        for _ in dp.imap(ctx, lambda number: number and ship(), [0, 1], retry=NEVER):
            ctx.step(partial(charge, rows))
            ctx.step(partial(charge, rows))

    failed = run(handler)
    world.is_broken = False
    assert "step#3 succeeded with a value that was too large" in str(failed.retry().error)
    assert len(world.log) == 2


@pytest.mark.usefixtures("_time_for_one_reading")
def test_a_change_deep_in_the_start_of_a_value_that_is_not_read_is_seen():
    def count_visit(rows):
        rows[0]["visits"].append(1)

    def handler(ctx):
        rows = [{"visits": []} for _ in range(100)]
        for _ in range(3):
            ctx.step(partial(count_visit, rows))
        finish(ctx)

    failed = run(handler)
    world.is_broken = False
    assert failed.retry().status == "SUCCEEDED"


def test_time_that_passes_pays_for_more_readings(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(reading_budget, "monotonic", lambda: clock.now)
    budget = reading_budget.ReadingBudget()
    budget.spend(reading_budget.ALLOWANCE_SECONDS + 1)
    clock.now = 19
    assert not budget.allows_reading()
    clock.now = 21
    assert budget.allows_reading()
