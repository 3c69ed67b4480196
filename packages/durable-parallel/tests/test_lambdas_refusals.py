"""What cannot travel to Lambdas, and events that no parent has sent."""

import json
import sys
import threading
from decimal import Decimal
from functools import partial, wraps

import pytest

import durable_parallel as dp
from durable_core import Json, Pickle, Retry
from durable_core.extend.signing import sign
from durable_local import LocalRunner
from durable_parallel._part_event import MARK, SIGNATURE
from durable_runtime import durable
from support import answer_all, error_of, result_of, run, runner_for
from support.processes import output_of
from support.remote_functions import THREAD, approve, event_of, lambdas, noted, same, scale


def logged(fn):
    @wraps(fn)
    def wrapper(n):
        return fn(n)

    return wrapper


@dp.remote
@logged
def decorated(n):
    return n


@logged
@dp.remote
def upside_down(n):
    return n


def unmarked(n):
    return n


def closure(k):
    @dp.remote
    def add(n):
        return n + k

    return add


def marked_late():
    @dp.remote
    def late(n):
        return n

    return late


def test_a_decorated_function_is_no_closure():
    assert result_of(lambda ctx: dp.map_steps(ctx, decorated, [1], workers=lambdas()).results())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"fn": lambda n: n}, "it is a lambda"),
        (lambda: {"fn": closure(1)}, "it is a closure"),
        (lambda: {"fn": partial(unmarked)}, "not marked with @dp.remote"),
        (lambda: {"fn": upside_down}, "outermost"),
        (lambda: {"fn": marked_late()}, "inside the handler"),
        (lambda: {"fn": partial(scale, threading.Lock())}, "The arguments of m cannot be sent"),
        (lambda: {"items": [1, 2, sys]}, "The items of m[2-2] cannot be sent"),
        (lambda: {"items": ["x" * 2_000_000]}, "No part_size would fit"),
        (lambda: {"items": range(100_000)}, "Lambdas(part_size=29998)"),
        (lambda: {"retry": lambda error, attempt: 1}, "Retry(on=...)"),
        (lambda: {"retry": Retry(on=lambda error: True)}, "Retry(on=...)"),
        (lambda: {"item_serde": Json(int)}, "@durable(serde=...)"),
    ],
)
def test_what_cannot_travel_is_refused_before_any_checkpoint(options, cause):
    defaults = {"fn": same, "items": [1], "name": "m", "workers": lambdas()}
    refused = run(lambda ctx: dp.map_steps(ctx, **defaults | options()))
    assert cause in refused.error.message
    assert not refused.operations


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx: dp.parallel(ctx, [same], workers=lambdas()),
        lambda ctx: dp.imap(ctx, same, [1], workers=lambdas()),
    ],
)
def test_only_the_maps_take_lambdas(call):
    assert "Only map and map_steps" in error_of(call).message


@pytest.mark.parametrize("after", [THREAD, lambdas(1)], ids=["threads", "other parts"])
def test_a_running_execution_cannot_change_its_parts(after):
    workers = [lambdas(2)]
    waiting = run(lambda ctx: dp.map(ctx, approve, range(4), workers=workers[0]))
    workers[0] = after
    assert answer_all(waiting).error.error_type == "NonDeterminismError"


FORGERIES = [
    {"function": "os:system"},
    {"function": f"{__name__}:unmarked"},
    {"function": "this:main"},
    {"function": ["a"]},
    {"durable:part": 2},
    {"items": Pickle().dumps([[2], None])},
    {"items": '[[{"$t":"dataclass","v":["subprocess:Popen",{"args":"true"}]}],null]'},
    {"items": '[[{"$t":"enum","v":["this:main","x"]}],null]'},
    {"items": "durable-blob:sha256:../../etc/passwd"},
    {"items": '[[2],["a","b"]]'},
    {"items": "7"},
    {"arguments": "[]"},
    {"retry": {}},
    {"retry": vars(Retry()) | {"on": ["subprocess:Popen"]}},
    {"inside": {"kind": "lambdas"}},
    {"inside": None},
    {"first_index": -1},
    {"batch_size": 0},
    {"timeout": -1},
    {"max_concurrency": 0},
    {"path": None},
    {"extra": 1},
]


KEY = "a key that nobody may see"


@pytest.fixture
def key(monkeypatch):
    monkeypatch.setenv("DURABLE_PART_KEY", KEY)


def signed(event):
    """As someone could who has the key."""
    fields = {name: each for name, each in event.items() if name != SIGNATURE}
    return fields | {SIGNATURE: sign(fields)}


@pytest.mark.usefixtures("key")
@pytest.mark.parametrize("forgery", FORGERIES, ids=lambda each: str(each)[:40])
def test_a_forged_event_fails_clearly_and_runs_nothing(forgery, tally):
    def body(ctx):
        tally("handler")
        return dp.map_steps(ctx, partial(noted, tally.path), [2], workers=lambdas()).results()

    genuine = json.loads(event_of(run(body)))
    marks = tally.marks
    refused = runner_for(body).run(signed(genuine | forgery))
    assert refused.error.message.startswith("This event is not a valid part of a map")
    assert (tally.marks, refused.operations) == (marks, [])
    assert "this" not in sys.modules
    assert runner_for(body).run(genuine).result["statuses"] == "S1"


@pytest.mark.usefixtures("key")
def test_a_change_to_any_field_or_to_the_key_is_refused_and_the_key_shows_nowhere(
    tally, monkeypatch, caplog
):
    def body(ctx):
        tally("handler")
        return dp.map_steps(ctx, partial(noted, tally.path), [2], workers=lambdas()).results()

    runs = [run(body)]
    genuine, marks = json.loads(event_of(runs[0])), tally.marks
    for name, value in genuine.items():
        for other in (0.5, None if value is not None else 1, f"{value}é"):
            runs.append(runner_for(body).run(genuine | {name: other}))
        if name not in (MARK, SIGNATURE):
            runs.append(runner_for(body).run({k: v for k, v in genuine.items() if k != name}))
    for key in ("another", ""):
        monkeypatch.setenv("DURABLE_PART_KEY", key)
        runs.append(runner_for(body).run(genuine))
    assert all("its signature is wrong" in each.error.message for each in runs[1:])
    assert tally.marks == marks
    assert KEY not in str([each.history for each in runs]) + caplog.text


@pytest.mark.parametrize("way", ["directly", "recurse", "invoke"])
def test_an_event_with_no_signature_is_ordinary_input(way, tally):
    def spread(ctx):
        return dp.map_steps(ctx, partial(noted, tally.path), [Decimal(2)], workers=lambdas())

    @durable
    def handler(event, ctx):
        if "next" not in event:
            return event
        return (
            ctx.recurse(event["next"]) if way == "recurse" else ctx.invoke("handler", event["next"])
        )

    unsigned, marks = json.loads(event_of(run(spread))), tally.marks
    event = unsigned if way == "directly" else {"next": unsigned}
    assert (LocalRunner(handler).run(event).result, tally.marks) == (unsigned, marks)


def test_without_a_remote_function_no_event_is_special(tmp_path):
    source = """
        print(LocalRunner(durable(lambda event, ctx: event)).run({"durable:part": 1}).result)
    """
    assert output_of(tmp_path, source) == "{'durable:part': 1}"


class Trap:
    def __init__(self, tally):
        self.tally = tally

    def __reduce__(self):
        return self.tally, ()


@pytest.mark.usefixtures("key")
def test_no_pickle_in_an_event_is_loaded_even_if_the_handler_uses_pickle(tally):
    @durable(serde=Pickle())
    def handler(event, ctx):
        return dp.map_steps(ctx, same, [1], workers=lambdas()).results()

    genuine = json.loads(event_of(LocalRunner(handler).run()))
    forged = signed(genuine | {"items": Pickle().dumps([[Trap(tally)], None])})
    assert "not a valid part" in LocalRunner(handler).run(forged).error.message
    assert not tally.marks
