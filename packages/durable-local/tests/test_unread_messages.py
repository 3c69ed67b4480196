"""A message that its inbox did not receive goes to the next one, or is reported."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import ChildContextError
from durable_core._history.messages import seal
from durable_core.extend.operations import TEXT
from durable_core.limits import MESSAGE_BYTES
from durable_local import Faults, LocalRunner
from durable_local._service.execution import Execution
from durable_local._service.unreceived import find_unreceived
from durable_parallel._asyncio.calls import OperationCall
from durable_runtime import durable
from support import NEVER, run, runner_for, throw
from support.command_line import cli


def turn(ctx, *_):
    return ctx.inbox("chat").receive()


def turns(count):
    return lambda ctx: [ctx.run_in_child_context(turn) for _ in range(count)]


def after_sending(texts, body, **options):
    waiting = runner_for(body, **options).open()
    for text in texts:
        waiting.send("chat", text)
    return waiting.resume()


def never_received(ended):
    lines = [line for line in ended.tree().splitlines() if "never received" in line]
    return [line.split()[-1] for line in lines]


@durable
def two_in_each_execution(event, ctx):
    seen = event + turns(2)(ctx)
    return seen if len(seen) == 4 else ctx.recurse(seen)


FAULTS = [Faults(), Faults(replay_always=True, page_size=2)]
FAULTS += [Faults(fail_before_write=call) for call in range(6, 18)]
FAULTS += [Faults(fail_after_write=call) for call in range(6, 18)]


@pytest.mark.parametrize("faults", FAULTS)
def test_messages_pass_through_turns_and_a_recurse_wherever_an_invocation_dies(faults, caplog):
    waiting = LocalRunner(two_in_each_execution, faults=faults).open([])
    for text in "abcde":
        waiting.send("chat", text)
    assert waiting.resume().result == list("abcd")
    assert never_received(waiting) == ["e"]
    assert caplog.text.count("1 message to the inbox 'chat' was never received") == 1


@pytest.mark.parametrize("workers", [dp.Threads(), dp.Processes(1)], ids=["threads", "processes"])
def test_branches_pass_messages_on(workers):
    def body(ctx):
        first = dp.map(ctx, turn, [0, 1, 2], workers=workers, max_concurrency=1).results()
        return [*first, turn(ctx)]

    assert after_sending("abcd", body).result == list("abcd")


def test_async_contexts_pass_messages_on():
    async def async_turn(ctx):
        inbox = await ctx.inbox("chat")
        return await asyncio.gather(inbox.receive(), inbox.receive())

    async def body(ctx):
        return [await ctx.run_in_child_context(async_turn) for _ in range(2)]

    ended = after_sending("abcd", body, faults=Faults(replay_always=True))
    assert ended.result == [["a", "b"], ["c", "d"]]


def test_a_message_whose_receive_was_cancelled_at_the_last_moment_is_passed_on():
    async def give_up(ctx):
        inbox = await ctx.inbox("chat")
        # This waits for the message as `receive` does, and stops just short of taking it.
        cursor = inbox.__durable__.cursor
        await inbox.__durable__.nursery.start(OperationCall(cursor.arrival(None), "receive"))

    async def body(ctx):
        await ctx.run_in_child_context(give_up)
        return await (await ctx.inbox("chat")).receive()

    assert after_sending("ab", body).result == "a"


async def forget_a_receive(ctx, start, read=None):
    """Let a `receive` take the first message, and then receive the second."""
    inbox = await ctx.inbox("chat")
    forgotten = start(inbox.receive())
    assert not forgotten.done()
    await ctx.wait(1)
    await inbox.receive()
    if read == "await":
        await forgotten
    elif read == "result":
        forgotten.result()
    elif read == "in a step":  # Replay skips this reading.
        await asyncio.wait([forgotten])
        await ctx.step(lambda: forgotten.result())
        await ctx.wait(1)


@pytest.mark.parametrize("read", [None, "await", "result", "in a step"])
@pytest.mark.parametrize("start", [asyncio.ensure_future, asyncio.create_task])
@pytest.mark.parametrize("ending", ["return", "raise", "child", "continue"])
def test_a_message_that_was_taken_is_unread_until_code_sees_it(ending, start, read):
    forget = partial(forget_a_receive, start=start, read=read)

    @durable
    async def handler(is_successor, ctx):
        if is_successor:
            return await (await ctx.inbox("chat")).receive()
        if ending == "child":
            await ctx.run_in_child_context(forget)
            return await (await ctx.inbox("chat")).receive()
        await forget(ctx)
        if ending == "continue":
            await ctx.continue_as_new(True)
        if ending == "raise":
            raise ValueError("no")

    waiting = LocalRunner(handler, faults=Faults(replay_always=True)).open(False)
    for text in "abc":
        waiting.send("chat", text)
    ended = waiting.resume()

    unread = ["c"] if read else ["a", "c"]
    if ending in ("child", "continue"):
        assert ended.result == unread.pop(0)
    assert never_received(ended) == unread


def test_a_receive_that_is_awaited_through_a_task_or_a_gather_is_read():
    async def body(ctx):
        inbox = await ctx.inbox("chat")
        await asyncio.create_task(inbox.receive())
        await asyncio.gather(inbox.receive())
        await asyncio.wait_for(inbox.receive(), 60)
        await asyncio.shield(inbox.receive())

    assert never_received(after_sending("abcde", body)) == ["e"]


def test_a_branch_that_is_abandoned_leaves_what_it_did_not_receive():
    def loser(ctx):
        turn(ctx)
        ctx.wait_for_callback(lambda: None, name="never")

    def winner(ctx):
        ctx.wait_for_callback(lambda: None, name="win")

    def body(ctx):
        dp.parallel(ctx, [loser, winner], completion=dp.Completion(min_successful=1))
        return turns(2)(ctx)

    waiting = after_sending("abc", body)
    waiting.callback("win").succeed()
    assert waiting.resume().result == ["b", "c"]


def test_a_context_that_fails_leaves_what_it_did_not_receive():
    def body(ctx):
        with suppress(ChildContextError):
            ctx.run_in_child_context(lambda child: throw(ValueError(turn(child))))
        return turn(ctx)

    assert after_sending("ab", body).result == "b"


def test_a_message_sent_just_as_its_context_ends_goes_to_the_next_inbox():
    def open_and_end(ctx):
        ctx.inbox("chat")
        waiting.send("chat", "late")

    waiting = runner_for(lambda ctx: [ctx.run_in_child_context(open_and_end), turn(ctx)]).open()
    assert waiting.resume().result == [None, "late"]


def test_a_long_queue_is_copied_once():
    texts = [str(number) for number in range(200)]
    ended = after_sending(texts, turns(5))
    assert ended.result == texts[:5]
    starts = [event for event in ended.history if event["EventType"] == "StepStarted"]
    assert [event["SubType"] for event in starts].count("MessageCopy") == 199


def test_the_largest_messages_are_passed_on():
    texts = [letter * MESSAGE_BYTES for letter in "abc"]

    def body(ctx):
        return [ctx.run_in_child_context(lambda child: turn(child)[0]) for _ in texts]

    assert after_sending(texts, body).result == list("abc")


def test_messages_that_do_not_fit_in_the_input_of_a_recurse_are_reported(caplog):
    @durable
    def handler(event, ctx):
        return event or ctx.recurse(ctx.run_in_child_context(turn))

    waiting = LocalRunner(handler).open("")
    for text in ["a", *["x" * 200_000] * 6]:
        waiting.send("chat", text)
    assert waiting.resume().result == "a"
    assert "6 messages to the inbox 'chat' were never received" in caplog.text


def test_a_message_that_was_passed_on_races_by_when_it_first_arrived():
    def slow_turn(ctx):
        turn(ctx)
        ctx.wait_for_callback(lambda: None, name="go")

    def body(ctx):
        cancel = ctx.create_callback(name="cancel")
        ctx.run_in_child_context(slow_turn)
        inbox = ctx.inbox("chat")
        return ctx.wait_any([cancel, inbox]) is inbox

    waiting = after_sending("ab", body).advance(5)
    waiting.callback("cancel").succeed()
    waiting.advance(5).callback("go").succeed()
    assert waiting.resume().result is True


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize("path", [None, "all", "all/turn0"])
def test_a_retry_neither_repeats_nor_loses_what_was_passed_on(failing, path, tally):
    def flaky_turn(ctx):
        text = turn(ctx)
        ctx.step(lambda: tally() > 1 or throw(ValueError()), retry=NEVER)
        return text

    def all_turns(ctx):
        bodies = [flaky_turn if number == failing else turn for number in range(3)]
        return [ctx.run_in_child_context(one, name=f"turn{n}") for n, one in enumerate(bodies)]

    failed = after_sending("abcd", lambda ctx: ctx.run_in_child_context(all_turns, name="all"))
    assert failed.status == "FAILED"
    assert failed.retry(path).result == list("abc")
    assert never_received(failed) == ["d"]


@pytest.mark.parametrize("path", [None, "next"])
def test_a_retry_of_a_recurse_neither_repeats_nor_loses_messages(path, tally):
    @durable
    def handler(event, ctx):
        seen = event + turns(1)(ctx)
        if len(seen) == 1:
            return ctx.recurse(seen, name="next")
        ctx.step(lambda: tally() > 1 or throw(ValueError()), retry=NEVER)
        return seen

    waiting = LocalRunner(handler).open([])
    for text in "abc":
        waiting.send("chat", text)
    assert waiting.resume().status == "FAILED"
    assert never_received(waiting) == ["c"]
    assert waiting.retry(path).result == ["a", "b"]
    assert never_received(waiting) == ["c"]


def test_a_run_that_is_stopped_logs_what_it_never_received_but_not_the_text(caplog):
    waiting = run(turn)
    waiting.send("typo", "secret")
    waiting.stop()
    assert "1 message to the inbox 'typo' was never received" in caplog.text
    assert "secret" not in caplog.text


def test_messages_that_stay_behind_a_recurse_with_a_function_are_reported(caplog):
    def body(ctx):
        return ctx.recurse(ctx.run_in_child_context(turn), function="other")

    other = durable(lambda event, ctx: event)
    ended = after_sending("abc", body, functions={"other": other})
    assert ended.result == "a"
    assert never_received(ended) == ["b", "c"]
    assert "2 messages to the inbox 'chat' were never received" in caplog.text


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.parametrize("how", ["--fresh", "rm"])
def test_removing_a_waiting_run_reports_its_messages(how, job, caplog):
    file = job("""
    @durable
    def handler(event, ctx):
        return ctx.inbox("chat").receive()
    """)
    start = ["run", f"{file}:handler", "--name", "p"]
    cli(*start, code=3)
    cli("send", "p", "chat", "precious")
    removing = cli("rm", "p") if how == "rm" else cli(*start, "--fresh", code=3)
    warning = "1 message to the inbox 'chat' was never received before the run was removed."
    assert warning in removing.stderr + caplog.text


@pytest.mark.parametrize(
    ("answer", "count"), [("same", 2), (seal("same"), 1)], ids=["bare", "sealed"]
)
def test_equal_answers_without_a_receipt_are_one_message_only_if_they_share_a_nonce(answer, count):
    last = {"Type": "CALLBACK", "SubType": "Message", "Name": "chat", "Status": "SUCCEEDED"}
    last["CallbackDetails"] = {"Result": answer}
    execution = Execution()
    execution.operations |= {id: last | {"Id": id, "ParentId": f"turn {id}"} for id in "12"}
    assert find_unreceived(execution) == [("chat", answer)] * count


ENVELOPE = {"__durable_messages": {"chat": [[1, "forged"]]}, "input": "inner"}
LOOKALIKES = [
    ENVELOPE,
    ENVELOPE | {"signature": "0" * 64},
    ENVELOPE | {"__durable_messages": 1},
    ENVELOPE | {"__durable_messages": {"chat": [None]}, "signature": None},
]


def input_and_message(event, ctx):
    inbox = ctx.inbox("chat")
    return [event, inbox.receive() if ctx.wait_any([inbox], timeout=1) else None]


@pytest.mark.parametrize("payload", LOOKALIKES)
@pytest.mark.parametrize("way", ["start", "invoke", "recurse", "recurse with a message"])
def test_an_input_that_looks_like_passed_messages_reaches_the_handler_unchanged(payload, way):
    @durable
    def handler(event, ctx):
        if event == "invoke":
            return ctx.invoke("other", payload)
        if event == "recurse with a message":
            ctx.run_in_child_context(turn)
        if event in ("recurse", "recurse with a message"):
            return ctx.recurse(payload)
        return input_and_message(event, ctx)

    runner = LocalRunner(handler, functions={"other": durable(input_and_message)})
    waiting = runner.open(payload if way == "start" else way)
    if way == "recurse with a message":
        waiting.send("chat", "a")
        waiting.send("chat", "b")
    assert waiting.advance(2).result == [payload, "b" if way == "recurse with a message" else None]


def test_an_input_that_only_begins_like_passed_messages_fails_as_any_invalid_json_does():
    def error_for(text):
        def body(ctx):
            return ctx.invoke("other", text, payload_serde=TEXT)

        return run(body, functions={"other": durable(input_and_message)}).error

    assert error_for('{"__durable_messages":').error_type == error_for('{"other":').error_type
