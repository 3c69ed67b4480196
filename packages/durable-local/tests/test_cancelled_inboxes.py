"""What a cancelled context has not received goes to the next inbox, and nested ones are refused."""

import asyncio
from contextlib import suppress

import pytest

import durable_parallel as dp
from durable_local import Faults, LocalRunner
from durable_runtime import durable
from support import NEVER, error_of, run, runner_for, throw
from support.command_line import cli


def ask(ctx, name):
    return ctx.wait_for_callback(lambda: None, name=name)


def turn(ctx, *_):
    return ctx.inbox("chat").receive()


def take_one_and_stall(ctx, *_):
    turn(ctx)
    ask(ctx, "never")


async def take_one_and_stall_async(ctx, *_):
    await (await ctx.inbox("chat")).receive()
    await ask(ctx, "never")


async def clean_up_slowly(ctx):
    try:
        await take_one_and_stall_async(ctx)
    finally:
        await ctx.wait(5)


async def in_a_group(ctx):
    async with asyncio.TaskGroup() as group:
        group.create_task(ctx.run_in_child_context(take_one_and_stall_async))


def in_a_child(ctx):
    return ctx.run_in_child_context(take_one_and_stall)


LOSERS = {
    "plain child": in_a_child,
    "grandchild": lambda ctx: ctx.run_in_child_context(in_a_child),
    "virtual child": lambda ctx: ctx.run_in_child_context(in_a_child, virtual=True),
    "async child": lambda ctx: ctx.run_in_child_context(take_one_and_stall_async),
    "slow cleanup": lambda ctx: ctx.run_in_child_context(clean_up_slowly),
    "with_retry": lambda ctx: ctx.with_retry(take_one_and_stall_async),
    "task group": lambda ctx: asyncio.create_task(in_a_group(ctx)),
    "async batch": lambda ctx: dp.parallel(ctx, [take_one_and_stall_async]),
    "threads": lambda ctx: dp.map(ctx, take_one_and_stall, [0], workers=dp.Threads()),
}


def take_three(ctx, *_):
    return [turn(ctx) for _ in range(3)]


async def here(ctx):
    inbox = await ctx.inbox("chat")
    return [await inbox.receive() for _ in range(3)]


async def in_a_branch(ctx):
    return (await dp.map(ctx, take_three, [0], workers=dp.Threads())).results()[0]


async def in_a_worker(ctx):
    return (await dp.map(ctx, take_three, [0], workers=dp.Processes(1))).results()[0]


def cancel_and_go_on(start_loser, go_on):
    async def body(ctx):
        loser = start_loser(ctx)
        await ask(ctx, "stop")
        loser.cancel()
        return await go_on(ctx)

    return body


def converse(waiting, is_prompt=True):
    """The loser receives "a", and is cancelled while it holds "b"."""
    waiting.send("chat", "a")
    waiting.send("chat", "b")
    waiting.resume().callback("stop").succeed()
    for text in "cd":
        if is_prompt:
            waiting.resume()
        waiting.send("chat", text)
    return waiting.resume()


@pytest.mark.parametrize("is_prompt", [True, False], ids=["prompt", "late"])
@pytest.mark.parametrize("go_on", [here, in_a_branch])
@pytest.mark.parametrize("loser", LOSERS)
def test_the_next_inbox_gets_what_a_cancelled_context_left(loser, go_on, is_prompt, caplog):
    ended = converse(run(cancel_and_go_on(LOSERS[loser], go_on)), is_prompt)
    assert ended.result == list("bcd")
    assert "never received" not in caplog.text


def test_messages_pass_from_a_cancelled_worker_to_another():
    def start_loser(ctx):
        return dp.map(ctx, take_one_and_stall, [0], workers=dp.Processes(1))

    assert converse(run(cancel_and_go_on(start_loser, in_a_worker))).result == list("bcd")


FAULTS = [Faults(replay_always=True)]
FAULTS += [Faults(fail_before_write=call) for call in range(8, 20)]
FAULTS += [Faults(fail_after_write=call) for call in range(8, 20)]


@pytest.mark.parametrize("faults", FAULTS)
def test_a_cancelled_inbox_is_passed_on_wherever_an_invocation_dies(faults):
    assert converse(run(cancel_and_go_on(in_a_child, here), faults=faults)).result == list("bcd")


@pytest.mark.parametrize("loser", ["plain child", "async batch"])
def test_an_inbox_that_timed_out_takes_no_later_message(loser):
    async def body(ctx):
        with suppress(TimeoutError):
            await asyncio.wait_for(LOSERS[loser](ctx), 60)
        return await here(ctx)

    waiting = run(body).advance(100)
    for text in "abc":
        waiting.send("chat", text)
        waiting.resume()
    assert waiting.result == list("abc")


@pytest.mark.parametrize("loser", ["plain child", "slow cleanup"])
def test_a_recurse_takes_along_what_a_cancelled_context_left(loser):
    @durable
    async def handler(event, ctx):
        if event:
            return await here(ctx)
        return await cancel_and_go_on(LOSERS[loser], lambda ctx: ctx.recurse(1))(ctx)

    assert converse(LocalRunner(handler).run(0)).result == list("bcd")


@pytest.mark.parametrize("path", [None, "loser"])
@pytest.mark.parametrize("loser", [take_one_and_stall, take_one_and_stall_async])
def test_a_retry_keeps_what_a_cancelled_context_passed_on(loser, path, tally):
    async def fail_once(ctx):
        received = await here(ctx)
        await ctx.step(lambda: tally() > 1 or throw(ValueError()), retry=NEVER, name="last")
        return received

    body = cancel_and_go_on(lambda ctx: ctx.run_in_child_context(loser, name="loser"), fail_once)
    failed = converse(run(body))
    assert failed.status == "FAILED"
    assert failed.retry(path).result == list("bcd")


def test_what_a_cancelled_context_holds_at_the_end_is_reported(caplog):
    waiting = converse(run(cancel_and_go_on(in_a_child, lambda ctx: ask(ctx, "end"))))
    waiting.callback("end").succeed()
    assert waiting.resume().status == "SUCCEEDED"
    assert "3 messages to the inbox 'chat' were never received" in caplog.text


@pytest.mark.parametrize("where", ["child", "thread", "process"])
@pytest.mark.parametrize("early", ["", "abc"])
def test_an_inbox_inside_another_of_its_name_is_refused(where, early):
    def body(ctx):
        ctx.inbox("chat")
        if where == "child":
            return ctx.run_in_child_context(turn)
        workers = dp.Threads() if where == "thread" else dp.Processes(1)
        return dp.map(ctx, turn, [0], workers=workers).results()

    waiting = runner_for(body).open()
    for text in early:
        waiting.send("chat", text)
    error = waiting.resume().error
    assert error.error_type == "UsageError"
    assert "while it is open in the handler" in error.message


def test_an_inbox_around_another_of_its_name_is_refused():
    async def body(ctx):
        child = ctx.run_in_child_context(turn, name="inner")
        await ctx.wait(5)
        await asyncio.gather(ctx.inbox("chat"), child)

    assert "opened in the handler while it is open in inner" in error_of(body).message


def test_a_retry_from_a_child_opens_its_inbox_before_the_handlers_again(tally):
    def body(ctx):
        received = [ctx.run_in_child_context(turn, name="first"), turn(ctx)]
        ctx.step(lambda: tally() > 1 or throw(ValueError()), retry=NEVER)
        return received

    waiting = run(body)
    for text in "ab":
        waiting.send("chat", text)
        waiting.resume()
    assert waiting.retry("first").result == ["a", "b"]


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize("child", ["plain", "asynchronous"])
def test_show_does_not_suggest_answering_a_cancelled_childs_callback(child, job):
    file = job(f"""
    def plain(ctx):
        return ctx.wait_for_callback(lambda: None, name="lost")

    async def asynchronous(ctx):
        return await plain(ctx)

    @durable
    async def handler(event, ctx):
        child = ctx.run_in_child_context({child})
        await ctx.wait_for_callback(lambda: None, name="stop")
        child.cancel()
        await ctx.wait_for_callback(lambda: None, name="wanted")
    """)
    assert "lost" in cli("run", f"{file}:handler", "--name", "p", code=3).stderr
    cli("callback", "succeed", "p", "stop")
    cli("resume", "p", code=3)
    hints = cli("show", "p").stderr
    assert "succeed p wanted" in hints
    assert "succeed p lost" not in hints
