"""Carries out one call of a cached function."""

from contextvars import copy_context
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from durable_local._cache.collecting import map_items
from durable_local._cache.decorator.advancing import holds_random_generator, refuse_iterators
from durable_local._cache.decorator.quick import MISSING, quick_hits_of
from durable_local._cache.decorator.threads import CallThreads
from durable_local._cache.functions.arguments import Named
from durable_local._cache.functions.body import body_of
from durable_local._cache.functions.definition import Definition
from durable_local._cache.functions.inputs import call_inputs
from durable_local._cache.nesting import is_inside_item
from durable_local._cache.options import read_declared
from durable_local._cache.session import open_table
from durable_parallel import Processes, Threads
from durable_parallel.extend.groups import follow_sklearn_config, read_sklearn_config

_threads_by_loop: WeakKeyDictionary[object, CallThreads] = WeakKeyDictionary()


def call_once(definition: Definition, args: tuple[Any, ...], kwargs: Named) -> Any:
    """Return a call's result, from the cache or from a worker."""
    quick = quick_hits_of(definition)
    options = quick.options
    position = 0 if definition.self_name is None else 1
    parameters = quick.parameters()
    item, others = parameters.split(args, kwargs, position, options.ignore)
    if callable(options.inputs):
        declared = call_inputs(options.inputs, parameters, position, others, item)
        options = options._replace(inputs=read_declared(declared))

    result = quick.find(item, others, options)
    if result is not MISSING:
        return result

    if holds_random_generator(item):
        # A generator that is bound to the function gives fresh draws, and the result is a sample.
        item, others = parameters.split(args, kwargs, position, binds_all=True)
    counted = [others[name] for name in others if not parameters.is_ignored(name, options.ignore)]
    refuse_iterators(parameters.name, [item, *counted])

    if is_inside_item():
        options = options._replace(workers=Threads(1))
    elif isinstance(options.workers, Processes):
        # The only worker of a call gets every core for its native libraries.
        options = options._replace(workers=replace(options.workers, count=1))
    table = open_table(options.store, stays_open=True)
    [result] = map_items(body_of(definition.wrapper, others), [item], options, table)
    return result


async def call_on_thread(definition: Definition, args: tuple[Any, ...], kwargs: Named) -> Any:
    """Do what `call_once` does, while the caller's loop goes on."""
    import asyncio

    sklearn_config = read_sklearn_config()

    def call_with_config() -> Any:
        follow_sklearn_config(sklearn_config)
        return call_once(definition, args, kwargs)

    threads = CallThreads()
    # Each level of a recursion holds a thread, which would use up a loop's shared ones.
    if not is_inside_item():
        threads = _threads_by_loop.setdefault(asyncio.get_running_loop(), threads)
    return await asyncio.wrap_future(threads.submit(partial(copy_context().run, call_with_config)))
