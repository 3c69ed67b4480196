"""Receives that wait together get the messages in the order in which they began to wait."""

import asyncio
import itertools
from unittest.mock import Mock

import pytest

from durable_core._history.journal import DirectJournal
from durable_local import Faults
from durable_parallel._asyncio import blocked
from support import runner_for


def gathering(timeouts):
    async def body(ctx):
        inbox = await ctx.inbox("chat")
        return await asyncio.gather(*(inbox.receive(timeout=timeout) for timeout in timeouts))

    return body


TIMEOUTS = [(None, None, None), (60, None, None), (None, 60, None), (90, 60, 30)]
FAULTS = [Faults(), Faults(replay_always=True)]
FAULTS += [Faults(fail_before_write=call) for call in range(2, 7)]
FAULTS += [Faults(fail_after_write=call) for call in range(2, 7)]


@pytest.mark.slow
@pytest.mark.parametrize("timeouts", TIMEOUTS, ids=str)
@pytest.mark.parametrize(
    "bursts", [["abc"], ["", "abc"], ["a", "bc"], ["", "a", "b", "c"]], ids=str
)
def test_gathered_receives_are_in_order_wherever_an_invocation_dies(timeouts, bursts):
    for faults in FAULTS:
        waiting = runner_for(gathering(timeouts), faults=faults).open()
        for burst in bursts:
            for text in burst:
                waiting.send("chat", text)
            waiting.advance(1)
        assert waiting.resume().result == list("abc"), faults


@pytest.mark.parametrize("timeouts", TIMEOUTS, ids=str)
@pytest.mark.parametrize("first_call", range(1, 6))
@pytest.mark.parametrize("calls_between", [0, 1, 2])
def test_gathered_receives_are_in_order_when_messages_arrive_during_an_invocation(
    timeouts, first_call, calls_between, monkeypatch
):
    unsent = list("abc")
    call_numbers = itertools.count(1)
    real_call = DirectJournal._call  # noqa: SLF001

    def send_and_call(journal, updates):
        number = next(call_numbers)
        while unsent and number >= first_call + calls_between * (3 - len(unsent)):
            waiting.send("chat", unsent.pop(0))
        return real_call(journal, updates)

    monkeypatch.setattr(DirectJournal, "_call", send_and_call)
    waiting = runner_for(gathering(timeouts)).open()
    waiting.advance(1)
    while unsent:
        waiting.send("chat", unsent.pop(0))
    assert waiting.resume().result == list("abc")


def test_gathered_receives_are_not_taken_for_io(monkeypatch):
    """A search for what else might wake them takes seconds in a large program."""
    search = Mock(wraps=blocked.search_for_waker)
    monkeypatch.setattr(blocked, "search_for_waker", search)
    waiting = runner_for(gathering([60, None, None])).open()
    for text in "abc":
        waiting.advance(1)
        waiting.send("chat", text)
    assert waiting.resume().result == list("abc")
    search.assert_not_called()
