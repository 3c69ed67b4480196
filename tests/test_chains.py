"""`continue_as_new` and `spawn` under the local runner, in memory and in a store."""

import os
from datetime import timedelta
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import (
    Cancelled,
    LimitError,
    RunEndedError,
    RunExistsError,
    RunnerError,
    RunNotFoundError,
    StepError,
    replay_safe,
)
from durable_local import Faults, LocalRunner
from durable_runtime import durable
from support import NEVER, throw

HOUR = 3600
DAY = 24 * HOUR


@pytest.fixture(params=["memory", "store"])
def runner(request, tmp_path):
    """Makes a `LocalRunner`."""
    if request.param == "memory":
        return LocalRunner
    paths = (tmp_path / f"{number}.db" for number in range(1000))
    return lambda *arguments, **options: LocalRunner(*arguments, store=next(paths), **options)


@durable(cancellable=True)
def monthly(month, ctx):
    ctx.set_state({"month": month})
    ctx.wait(30 * DAY)
    if month < 3:
        ctx.continue_as_new(month + 1)
    return f"{month} months"


def test_a_run_follows_its_chain_under_the_first_name(runner):
    local = runner(monthly)
    run = local.open(1, name="plan").advance(45 * DAY)
    assert run.status == "RUNNING"
    assert run.result is None
    assert run.state == {"month": 2}

    assert run.resume().result == "3 months"
    assert local.run(1, name="plan").result == "3 months"
    assert local.get("plan--2").result == "3 months"
    with pytest.raises(RunnerError, match="different input"):
        local.run(3, name="plan")


def test_an_earlier_execution_can_be_looked_at_and_keeps_its_name(runner):
    local = runner(monthly)
    local.run(1, name="plan")

    assert local.get("plan--0").state == {"month": 1}
    assert local.get("plan--1").result is None
    assert "continued as: plan--2" in local.get("plan--1").tree()
    with pytest.raises(RunNotFoundError):
        local.get("plan--3")
    with pytest.raises(RunExistsError):
        local.run(1, name="plan--1")


def test_a_successor_has_the_state_before_its_first_invocation(runner):
    @durable
    def handler(event, ctx):
        ctx.set_state("carried")
        ctx.continue_as_new({})

    run = runner(handler).start()

    assert run.invocations == 0
    assert run.state == "carried"


def test_each_execution_has_the_timeout_afresh_on_one_clock(runner):
    @durable
    def handler(times, ctx):
        times = [*times, replay_safe.timestamp(ctx)]
        ctx.wait(DAY if len(times) < 4 else 3 * DAY)
        ctx.set_state(times)
        ctx.continue_as_new(times)

    run = runner(handler, execution_timeout=timedelta(days=2)).run([])

    assert run.status == "TIMED_OUT"
    assert [round((moment - run.state[0]) / DAY) for moment in run.state] == [0, 1, 2]


def test_an_endless_chain_is_stopped_with_a_clear_error(runner):
    handler = durable(lambda event, ctx: ctx.continue_as_new({}))

    with pytest.raises(RunnerError, match="may never end: it has continued as new 5 times"):
        runner(handler, max_invocations=5).run()


def test_a_chain_can_move_to_another_function(runner):
    first = durable(lambda event, ctx: ctx.continue_as_new(1, function="second:live"))
    second = durable(lambda n, ctx: ctx.continue_as_new(n + 1) if n < 3 else n)

    assert runner(first, functions={"second": second}).run().result == 3


def test_stand_ins_reach_successors_and_spawned_runs(runner):
    seen = []

    @durable
    def handler(number, ctx):
        seen.append(ctx.step(lambda: "real", name=f"step {number}"))
        if number == 0:
            ctx.spawn("handler", 2)
            ctx.continue_as_new(1)

    steps = {f"step {number}": lambda: "stand-in" for number in range(3)}
    assert runner(handler, steps=steps).run(0).status == "SUCCEEDED"
    assert seen == ["stand-in"] * 3
    with pytest.raises(RunnerError, match="no step matched 'typo'"):
        runner(handler, steps={"typo": int}).run(0)


def test_a_callback_of_an_earlier_execution_cannot_answer_its_successor(runner):
    @durable
    def renewing(event, ctx):
        ctx.create_callback(name="approval")
        ctx.wait(HOUR)
        ctx.continue_as_new({})

    run = runner(renewing).start()
    old = run.callback("approval")
    run.advance(HOUR + 1)

    with pytest.raises(RunEndedError):
        old.succeed("late")
    assert [callback.name for callback in run.callbacks] == ["approval"]


def act_before_call(run, number, act):
    """Call `act` between two of the run's calls to the service, as another process might."""
    invoker = run.__durable__.invoker
    service = run.__durable__.service
    transact = service.transact
    pending = [act]

    def transact_after_act(change):
        if pending and invoker.calls >= number:
            pending.pop()()
        return transact(change)

    service.transact = transact_after_act
    return pending


@durable(cancellable=True)
def reads_one_each(received, ctx):
    text = ctx.inbox("mail").receive()
    if text == "end":
        return received
    ctx.continue_as_new([*received, text])


@pytest.mark.parametrize("fault", [None, "fail_before_write", "fail_after_write"])
def test_messages_reach_successors_once_and_in_order_whenever_they_are_sent(runner, fault):
    for number in range(1, 16):
        faults = Faults(**{fault: number + 1}) if fault else None
        run = runner(reads_one_each, faults=faults).open([])
        run.send("mail", "a", id="a")
        run.send("mail", "b", id="b")

        def send_more(run=run):
            for text in ("a", "b", "c"):
                run.send("mail", text, id=text)

        pending = act_before_call(run, number, send_more)
        run.resume()
        assert not pending or number > 10
        send_more()
        run.resume().send("mail", "a", id="a")
        run.send("mail", "end")
        assert run.resume().result == ["a", "b", "c"], number


def test_a_message_is_kept_while_long_unread_ones_are_copied_in_several_calls():
    @durable
    def handler(is_successor, ctx):
        inbox = ctx.inbox("mail")
        if not is_successor:
            ctx.continue_as_new(True)
        return "".join(inbox.receive()[0] for _ in range(5))

    for number in range(12):
        run = LocalRunner(handler).open(False)
        for letter in "abcd":
            run.send("mail", letter * 240_000)
        act_before_call(run, number, partial(run.send, "mail", "e"))

        assert run.resume().resume().result == "abcde", number


def test_a_message_waits_through_executions_that_open_no_inbox(runner, caplog):
    @durable
    def handler(number, ctx):
        if number < 3:
            ctx.continue_as_new(number + 1)
        return ctx.inbox("mail").receive()

    run = runner(handler).open(0)
    run.send("mail", "patient")

    assert run.resume().result == "patient"
    assert "never received" not in caplog.text


@durable(cancellable=True)
def renews_twice(number, ctx):
    if number < 2:
        ctx.continue_as_new(number + 1)
    ctx.create_callback().result()


@pytest.mark.parametrize("act", ["cancel", "stop"])
def test_a_cancellation_or_a_stop_at_any_moment_reaches_the_run(runner, act):
    for number in range(runner(renews_twice).run(0).checkpoint_calls + 1):
        run = runner(renews_twice).open(0)
        pending = act_before_call(run, number, getattr(run, act))
        run.resume().resume()

        assert not pending
        expected = "Cancelled" if act == "cancel" else "Execution.Stopped"
        assert run.error.error_type == expected, number


def test_a_run_that_is_stopped_during_a_handover_can_be_retried(runner):
    for number in range(runner(renews_twice).run(0).checkpoint_calls + 1):
        run = runner(renews_twice).open(0, name="plan")
        act_before_call(run, number, run.stop)
        run.resume().retry().callbacks[0].succeed("yes")

        assert run.resume().status == "SUCCEEDED"
        assert "/plan--2/" in run.arn


def test_a_cancellation_that_was_caught_does_not_reach_the_successor(runner):
    @durable(cancellable=True)
    def handler(was_cancelled, ctx):
        try:
            ctx.wait(HOUR)
        except Cancelled:
            ctx.continue_as_new(True)
        return was_cancelled

    run = runner(handler).start(False)
    run.cancel()

    assert run.resume().result is True


@pytest.mark.parametrize("fault", ["fail_before_write", "fail_after_write"])
def test_a_fault_at_any_call_starts_one_successor_and_one_spawned_run(runner, fault):
    def run_with(faults):
        names = set()

        @durable(cancellable=True)
        def child(event, ctx):
            names.add(ctx.execution_arn)

        @durable(cancellable=True)
        def handler(received, ctx):
            names.add(ctx.execution_arn)
            ctx.set_state(len(received))
            received = [*received, ctx.inbox("mail").receive()]
            ctx.spawn("child")
            if len(received) < 2:
                ctx.continue_as_new(received)
            return received

        run = runner(handler, functions={"child": child}, faults=faults).open([])
        run.send("mail", "a")
        run.send("mail", "b")
        assert run.resume().result == ["a", "b"]
        assert len(names) == 4
        return run

    for number in range(1, run_with(Faults()).checkpoint_calls + 1):
        run_with(Faults(**{fault: number}))
    run_with(Faults(replay_always=True, page_size=1))


def test_a_retry_after_a_failed_handover_loses_no_message(runner):
    function = "misspelt"

    @durable
    def handler(received, ctx):
        received = [*received, ctx.inbox("mail").receive()]
        if len(received) < 3:
            ctx.continue_as_new(received, function=function)
        return received

    run = runner(handler).open([])
    for text in "abc":
        run.send("mail", text)
    assert "Function not found: misspelt" in str(run.resume().error)

    function = None
    assert run.retry().result == ["a", "b", "c"]


def test_a_retry_after_too_much_was_to_be_carried_loses_no_message(runner):
    to_read = 1

    @durable
    def handler(count, ctx):
        inbox = ctx.inbox("mail")
        for _ in range(1 if count else to_read):
            count += len(inbox.receive()) // 200_000
        if count < 8:
            ctx.continue_as_new(count)
        return count

    run = runner(handler).open(0)
    for letter in "abcdefgh":
        run.send("mail", letter * 200_000)
    assert run.resume().error.error_type == "LimitError"

    to_read = 5
    assert run.retry().result == 8


def test_a_successor_whose_name_is_taken_is_refused(runner):
    local = runner(monthly)
    local.run(3, name="plan--1")

    assert local.run(1, name="plan").error.error_type == "RunExistsError"


def test_a_run_keeps_a_name_that_a_first_execution_would_go_by(runner):
    local = runner(monthly)
    local.run(7, name="plan--0")
    local.run(1, name="plan")

    assert local.get("plan--0").result == "7 months"
    assert local.run(7, name="plan--0").result == "7 months"


def test_a_retry_is_of_the_last_execution(runner):
    effects = []
    is_broken = True

    @durable
    def handler(number, ctx):
        ctx.step(partial(effects.append, number), name="bill")
        if number == 1 and is_broken:
            raise ValueError("a bug")
        if number < 2:
            ctx.continue_as_new(number + 1)

    run = runner(handler).run(0)
    assert run.error.error_type == "ValueError"

    is_broken = False
    assert run.retry().status == "SUCCEEDED"
    assert effects == [0, 1, 2]


def test_the_successor_of_an_invoked_function_is_a_run_of_its_own(runner):
    effects = []

    @durable
    def callee(number, ctx):
        ctx.step(partial(effects.append, number))
        if number < 2:
            ctx.continue_as_new(number + 1)

    local = runner(
        durable(lambda event, ctx: ctx.invoke("callee", 0)), functions={"callee": callee}
    )

    assert "continue" in str(local.run().error)
    assert "continue" in str(local.run().error)
    assert effects == [0, 1, 2, 0, 1, 2]


def test_spawned_runs_share_the_clock_and_outlive_their_parent(runner):
    events = []

    @durable
    def child(days, ctx):
        ctx.wait(days * DAY)
        ctx.step(partial(events.append, days))
        if days == 3:
            ctx.spawn("child", 4, run_name="grandchild")
        return replay_safe.timestamp(ctx)

    @durable
    def parent(event, ctx):
        began = replay_safe.timestamp(ctx)
        ctx.spawn("child", 3)
        ctx.spawn("child", 1)
        ctx.wait(2 * DAY)
        ctx.step(partial(events.append, "parent"))
        return began

    local = runner(parent, functions={"child": child})
    run = local.start().advance(2.5 * DAY)
    assert run.status == "SUCCEEDED"
    assert events == [1, "parent"]

    run.advance(DAY)
    assert events == [1, "parent", 3]
    run.resume()
    assert round((local.get("grandchild").result - run.result) / HOUR) == 7 * 24


def test_a_spawned_run_is_found_by_its_name_and_fails_by_itself(runner):
    child = durable(lambda event, ctx: throw(ValueError(ctx.create_callback(name="why").result())))
    local = runner(durable(lambda event, ctx: ctx.spawn("child")), functions={"child": child})
    run = local.run()
    spawned = local.get(run.result)
    spawned.callback("why").succeed("no stock")

    assert run.resume().status == "SUCCEEDED"
    assert spawned.error.message == "no stock"
    assert f"started {run.result}" in run.tree()


@pytest.mark.parametrize(
    ("function", "payload", "error_type", "message"),
    [
        ("nowhere", 1, "ServiceError", "Function not found: nowhere"),
        ("plain", 1, "ServiceError", "plain is not durable"),
        ("child", 2, "RunExistsError", "different input"),
        ("other", 1, "RunExistsError", "is one of 'child'"),
    ],
)
def test_a_spawn_that_is_refused_fails_at_once(runner, function, payload, error_type, message):
    @durable
    def handler(event, ctx):
        ctx.spawn("child", 1, run_name="taken")
        ctx.spawn("child", 1, run_name="taken")
        try:
            ctx.spawn(function, payload, run_name="taken")
        except StepError as error:
            return [error.error_type, error.message]

    echo = durable(lambda event, ctx: event)
    functions = {"child": echo, "other": echo, "plain": lambda event, context: event}
    run = runner(handler, functions=functions).run()

    assert run.invocations == 1
    assert run.result[0] == error_type
    assert message in run.result[1]


def test_runs_that_spawn_each_other_without_end_are_stopped(runner):
    @durable
    def handler(event, ctx):
        ctx.spawn("handler")

    with pytest.raises(RunnerError, match="5 runs have each spawned the next"):
        runner(handler, max_invocations=5).run()


def spawns_child(ctx, item):
    return ctx.spawn("child", item)


def test_a_branch_in_a_worker_process_can_spawn(runner):
    @durable
    def handler(event, ctx):
        return dp.map(ctx, spawns_child, [1, 2], workers=dp.Processes(1)).results()

    local = runner(handler, functions={"child": durable(lambda n, ctx: 10 * n)})

    assert [local.get(name).result for name in local.run().result] == [10, 20]


def test_an_async_handler_spawns_and_continues(runner):
    @durable
    async def handler(names, ctx):
        names = [*names, await ctx.spawn("child", len(names))]
        if len(names) < 2:
            await ctx.continue_as_new(names)
        return names

    local = runner(handler, functions={"child": durable(lambda n, ctx: n)})

    assert [local.get(name).result for name in local.run([]).result] == [0, 1]


def test_a_retry_notices_an_edited_spawn_and_starts_no_second_run(runner):
    started = []

    def code(payload, is_broken):
        def workflow(ctx):
            ctx.spawn("child", payload)
            ctx.step(lambda: throw(OSError()) if is_broken else None, name="last", retry=NEVER)

        return workflow

    today = code("old", is_broken=True)
    child = durable(lambda event, ctx: ctx.step(partial(started.append, event)))
    run = runner(durable(lambda event, ctx: today(ctx)), functions={"child": child}).run()

    today = code("new", is_broken=False)
    with pytest.raises(RunnerError, match="spawn#1"):
        run.retry()
    today = code("old", is_broken=False)
    assert run.retry().status == "SUCCEEDED"
    assert started == ["old"]


def test_a_file_name_that_is_not_unicode_carries_over():
    name = os.fsdecode(b"\xff")

    @durable
    def handler(event, ctx):
        if event:
            return event["file"] == name
        ctx.set_state(name)
        ctx.continue_as_new({"file": name})

    run = LocalRunner(handler).run()

    assert run.result is True
    assert run.state == name


def test_a_payload_that_is_too_large_is_refused_by_the_call_itself():
    @durable
    def handler(event, ctx):
        if event:
            return event
        try:
            ctx.continue_as_new("x" * 2**21)
        except LimitError:
            ctx.continue_as_new("small")

    assert LocalRunner(handler).run().result == "small"


@pytest.mark.parametrize("is_swallowed", [False, True])
def test_a_finally_block_runs_its_operations_before_the_handover(is_swallowed):
    received = []

    @durable
    def handler(event, ctx):
        inbox = ctx.inbox("mail")
        if event:
            return inbox.receive()
        try:
            ctx.continue_as_new({"is_successor": True})
        except BaseException:
            if not is_swallowed:
                raise
        finally:
            ctx.wait(60)
            ctx.step(partial(received.append, inbox.receive()))

    run = LocalRunner(handler).open()
    run.send("mail", "first")
    run.send("mail", "second")

    assert run.resume().result == "second"
    assert received == ["first"]


@pytest.mark.parametrize(
    "start",
    [lambda ctx, data: ctx.continue_as_new(data), lambda ctx, data: ctx.spawn("other", data)],
    ids=["continue_as_new", "spawn"],
)
def test_bytes_are_refused_since_the_other_run_would_get_text(start):
    run = LocalRunner(durable(lambda event, ctx: start(ctx, {"cursor": [b"ab"]}))).run()

    assert run.error.error_type == "SerializationError"
    assert "cannot hold bytes" in run.error.message


def test_a_spawned_run_cannot_take_the_name_of_a_successor():
    run = LocalRunner(durable(lambda event, ctx: ctx.spawn("other", run_name="plan--1"))).run()

    assert "successors of the run 'plan'" in run.error.message
