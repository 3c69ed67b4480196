"""Ways to pass each of a list of values through `echo`, and the jobs that time any of them.

Each way takes the list, and returns the results in order.
"""

import asyncio
import os
import pickle
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from queue import SimpleQueue

import durable_local
import durable_parallel as dp
from benchmarks.survey.inputs import check_same, echo, echo_async, values_of

WORKERS = 2
THREADS = dp.Threads(WORKERS)
PROCESSES = dp.Processes(WORKERS)
SMALL_MAP = 3

remote_echo = dp.remote(echo)


def first_time(way, kind, size, stopwatch):
    values = values_of(kind, size)
    with stopwatch:
        results = way(values)
    check_same(results, values)


def second_time(way, kind, size, stopwatch):
    """Time a way once all of its results are stored."""
    way(values_of(kind, size))
    first_time(way, kind, size, stopwatch)


def in_small_maps(way, values):
    return [result for group in small_groups(values) for result in way(group)]


def small_groups(values):
    return [values[start : start + SMALL_MAP] for start in range(0, len(values), SMALL_MAP)]


# Handlers. Each of these bodies takes a context too, and `as_job` makes a way of it.


def as_job(body, values, **options):
    """Run a body as a local job, which stores each result on disk."""
    # A handler's own result is plain JSON, so the values leave by a queue. A list would count as
    # the handler's data, and be read again when the job ends.
    results = SimpleQueue()

    def handler(event, ctx):
        results.put(body(ctx, values, **options))

    async def async_handler(event, ctx):
        results.put(await body(ctx, values, **options))

    durable_local.run(async_handler if asyncio.iscoroutinefunction(body) else handler)
    return results.get_nowait()


def one_step(ctx, value):
    return ctx.step(partial(echo, value))


async def one_async_step(ctx, value):
    return await ctx.step(partial(echo_async, value))


def steps(ctx, values):
    return [one_step(ctx, value) for value in values]


async def async_steps(ctx, values):
    return [await one_async_step(ctx, value) for value in values]


async def gathered_steps(ctx, values):
    return await asyncio.gather(*(one_async_step(ctx, value) for value in values))


def steps_that_bind_all(ctx, values):
    """Each step holds the whole list, as a lambda in a loop often does."""
    return [ctx.step(lambda index=index: values[index]) for index in range(len(values))]


def children(ctx, values):
    return [ctx.run_in_child_context(partial(one_step, value=value)) for value in values]


async def async_children(ctx, values):
    return [
        await ctx.run_in_child_context(partial(one_async_step, value=value)) for value in values
    ]


def nested_children(ctx, values):
    """Each value's step lies one context deeper than the last."""
    results = []

    def descend(ctx):
        results.append(one_step(ctx, values[len(results)]))
        if len(results) < len(values):
            ctx.run_in_child_context(descend)

    descend(ctx)
    return results


def map_branches(ctx, values, workers):
    return dp.map(ctx, one_step, values, workers=workers).results()


async def async_map_branches(ctx, values):
    return (await dp.map(ctx, one_async_step, values)).results()


def nested_maps(ctx, values):
    """Halve the values with a map of two branches, until one is left."""
    if len(values) == 1:
        return steps(ctx, values)
    middle = len(values) // 2
    first, second = dp.map(ctx, nested_maps, [values[:middle], values[middle:]]).results()
    return first + second


def map_steps(ctx, values, **options):
    return dp.map_steps(ctx, echo, values, **options).results()


async def async_map_steps(ctx, values):
    return (await dp.map_steps(ctx, echo_async, values)).results()


def small_maps(ctx, values, workers):
    return in_small_maps(partial(map_steps, ctx, workers=workers), values)


def imap(ctx, values, **options):
    return list(dp.imap(ctx, echo, values, **options))


async def async_imap(ctx, values):
    return [result async for result in dp.imap(ctx, echo_async, values)]


def graph_of(values, is_chain):
    graph = dp.Flow()
    nodes = []
    for index, value in enumerate(values):
        after = nodes[-1] if is_chain and nodes else None
        nodes.append(graph.node(f"node {index}", partial(echo, value), after=after))
    return graph, nodes


def flow(ctx, values, is_chain):
    graph, nodes = graph_of(values, is_chain)
    return dp.flow(ctx, graph, outputs=nodes, workers=THREADS).outputs


async def async_flow(ctx, values, is_chain):
    graph, nodes = graph_of(values, is_chain)
    return (await dp.flow(ctx, graph, outputs=nodes, workers=THREADS)).outputs


def on_lambdas(values):
    """Map in parts of 50 in the simulated Region, which keeps its histories in memory."""
    from benchmarks.region import Region

    results = []

    def handler(event, ctx):
        workers = dp.Lambdas(WORKERS, part_size=50, inside=dp.Threads(1))
        results[:] = dp.map_steps(ctx, remote_echo, values, workers=workers).results()

    Region(handler).run({})
    return results


# The cache.


def cached_map(values, **options):
    options = {"workers": PROCESSES, "progress": False} | options
    return durable_local.cached_map(echo, values, **options)


def async_cached_map(values):
    return durable_local.cached_map(echo_async, values, progress=False)


def cached_imap(values):
    return list(durable_local.cached_imap(echo, iter(values), workers=PROCESSES, progress=False))


def cached_calls(values):
    cached_echo = durable_local.cached(progress=False)(echo)
    return [cached_echo(value) for value in values]


def async_cached_calls(values):
    cached_echo = durable_local.cached(progress=False)(echo_async)

    async def call_each():
        return [await cached_echo(value) for value in values]

    return asyncio.run(call_each())


def joblib_backend(values):
    import joblib

    durable_local.register_joblib()
    with joblib.parallel_config(backend="durable", progress=False):
        return joblib.Parallel(WORKERS)(joblib.delayed(echo)(value) for value in values)


# The peers.


def joblib_memory():
    import joblib

    # Warm workers stay in the directory in which they were started.
    return joblib.Memory(os.path.abspath("memory"), verbose=0)


def memory_calls(values):
    cached_echo = joblib_memory().cache(echo)
    return [cached_echo(value) for value in values]


def memory_map(values, prefer="processes"):
    import joblib

    call = joblib.delayed(joblib_memory().cache(echo))
    return joblib.Parallel(WORKERS, prefer=prefer)(call(value) for value in values)


def thread_pool(values):
    """Pass the values to a pool and back as pickles, and store nothing."""
    with ThreadPoolExecutor(WORKERS) as pool:
        pickles = pool.map(lambda data: pickle.dumps(pickle.loads(data)), map(pickle.dumps, values))
        return [pickle.loads(data) for data in pickles]


def dask_graph(values, is_chain):
    import dask.threaded

    graph = {}
    for index, value in enumerate(values):
        before = [f"node {index - 1}"] if is_chain and index else []
        graph[f"node {index}"] = (lambda *_, value=value: value, *before)
    return dask.threaded.get(graph, list(graph), num_workers=WORKERS)


def bare_database():
    """Open a table of values that is synced at each commit, as our store is."""
    database = sqlite3.connect("bare.db", isolation_level=None)
    database.execute("PRAGMA journal_mode = WAL")
    database.execute("PRAGMA synchronous = FULL")
    database.execute("CREATE TABLE IF NOT EXISTS results (value)")
    return closing(database)


def commit_loop(values):
    """Commit each result's pickle to SQLite, which is the least that a durable step can do."""
    results = []
    with bare_database() as database:
        for value in values:
            data = pickle.dumps(echo(value))
            database.execute("INSERT INTO results VALUES (?)", [data])
            results.append(pickle.loads(data))
    return results
