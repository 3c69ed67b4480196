"""Messages against AWS's emulator, where a sender can answer an inbox that is closing."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import boto3
import pytest
from botocore.stub import Stubber
from click.testing import CliRunner

from durable_local import CloudRunner, RunnerError
from durable_local._cli import main
from durable_runtime import durable
from support import PATIENCE
from support.emulator import MAIN, emulator_fixture

LIVE = f"{MAIN}:$LATEST"

# The functions run in this process, so a test can hold a handler at a chosen line.
holds = {}


def turn(ctx):
    return ctx.inbox("chat").receive()


def open_and_hold(ctx, hold):
    ctx.inbox("chat")
    hold.is_reached.set()
    assert hold.is_released.wait(PATIENCE)


def take_one_when_told(ctx):
    inbox = ctx.inbox("chat")
    ctx.inbox("go").receive()
    return inbox.receive()


def workflow(event, ctx):
    match event.get("do"):
        case None:
            return [event, turn(ctx)]
        case "recurse and pause":
            ctx.run_in_child_context(take_one_when_told)
            return ctx.recurse({"do": "pause"})
        case "pause":
            ctx.inbox("resume").receive()
            return turn(ctx)
        case "recurse and look":
            ctx.run_in_child_context(take_one_when_told)
            return ctx.recurse({})
        case "turns":
            return [ctx.run_in_child_context(turn) for _ in range(event["count"])]
        case "close":
            ctx.run_in_child_context(lambda child: open_and_hold(child, holds[event["hold"]]))
            return turn(ctx) if event["reopens"] else None
        case "recurse":
            first = ctx.run_in_child_context(take_one_when_told)
            return [first, *ctx.recurse({"do": "turns", "count": 2})]
        case "recurse and leave":
            ctx.run_in_child_context(take_one_when_told)
            return ctx.recurse({"do": "turns", "count": 1})
        case "cancel":
            return cancel_a_child(ctx)
        case "nest":
            ctx.inbox("chat")
            return ctx.run_in_child_context(turn)
        case "long":
            return ctx.run_in_child_context(after_many_steps)


async def cancel_a_child(ctx):
    loser = ctx.run_in_child_context(take_one_when_told)
    await (await ctx.inbox("stop")).receive()
    loser.cancel()
    first = await ctx.run_in_child_context(turn)
    # Meanwhile the only callback of "chat" that AWS would still take an answer to is the loser's.
    await (await ctx.inbox("more")).receive()
    await ctx.wait(1)
    return [first, *[await ctx.run_in_child_context(turn) for _ in range(2)]]


def after_many_steps(ctx):
    for _ in range(15):
        ctx.step(int, name="early")
    inbox = ctx.inbox("chat")
    return [inbox.receive(), inbox.receive()]


emulator = emulator_fixture(durable(workflow))


def start_closing(emulator, monkeypatch, reopens):
    """Start a run whose context ends just after AWS has taken the first answer to its inbox."""
    name = uuid.uuid4().hex
    hold = SimpleNamespace(is_reached=threading.Event(), is_released=threading.Event())
    holds[name] = hold
    answers = []

    def release_after_the_answer(request):
        if request.path.endswith("/succeed"):
            answers.append(request.path)
            reply = emulator.pass_on(request)
            hold.is_released.set()
            return reply

    run = CloudRunner(LIVE).start({"do": "close", "hold": name, "reopens": reopens})
    assert hold.is_reached.wait(PATIENCE)
    monkeypatch.setattr(emulator, "intercept", release_after_the_answer)
    return run, answers


@pytest.mark.slow
def test_an_answer_to_an_inbox_that_is_closing_is_sent_again(emulator, monkeypatch):
    run, answers = start_closing(emulator, monkeypatch, reopens=True)
    run.send("chat", "hello")
    assert len(answers) == 2
    assert run.resume().result == "hello"
    assert "never received" not in run.tree()


@pytest.mark.slow
def test_a_send_raises_if_no_inbox_follows_the_one_that_was_closing(emulator, monkeypatch):
    run, _ = start_closing(emulator, monkeypatch, reopens=False)
    with pytest.raises(RunnerError, match="already ended"):
        run.send("chat", "hello")


@pytest.mark.slow
def test_senders_that_race_the_end_of_every_turn_are_received_once_and_in_order(emulator):
    run = CloudRunner(LIVE).start({"do": "turns", "count": 9})

    def sender(name):
        for number in range(3):
            run.send("chat", f"{name}{number}")

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(sender, "abc"))
    by_sender = sorted(run.resume().result, key=lambda text: text[0])
    assert by_sender == [name + number for name in "abc" for number in "012"]


@pytest.mark.slow
def test_a_recurse_gets_what_was_left_before_what_is_sent_later(emulator):
    run = CloudRunner(LIVE).start({"do": "recurse"})
    for inbox, text in [("chat", "a"), ("chat", "b"), ("go", ""), ("chat", "c")]:
        run.send(inbox, text)
    assert run.resume().result == ["a", "b", "c"]


@pytest.mark.parametrize("signature", [{}, {"signature": "0" * 64}], ids=["unsigned", "wrong"])
def test_an_input_with_forged_messages_is_ordinary_input(emulator, signature):
    event = {"__durable_messages": {"chat": [[1, "forged"]]}, "input": {}} | signature
    run = CloudRunner(LIVE).start(event)
    run.send("chat", "real")
    assert run.resume().result == [event, "real"]


def test_without_a_key_messages_stay_behind_a_recurse_and_are_reported(
    emulator, monkeypatch, caplog
):
    monkeypatch.delenv("DURABLE_PART_KEY")
    run = CloudRunner(LIVE).start({"do": "recurse and look"})
    for inbox, text in [("chat", "a"), ("chat", "b"), ("go", "")]:
        run.send(inbox, text)
    run.resume().send("chat", "c")
    assert run.resume().result == [{}, "c"]
    assert "1 message to the inbox 'chat' was never received" in caplog.text


@pytest.mark.slow
def test_a_recurse_that_has_begun_keeps_its_messages_when_the_key_changes(emulator, monkeypatch):
    run = CloudRunner(LIVE).start({"do": "recurse and pause"})
    for inbox, text in [("chat", "a"), ("chat", "b"), ("go", "")]:
        run.send(inbox, text)
    run.resume()
    monkeypatch.setenv("DURABLE_PART_KEY", "that of a later deployment")
    run.send("resume", "")
    assert run.resume().result == "b"


@pytest.mark.slow
def test_a_cancelled_child_passes_its_messages_on_and_takes_no_more(emulator):
    run = CloudRunner(LIVE).start({"do": "cancel"})
    for inbox, text in [("chat", "a"), ("chat", "b"), ("stop", ""), ("more", ""), ("chat", "c")]:
        run.send(inbox, text)
    assert run.resume().result == ["a", "b", "c"]
    assert "never received" not in run.tree()


def test_an_inbox_inside_another_of_its_name_is_refused(emulator):
    error = CloudRunner(LIVE).start({"do": "nest"}).resume().error
    assert "while it is open in the handler" in error.message


@pytest.mark.slow
def test_what_a_recurse_never_receives_is_logged_and_shown(emulator, caplog):
    run = CloudRunner(LIVE).start({"do": "recurse and leave"})
    for inbox, text in [("chat", "a"), ("chat", "b"), ("chat", "c"), ("go", "")]:
        run.send(inbox, text)
    assert run.resume().result == ["b"]
    assert caplog.text.count("1 message to the inbox 'chat' was never received") == 1
    shown = CliRunner().invoke(main, ["show", run.name, "--aws", LIVE]).stdout
    assert shown.count("never received") == 1
    assert "chat  never received  c" in shown


@pytest.mark.slow
def test_a_send_reads_only_the_end_of_the_history(emulator, monkeypatch):
    def record_history(request):
        if "/history" in request.path:
            reply = emulator.pass_on(request)
            pages.append(reply[1])
            return reply

    pages = []
    run = CloudRunner(LIVE).run({"do": "long"})
    run.send("chat", "a")
    monkeypatch.setattr(emulator, "intercept", record_history)
    run.send("chat", "b")
    assert pages
    assert not any(b"early" in page for page in pages)


@pytest.mark.slow
def test_a_send_that_has_to_wait_looks_less_and_less_often(emulator, monkeypatch):
    pauses = []
    clock = SimpleNamespace(sleep=pauses.append, monotonic=lambda: sum(pauses))
    run = CloudRunner(LIVE).run({"do": "turns", "count": 1})
    monkeypatch.setattr("durable_aws._runs.sending.time", clock)
    with pytest.raises(RunnerError, match="not taken within 120 seconds"):
        run.send("typo", "hello")
    assert len(pauses) < 60
    run.stop()


def test_a_result_that_the_history_leaves_out_is_asked_for():
    client = boto3.client("lambda")
    events = [
        {"EventId": number, "EventType": event_type, "EventTimestamp": 1, "Id": "id"}
        for number, event_type in enumerate(["ExecutionStarted", "ExecutionSucceeded"], 1)
    ]
    description = {
        "DurableExecutionArn": "arn",
        "DurableExecutionName": "name",
        "FunctionArn": "arn",
        "StartTimestamp": 1,
        "Status": "SUCCEEDED",
        "Result": "42",
    }
    request = {"DurableExecutionArn": "arn", "IncludeExecutionData": True}
    with Stubber(client) as stubber:
        stubber.add_response("invoke", {"DurableExecutionArn": "arn"})
        stubber.add_response("get_durable_execution_history", {"Events": events})
        stubber.add_response("get_durable_execution", description, request)
        assert CloudRunner("f:1", client).start().result == 42


def test_a_late_answer_under_a_pruned_context_opens_no_callback():
    """The emulator never prunes, so this plays the service's part itself."""
    late = {"Id": "late", "ParentId": "pruned", "Type": "CALLBACK", "Status": "SUCCEEDED"}
    late |= {"SubType": "Message", "Name": "chat"}
    stored = []

    def checkpoint(arn, token, updates):
        changed = [] if stored else [late]
        stored.extend(updates)
        for update in updates:
            status = "SUCCEEDED" if update["Type"] == "WAIT" else "STARTED"
            changed.append(update | {"Status": status})
        return {"CheckpointToken": "token", "NewExecutionState": {"Operations": changed}}

    @durable(client=SimpleNamespace(checkpoint=checkpoint))
    def handler(event, ctx):
        ctx.wait(1)

    execution = {"Id": "execution", "Type": "EXECUTION", "Status": "STARTED"}
    event = {"DurableExecutionArn": "arn", "CheckpointToken": "token"}
    response = handler(event | {"InitialExecutionState": {"Operations": [execution]}}, None)
    assert response["Status"] == "SUCCEEDED"
    assert [update["Type"] for update in stored] == ["WAIT"]
