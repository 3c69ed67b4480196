"""What `durable show` says of deadlines and tracebacks, and which commands it suggests."""

import json
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from durable_core import Retry
from support import NEVER, runner_for, throw
from support.command_line import cli, suggested

HOUR = timedelta(hours=1)
WAITING = {
    "wait": lambda ctx: ctx.wait(HOUR, name="it"),
    "retry delay": lambda ctx: ctx.step(
        lambda: throw(OSError()), name="it", retry=Retry(2, HOUR, HOUR, jitter="none")
    ),
    "callback": lambda ctx: ctx.create_callback(name="it", timeout=HOUR).result(),
}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def start(body):
    return runner_for(body, store=".durable/runs.db").start(name="r")


def deadline_shown(name="r"):
    operations = json.loads(cli("show", name, "--json").stdout)["operations"]
    (operation,) = (operation for operation in operations if operation["name"] == "it")
    return datetime.fromisoformat(operation["deadline"])


def let_two_hours_pass(monkeypatch):
    real_time = time.time
    monkeypatch.setattr(time, "time", lambda: real_time() + 7200)


@pytest.mark.parametrize("kind", WAITING)
@pytest.mark.parametrize("name", ["r", "history.json"])
def test_a_deadline_is_shown_from_the_store_and_from_a_history_alone(kind, name):
    before = datetime.now(UTC) - timedelta(seconds=1)
    start(WAITING[kind])
    Path("history.json").write_text(cli("history", "r", "--json").stdout)
    deadline = deadline_shown(name)
    assert before + HOUR <= deadline <= datetime.now(UTC) + HOUR
    assert f"{deadline.astimezone():%Y-%m-%d %H:%M:%S}, in " in cli("show", name).stdout


def test_a_deadline_allows_for_the_time_that_was_skipped():
    start(lambda ctx: ctx.wait(10 * HOUR, name="it")).advance(9 * HOUR)
    assert deadline_shown() <= datetime.now(UTC) + HOUR


def test_a_callbacks_heartbeat_is_shown():
    start(lambda ctx: ctx.create_callback(heartbeat_timeout=HOUR).result())
    assert "needs a heartbeat every 1h" in cli("show", "r").stdout


def test_an_overdue_wait_says_when_it_was_due(monkeypatch):
    start(WAITING["wait"])
    due = f"{deadline_shown().astimezone():%Y-%m-%d %H:%M:%S}"
    let_two_hours_pass(monkeypatch)
    assert f"it was due at {due}, 1h" in cli("show", "r").stderr


def test_no_answer_is_suggested_for_a_callback_that_has_timed_out(monkeypatch):
    start(WAITING["callback"])
    assert "callback succeed" in cli("show", "r").stderr
    let_two_hours_pass(monkeypatch)
    shown = cli("show", "r")
    assert "timed out at" in shown.stdout
    assert "callback succeed" not in shown.stderr


@pytest.mark.parametrize("kind", WAITING)
def test_resume_is_not_suggested_if_the_store_does_not_know_the_handler(kind):
    start(WAITING[kind])
    said = cli("show", "r").stderr
    for arguments in suggested(said):
        said += cli(*arguments).stderr
    assert "durable resume" not in said
    assert "Run that again" in said


def test_the_handlers_own_traceback_is_shown():
    start(lambda ctx: {}["region"])
    assert '{}["region"]' in cli("show", "r").stdout


def test_a_steps_traceback_is_left_to_its_path():
    start(lambda ctx: ctx.step(lambda: {}["region"], name="it", retry=NEVER))
    assert "Traceback" not in cli("show", "r").stdout
    assert "Traceback" in cli("show", "r", "it").stdout
