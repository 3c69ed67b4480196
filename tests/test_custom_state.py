"""`ctx.set_state`, and `run.state`."""

import asyncio
import json
from decimal import Decimal

import pytest

import durable_aws
import durable_parallel as dp
from durable_core.limits import STATE_BYTES
from durable_local import CloudRunner, LocalRunner
from durable_runtime import durable
from support import NEVER, ONE, PATIENCE, error_of, run, runner_for, throw
from support.emulator import MAIN, emulating
from support.http_servers import serving
from support.processes import python, write


def stored_states(finished):
    return [
        json.loads(event["StepSucceededDetails"]["Result"]["Payload"])
        for event in finished.history
        if event["EventType"] == "StepSucceeded" and event["SubType"] == "State"
    ]


def test_a_run_that_sets_no_state_has_none():
    finished = run(lambda ctx: ctx.step(lambda: 1))
    assert finished.state is None
    assert "state:" not in finished.tree()


@pytest.mark.parametrize("value", [None, 0, False, "", [], {"$t": "é\ud800"}])
def test_the_latest_value_is_the_state(value):
    def body(ctx):
        ctx.set_state("first")
        ctx.set_state(value)

    assert run(body).state == value


def test_the_state_is_plain_json():
    assert run(lambda ctx: ctx.set_state((Decimal("1.10"), {1: 2}))).state == ["1.10", {"1": 2}]


def test_the_state_is_stored_before_the_handler_goes_on():
    seen = []

    def body(ctx):
        ctx.create_callback(name="go").result()
        ctx.set_state("working")
        seen.append(waiting.state)

    waiting = run(body)
    waiting.callback("go").succeed()
    waiting.resume()
    assert seen == ["working"]


def test_replay_stores_no_value_again_even_after_its_context_was_pruned():
    def body(ctx):
        ctx.set_state("outer")
        ctx.run_in_child_context(lambda child: child.set_state("inner"))
        ctx.wait(5)
        ctx.wait(5)

    finished = run(body)
    assert finished.invocations == 3
    assert finished.state == "inner"
    assert stored_states(finished) == ["outer", "inner"]


def report_item(ctx, item):
    ctx.set_state({"item": item})


@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.parametrize("workers", [dp.Threads(1), ONE], ids=["threads", "processes"])
def test_a_branch_sets_the_state(workers, flat):
    def body(ctx):
        dp.map(ctx, report_item, [1, 2], workers=workers, flat=flat).results()
        ctx.wait(5)

    finished = run(body)
    assert finished.state == {"item": 2}
    assert stored_states(finished) == [{"item": 1}, {"item": 2}]


def test_async_tasks_set_the_state():
    async def task(ctx, seconds):
        await ctx.wait(seconds)
        await ctx.set_state(seconds)

    async def body(ctx):
        await asyncio.gather(task(ctx, 20), task(ctx, 10))
        await ctx.wait(5)

    finished = run(body)
    assert finished.state == 20
    assert stored_states(finished) == [10, 20]


def test_async_code_stores_the_value_as_it_was_at_the_call():
    async def body(ctx):
        progress = {"done": 1}
        storing = ctx.set_state(progress)
        progress["done"] = 2
        await storing

    assert run(body).state == {"done": 1}


def test_an_async_call_that_is_never_awaited_is_refused():
    async def body(ctx):
        ctx.set_state(1)

    assert "The set_state in the handler was never awaited" in error_of(body).message


def test_a_step_may_not_set_the_state():
    error = error_of(lambda ctx: ctx.step(lambda: ctx.set_state(1), retry=NEVER))
    assert "inside a step" in error.message


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (object(), "cannot be written as JSON"),
        (float("nan"), "JSON cannot hold"),
        ("x" * (STATE_BYTES - 1), "the limit is 64 KiB"),
    ],
    ids=["object", "nan", "large"],
)
def test_a_value_that_cannot_be_stored_fails_the_run_and_leaves_the_state(value, reason):
    largest = "x" * (STATE_BYTES - 2)

    def body(ctx):
        ctx.set_state(largest)
        ctx.set_state(value)

    finished = run(body)
    assert finished.error.error_type == "SerializationError"
    assert reason in finished.error.message
    assert finished.state == largest


def test_a_retry_drops_the_state_that_followed_the_failure():
    problems = [ValueError("declined")]

    def body(ctx):
        ctx.set_state("charging")
        try:
            ctx.step(lambda: problems and throw(problems.pop()), name="charge", retry=NEVER)
        except Exception:
            ctx.set_state("declined")
            raise
        ctx.create_callback(name="go").result()
        ctx.set_state("paid")

    order = runner_for(body).run()
    assert order.state == "declined"
    order.retry()
    assert order.state == "charging"
    order.callback("go").succeed()
    assert order.resume().state == "paid"


def test_a_retry_from_an_early_call_ends_with_the_last_value():
    def body(ctx):
        ctx.set_state("first")
        ctx.set_state("last")

    assert run(body).retry("set_state#1").state == "last"


def test_an_invoked_function_has_a_state_of_its_own():
    @durable
    def caller(event, ctx):
        ctx.set_state("caller")
        ctx.invoke("callee")

    callee = durable(lambda event, ctx: ctx.set_state("callee"))
    finished = LocalRunner(caller, functions={"callee": callee}).run()
    assert finished.status == "SUCCEEDED"
    assert finished.state == "caller"


@pytest.mark.slow
def test_on_aws_the_state_of_a_finished_child_is_read(monkeypatch):
    @durable
    def handler(event, ctx):
        ctx.set_state("outer")
        ctx.run_in_child_context(lambda child: child.set_state({"in": "child"}))
        ctx.step(lambda: "not a state")

    with emulating({MAIN: handler}, monkeypatch) as emulator, serving(emulator.front) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        function = f"{MAIN}:$LATEST"
        finished = durable_aws.Client(function).start(name="a").wait(PATIENCE)
        assert finished.state == {"in": "child"}
        assert CloudRunner(function).run(name="b").state == {"in": "child"}


@pytest.mark.slow
def test_show_prints_the_state_as_text(tmp_path):
    state = "[red]\x1b[2J\x9b\u202e"
    source = f"""
        from durable_runtime import durable

        @durable
        def handler(event, ctx):
            ctx.set_state({state!a})
    """
    write(tmp_path / "job.py", source)

    def command(*arguments):
        finished = python("-m", "durable_local", *arguments, cwd=tmp_path)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    command("run", "job.py", "--name", "a")
    shown = command("show", "a")
    assert 'state: "[red]' in shown
    assert not set(shown) & set("\x1b\x9b\u202e")
    assert json.loads(command("show", "a", "--json"))["custom_state"] == state
