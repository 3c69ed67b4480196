"""A handler `(event, ctx, workers)` for each case of parallel and of map."""

import json
from functools import partial

import durable_parallel as dp
from conformance.awaiting import Awaited
from conformance.sequential import echo, fail, serde

FIELDS = {
    "completionReason": lambda batch: batch.completion_reason,
    "status": lambda batch: batch.status,
    "successCount": lambda batch: batch.success_count,
    "failureCount": lambda batch: batch.failure_count,
    "totalCount": lambda batch: batch.total_count,
    "hasFailure": lambda batch: batch.status == "FAILED",
    "errorCount": lambda batch: len(batch.errors()),
}
COUNTS = "completionReason", "successCount", "failureCount", "totalCount"


def fields(*names):
    return lambda batch: {name: FIELDS[name](batch) for name in names}


def case(operation, *arguments, answer=dp.BatchResult.results, wait=False, **options):
    def handler(event, ctx, workers):
        given = arguments if event is None else (*arguments, event)
        call = (
            partial(ctx.batch, operation) if isinstance(ctx, Awaited) else partial(operation, ctx)
        )
        batch = call(*given, workers=workers, **{"max_concurrency": 1} | options)
        if wait:
            ctx.wait(1)
        return answer(batch)

    return handler


parallel, mapped = partial(case, dp.parallel), partial(case, dp.map)


def returning(*values):
    return [lambda ctx, value=value: value for value in values]


def stepping(*values):
    return [partial(echo, value) for value in values]


def outcomes(letters):
    """A branch that succeeds for each S, and one that fails for each F."""
    return [fail if letter == "F" else lambda ctx: "ok" for letter in letters]


def policy(construct, letters, answer, **limits):
    options = {"answer": answer, "completion": dp.Completion(**limits)}
    if construct is parallel:
        return parallel(outcomes(letters), **options)
    return mapped(lambda ctx, branch: branch(ctx), outcomes(letters), **options)


def wait_then(value, seconds, ctx):
    ctx.wait(seconds)
    return value


def second_waits(ctx, item, index):
    return echo(wait_then(item, 1, ctx) if index else item, ctx)


def upper(ctx, item):
    return item.upper()


def read_batch(text):
    values = text.removeprefix("OPSERDE:").split(",")
    items = [dp.BatchItem(i, dp.ItemStatus.SUCCEEDED, value) for i, value in enumerate(values)]
    return dp.BatchResult(items, dp.CompletionReason.ALL_COMPLETED)


WHOLE = serde(lambda batch: "OPSERDE:" + ",".join(batch.results()), read_batch)
ENVELOPE = serde(lambda v: json.dumps({"wrapped": v}), lambda text: json.loads(text)["wrapped"])
PREFIXED = serde("wrapped:{}".format, lambda text: text.removeprefix("wrapped:"))
ALL, UNRATED = fields(*COUNTS, "status"), fields(*COUNTS)
EARLY = fields("completionReason", "successCount", "totalCount")
RETHROW = dp.BatchResult.raise_for_failures

HANDLERS = {
    "8-1": parallel(stepping("task-1", "task-2"), name="parallel"),
    "8-2": parallel(returning("alpha", "beta")),
    "8-3": parallel(dict(zip(("first", "second"), returning("one", "two"), strict=True))),
    "8-4": parallel(returning("hello", 42, {"k": "v"})),
    "8-5": parallel([]),
    "8-6": policy(parallel, "SFS", ALL, tolerated_failures=0),
    "8-7": policy(parallel, "FS", RETHROW, tolerated_failures=0),
    "8-8": policy(parallel, "SSSS", EARLY, min_successful=2),
    "8-9": policy(parallel, "SFS", ALL, tolerated_failures=1),
    "8-10": policy(parallel, "FFS", UNRATED, tolerated_failures=1),
    "8-11": parallel(returning("r0", "r1", "r2"), max_concurrency=2),
    "8-12": parallel(stepping("fa", "fb"), flat=True),
    "8-14": parallel([partial(echo, "b0"), partial(wait_then, "b1", 2)]),
    "8-15": parallel(returning("x", "y"), item_serde=ENVELOPE),
    "8-16": policy(parallel, "FFF", ALL, tolerated_failures=3),
    "8-17": policy(parallel, "SFS", ALL, min_successful=3),
    "8-18": policy(parallel, "FFSS", UNRATED, min_successful=3, tolerated_failures=1),
    "8-19": parallel(returning(1, 2), max_concurrency=0),
    "8-20": policy(
        parallel,
        "SFS",
        fields("hasFailure", "successCount", "failureCount", "errorCount"),
        tolerated_failures=1,
    ),
    "8-22": policy(parallel, "FSSS", ALL, tolerated_failure_percent=25),
    "9-1": mapped(lambda ctx, item: echo(f"Hello, {item}!", ctx), name="map"),
    "9-2": mapped(lambda ctx, item: 2 * item),
    "9-3": mapped(lambda ctx, item, index: item + index),
    "9-4": mapped(upper),
    "9-5": policy(mapped, "SFS", ALL, tolerated_failures=0),
    "9-6": policy(mapped, "FS", RETHROW, tolerated_failures=0),
    "9-7": policy(mapped, "SSSS", EARLY, min_successful=2),
    "9-8": policy(mapped, "SFS", ALL, tolerated_failures=1),
    "9-9": policy(mapped, "FFS", UNRATED, tolerated_failures=1),
    "9-10": policy(mapped, "FFSS", UNRATED, tolerated_failure_percent=25),
    "9-11": mapped(lambda ctx, item: item, ["r0", "r1", "r2"], max_concurrency=2),
    "9-13": mapped(lambda ctx, n: 10 * n, name="named-items", item_name=lambda n: f"item-{n}"),
    "9-14": mapped(upper, "xy", item_serde=PREFIXED),
    "9-15": mapped(second_waits, ["r0", "r1"]),
    "9-16": mapped(lambda ctx, x: 70_000 * x, "abcd", answer=fields("successCount", "totalCount")),
    "9-17": mapped(upper, "ab", wait=True),
    "9-19": mapped(upper, "xy", serde=WHOLE),
    "9-20": mapped(upper, "xy", serde=WHOLE, wait=True),
}
