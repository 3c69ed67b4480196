"""Cancelling a plain handler: where `Cancelled` is raised, and what still happens."""

from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import Cancelled, Retry, RunEndedError, RunnerError, replay_safe
from durable_local import Client, Faults, LocalRunner
from durable_runtime import durable
from support import NEVER
from support.cancellable_shop import HOUR, Shop, assert_cancelled, fail, sleeper


@pytest.fixture(params=[Faults(), Faults(replay_always=True)], ids=["once", "replayed"])
def shop(request):
    return Shop(request.param)


def test_a_run_that_is_cancelled_before_its_first_step_runs_none(shop):
    run = shop.open(lambda ctx: shop.do(ctx, "charge"))
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == []


def test_a_running_step_returns_so_that_its_undo_is_registered(shop):
    def body(ctx):
        with ctx.compensating() as undo:
            result = shop.cancel_during_step(ctx, "charge")
            undo.add(shop.undoing(f"refund {result}"))
            shop.do(ctx, "ship")

    assert_cancelled(shop.open(body).resume())
    assert shop.effects == ["charge", "refund done"]


WAITS = {
    "wait": lambda ctx: ctx.wait(HOUR),
    "wait_until": lambda ctx: ctx.wait_until(replay_safe.now(ctx) + timedelta(hours=1)),
    "callback": lambda ctx: ctx.create_callback().result(),
    "wait_for_callback": lambda ctx: ctx.wait_for_callback(lambda id: None),
    "receive": lambda ctx: ctx.inbox("mail").receive(),
    "receive with a timeout": lambda ctx: ctx.inbox("mail").receive(timeout=HOUR),
    "wait_any": lambda ctx: ctx.wait_any([ctx.create_callback()], timeout=HOUR),
    "invoke": lambda ctx: ctx.invoke("sleeper"),
    "retry delay": lambda ctx: ctx.step(fail, retry=lambda error, attempt: HOUR),
    "condition": lambda ctx: ctx.wait_for_condition(
        lambda state: state, initial=0, poll=lambda state, attempt: HOUR
    ),
    "with_retry": lambda ctx: ctx.with_retry(lambda inner: inner.wait(HOUR)),
    "backoff": lambda ctx: ctx.with_retry(lambda inner: fail(), retry=lambda error, attempt: HOUR),
    "child": lambda ctx: ctx.run_in_child_context(lambda inner: inner.wait(HOUR)),
    "virtual": lambda ctx: ctx.run_in_child_context(lambda inner: inner.wait(HOUR), virtual=True),
    "map": lambda ctx: dp.map(ctx, lambda inner, item: inner.wait(HOUR), range(3)),
    "flat map": lambda ctx: dp.map(ctx, lambda inner, item: inner.wait(HOUR), range(3), flat=True),
    "map_steps": lambda ctx: dp.map_steps(
        ctx, lambda item: fail(), range(3), retry=lambda error, attempt: HOUR
    ),
    "imap": lambda ctx: list(
        dp.imap(ctx, lambda item: fail(), range(3), retry=lambda error, attempt: HOUR)
    ),
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
def test_a_wait_is_interrupted_and_replay_raises_there_after_it_has_ended(shop, wait):
    def body(ctx):
        try:
            with ctx.compensating() as undo:
                undo.add(shop.undoing("refund"))
                wait(ctx)
                shop.do(ctx, "ship")
        except Exception:
            shop.do(ctx, "caught")
        finally:
            shop.do(ctx, "notify")
            ctx.wait(24 * HOUR)
            shop.do(ctx, "close")

    run = shop.start(body, functions={"sleeper": durable(sleeper)})
    run.cancel()
    run.advance(0)
    assert shop.effects == ["refund", "notify"]

    for callback in run.callbacks:
        callback.succeed("late")
    run.send("mail", "late")
    assert_cancelled(run.advance(25 * HOUR))
    assert shop.effects == ["refund", "notify", "close"]


@pytest.mark.parametrize(
    "start",
    [lambda ctx: ctx.create_callback(), lambda ctx: ctx.start_invoke("sleeper")],
    ids=["callback", "invoke"],
)
def test_replay_raises_from_result_and_not_from_the_call_that_began_the_future(shop, start):
    def body(ctx):
        future = start(ctx)
        try:
            future.result()
        except Cancelled:
            ctx.wait(60)
            return "wound up"

    run = shop.start(body, functions={"sleeper": durable(sleeper)})
    run.cancel()

    assert run.advance(120).result == "wound up"


@pytest.mark.parametrize("is_answer_first", [True, False])
def test_the_earlier_of_an_answer_and_a_cancellation_counts(shop, is_answer_first):
    run = shop.start(lambda ctx: ctx.create_callback(name="approval").result())
    acts = [partial(run.callback("approval").succeed, "yes"), run.cancel]
    for act in acts if is_answer_first else reversed(acts):
        act()
    run.resume()

    if is_answer_first:
        assert run.result == "yes"
    else:
        assert_cancelled(run)


def test_a_handler_may_catch_it_and_is_not_cancelled_again(shop):
    def body(ctx):
        try:
            ctx.wait(HOUR)
        except Cancelled:
            ctx.wait(HOUR)
            return dp.map(ctx, lambda inner, item: inner.step(lambda: item), [1, 2]).results()

    run = shop.start(body)
    run.cancel()
    run.advance(0)
    run.cancel()

    assert run.resume().result == [1, 2]


def test_it_is_raised_in_a_child_that_catches_it_and_then_in_the_handler(shop):
    def child(ctx):
        try:
            ctx.wait(HOUR)
        except Cancelled:
            return "partly"

    def body(ctx):
        with ctx.compensating() as undo:
            result = ctx.run_in_child_context(child)
            undo.add(shop.undoing(f"undo {result}"))
            shop.do(ctx, "ship")

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == ["undo partly"]


def test_it_is_never_raised_inside_an_undo(shop):
    def refund(ctx):
        dp.map(ctx, lambda inner, item: inner.wait(HOUR), [1])
        shop.do(ctx, "refund")

    def body(ctx):
        try:
            with ctx.compensating() as undo:
                undo.add(shop.undoing("release"))
                undo.add_child(refund)
                fail()
        except ValueError:
            shop.do(ctx, "try another way")

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == ["refund", "release"]


def test_a_failed_undo_is_the_cause_of_the_cancellation(shop):
    def body(ctx):
        try:
            with ctx.compensating() as undo:
                undo.add(fail, name="refund", retry=NEVER)
                ctx.wait(HOUR)
        except Cancelled as cancelled:
            return type(cancelled.__cause__).__name__

    run = shop.start(body)
    run.cancel()

    assert run.resume().result == "CompensationError"


def test_with_retry_makes_no_further_attempt_whatever_its_block_raises(shop):
    def attempt(ctx):
        shop.do(ctx, "attempt")
        try:
            ctx.wait(HOUR)
        except Cancelled:
            fail()

    run = shop.start(lambda ctx: ctx.with_retry(attempt, retry=Retry(max_attempts=3)))
    run.cancel()

    assert run.resume().error.error_type == "ValueError"
    assert shop.effects == ["attempt"]


@pytest.mark.parametrize("flat", [False, True])
def test_each_branch_that_has_begun_undoes_before_the_handler_and_no_other_starts(shop, flat):
    def branch(ctx, item):
        with ctx.compensating() as undo:
            undo.add_child(
                lambda inner: (inner.wait(60 * item + 1), shop.do(inner, f"undo {item}"))
            )
            ctx.wait(HOUR)

    def body(ctx):
        with ctx.compensating() as undo:
            undo.add(shop.undoing("undo all"))
            dp.map(ctx, branch, range(5), max_concurrency=3, flat=flat)

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == ["undo 0", "undo 1", "undo 2", "undo all"]


def waits_and_undoes(folder, ctx, item):
    with ctx.compensating() as undo:
        undo.add((folder / f"undone {item}").touch)
        ctx.wait(HOUR)


@dp.remote
def waits_in_a_part(folder, ctx, item):
    from pathlib import Path

    waits_and_undoes(Path(folder), ctx, item)


@pytest.mark.parametrize(
    "workers", [dp.Processes(1), dp.Lambdas(2, part_size=2)], ids=["processes", "lambdas"]
)
def test_branches_in_other_processes_and_executions_are_cancelled(shop, tmp_path, workers):
    def body(ctx):
        with ctx.compensating() as undo:
            undo.add(lambda: shop.effects.extend(sorted(path.name for path in tmp_path.iterdir())))
            branch = partial(waits_in_a_part, str(tmp_path))
            dp.map(ctx, branch, range(9), workers=workers, max_concurrency=4)

    run = shop.start(body)
    run.cancel()

    assert_cancelled(run.advance(0))
    assert shop.effects == [f"undone {item}" for item in range(4)]


@pytest.mark.parametrize("batch_size", [1, 2, "auto"])
def test_map_steps_stores_what_is_running_and_starts_nothing_more(shop, batch_size):
    def work(item):
        shop.run.cancel()
        shop.effects.append(item)

    def body(ctx):
        dp.map_steps(
            ctx, work, range(100_000 if batch_size == "auto" else 20_000),
            workers=dp.Threads(1), batch_size=batch_size, rate=200,
        )  # fmt: skip

    assert_cancelled(shop.open(body).resume())
    assert shop.effects == list(range(len(shop.effects)))
    assert 0 < len(shop.effects) < 10_000


def test_a_flow_starts_no_route_for_a_cancelled_node(shop):
    graph = dp.Flow()
    first = graph.node("first", lambda node: node.wait(HOUR))
    fallback = graph.node("fallback", lambda node: shop.do(node, "fallback"), after=first.failed())

    run = shop.start(lambda ctx: dp.flow(ctx, graph, outputs=[fallback]))
    run.cancel()

    assert_cancelled(run.resume())
    assert shop.effects == []


def test_a_recurse_winds_up_before_its_caller(shop):
    @durable(cancellable=True)
    def handler(level, ctx):
        with ctx.compensating() as undo:
            undo.add(shop.undoing(f"undo {level}"))
            if level < 2:
                ctx.recurse(level + 1)
            ctx.wait(HOUR)

    run = LocalRunner(handler, faults=shop.faults).open(0).advance(0)
    run.cancel()

    assert_cancelled(run.advance(0))
    assert shop.effects == ["undo 2", "undo 1", "undo 0"]


def test_a_request_during_the_last_step_lets_the_run_succeed(shop):
    run = shop.open(lambda ctx: shop.cancel_during_step(ctx, "ship")).resume()

    assert run.result == "done"
    with pytest.raises(RunEndedError):
        run.cancel()


def test_a_step_that_a_crash_interrupted_is_finished_and_undone():
    shop = Shop(Faults())

    def charge():
        shop.effects.append("charge")
        if len(shop.effects) == 2:
            shop.run.cancel()
            raise SystemExit

    def body(ctx):
        with ctx.compensating() as undo:
            shop.do(ctx, "reserve")
            ctx.step(charge)
            undo.add(shop.undoing("refund"))
            shop.do(ctx, "ship")

    assert_cancelled(shop.open(body).resume())
    assert shop.effects == ["reserve", "charge", "charge", "refund"]


def test_a_run_that_is_not_cancellable_is_refused_with_a_hint():
    run = LocalRunner(durable(sleeper)).start()

    with pytest.raises(RunnerError, match=r"cancellable=True.*stop it"):
        run.cancel()
    assert run.resume().status == "SUCCEEDED"


def test_the_reserved_callback_is_not_among_the_runs_own(shop):
    run = shop.start(lambda ctx: ctx.wait_until(datetime.now(UTC) + timedelta(days=1)))

    assert run.callbacks == []
    assert [operation.type for operation in run.operations] == ["WAIT"]


def cancels_its_own_run(store, folder, ctx, item):
    with ctx.compensating() as undo:
        ctx.step(lambda: Client("orders", store).get("order").cancel())
        undo.add((folder / "refunded").touch)
        ctx.step((folder / "shipped").touch)


def test_a_new_branch_in_a_worker_process_hears_of_a_request_during_its_step(tmp_path):
    store = tmp_path / "runs.db"

    @durable(cancellable=True)
    def orders(event, ctx):
        dp.map(ctx, partial(cancels_its_own_run, store, tmp_path), [1], workers=dp.Processes(1))

    Client("orders", store).start({}, "order")

    assert_cancelled(LocalRunner(orders, store=store).run({}, "order"))
    assert (tmp_path / "refunded").exists()
    assert not (tmp_path / "shipped").exists()


def test_a_block_is_undone_and_not_left_to_a_successor(shop):
    def body(ctx):
        with ctx.compensating() as undo:
            shop.cancel_during_step(ctx, "charge")
            undo.add(shop.undoing("refund"))
            ctx.continue_as_new({})

    assert_cancelled(shop.open(body).resume())
    assert shop.effects == ["charge", "refund"]


def test_a_retry_that_would_lift_the_cancellation_gives_no_advice_that_fails(shop):
    def body(ctx):
        with ctx.compensating() as undo:
            shop.do(ctx, "reserve")
            undo.add(shop.undoing("release"))
            try:
                ctx.wait(HOUR)
            finally:
                ctx.step(fail, retry=NEVER)

    run = shop.start(body)
    run.cancel()
    run.resume()

    with pytest.raises(RunnerError, match="never takes that back"):
        run.retry()
