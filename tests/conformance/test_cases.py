import json
import logging
import os
import re
from functools import partial
from pathlib import Path

import pytest
import yaml

from conformance import batches, sequential
from conformance.awaiting import as_async
from conformance.matcher import Matcher
from durable_local import LocalRunner
from durable_runtime import durable
from support import ROOT

FOLDER = Path(os.environ.get("DURABLE_CONFORMANCE", ROOT.parent / "shared" / "conformance"))
LONGEST_CASE = 120  # seconds on the virtual clock


def cases(*groups):
    files = [file for group in groups for file in sorted(FOLDER.glob(f"{group}/*.yaml"))]
    return pytest.mark.parametrize("file", files, ids=lambda file: file.stem)


@pytest.fixture(params=[lambda handler: handler, as_async], ids=["plain", "async"])
def style(request):
    return request.param


def test_the_cases_are_there():
    if not FOLDER.is_dir() and not os.environ.get("CI"):
        pytest.skip("Set DURABLE_CONFORMANCE to the folder of AWS's conformance cases.")
    found = {file.stem for file in FOLDER.glob("*/*.yaml")}
    assert found >= sequential.HANDLERS.keys() | batches.HANDLERS.keys()


@cases("step", "wait", "child", "callback", "invoke", "wait_for_condition", "wait_for_callback")
def test_sequential_case(file, style, caplog):
    check(file, style(sequential.HANDLERS[file.stem]), caplog)


@cases("parallel", "map")
def test_batch_case(file, style, workers, caplog):
    check(file, style(partial(batches.HANDLERS[file.stem], workers=workers)), caplog)


def check(file, handler, caplog):
    caplog.set_level(logging.INFO, "durable")
    case = yaml.safe_load(file.read_bytes())
    matcher = Matcher(case.get("Variables") or {})
    runner = LocalRunner(durable(handler), functions=sequential.FUNCTIONS)
    run = runner.start(matcher.fill(case.get("Input")))
    play(run, matcher.fill(case.get("CallbackActions") or []))

    history = {event["EventId"]: event for event in run.history}
    for event in case["ExpectedExecutionHistory"]:
        matcher.check(event, history.get(event["EventId"]), f"event {event['EventId']}")
    expected = matcher.fill(case.get("ExpectedResult") or {})
    assert run.status == expected.get("ExecutionStatus", run.status), run.tree()
    assert run.result == expected.get("Result", run.result)
    for log in matcher.fill(case.get("ExpectedLogs") or []):
        pattern = log["match"]["message"].strip("/")
        assert sum(bool(re.search(pattern, line)) for line in caplog.messages) == log["count"]


def play(run, actions):
    """Move the clock a second at a time, and send each answer once its delay has passed."""
    since = {}
    for now in range(LONGEST_CASE):
        for callback in run.callbacks:
            since.setdefault(callback.id, now)
            while action := next_action(callback, actions):
                if now < since[callback.id] + action.get("Delay", 0):
                    break
                actions.remove(action)
                since[callback.id] = now
                send(callback, action)
                if action["Operation"] != "heartbeat":
                    break
        if run.advance(0).advance(1).status != "RUNNING":
            return


def next_action(callback, actions):
    return next((each for each in actions if each["CallbackName"] in ("*", callback.name)), None)


def send(callback, action):
    match action:
        case {"Operation": "heartbeat"}:
            callback.heartbeat()
        case {"Operation": "failure", "Payload": error}:
            callback.fail(error["ErrorType"], error["ErrorMessage"])
        case _:
            callback.succeed(json.dumps(action["Payload"]) if "Payload" in action else None)


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        ({"Id": "*"}, {}),
        ({"Name": "a"}, {"Name": "b"}),
        ({"Id": "${ID}", "ParentId": "${ID}"}, {"Id": "a", "ParentId": "b"}),
        ({"Delay": "${/^[0-5]$/}"}, {"Delay": 6}),
        ({"EventId": 9}, None),
    ],
)
def test_the_matcher_sees_a_difference(expected, actual):
    with pytest.raises(AssertionError):
        Matcher({}).check(expected, actual)
