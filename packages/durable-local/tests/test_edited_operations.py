"""A retry tells apart all that is known only by position, by whatever is bound to it."""

import asyncio
import concurrent.futures
import itertools
import sqlite3
import tempfile
import time
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import durable_parallel as dp
from durable_core._history import reading_budget
from durable_local import RunnerError
from durable_runtime import durable
from support import NEVER, run, runner_for
from support.command_line import cli

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

world = SimpleNamespace(log=[], is_broken=True)


@pytest.fixture(autouse=True)
def _new_world():
    world.log = []
    world.is_broken = True


def effect(value):
    world.log.append(value)
    return len(world.log)


def ship():
    if world.is_broken:
        raise OSError("a bug")


def finish(ctx):
    return ctx.step(ship, name="ship", retry=NEVER)


def assert_refused(failed, match):
    log = list(world.log)
    world.is_broken = False
    with pytest.raises(RunnerError, match=match):
        failed.retry()
    assert len(world.log) == len(log)


def assert_goes_on(failed, effects):
    world.is_broken = False
    assert failed.retry().status == "SUCCEEDED"
    assert len(world.log) == effects


@durable
def callee(event, ctx):
    return ctx.step(lambda: effect(event), name="work")


def never_again(state, attempt):
    return None


OPERATIONS = {
    "step": lambda ctx, who, name: ctx.step(lambda: effect(who), name=name),
    "invoke": lambda ctx, who, name: ctx.invoke("callee", {"who": who}, name=name),
    "condition": lambda ctx, who, name: ctx.wait_for_condition(
        lambda state: effect(who), initial=0, poll=never_again, name=name
    ),
    "wait_for_callback": lambda ctx, who, name: ctx.wait_for_callback(
        lambda id: effect(id) and who, name=name
    ),
    "child": lambda ctx, who, name: ctx.run_in_child_context(
        lambda child: child.step(lambda: effect(who), name="charge"), name=name
    ),
    "empty child": lambda ctx, who, name: ctx.run_in_child_context(lambda child: who, name=name),
    "with_retry": lambda ctx, who, name: ctx.with_retry(
        lambda child, attempt: child.step(lambda: effect(who), name="charge"), name=name
    ),
    "map": lambda ctx, who, name: dp.map_steps(ctx, lambda item: effect(who), [1]),
}


def run_loop(operation, customers, name):
    def handler(ctx):
        for who in customers:
            operation(ctx, who, name)
        finish(ctx)

    current = run(handler, functions={"callee": callee})
    while current.status == "RUNNING":
        current.callback(world.log[-1]).succeed("yes")
        current.resume()
    return current


@pytest.mark.parametrize("name", [None, "shared"])
@pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
@pytest.mark.parametrize(("before", "after"), [("a", "ba"), ("ab", "ba"), ("ab", "b")])
def test_an_operation_that_has_moved_is_refused(operation, name, before, after):
    customers = list(before)
    failed = run_loop(operation, customers, name)
    effects = len(world.log)
    customers[:] = after
    assert_refused(failed, "--keep")
    customers[:] = before
    assert_goes_on(failed, effects)


def test_callbacks_that_have_changed_places_are_refused():
    def before(ctx):
        legal = ctx.create_callback()
        budget = ctx.create_callback()
        return legal, budget

    def after(ctx):
        budget = ctx.create_callback()
        legal = ctx.create_callback()
        return legal, budget

    def handler(ctx):
        create(ctx)
        finish(ctx)

    create = before
    failed = run(handler)
    after.__code__ = after.__code__.replace(co_name="before")
    create = after
    assert_refused(failed, "callback#1, callback#2")
    create = before
    assert_goes_on(failed, 0)


def test_an_unnamed_callback_of_an_async_handler_is_no_edit():
    async def handler(ctx):
        await ctx.create_callback()
        await finish(ctx)

    assert_goes_on(run(handler), 0)


def test_a_map_that_is_inserted_with_a_step_after_it_is_refused():
    def handler(ctx):
        if not world.is_broken:
            dp.map_steps(ctx, lambda item: item, [1])
            ctx.step(list, name="between")
        dp.map_steps(ctx, lambda item: effect(item), [1])
        finish(ctx)

    assert_refused(run(handler), "map#1")


class Plain:
    def __init__(self, value):
        self.value = value

    def charge(self):
        self.receipt = effect(self.value)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Code(str):
    __slots__ = ()


def sqlite_row(number):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT ?", [number]).fetchone()


OBJECTS = {
    "int64": np.int64,
    "float32": np.float32,
    "array": lambda number: np.array([number]),
    "large array": lambda number: np.full(100_000, number),
    "timestamp": lambda number: pd.Timestamp(2020, 1, number),
    "series": lambda number: pd.Series({"id": number}),
    "frame": lambda number: pd.DataFrame({"id": [number] * 100_000}),
    "own class": lambda number: Plain([number / 2]),
    "own class in a list": lambda number: [Plain(Plain(number / 2))],
    "own class in a set": lambda number: {Plain(number / 2)},
    "slots": Slotted,
    "subclass of str": Code,
    "namespace": lambda number: SimpleNamespace(id=number),
    "database row": sqlite_row,
    "long list": lambda number: [number] * 1000,
}


@pytest.mark.parametrize("name", [None, "charge"])
@pytest.mark.parametrize("make", OBJECTS.values(), ids=OBJECTS)
def test_a_loop_over_other_objects_is_refused(make, name):
    numbers = [1]

    def handler(ctx):
        for row in map(make, numbers):
            ctx.step(lambda: effect(row), name=name)  # noqa: B023 (it runs at once)
        finish(ctx)

    failed = run(handler)
    numbers.insert(0, 2)
    assert_refused(failed, "values differ: row")
    del numbers[0]
    assert_goes_on(failed, 1)


def test_an_object_that_its_method_changes_still_counts_by_its_other_fields():
    amounts = [0.5, 1.5]

    def handler(ctx):
        for amount in amounts:
            ctx.step(Plain(amount).charge)
        finish(ctx)

    failed = run(handler)
    amounts.reverse()
    assert_refused(failed, r"values differ: self\.value\.")
    amounts.reverse()
    assert_goes_on(failed, 2)


def test_steps_that_differ_only_in_a_connection_are_refused():
    def handler(ctx):
        for shard in shards:
            ctx.step(lambda: effect(shard))  # noqa: B023 (it runs at once)
        finish(ctx)

    with closing(sqlite3.connect(":memory:")) as eu, closing(sqlite3.connect(":memory:")) as us:
        shards = [eu, us]
        failed = run(handler)
        shards.reverse()
        assert_refused(failed, r"shard \(which cannot be read\)")


def test_the_code_of_steps_that_share_a_name_can_be_edited():
    def handler(ctx):
        currency = "EUR"
        for who in "ab":
            if world.is_broken:
                ctx.step(lambda who=who: effect(who), name="charge")
            else:
                ctx.step(lambda customer=who: effect(customer + currency), name="charge")
        finish(ctx)

    assert_goes_on(run(handler), 2)


def test_a_step_with_a_name_of_its_own_can_get_other_values_in_each_item_of_a_map():
    def branch(ctx, item):
        rate = world.is_broken
        ctx.step(lambda: effect(rate), name="charge")
        finish(ctx)

    completion = dp.Completion.all_completed()
    failed = run(lambda ctx: dp.map(ctx, branch, [1, 2], completion=completion).results())
    assert_goes_on(failed, 2)


def test_steps_that_share_a_name_can_get_other_functions():
    functions = [lambda: effect("a"), lambda: effect("b")]

    def handler(ctx):
        for fn in functions:
            ctx.step(fn, name="shared")
        finish(ctx)

    failed = run(handler)
    functions[:] = [lambda: effect("A"), lambda: effect("B")]
    assert_goes_on(failed, 2)


def test_only_stable_values_count_for_steps_that_share_a_name():
    numbers = itertools.count()
    customers = ["a", "b"]

    def handler(ctx):
        for who in customers:
            message = {"who": who, "ids": [next(numbers)]}
            ctx.step(partial(effect, message), name="ask")
        finish(ctx)

    failed = run(handler)
    customers.reverse()
    assert_refused(failed, r"values differ: value\.who\. ")
    customers.reverse()
    assert_goes_on(failed, 2)


@pytest.mark.parametrize("name", [None, "shared"])
def test_a_long_loop_stops_reading_all_of_a_large_value(name, monkeypatch):
    # This leaves time for one reading, however fast the machine is.
    monkeypatch.setattr(reading_budget, "ALLOWANCE_SECONDS", 0)
    monkeypatch.setattr(reading_budget, "SHARE_OF_TIME", 0)
    reads = []

    class Row:
        __dataclass_fields__ = ("id",)

        @property
        def id(self):
            reads.append(1)
            return 0

    def count_reads(steps):
        def handler(ctx):
            for _ in range(steps):
                rows = [Row() for _ in range(1000)]
                ctx.step(partial(len, rows), name=name)

        reads.clear()
        assert run(handler).status == "SUCCEEDED"
        return len(reads)

    assert 0 < count_reads(20) - count_reads(10) < 1000


def test_a_comparison_does_not_wait_for_a_task_that_only_a_step_would_wake():
    async def handler(ctx):
        await ctx.step(lambda: effect("a"))
        if world.is_broken:
            await finish(ctx)
        shipped = concurrent.futures.Future()
        shipping = ctx.step(lambda: shipped.set_result(1), name="ship")
        await asyncio.wrap_future(shipped)
        await shipping

    assert_goes_on(run(handler), 1)


def with_folder(customers, ctx):
    started = time.perf_counter_ns()
    with tempfile.TemporaryDirectory() as folder:
        for who in customers:
            ctx.step(lambda who=who: effect((who, folder, started)))
    finish(ctx)


def test_a_value_that_unchanged_code_makes_anew_is_no_edit_and_hides_none():
    customers = ["a", "b"]
    failed = run(partial(with_folder, customers))
    customers.reverse()
    assert_refused(failed, r"values differ: who\.")
    customers.reverse()
    assert_goes_on(failed, 2)


def test_a_value_that_is_made_anew_is_refused_if_it_tells_steps_apart():
    numbers = itertools.count()

    def handler(ctx):
        for _ in range(2):
            ctx.step(partial(effect, next(numbers)))
        finish(ctx)

    assert_refused(run(handler), r"values differ: value\..*--keep")


def test_a_value_that_is_made_anew_is_named_if_the_code_may_have_changed():
    handler = partial(with_folder, ["a"])
    runner_for(handler, store="runs.db").run({}, "r")
    failed = runner_for(handler, store="runs.db").open({}, "r")
    assert_refused(failed, r"values differ: folder, started\..*--keep")


def test_the_command_retries_unchanged_code_that_holds_a_new_value(job, tmp_path):
    source = """
    @durable
    def handler(event, ctx):
        folder = os.urandom(8).hex()
        ctx.step(lambda: len(folder))
        return ctx.step(lambda: os.stat("fixed").st_size, retry=Retry.never())
    """
    cli("run", job(source), "--name", "r", code=1)
    (tmp_path / "fixed").write_text("abc")
    assert cli("retry", "r").stdout == "3\n"


def test_steps_that_share_a_name_and_differ_only_in_code_are_refused_if_they_are_swapped():
    functions = [lambda: effect("a"), lambda: effect("b")]

    def handler(ctx):
        for fn in functions:
            ctx.step(fn, name="shared")
        finish(ctx)

    failed = run(handler)
    functions.reverse()
    assert_refused(failed, "at: shared, shared")


def test_steps_that_share_a_name_are_refused_if_they_move_as_their_variable_is_renamed():
    def handler(ctx):
        for who in customers:
            if world.is_broken:
                ctx.step(lambda who=who: effect(who), name="charge")
            else:
                ctx.step(lambda customer=who: effect(customer), name="charge")
        finish(ctx)

    customers = ["a", "b"]
    failed = run(handler)
    customers.reverse()
    assert_refused(failed, "values differ: who")


@pytest.mark.parametrize(("after", "status"), [("ab", "SUCCEEDED"), ("ba", "FAILED")])
def test_steps_that_share_a_name_are_compared_in_the_loop_over_a_retried_stream(after, status):
    customers = ["a", "b"]

    def handler(ctx):
        for _ in dp.imap(ctx, lambda number: number and ship(), [0, 1], retry=NEVER):
            for who in customers:
                ctx.step(partial(effect, who), name="charge")

    failed = run(handler)
    customers[:] = after
    world.is_broken = False
    assert failed.retry().status == status
    assert len(world.log) == {"SUCCEEDED": 4, "FAILED": 2}[status]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_value_that_is_made_anew_is_no_edit_in_any_failed_branch(is_async):
    def branch(ctx, item):
        started = time.perf_counter_ns()
        for who in "ab":
            ctx.step(partial(effect, (who, started)), name="charge")
            ctx.create_callback(name="go")
        finish(ctx)

    async def task(ctx):
        started = time.perf_counter_ns()
        for who in "ab":
            await ctx.step(partial(effect, who), name="charge")
            await ctx.create_callback(name="go")
        await finish(ctx)
        return started

    async def with_tasks(ctx):
        for error in await asyncio.gather(task(ctx), task(ctx), task(ctx), return_exceptions=True):
            if isinstance(error, Exception):
                raise error

    def with_branches(ctx):
        options = {"workers": dp.Threads(1), "completion": dp.Completion.all_completed()}
        dp.map(ctx, branch, range(3), **options).results()

    assert_goes_on(run(with_tasks if is_async else with_branches), 6)
