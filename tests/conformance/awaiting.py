"""Turns a case's handler into an async one, which awaits each call that it makes of its context.

The cases are written once, as plain code. It runs in a greenlet, which hands each operation to
the coroutine around it. Child contexts and branches become async functions in the same way.
"""

from functools import partial
from inspect import signature

from greenlet import getcurrent, greenlet

import durable_parallel as dp


async def awaiting(fn, ctx, *arguments):
    assert isinstance(ctx, dp.AsyncContext)
    code = greenlet(fn)
    yielded = code.switch(Awaited(ctx), *arguments)
    while not code.dead:
        try:
            value = await yielded
        except Exception as error:
            yielded = code.throw(error)
        else:
            yielded = code.switch(value)
    return yielded


def wait(operation):
    return getcurrent().parent.switch(operation)


class Awaited:
    """An `AsyncContext`, or one of its callbacks, whose methods return what they would await."""

    def __init__(self, target):
        self.target = target

    def __getattr__(self, name):
        found = getattr(self.target, name)
        return (lambda *a, **k: wait(found(*a, **k))) if callable(found) else found

    def create_callback(self, **options):
        return Awaited(wait(self.target.create_callback(**options)))

    def run_in_child_context(self, fn, **options):
        return wait(self.target.run_in_child_context(partial(awaiting, fn), **options))

    def batch(self, operation, *arguments, **options):
        if operation is dp.map:
            arguments = partial(item_of, arguments[0]), arguments[1]
        elif isinstance(branches := arguments[0], dict):
            arguments = ({name: partial(awaiting, fn) for name, fn in branches.items()},)
        else:
            arguments = ([partial(awaiting, fn) for fn in branches],)
        return wait(operation(self.target, *arguments, **options))


async def item_of(fn, ctx, item, index):
    return await awaiting(fn, ctx, *(item, index)[: len(signature(fn).parameters) - 1])


def as_async(handler):
    async def async_handler(event, ctx):
        return await awaiting(lambda awaited: handler(event, awaited), ctx)

    return async_handler
