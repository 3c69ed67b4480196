"""Inboxes under the local service: each message once, in order, whatever else happens."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import durable_parallel as dp
from durable_core import CallbackError, CallbackTimeoutError, Json
from durable_core.limits import MESSAGE_BYTES
from durable_local import Faults, LocalRunner, RunnerError
from durable_runtime import durable
from support import NEVER, error_of, run, runner_for, throw
from support.command_line import cli, suggested

ALWAYS = Faults(replay_always=True)


def until_end(ctx, *_):
    return list(iter(ctx.inbox("chat").receive, "end"))


async def until_end_async(ctx, *_):
    inbox, seen = await ctx.inbox("chat"), []
    while (message := await inbox.receive()) != "end":
        seen.append(message)
    return seen


def in_a_branch(body, workers):
    return lambda ctx: dp.map(ctx, body, [0], workers=workers).results()[0]


def send(waiting, *texts, to="chat"):
    for text in texts:
        waiting.send(to, text)
    return waiting


@pytest.mark.parametrize("faults", [None, ALWAYS], ids=["plainly", "replay_always"])
@pytest.mark.parametrize("where", ["handler", "async", "thread", "process", "async process"])
def test_messages_come_once_and_in_order_whether_early_or_late(where, faults):
    async def async_map(ctx):
        return (await dp.map(ctx, until_end_async, [0], workers=dp.Processes(1))).results()[0]

    body = {
        "handler": until_end,
        "async": until_end_async,
        "thread": in_a_branch(until_end, dp.Threads()),
        "process": in_a_branch(until_end, dp.Processes(1)),
        "async process": async_map,
    }[where]
    odd = ["", "null", '{"$t":"blob"}', "durable-message:" + "0" * 32 + ":x", "é\n"]
    waiting = send(runner_for(body, faults=faults).open(), "early", "early").resume()
    assert (waiting.status, waiting.callbacks) == ("RUNNING", [])
    send(waiting, *odd).resume()
    assert send(waiting, "end").resume().result == ["early", "early", *odd]
    with pytest.raises(RunnerError, match="already ended"):
        waiting.send("chat", "late")


@pytest.mark.slow
def test_a_thousand_messages_from_several_senders_beside_a_runner(tmp_path):
    def opened():
        return runner_for(until_end, store=tmp_path / "runs.db").open(name="chat")

    def sender(name):
        send(opened(), *(f"{name} {n}" for n in range(250)))

    waiting = opened()
    with ThreadPoolExecutor(4) as pool:
        sending = [pool.submit(sender, name) for name in "abcd"]
        while not all(each.done() for each in sending):
            waiting.resume()
    received = send(waiting, "end").resume().result
    for name in "abcd":
        assert [each for each in received if each[0] == name] == [f"{name} {n}" for n in range(250)]
    assert len(received) == 1000


def test_a_timeout_loses_no_message_and_is_not_skipped_to():
    def body(ctx):
        inbox = ctx.inbox("chat")
        with suppress(CallbackTimeoutError):
            return inbox.receive(timeout=60)
        return "late", inbox.receive(timeout=60)

    waiting = run(body)
    assert waiting.advance(61).status == "RUNNING"
    assert send(waiting, "hello").resume().result == ["late", "hello"]
    assert send(run(body), "hello").advance(61).result == "hello"


@pytest.mark.parametrize("is_async", [False, True])
def test_wait_any_finds_it_ready_while_a_message_waits(is_async):
    def body(ctx):
        inbox, stop, seen = ctx.inbox("chat"), ctx.create_callback(name="stop"), []
        while ctx.wait_any([inbox, stop]) is inbox:
            assert ctx.wait_any([inbox], timeout=1) is inbox
            seen.append(inbox.receive())
        return seen

    async def async_body(ctx):
        inbox, stop, seen = await ctx.inbox("chat"), await ctx.create_callback(name="stop"), []
        while await ctx.wait_any([inbox, stop]) is inbox:
            seen.append(await inbox.receive())
        return seen

    waiting = send(run(async_body if is_async else body, faults=ALWAYS), "a", "b").resume()
    waiting.callback("stop").succeed()
    assert waiting.resume().result == ["a", "b"]


def test_the_next_callback_opens_though_nobody_receives_and_replay_never_gets_there():
    def branch(ctx, _):
        ctx.inbox("chat")
        ctx.wait(3600)
        return ctx.inbox("chat").receive(), ctx.inbox("chat").receive()

    waiting = runner_for(in_a_branch(branch, dp.Threads())).start()
    for count, text in enumerate("ab", 2):
        send(waiting, text).advance(1)
        assert [e["EventType"] for e in waiting.history].count("CallbackStarted") == count
    assert waiting.resume().result == ["a", "b"]


def test_an_inbox_closes_with_its_context_and_a_later_one_takes_over():
    def body(ctx):
        first = ctx.run_in_child_context(lambda child: child.inbox("chat").receive())
        ctx.wait_for_callback(lambda: None, name="pause")
        return first, ctx.inbox("chat").receive()

    waiting = send(send(run(body), "a").resume(), "b")
    waiting.callback("pause").succeed()
    assert waiting.resume().result == ["a", "b"]


def test_a_cancelled_receive_takes_nothing_and_tasks_share_the_messages():
    async def body(ctx):
        inbox = await ctx.inbox("chat")
        with suppress(TimeoutError):
            await asyncio.wait_for(inbox.receive(), 5)
        both = await asyncio.gather(inbox.receive(), inbox.receive())
        return both, await inbox.receive()

    waiting = run(body, faults=ALWAYS).advance(6)
    for text in "abc":
        send(waiting, text).resume()
    assert waiting.result == [["a", "b"], "c"]


@pytest.mark.slow
@pytest.mark.sweep
@settings(max_examples=settings().max_examples // 2)
@given(
    readers=st.lists(
        st.sampled_from(["plain", "timeout", "cancel", "race"]), min_size=1, max_size=3
    ),
    moves=st.lists(st.sampled_from(["send", "send", "resume", "advance"]), max_size=12),
    fault=st.sampled_from(["fail_before_write", "fail_after_write", "replay_always"]),
    call=st.integers(1, 30),
)
def test_however_tasks_wait_each_message_is_acted_on_once(readers, moves, fault, call):
    async def read(ctx, inbox, how):
        seen = []
        while True:
            with suppress(TimeoutError, CallbackTimeoutError):
                if how == "race" and not await ctx.wait_any([inbox], timeout=3):
                    continue
                receiving = inbox.receive(timeout=3 if how == "timeout" else None)
                message = await (asyncio.wait_for(receiving, 3) if how == "cancel" else receiving)
                if message == "end":
                    return seen
                seen.append([message, await ctx.step(lambda text=message: text)])

    async def body(ctx):
        inbox = await ctx.inbox("chat")
        return await asyncio.gather(*(read(ctx, inbox, how) for how in readers))

    faults = Faults(**{fault: fault == "replay_always" or call})
    waiting, sent = runner_for(body, faults=faults).open(), []
    for move in moves:
        if move == "send":
            sent.append(f"{len(sent):02}")
            send(waiting, sent[-1])
        else:
            waiting.advance(4 if move == "advance" else 0)
    found = send(waiting, *["end"] * len(readers)).resume().result
    assert all(each == sorted(each) for each in found)
    assert sorted(pair for each in found for pair in each) == [[text, text] for text in sent]


def test_a_message_that_its_serde_refuses_is_an_error_to_catch_and_the_next_one_follows():
    def body(ctx):
        inbox = ctx.inbox("chat", serde=Json(list[int]))
        with pytest.raises(CallbackError):
            inbox.receive()
        return inbox.receive()

    assert send(run(body), "nonsense", "[1]").resume().result == [1]


@pytest.mark.parametrize("path", [None, "first", "child"])
def test_a_retry_gives_the_same_messages_again_and_loses_none(path, tally):
    def child(ctx):
        ctx.step(int, name="first")
        inbox = ctx.inbox("chat")
        seen = [inbox.receive()]
        ctx.step(lambda: tally() > 1 or throw(ValueError()), retry=NEVER)
        return [*seen, *iter(inbox.receive, "end")]

    waiting = run(lambda ctx: ctx.run_in_child_context(child, name="child"))
    assert send(waiting, "a", "b").resume().status == "FAILED"
    waiting.retry(path and {"first": "child/first"}.get(path, path))
    assert send(waiting, "c", "end").resume().result == ["a", "b", "c"]


def test_a_retry_waits_anew_after_a_timeout_that_ended_the_run():
    failed = run(lambda ctx: ctx.inbox("chat").receive(timeout=5)).advance(6)
    assert "No message came to the inbox 'chat'" in failed.error.message
    assert failed.retry().status == "RUNNING"
    assert send(failed, "a").resume().result == "a"


def test_a_run_goes_on_in_an_execution_that_it_invokes():
    @durable
    def handler(event, ctx):
        seen = event + ctx.run_in_child_context(until_end)
        return seen if len(seen) > 1 else ctx.recurse(seen)

    waiting = send(LocalRunner(handler).run([]), "a", "end").resume()
    assert send(waiting, "b", "end").resume().result == ["a", "b"]


def test_where_replay_would_repeat_a_message_it_is_refused():
    def from_a_child(ctx):
        inbox = ctx.inbox("chat")
        ctx.run_in_child_context(lambda child: inbox.receive())

    async def from_an_async_child(ctx):
        inbox = await ctx.inbox("chat")

        async def child(_):
            await inbox.receive()

        await ctx.run_in_child_context(child)

    for body in (from_a_child, from_an_async_child):
        assert "Only the code of the handler can receive" in error_of(body).message
    virtual = error_of(lambda ctx: ctx.run_in_child_context(until_end, virtual=True))
    assert "would never close" in virtual.message


def test_what_cannot_be_a_message_is_refused_at_the_sender():
    waiting = run(until_end)
    with pytest.raises(ValueError, match="at most 1,048,512 bytes"):
        waiting.send("chat", "é" * (MESSAGE_BYTES // 2 + 1))
    with pytest.raises(TypeError, match="A message is text"):
        waiting.send("chat", {"a": 1})
    with pytest.raises(TypeError, match="name must be text"):
        waiting.send("", "a")
    assert len(send(waiting, "x" * MESSAGE_BYTES, "end").resume().result[0]) == MESSAGE_BYTES


@pytest.mark.slow
@pytest.mark.usefixtures("in_an_empty_folder")
def test_the_command_line_sends_and_shows_messages_as_text(job):
    file = job("""
    @durable
    def handler(event, ctx):
        return ctx.inbox("grüße").receive()
    """)
    hint, _ = suggested(cli("run", f"{file}:handler", "--name", "chat", code=3).stderr)
    assert hint == ["send", "chat", "grüße", "TEXT"]
    for inbox, text in [("grüße", "[red]\x1b[2Jhi"), ("grüße", "unread"), ("typo", "astray")]:
        cli("send", "chat", inbox, text)
    cli("resume", "chat")
    shown = cli("show", "chat").stdout
    assert "[red]\\u001b[2Jhi" in shown
    assert "grüße  never received  unread" in shown
    assert "typo  never received  astray" in shown
    assert cli("show", "chat", "receive#1").stdout == '"[red]\\u001b[2Jhi"\n'
    Path("saved.json").write_text(cli("history", "chat", "--json").stdout)
    cli("replay", "saved.json", f"{file}:handler")
    unreceived = json.loads(cli("show", "chat", "--json").stdout)["unreceived"]
    assert [each["text"] for each in unreceived] == ["unread", "astray"]
    assert "already ended" in cli("send", "chat", "grüße", "late", code=2).stderr
