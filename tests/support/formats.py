"""Workflows that write each stored format, and suspend in the middle of each kind of batch.

tests/saved/ holds runs of them, so they must not change. Add a new workflow instead.
"""

import json
from functools import partial

import durable_parallel as dp
from durable_core import DurableError, Offload, Poll, Retry, StepError
from durable_runtime import durable

ONE = dp.Threads(1)
ALL = dp.Completion.all_completed()
NEVER = Retry.never()
TWICE = Retry(2, initial_delay=1, max_delay=1)
LARGE = 300_000

ran = []
"""For each run of a step's function: its path, and its idempotency key if it is given one."""


class Declined(LookupError):
    pass


class OutOfStock(StepError):
    pass


class Blobs:
    """Holds the one blob that `values` stores."""

    def put(self, key, data):
        assert data == self.get(key)

    def get(self, key):
        return json.dumps("blob " * 20).encode()


class Counts:
    """A serde for a whole batch."""

    def dumps(self, batch):
        return f"{batch.success_count} of {len(batch.items)}"

    def loads(self, text):
        return text


def throw(error):
    raise error


def divide(a, b):
    """With the message that was saved, which Python 3.14 words otherwise."""
    return a // b if b else throw(ZeroDivisionError("integer division or modulo by zero"))


def step(ctx, name, fn=int, **options):
    def attempt(info):
        ran.append((info.logger.extra["operation"], info.idempotency_key))
        return fn()

    return ctx.step(attempt, name=name, **options)


def interrupted(ctx, value):
    """A branch that suspends between two steps."""
    step(ctx, "before")
    ctx.wait(60)
    return step(ctx, "after", lambda: divide(6, value), retry=NEVER)


def describe(batch):
    items = [(each.status, each.result, each.error and str(each.error)) for each in batch.items]
    return [batch.completion_reason, items]


@durable
def names(event, ctx):
    for name in ("plain", "größe 📦", "tab\tand\nline", "a\\u{41}\\b", "long " * 60, "é" * 60, ""):
        step(ctx, name)
    ctx.wait(1, name="between")
    dp.map(ctx, lambda c, n: step(c, None), "aé", item_name=lambda x: f"item {x}", workers=ONE)
    dp.parallel(ctx, [partial(step, name=None)], workers=ONE)
    dp.parallel(ctx, {"größe": partial(step, name=None)}, workers=ONE)
    ctx.wait_for_callback(lambda: None)
    return "named"


@durable
def values(event, ctx):
    key = ctx.step(lambda info: info.idempotency_key, name="key")
    plain = step(ctx, "plain", lambda: [None, True, 1, 1.5, "größe", {"a": []}, {"$t": 1}])
    blob = step(ctx, "blob", lambda: "blob " * 20, serde=Offload(Blobs(), threshold=10))
    batch = ctx.run_in_child_context(lambda c: dp.map(c, lambda _, n: n, [1]), name="batch")
    state = ctx.wait_for_condition(
        lambda seen: (*seen, len(seen)), initial=(), poll=Poll(lambda seen: len(seen) == 2)
    )
    return [len(key), plain, len(blob), batch.results(), state]


@durable
def errors(event, ctx):
    def wrapped(child):
        step(child, "inner", lambda: throw(Declined("no funds")), retry=TWICE)

    attempts = [
        lambda: ctx.run_in_child_context(wrapped, name="outer"),
        lambda: step(ctx, "own class", lambda: throw(OutOfStock("none left")), retry=NEVER),
        lambda: step(ctx, "long", lambda: throw(ValueError("ab" * 10_000)), retry=NEVER),
        lambda: ctx.run_in_child_context(lambda c: c.invoke("broken"), name="outside"),
    ]
    seen = []
    for attempt in attempts:
        try:
            attempt()
        except DurableError as error:
            facts = error.error_type, len(error.message), error.path, error.caused_by(LookupError)
            seen.append([type(error).__name__, *facts])
    return seen


def mapping(flat, event, ctx):
    options = {"flat": flat, "workers": ONE, "max_concurrency": 2, "completion": ALL}
    return describe(dp.map(ctx, interrupted, [1, 0, 2], name="m", **options))


def branching(flat, event, ctx):
    branches = {"quick": partial(step, name="only"), "slow": partial(interrupted, value=3)}
    return describe(dp.parallel(ctx, branches, name="p", flat=flat, workers=ONE))


def stepping(batch_size, event, ctx):
    def item(n):
        ran.append((f"s[{n}]", None))
        return throw(Declined(f"item {n}")) if n in (1, 4) else (n,)

    options = {"batch_size": batch_size, "retry": TWICE, "completion": ALL, "workers": ONE}
    return describe(dp.map_steps(ctx, item, range(5), name="s", **options))


@durable
def endings(event, ctx):
    """Each reason for which a batch ends, with each status of an item."""
    branches = [
        partial(interrupted, value=1),
        lambda c: divide(1, 0),
        lambda c: "won",
        lambda c: "last",
    ]
    policies = [
        dp.Completion.all_successful(),
        dp.Completion.first_successful(),
        dp.Completion(decide=lambda progress: progress.finished_count == 2),
    ]
    batches = [dp.parallel(ctx, branches, completion=each, workers=ONE) for each in policies]
    ctx.wait(1)
    return [*map(describe, batches), dp.map(ctx, lambda c, n: n, [1, 2], serde=Counts())]


@durable
def summaries(event, ctx):
    """Results that are too large to store, and are rebuilt."""

    def large(child, value=1):
        return "x" * LARGE * bool(interrupted(child, value))

    batch = dp.map(ctx, large, [1, 0], name="m", completion=ALL, workers=ONE)
    graph = dp.Flow()
    big = graph.node("big", large)
    done = dp.flow(ctx, graph, outputs=[big], name="f", workers=ONE)
    ctx.wait(1)
    return [len(batch.results(skip_failed=True)[0]), batch.failure_count, len(done.value(big))]


@durable
def flowing(event, ctx):
    graph = dp.Flow()
    slow = graph.node("slow", partial(interrupted, value=1))
    quick = graph.node("quick", lambda node: step(node, "only", lambda: (1, 2)))
    broken = graph.node("broken", partial(interrupted, value=0))
    skipped = graph.node("skipped", lambda: None, after=broken)
    route = graph.node("route", lambda node: node.error(broken).path, after=broken.failed())

    def choose(node):
        interrupted(node, 1)
        return node.matched(quick)

    chosen = graph.node("chosen", choose, after=slow | quick)
    outputs = [route, chosen, skipped.as_result()]
    done = dp.flow(ctx, graph, outputs=outputs, name="f", workers=ONE)
    ctx.wait(1)
    return [done.value(route), done.value(chosen), done.result(skipped).status]


@durable
def hurried(event, ctx):
    """Its invocations are so short that each has time for one item."""
    return dp.map(ctx, lambda c, n: step(c, "only", lambda: n), [1, 2], workers=ONE).results()


WORKFLOWS = {
    "names": names,
    "values": values,
    "errors": errors,
    "nested-map": durable(partial(mapping, False)),
    "flat-map": durable(partial(mapping, True)),
    "nested-parallel": durable(partial(branching, False)),
    "flat-parallel": durable(partial(branching, True)),
    "steps": durable(partial(stepping, 1)),
    "batched-steps": durable(partial(stepping, 3)),
    "endings": endings,
    "summaries": summaries,
    "flow": flowing,
    "hurried": hurried,
}


def settings(name):
    """The local runner's options for a workflow."""
    functions = {"broken": lambda event, context: throw(Declined("from outside"))}
    return {"functions": functions, "invocation_timeout": 1.4 if name == "hurried" else 900}
