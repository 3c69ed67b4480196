"""Which requests to cancel are refused, and what a retry does to a run that was cancelled."""

import asyncio
import inspect
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import Cancelled, CompensationError, RunnerError
from durable_local import Client, Faults, LocalRunner
from durable_runtime import durable
from support import NEVER

HOUR = 3600


class Order:
    """Notes the effects of steps. Those that are `broken` fail."""

    def __init__(self, *broken):
        self.broken = set(broken)
        self.effects = []

    def effect(self, name):
        if name in self.broken:
            raise OSError(name)
        self.effects.append(name)

    def do(self, ctx, name):
        ctx.step(partial(self.effect, name), name=name, retry=NEVER)

    def undo_with(self, undo, name):
        undo.add(partial(self.effect, name), name=name, retry=NEVER)

    def body(self, ctx, suffix=""):
        with ctx.compensating() as undo:
            self.do(ctx, f"charge{suffix}")
            self.undo_with(undo, f"refund{suffix}")
            self.do(ctx, f"reserve{suffix}")
            self.undo_with(undo, f"release{suffix}")
            ctx.wait(HOUR)
            self.do(ctx, f"ship{suffix}")

    def cancelled(self, body):
        """Return a run that has been cancelled at its first wait, and forget the effects so far."""

        async def async_handler(event, ctx):
            return await body(ctx)

        def handler(event, ctx):
            return body(ctx)

        workflow = async_handler if inspect.iscoroutinefunction(body) else handler
        run = LocalRunner(durable(cancellable=True)(workflow)).open().advance(0)
        run.cancel()
        run.resume()
        self.effects.clear()
        self.broken.clear()
        return run


def test_a_local_runner_refuses_before_any_invocation():
    run = LocalRunner(durable(lambda event, ctx: "done")).open()

    with pytest.raises(RunnerError, match="cannot be cancelled"):
        run.cancel()
    assert run.resume().result == "done"


def test_a_request_that_a_client_could_not_refuse_ends_the_run_before_its_handler(tmp_path):
    calls = []
    handler = durable(lambda event, ctx: calls.append(event))
    handle = Client("orders", store=tmp_path / "db").start(name="o1")
    handle.cancel()
    run = LocalRunner(handler, store=tmp_path / "db").run(name="o1")

    assert handle.status == "FAILED"
    assert handle.error.error_type == "Cancelled"
    with pytest.raises(RunnerError, match="never takes that back"):
        run.retry()
    assert calls == []


@pytest.mark.parametrize("is_cancellable", [True, False])
def test_a_client_knows_from_a_first_invocation_that_has_stored_nothing(tmp_path, is_cancellable):
    handler = durable(cancellable=is_cancellable)(lambda event, ctx: ctx.wait(HOUR))
    handle = Client("orders", store=tmp_path / "db").start(name="o1")
    runner = LocalRunner(handler, store=tmp_path / "db", faults=Faults(fail_before_write=1))
    run = runner.start(name="o1")

    if is_cancellable:
        handle.cancel()
        assert run.resume().error.error_type == "Cancelled"
    else:
        with pytest.raises(RunnerError, match="cannot be cancelled"):
            handle.cancel()


def test_a_client_knows_of_a_successor_from_its_predecessor(tmp_path):
    handle = Client("orders", store=tmp_path / "db").start(name="o1")
    handler = durable(lambda event, ctx: ctx.continue_as_new({}))
    LocalRunner(handler, store=tmp_path / "db").start(name="o1")

    with pytest.raises(RunnerError, match="'o1' cannot be cancelled"):
        handle.cancel()


@pytest.mark.parametrize("options", [{}, {"path": "charge"}, {"failed": True, "repeat": True}])
def test_a_retry_of_a_run_that_has_wound_up_is_refused(options):
    order = Order()
    run = order.cancelled(order.body)
    history = run.history

    with pytest.raises(RunnerError, match=r"never takes that back\. No undo step has failed"):
        run.retry(**options)
    assert run.history == history


PLACES = {
    "handler": lambda order, ctx: order.body(ctx),
    "child": lambda order, ctx: ctx.run_in_child_context(order.body),
    "map": lambda order, ctx: dp.map(ctx, order.body, ["", " 1", " 2"], max_concurrency=2),
    "flat map": lambda order, ctx: dp.map(
        ctx, order.body, ["", " 1", " 2"], max_concurrency=2, flat=True
    ),
}


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_retry_runs_the_failed_undo_step_and_nothing_else(place):
    def body(ctx):
        try:
            with ctx.compensating() as undo:
                order.undo_with(undo, "apologise")
                place(order, ctx)
        except Cancelled:
            order.do(ctx, "notify")
            raise

    order = Order("release")
    run = order.cancelled(body)
    assert "not undone" in run.tree()
    with pytest.raises(RunnerError, match="only run the undo steps that failed"):
        run.retry("notify")

    assert run.retry().error.error_type == "Cancelled"
    assert order.effects == ["release"]
    assert "not undone" not in run.tree()


def test_a_retry_leaves_an_undo_step_whose_failure_was_handled_before_the_cancellation():
    def body(ctx):
        try:
            with ctx.compensating() as undo:
                order.undo_with(undo, "unhold")
                order.do(ctx, "hold")
        except CompensationError:
            order.body(ctx)

    order = Order("hold", "unhold", "refund")

    assert order.cancelled(body).retry().error.error_type == "Cancelled"
    assert order.effects == ["refund"]


@pytest.mark.parametrize("broken", ["refund", "release", "release again", "apologise"])
@pytest.mark.parametrize("has_own_undo", [True, False])
def test_a_retry_runs_the_failed_undo_step_of_an_async_task(broken, has_own_undo):
    async def task(ctx, name):
        async with ctx.compensating() as undo:
            order.undo_with(undo, f"{name} again")
            order.undo_with(undo, name)
            await ctx.wait(HOUR)
            await ctx.step(partial(order.effect, "ship"))

    async def body(ctx):
        async with ctx.compensating() as undo:
            if has_own_undo or broken == "apologise":
                order.undo_with(undo, "apologise")
            await asyncio.gather(task(ctx, "refund"), task(ctx, "release"))

    order = Order(broken)
    run = order.cancelled(body)
    assert "task#1/wait#1  cancelled" in run.tree()
    order.broken.add(broken)
    assert run.retry().error.error_type == "Cancelled"
    order.broken.clear()

    assert run.retry().error.error_type == "Cancelled"
    assert order.effects == [broken]
    assert "not undone" not in run.tree()


@dp.remote
def undoes_in_a_part(folder, ctx, item):
    def release():
        with open(f"{folder}/{item}/released", "a") as file:
            file.write("once")

    with ctx.compensating() as undo:
        undo.add(release, name="release", retry=NEVER)
        ctx.wait(HOUR)


def test_a_retry_runs_the_failed_undo_step_of_a_part(tmp_path):
    def body(ctx):
        branch = partial(undoes_in_a_part, str(tmp_path))
        dp.map(ctx, branch, range(4), workers=dp.Lambdas(2, part_size=1), max_concurrency=2)

    (tmp_path / "0").mkdir()
    run = Order().cancelled(body)
    for item in "123":
        (tmp_path / item).mkdir()

    assert run.retry().error.error_type == "Cancelled"
    released = {path.parent.name: path.read_text() for path in tmp_path.glob("*/released")}
    assert released == {"0": "once", "1": "once"}


def test_a_retry_keeps_what_succeeded_inside_a_failed_undo():
    def refund(ctx):
        order.do(ctx, "look up")
        order.do(ctx, "pay back")

    def body(ctx):
        with ctx.compensating() as undo:
            order.undo_with(undo, "release")
            undo.add_child(refund)
            ctx.wait(HOUR)

    order = Order("pay back")

    assert order.cancelled(body).retry().error.error_type == "Cancelled"
    assert order.effects == ["pay back"]


def test_a_step_that_failed_after_the_cancellation_can_be_retried():
    def body(ctx):
        try:
            order.body(ctx)
        except Cancelled:
            order.do(ctx, "notify")
            raise

    order = Order("notify")
    run = order.cancelled(body)
    with pytest.raises(RunnerError, match="never takes that back"):
        run.retry("charge")

    assert run.retry().error.error_type == "Cancelled"
    assert order.effects == ["notify"]


def test_a_retry_that_stays_after_the_cancellation_of_async_code_is_allowed():
    async def body(ctx):
        await ctx.step(partial(order.effect, "charge"), name="charge")
        try:
            await ctx.wait(HOUR)
        except Cancelled:
            await ctx.step(partial(order.effect, "notify"), name="notify", retry=NEVER)
            raise
        await ctx.step(partial(order.effect, "ship"))

    order = Order("notify")
    run = order.cancelled(body)
    with pytest.raises(RunnerError, match="never takes that back"):
        run.retry("charge")

    assert run.retry().error.error_type == "Cancelled"
    assert order.effects == ["notify"]


def test_a_run_that_was_stopped_before_it_saw_the_request_winds_up_on_a_retry():
    order = Order()
    run = LocalRunner(durable(cancellable=True)(lambda event, ctx: order.body(ctx))).start()
    run.cancel()
    run.stop()

    with pytest.raises(RunnerError, match="never takes that back"):
        run.retry("charge")
    assert run.retry().error.error_type == "Cancelled"
    assert order.effects == ["charge", "reserve", "release", "refund"]
