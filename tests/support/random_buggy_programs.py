"""Random programs with bugs, their interpreter, and a plain sequential twin of it.

Each step's result is a hash of its name and of all that its code had been handed. So a result that
a retry should have dropped shows in the program's own, and a step that had to run again gets
another input.
"""

import asyncio
import itertools
import zlib
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace

from hypothesis import strategies as st

import durable_parallel as dp
from durable_core import DurableError
from durable_runtime import durable
from support import ALL, NEVER

world = SimpleNamespace(is_broken=True, log=[])
"""The log has an entry for each run of a step: its name, its input, and whether it succeeded."""

FAILURES = (DurableError, OSError)
bugs = st.sampled_from([False, False, True])
several_bugs = st.lists(bugs, min_size=1, max_size=5).map(tuple)
leaves = st.one_of(
    st.tuples(st.just("step"), st.sampled_from(["plain", "plain", "pure", "once"]), bugs),
    st.tuples(st.just("step"), st.just("plain"), bugs),
    st.just(("bug",)),
    st.sampled_from([("spawn",), ("spawn",), ("until",)]),
    st.tuples(st.just("steps"), several_bugs, st.sampled_from([1, 2, "auto"]), st.booleans()),
    st.tuples(st.just("stream"), several_bugs, st.sampled_from([1, 2, "auto"]), st.booleans()),
)


def composites(inner):
    several = st.lists(inner, min_size=1, max_size=3).map(tuple)
    wrappers = st.sampled_from(["child", "virtual", "catch", "undo", "finally"])
    return st.one_of(
        st.tuples(st.sampled_from(["sequence", "tasks", "gather"]), several),
        st.tuples(wrappers, st.tuples(inner)),
        st.tuples(st.just("later"), st.tuples(inner, inner)),
        st.tuples(st.just("flow"), st.tuples(inner, inner, inner)),
        st.tuples(st.sampled_from(["nested", "flat", "parts"]), several, st.booleans()),
    )


def named(program, numbers):
    """Each node becomes (kind, name, ...)."""
    kind, *rest = program
    if kind not in ("step", "bug", "steps", "stream", "spawn", "until"):
        rest[0] = tuple(named(each, numbers) for each in rest[0])
    return kind, f"{kind}{next(numbers)}", *rest


programs = st.lists(st.recursive(leaves, composites, max_leaves=6), min_size=1, max_size=3).map(
    lambda parts: named(("sequence", tuple(parts)), itertools.count())
)


def mix(*values):
    return zlib.crc32(repr(values).encode())


def work(name, is_buggy, seen):
    fails = is_buggy and world.is_broken
    world.log.append((name, seen, not fails))
    if fails:
        raise OSError(name)
    return mix(name, seen)


def item(name, seen, numbered):
    return work(f"{name}[{numbered[0]}]", numbered[1], seen)


def step(ctx, name, seen, is_buggy=False, kind="plain"):
    options = {"pure": kind == "pure", "at_most_once": kind == "once", "retry": NEVER}
    return ctx.step(partial(work, f"{kind} {name}", is_buggy, seen), name=name, **options)


@durable
def spawned(event, ctx):
    name, seen = event
    ctx.step(partial(work, f"spawned {name}", False, seen))


FUNCTIONS = {"spawned": spawned}


def ending(batch, is_strict):
    return batch.results() if is_strict else [each.result for each in batch.items]


@dp.remote
def branch(seen, is_caught, ctx, program):
    return run(program, seen, is_caught, ctx)


def run(program, seen, is_caught, ctx):
    """A bug in the code itself is never caught: once it is mended, replay would go another way."""
    match program:
        case "step", name, kind, is_buggy:
            return step(ctx, name, seen, is_buggy, kind)
        case "bug", _:
            if world.is_broken and not is_caught:
                raise KeyError("a bug")
            return seen
        case "spawn", name:
            ctx.spawn("spawned", [name, seen], name=name)
            return seen
        case "until", name:
            ctx.wait_until(datetime(2020, 1, 1, tzinfo=UTC), name=name)
            return seen
        case "steps", name, flags, size, is_strict:
            options = {"batch_size": size, "retry": NEVER} | (
                {} if is_strict else {"completion": ALL}
            )
            batch = dp.map_steps(
                ctx, partial(item, name, seen), enumerate(flags), name=name, **options
            )
            return mix(ending(batch, is_strict))
        case "stream", name, flags, size, is_strict:
            options = {"batch_size": size, "retry": NEVER, "window": 3, "name": name}
            now = [seen]  # a later window sees what the loop has made of the earlier ones
            results = dp.imap(
                ctx, lambda each: item(name, now[0], each), enumerate(flags), **options
            )
            for index in range(len(flags)):
                try:
                    value = next(results)
                except DurableError:
                    if is_strict:
                        raise
                    value = None
                now[0] = step(ctx, f"{name}-{index}", mix(now[0], value))
            return now[0]
        case "sequence" | "tasks" | "gather", _, parts:
            for part in parts:
                seen = run(part, seen, is_caught, ctx)
            return seen
        case (("child" | "virtual") as kind, name, (part,)):
            body = partial(run, part, seen, is_caught)
            return ctx.run_in_child_context(body, name=name, virtual=kind == "virtual")
        case "catch", _, (part,):
            try:
                return run(part, seen, True, ctx)
            except FAILURES:
                return mix(seen, "caught")
        case "undo", name, (part,):
            with ctx.compensating() as undo:
                undo.add(partial(work, f"undo {name}", False, seen), name=name)
                return run(part, seen, is_caught, ctx)
        case "finally", name, (part,):
            value = None
            try:
                return (value := run(part, seen, is_caught, ctx))
            except Exception:
                value = "failed"
                raise
            finally:
                if value is not None:  # and not as the invocation suspends
                    step(ctx, name, mix(seen, value))
        case "later", _, (first, second):
            try:
                seen, failure = run(first, seen, True, ctx), None
            except FAILURES as error:
                seen, failure = mix(seen, "caught"), error
            seen = run(second, seen, is_caught, ctx)
            if failure:
                raise failure
            return seen
        case "flow", name, (left, right, last):
            graph = dp.Flow()
            ends = [
                graph.node(each[1], partial(run, each, seen, is_caught)) for each in (left, right)
            ]
            join = lambda node: run(last, mix(*map(node.value, ends)), is_caught, node)  # noqa: E731
            end = graph.node("end", join, after=ends[0] & ends[1])
            return dp.flow(ctx, graph, outputs=[end], name=name).value(end)
        case kind, name, parts, is_strict:
            options = {"flat": kind == "flat"} | ({} if is_strict else {"completion": ALL})
            if kind == "parts":
                options["workers"] = dp.Lambdas(2, inside=dp.Threads(1))
            fn = partial(branch, seen, is_caught or not is_strict)
            return mix(ending(dp.map(ctx, fn, parts, name=name, **options), is_strict))
    raise AssertionError(program)


async def run_async(program, seen, is_caught, ctx, is_watched=False):
    """What `is_watched` goes on after a failure, and so must not leave tasks running."""
    inner = partial(run_async, ctx=ctx, is_watched=is_watched or is_caught)
    match program:
        case "step", name, kind, is_buggy:
            return await step(ctx, name, seen, is_buggy, kind)
        case "sequence", _, parts:
            for part in parts:
                seen = await inner(part, seen, is_caught)
            return seen
        case "gather", _, parts if not (is_watched or is_caught):
            return mix(await asyncio.gather(*(inner(part, seen, False) for part in parts)))
        case "tasks" | "gather", _, parts:
            tasks = (inner(part, seen, is_caught) for part in parts)
            ends = await asyncio.gather(*tasks, return_exceptions=True)
            for failure in (each for each in ends if isinstance(each, BaseException)):
                raise failure
            return mix(ends)
        case (("child" | "virtual") as kind, name, (part,)):
            body = partial(run_async, part, seen, is_caught, is_watched=is_watched)
            return await ctx.run_in_child_context(body, name=name, virtual=kind == "virtual")
        case "catch", _, (part,):
            try:
                return await inner(part, seen, True)
            except FAILURES:
                return mix(seen, "caught")
        case "undo", name, (part,):
            async with ctx.compensating() as undo:
                undo.add(partial(work, f"undo {name}", False, seen), name=name)
                return await inner(part, seen, is_caught, is_watched=True)
        case "finally", name, (part,):
            try:
                value = await inner(part, seen, is_caught, is_watched=True)
            except Exception:
                await step(ctx, name, mix(seen, "failed"))
                raise
            await step(ctx, name, mix(seen, value))
            return value
    return await ctx.run_in_child_context(partial(run, program, seen, is_caught), virtual=True)


def twin(program, seen, failing, is_async):
    """The result with no SDK, if the steps in `failing` fail."""
    inner, plain = (
        partial(twin, failing=failing, is_async=is_async),
        partial(twin, failing=failing, is_async=False),
    )

    def value(name, seen):
        if name in failing:
            raise OSError(name)
        return mix(name, seen)

    def attempt(is_strict, fn, *arguments):
        try:
            return fn(*arguments)
        except OSError:
            if is_strict:
                raise
            return None

    match program:
        case "step", name, kind, _:
            return value(f"{kind} {name}", seen)
        case "bug" | "spawn" | "until", _:
            return seen
        case "steps", name, flags, _, is_strict:
            return mix([attempt(is_strict, value, f"{name}[{n}]", seen) for n in range(len(flags))])
        case "stream", name, flags, _, is_strict:
            for index in range(len(flags)):
                at_window = seen if index % 3 == 0 else at_window  # noqa: F821
                result = attempt(is_strict, value, f"{name}[{index}]", at_window)
                seen = value(f"plain {name}-{index}", mix(seen, result))
            return seen
        case "tasks" | "gather", _, parts if is_async:
            return mix([inner(part, seen) for part in parts])
        case "sequence" | "tasks" | "gather" | "child" | "virtual" | "undo" | "finally", _, parts:
            for part in parts:
                seen = inner(part, seen)
            return seen
        case "catch", _, (part,):
            result = attempt(False, inner, part, seen)
            return mix(seen, "caught") if result is None else result
        case "later", _, (first, second):
            return plain(second, plain(first, seen))
        case "flow", _, (left, right, last):
            return plain(last, mix(plain(left, seen), plain(right, seen)))
        case _, _, parts, is_strict:
            return mix([attempt(is_strict, plain, part, seen) for part in parts])
    raise AssertionError(program)
