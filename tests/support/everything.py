"""A workflow that uses every operation and every serde tag.

tests/saved/ holds a history and a store of it, so it must not change. Add a new workflow instead.
"""

import enum
import os
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import pydantic

import durable_parallel as dp
from durable_core import ChildContextError, Offload, Poll, Retry, StepError, replay_safe
from durable_runtime import durable
from support import Tally


class Suit(enum.Enum):
    HEARTS = 1


class Pair(NamedTuple):
    left: int
    right: int


@dataclass
class Parcel:
    grams: int


class Customer(pydantic.BaseModel):
    name: str


class Refusal(Exception):
    pass


VALUES = [
    *("\udc80", 2**2001, float("inf"), {1: 2}, (1,), {1}, frozenset([1]), b"a", bytearray(b"a")),
    *(1j, range(3), Decimal("1.10"), Fraction(1, 3), UUID(int=1), date(2026, 1, 2), time(3, 4)),
    *(datetime(2026, 1, 2, tzinfo=UTC), datetime(2026, 7, 2, tzinfo=ZoneInfo("Europe/Berlin"))),
    *(timedelta(1, 2, 3), Path("a"), PurePosixPath("a"), PureWindowsPath("C:/a")),
    *(OrderedDict(a=1), Counter("a"), defaultdict(list, a=[1]), deque([1], 2)),
    *(Suit.HEARTS, Pair(1, 2), Parcel(3), Customer(name="c"), StepError("stored")),
]
FUNCTIONS = {"double": lambda number, context: 2 * number}
SOON = Retry(initial_delay=1, max_delay=1)
RESULT = {
    "values": True,
    "steps": [2, "once"],
    "condition": 2,
    "outside": ["yes", "yes", 42, "bottom"],
    "children": [1, 300_000, 2, True],
    "safe": ["float", "datetime", "float", "UUID"],
    "maps": [[0, 1, 2], ["a", "b"], [1, 2, 3], [1, 2, 4, 5], 400_000],
    "parallel": [["quick"], "MIN_SUCCESSFUL_REACHED", 1],
    "flow": [11],
    "last": "yes",
}


def noted(tally, key, fn, *arguments):
    """Note each run of a step's function, if the input asks for that."""
    if tally:
        Tally(tally)(key)
    return fn(*arguments)


def refuse(*ignored):
    raise Refusal("no")


@durable
def handler(event, ctx):
    if event.get("bottom"):
        return "bottom"
    note = partial(noted, event.get("tally"))
    workers = dp.Processes(2) if event.get("processes") else dp.Threads(2)

    def step(ctx, name, fn, **options):
        def attempt(info):
            return note(f"{name} {info.idempotency_key} {info.attempt}", fn, info.attempt)

        return ctx.step(attempt, name=name, **{"retry": SOON} | options)

    def constant(value):
        return lambda ctx: step(ctx, "constant", lambda _: value)

    def undone(ctx):
        with ctx.compensating() as undo:
            undo.add(int, name="undo")
            step(ctx, "doomed", refuse, retry=Retry.never())

    def item(ctx, n):
        ctx.wait(1) if n == 1 else None
        return step(ctx, "at most once", lambda _: n, at_most_once=True)

    def each(name, fn, items, **options):
        noting = lambda value: note(f"{name} {name}[{value}] 1", fn, value)  # noqa: E731
        return dp.map_steps(ctx, noting, items, name=name, workers=workers, **options)

    result = {"values": repr(step(ctx, "größe 📦", lambda _: VALUES)) == repr(VALUES)}
    result["steps"] = [
        step(ctx, "flaky", lambda attempt: attempt if attempt > 1 else refuse()),
        step(ctx, "at most once", lambda _: "once", at_most_once=True),
    ]
    ctx.wait(1, name="pause")
    poll = Poll(lambda count: count == 2, delay=1)
    result["condition"] = ctx.wait_for_condition(lambda count: count + 1, initial=0, poll=poll)
    result["outside"] = [
        ctx.create_callback(name="plain", timeout=3600).result(),
        ctx.wait_for_callback(lambda id: None, name="submitted"),
        ctx.invoke("double", 21),
        ctx.recurse({"bottom": True}, with_level=True),
    ]
    result["children"] = [
        ctx.run_in_child_context(constant(1), virtual=True),
        len(ctx.run_in_child_context(lambda c: constant("x")(c) * 300_000, summary=lambda _: "x")),
        ctx.with_retry(lambda c, n: constant(n)(c) if n > 1 else refuse(), name="r", retry=SOON),
    ]
    try:
        ctx.run_in_child_context(undone, name="undone")
    except ChildContextError as error:
        result["children"].append(error.caused_by(Refusal))
    makers = replay_safe.random, replay_safe.now, replay_safe.timestamp, replay_safe.uuid4
    result["safe"] = [type(make(ctx)).__name__ for make in makers]

    tolerant = {"retry": Retry.never(), "completion": dp.Completion()}
    result["maps"] = [
        dp.map(ctx, item, range(3), name="nested", workers=workers).results(),
        dp.map(ctx, lambda c, x: constant(x)(c), "ab", flat=True, workers=workers).results(),
        each("steps", abs, [-1, -2, -3]).results(),
        each(
            "batches", lambda n: refuse() if n == 3 else n, range(1, 6), batch_size=2, **tolerant
        ).results(skip_failed=True),
        len("".join(dp.map(ctx, lambda c, x: constant(x)(c) * 400_000, "x").results())),
    ]
    first = dp.parallel(
        ctx,
        {"broken": refuse, "quick": constant("quick"), "spare": constant("spare")},
        workers=workers,
        max_concurrency=1,
        completion=dp.Completion.first_successful(),
    )
    result["parallel"] = [first.results(True), first.completion_reason, first.cancelled_count]

    graph = dp.Flow()
    broken, ten = graph.node("broken", lambda: refuse()), graph.node("ten", constant(10))
    route = graph.node("route", lambda: 1, after=broken.failed())
    end = graph.node("end", lambda n: n.value(ten) + n.value(route), after=(broken | ten) & route)
    result["flow"] = dp.flow(ctx, graph, outputs=[end], workers=workers).outputs
    result["last"] = ctx.create_callback(name="last").result()
    return result


class OneBlob:
    def put(self, key, data):
        assert data == self.get(key)

    def get(self, key):
        return b'"offloaded"'


RARE_RESULT = ["offloaded", True]


@durable
def rare(event, ctx):
    """The stored formats that would make each sweep of `handler` slow."""
    offloaded = ctx.step(lambda: "offloaded", serde=Offload(OneBlob(), threshold=0))
    batch = dp.map(ctx, lambda c, code: os._exit(code), [1], flat=True, workers=dp.Processes(1))
    ctx.create_callback(name="last").result()
    return [offloaded, batch.errors()[0].caused_by(dp.WorkerDiedError)]
