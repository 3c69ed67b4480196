"""A saved async run must finish from any point, in the order that it has stored."""

import json
import shutil
import time

import pytest

from durable_local import LocalRunner
from support import ROOT, answer_all, conversation, saved_async_order, saved_cancelled_tasks
from support.sqlite_inspection import query

SAVED = ROOT / "tests" / "saved" / "format-2-ordered"


@pytest.fixture(autouse=True)
def at_the_time(monkeypatch, tmp_path):
    """Or it would time out in a year."""
    ((then,),) = query(shutil.copy(SAVED / "runs.db", tmp_path), "SELECT started FROM runs")
    monkeypatch.setattr(time, "time", lambda: then / 1000)


@pytest.mark.slow
def test_it_finishes_from_any_point(tmp_path, monkeypatch):
    expected = (
        LocalRunner(saved_async_order.handler, store=tmp_path / "runs.db")
        .open({}, "ordered")
        .result
    )
    for (position,) in query(tmp_path / "runs.db", "SELECT position FROM log"):
        store = shutil.copy(SAVED / "runs.db", tmp_path / f"{position}.db")
        query(store, "DELETE FROM log WHERE position > ?", position)
        monkeypatch.setattr(saved_async_order, "ran", [])
        run = LocalRunner(saved_async_order.handler, store=store).open({}, "ordered")
        stored = [each.name for each in run.operations if each.type == "STEP" and each.ended]
        has_acted_on_all = len(timers(run.history)) >= 2  # each pool ends in a sleep
        assert sorted(run.advance(1000).result) == sorted(expected), f"from {position}"
        assert sorted(stored + saved_async_order.ran) == list("ABCDEFG"), f"from {position}"
        assert run.result == expected or not has_acted_on_all, f"from {position}"
        # New timers get today's keys. A stored one that was not found would be there twice.
        assert len(timers(run.history)) == len(timers(saved_history())), f"from {position}"


def test_a_run_finishes_in_which_format_1_revived_a_cancelled_task(tmp_path):
    store = shutil.copy(SAVED.with_name("format-1-revived") / "runs.db", tmp_path / "revived.db")
    waiting = LocalRunner(saved_cancelled_tasks.handler, store=store).open({}, "revived")
    assert waiting.operation("ship#1/step#2").status == "SUCCEEDED"
    assert (answer_all(waiting).result, saved_cancelled_tasks.ran) == ("done", [])


def test_a_saved_conversation_goes_on_with_its_messages_and_its_errors(tmp_path):
    store = shutil.copy(SAVED.with_name("format-2-conversation") / "runs.db", tmp_path / "chat.db")
    runner = LocalRunner(conversation.handler, store=store)
    assert runner.open({}, "conversation").result == conversation.RESULT
    midway = conversation.converse(runner.open({}, "midway"), conversation.MESSAGES[2:])
    assert midway.result == conversation.RESULT


def saved_history():
    return json.loads((SAVED / "ordered.json").read_text(encoding="utf-8"))


def timers(history):
    return {each["Id"] for each in history if each.get("SubType") in ("Sleep", "Timeout")}
