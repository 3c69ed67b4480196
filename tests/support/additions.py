"""Workflows that write what has been added to format 1 since its first release.

tests/saved/ holds runs of them, so they must not change. Add a new workflow instead.
"""

import asyncio
from functools import partial
from hashlib import sha256
from types import SimpleNamespace

import durable_parallel as dp
from durable_core import Pickle
from durable_runtime import durable
from support.formats import ALL, NEVER, ONE, divide, step

LARGE = "large " * 20_000


class Blobs:
    """Holds the two blobs that `data` stores."""

    def put(self, key, data):
        assert data == self.get(key)

    def get(self, key):
        known = LARGE.encode(), f'"{LARGE}"'.encode()
        return next((each for each in known if sha256(each).hexdigest() == key), None)


@durable(blobs=Blobs())
def data(event, ctx):
    import numpy
    import pandas
    import polars
    import pyarrow

    table = {"n": [1, 2]}
    stored = [
        step(ctx, "numpy", lambda: numpy.arange(3)).tolist(),
        step(ctx, "pandas", partial(pandas.DataFrame, table)).to_dict("list"),
        step(ctx, "polars", partial(polars.DataFrame, table)).to_dict(as_series=False),
        step(ctx, "pyarrow", partial(pyarrow.table, table)).to_pydict(),
        step(ctx, "pickle", partial(SimpleNamespace, n=1), serde=Pickle()).n,
        len(step(ctx, "buffer", LARGE.encode)),
        len(step(ctx, "text", lambda: LARGE)),
    ]
    ctx.wait(60)
    return stored


@durable
def stream(event, ctx):
    results = []
    for n in dp.imap(ctx, abs, [-1, -2, -3], name="s", window=2, workers=ONE):
        results.append(n)
        ctx.wait(60)
    return results


@dp.remote
def share(total, ctx, n):
    ctx.wait(60)
    return step(ctx, "share", lambda: divide(total, n), retry=NEVER)


@durable
def parts(event, ctx):
    options = {"workers": dp.Lambdas(2, inside=ONE), "completion": ALL}
    batch = dp.map(ctx, partial(share, 6), [1, 0, 3], name="m", **options)
    return batch.results(skip_failed=True), [each.path for each in batch.errors()]


@durable
def races(event, ctx):
    never, answer = ctx.start_invoke("nowhere"), ctx.create_callback()
    winners = [ctx.wait_any(each, timeout=600) for each in ([answer], [answer, never])]
    ctx.wait(60)
    return [each is answer for each in winners]


@durable
async def tasks(event, ctx):
    async def errand(n):
        await ctx.wait(60 * n)
        return await step(ctx, "errand", lambda: n)

    async def both(inner):
        return await asyncio.gather(inner.wait(5), asyncio.create_task(errand_in(inner)))

    async def errand_in(inner):
        return await step(inner, "inner")

    return await asyncio.gather(errand(1), errand(2), ctx.run_in_child_context(both))


WORKFLOWS = {each.__name__: each for each in (data, stream, parts, races, tasks)}
