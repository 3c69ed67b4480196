"""A handler `(event, ctx)` for each case that has no branches."""

import json
import sys
from datetime import datetime, timedelta
from functools import partial
from types import SimpleNamespace

from durable_core import CallbackError, DurableError, Poll, Retry
from support import NEVER, throw


class TransientError(Exception):
    pass


def every_second(attempts, **options):
    return Retry(max_attempts=attempts, initial_delay=1, backoff=1, jitter="none", **options)


def serde(dumps=str, loads=str):
    return SimpleNamespace(dumps=dumps, loads=loads)


def fail(*ignored):
    raise TransientError("it went wrong")


def works_on(attempt, result="Operation succeeded"):
    return lambda info: result if info.attempt >= attempt else fail()


def echo(value, ctx):
    return ctx.step(lambda: value)


def failing_step(ctx):
    return ctx.step(lambda: fail(), retry=NEVER)


def child(ctx, handler, value, name="child", **options):
    return ctx.run_in_child_context(partial(handler, value), name=name, **options)


def then_wait(handler, seconds=1):
    def waiting(event, ctx):
        result = handler(event, ctx)
        ctx.wait(seconds)
        return result

    return waiting


def caught(handler, fallback=lambda event, ctx: "recovered", kind=DurableError):
    def catching(event, ctx):
        try:
            return handler(event, ctx)
        except kind:
            return fallback(event, ctx)

    return catching


def chained(*handlers):
    def chain(value, ctx):
        for handler in handlers:
            value = handler(value, ctx)
        return value

    return chain


def greet_aloud(event, ctx):
    def greet(info):
        info.logger.info("Greeting step started for: %s", event)
        info.logger.info("Greeting step completed with: %s", greeting := f"Hello, {event}!")
        return greeting

    return ctx.step(greet)


def crash_at_most_once(event, ctx, **options):
    def attempt(info):
        info.logger.info(event)
        return "succeeded on second attempt" if info.attempt > 1 else sys.exit(1)

    return ctx.step(attempt, at_most_once=True, **options)


def large_child(event, ctx):
    ctx.logger.logger.info(event)
    return len(echo("seed", ctx)) * "x" * 75_000


def logging_child(event, ctx):
    ctx.logger.logger.info(event)
    return event


CRASHED = set()


def crash_once(event, ctx):
    def attempt(info):
        if info.idempotency_key not in CRASHED:
            CRASHED.add(info.idempotency_key)
            sys.exit(1)
        return event

    return ctx.step(attempt)


def callback(between=lambda ctx: None, **options):
    def handler(event, ctx):
        created = ctx.create_callback(name=event, **options)
        between(ctx)
        return created.result()

    return handler


def read_message(text):
    fields = json.loads(text)
    return fields | {"timestamp": int(datetime.fromisoformat(fields["timestamp"]).timestamp())}


def two_callbacks(names, ctx):
    created = [ctx.create_callback(name=name) for name in names]
    return [each.result() for each in created]


def invoke(function="echo", **options):
    return lambda event, ctx: ctx.invoke(function, event, **options)


def count_up(ctx, start, end, name=None, **poll):
    until = Poll(lambda count: count >= end, **{"delay": 1} | poll)
    return ctx.wait_for_condition(lambda count: count + 1, initial=start, poll=until, name=name)


def check_once(check):
    return lambda event, ctx: ctx.wait_for_condition(
        check, initial=event, poll=Poll(lambda _: True)
    )


def ask(submit=lambda id: None, **options):
    return lambda event, ctx: ctx.wait_for_callback(submit, **{"name": event} | options)


FUNCTIONS = {"echo": lambda event, context: event, "broken": fail}

HANDLERS = {
    "1-1": lambda event, ctx: ctx.step(lambda: f"Hello, {event}!"),
    "1-2": lambda event, ctx: ctx.step(lambda: f"Hello, {event}!", name="custom_step_name"),
    "1-3": lambda event, ctx: echo(echo("first", ctx) + "_second", ctx),
    "1-4": lambda event, ctx: echo({"user": event, "count": len(event["tags"])}, ctx),
    "1-5": echo,
    "1-6": lambda event, ctx: ctx.step(lambda: event, serde=serde(str.upper)),
    "1-7": greet_aloud,
    "1-8": then_wait(lambda event, ctx: echo("computed", ctx), 2),
    "1-9": then_wait(lambda event, ctx: echo("cached_value", ctx)),
    "1-10": then_wait(caught(lambda event, ctx: failing_step(ctx))),
    "1-11": lambda event, ctx: ctx.step(works_on(2), retry=every_second(3)),
    "1-12": lambda event, ctx: ctx.step(lambda: fail(), retry=every_second(4)),
    "1-13": lambda event, ctx: ctx.step(works_on(3)),
    "1-15": lambda event, ctx: ctx.step(works_on(2), retry=every_second(3, on=TransientError)),
    "1-16": lambda event, ctx: ctx.step(works_on(2), retry=every_second(3, on=OSError)),
    "1-17": partial(crash_at_most_once, name="at_most_once_flaky_step", retry=NEVER),
    "1-18": partial(crash_at_most_once, retry=every_second(3)),
    "1-19": lambda event, ctx: failing_step(ctx),
    "1-20": caught(lambda _, ctx: failing_step(ctx), lambda _, ctx: echo("fallback_result", ctx)),
    "2-1": lambda event, ctx: ctx.wait(2),
    "2-2": lambda event, ctx: ctx.wait(2, name="custom_wait_name"),
    "2-4": lambda event, ctx: ctx.wait(timedelta(minutes=1)),
    "2-5": lambda event, ctx: ctx.wait(timedelta(hours=1)),
    "3-1": lambda event, ctx: child(ctx, echo, event, name=None),
    "3-2": lambda event, ctx: child(ctx, echo, event["value"], name=event["name"]),
    "3-3": lambda event, ctx: child(ctx, chained(echo, echo), event),
    "3-4": lambda event, ctx: ctx.run_in_child_context(failing_step, name="child"),
    "3-5": caught(lambda event, ctx: ctx.run_in_child_context(failing_step), echo),
    "3-6": lambda event, ctx: child(
        ctx, chained(echo, lambda value, outer: child(outer, echo, value, "inner")), event
    ),
    "3-8": lambda event, ctx: child(
        ctx, lambda _, inner: inner.step(works_on(9), retry=every_second(2)), event
    ),
    "3-9": then_wait(lambda event, ctx: child(ctx, echo, event)),
    "3-10": lambda event, ctx: child(ctx, then_wait(echo), event),
    "3-11": then_wait(lambda event, ctx: len(child(ctx, large_child, event))),
    "3-12": lambda event, ctx: child(ctx, crash_once, event),
    "3-13": lambda event, ctx: echo(child(ctx, then_wait(lambda value, _: value), event), ctx),
    "3-14": lambda event, ctx: child(ctx, echo, event, serde=serde(str.upper)),
    "3-15": lambda event, ctx: child(ctx, lambda *_: throw(ValueError("no")), event),
    "3-16": lambda event, ctx: child(ctx, lambda *_: None, event),
    "3-17": then_wait(lambda event, ctx: child(ctx, logging_child, event)),
    "3-18": chained(lambda event, ctx: child(ctx, then_wait(echo), event), then_wait(echo)),
    "4-1": callback(),
    "4-2": lambda event, ctx: ctx.create_callback(name="approval").result(),
    "4-3": callback(timeout=5),
    "4-4": callback(heartbeat_timeout=5),
    "4-5": callback(heartbeat_timeout=10),
    "4-6": callback(),
    "4-7": callback(partial(echo, "sent")),
    "4-8": callback(partial(echo, "sent"), timeout=5),
    "4-9": callback(lambda ctx: ctx.wait(5)),
    "4-10": callback(lambda ctx: ctx.wait(5)),
    "4-11": callback(lambda ctx: ctx.wait(6), timeout=3),
    "4-12": then_wait(callback(), 2),
    "4-14": then_wait(caught(callback(timeout=3), kind=CallbackError), 2),
    "4-15": chained(callback(serde=serde(loads=read_message)), lambda got, _: {"received": got}),
    "4-16": chained(callback(serde=serde(loads=int)), lambda n, _: {"count": n, "doubled": 2 * n}),
    "4-17": lambda names, ctx: [callback()(name, ctx) for name in names],
    "4-18": two_callbacks,
    "5-1": invoke(),
    "5-2": lambda event, ctx: ctx.invoke("echo", event["payload"], name=event["name"]),
    "5-3": invoke(),
    "5-4": invoke(),
    "5-5": invoke("broken"),
    "5-6": caught(invoke("broken")),
    "5-7": lambda event, ctx: len(ctx.invoke("echo", "x" * 1_000_000)),
    "5-8": lambda event, ctx: ctx.invoke("echo", event["payload"], tenant_id=event["tenantId"]),
    "5-9": then_wait(invoke()),
    "5-11": chained(echo, invoke()),
    "5-12": chained(invoke(), echo),
    "5-14": chained(invoke(), invoke()),
    "5-15": invoke(payload_serde=serde(lambda value: json.dumps(value).upper())),
    "5-16": invoke(result_serde=serde(loads=str.upper)),
    "6-1": lambda end, ctx: count_up(ctx, 0, end),
    "6-2": check_once(lambda state: state),
    "6-3": lambda end, ctx: count_up(ctx, 0, end, name="poll-status"),
    "6-4": lambda end, ctx: count_up(ctx, 5, end),
    "6-5": lambda end, ctx: count_up(ctx, 0, end, delay=2),
    "6-6": lambda start, ctx: count_up(ctx, start, 100, max_attempts=3),
    "6-7": check_once(fail),
    "6-8": caught(check_once(fail)),
    "6-10": check_once(lambda state: None),
    "6-11": lambda event, ctx: ctx.wait_for_condition(
        lambda text: text + "x",
        initial="",
        poll=Poll(lambda text: len(text) == 2),
        serde=serde("state:{}".format, lambda text: text.removeprefix("state:")),
    ),
    "6-12": lambda end, ctx: echo(10 * count_up(ctx, 0, end), ctx),
    "6-13": lambda event, ctx: count_up(ctx, count_up(ctx, 0, 2), 4),
    "7-1": ask(),
    "7-2": ask(name="approval"),
    "7-3": ask(),
    "7-4": ask(),
    "7-5": ask(timeout=3),
    "7-6": caught(ask()),
    "7-7": ask(fail, retry=every_second(2)),
    "7-9": chained(ask(name="first"), ask(name="second")),
    "7-10": chained(then_wait(lambda event, _: event), echo, ask()),
    "7-11": chained(ask(serde=json), lambda answer, _: answer["status"]),
    "7-12": ask(heartbeat_timeout=5),
    "7-13": ask(heartbeat_timeout=10),
    "7-14": caught(ask(timeout=3), lambda *_: "timed-out-handled"),
    "7-15": ask(),
}
