"""A workflow with inboxes, errors of their own class, and automatic chunks.

tests/saved/ holds a history and a store of it, so it must not change. Add a new workflow instead.
"""

from contextlib import suppress
from functools import partial

import durable_parallel as dp
from durable_core import CallbackTimeoutError, Retry
from durable_runtime import durable
from support.everything import noted


class Declined(Exception):
    def __init__(self, code):
        super().__init__(f"declined with {code}")
        self.code = code


def decline(code):
    raise Declined(code)


MESSAGES = [("chat", "a"), ("branch", "b"), ("chat", "c"), ("task", "d"), ("chat", "end")]
RESULT = {"chat": ["a", "c"], "codes": ["a", "c"], "branch": ["b"], "task": "d", "sum": 44_850}


def pay(tally, ctx, code):
    def attempt(info):
        noted(tally, f"pay {info.idempotency_key} {info.attempt}", decline, code)

    return ctx.step(attempt, retry=Retry(2), raises=Declined)


def branch(tally, ctx, _):
    try:
        message = ctx.inbox("branch").receive()
        ctx.run_in_child_context(lambda child: pay(tally, child, message), raises=Declined)
    except Declined as error:
        return error.code


@durable
async def handler(event, ctx):
    workers = dp.Processes(1) if event.get("processes") else dp.Threads(1)
    tally, result = event.get("tally"), {"chat": [], "codes": []}
    result["sum"] = sum(
        [n async for n in dp.imap(ctx, abs, range(event.get("items", 300)), batch_size="auto")]
    )
    with suppress(CallbackTimeoutError):
        await (await ctx.inbox("silent")).receive(timeout=1)

    def chat(ctx):
        for message in iter(ctx.inbox("chat").receive, "end"):
            try:
                pay(tally, ctx, message)
            except Declined as error:
                yield message, error.code

    heard = await ctx.run_in_child_context(lambda child: list(chat(child)))
    result["chat"], result["codes"] = map(list, zip(*heard, strict=True))
    result["branch"] = (await dp.map(ctx, partial(branch, tally), [0], workers=workers)).results()
    result["task"] = await (await ctx.inbox("task")).receive()
    return result


def converse(run, messages=MESSAGES):
    run.resume().advance(2)
    for inbox, text in messages:
        run.send(inbox, text)
        run.resume()
    return run
