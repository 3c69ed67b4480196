"""Random programs of steps without names of their own, edits to them, and a twin with no SDK.

A program is a list of steps, each a `(function, number)`. One of its steps has a bug at first. No
two steps have the same number, so the log shows which one has run.
"""

import asyncio
import sqlite3
from contextlib import closing
from functools import partial
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

from durable_runtime import durable
from support import NEVER

world = SimpleNamespace(program=[], broken_number=None, name=None, log=[])
"""The log lists the steps that have succeeded."""


def perform(step):
    if step[1] == world.broken_number:
        raise OSError("a bug")
    world.log.append(step)
    return list(step)


def charge(number):
    return perform(("charge", number))


def ship(number):
    return perform(("ship", number))


class Customer:
    def __init__(self, number):
        self.record = {"id": number}
        self.visits = 0

    def charge(self):
        result = perform(("method", self.record["id"]))
        self.visits += 1
        return result


def row_of(number):
    with closing(sqlite3.connect(":memory:")) as database:
        database.row_factory = sqlite3.Row
        return database.execute("SELECT ? AS id", [number]).fetchone()


@durable
def callee(event, ctx):
    return ctx.step(lambda: perform(("invoke", event["id"])), name="work", retry=NEVER)


def function_of(step):
    """Each kind of step is bound to its number in another way."""
    kind, number = step
    order = {"id": number}
    scalar = np.int64(number)
    row = row_of(number)
    functions = {
        "charge": partial(charge, number),
        "ship": partial(ship, number=number),
        "closure": lambda: perform(("closure", number)),
        "dict": lambda: perform(("dict", order["id"])),
        "numpy": lambda: perform(("numpy", int(scalar))),
        "row": lambda: perform(("row", row["id"])),
        "method": Customer(number).charge,
    }
    return functions[kind]


def run_step(step, ctx):
    kind, number = step
    if kind == "invoke":
        return ctx.invoke("callee", {"id": number}, name=world.name)
    if kind == "condition":
        return ctx.wait_for_condition(
            lambda state: perform(("condition", number)),
            initial=None,
            poll=lambda state, attempt: None,
            name=world.name,
        )
    return ctx.step(function_of(step), name=world.name, retry=NEVER)


def in_sequence(ctx):
    return [run_step(step, ctx) for step in world.program]


def in_one_child(ctx):
    return ctx.run_in_child_context(in_sequence)


def each_in_a_child(ctx):
    return [ctx.run_in_child_context(partial(run_step, step)) for step in world.program]


async def awaited(ctx):
    return [await run_step(step, ctx) for step in world.program]


async def in_tasks(ctx):
    async def task(step):
        return await run_step(step, ctx)

    results = await asyncio.gather(*map(task, world.program), return_exceptions=True)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


handlers = st.sampled_from([in_sequence, in_one_child, each_in_a_child, awaited, in_tasks])
kinds = st.sampled_from(
    ["charge", "ship", "closure", "dict", "numpy", "row", "method", "invoke", "condition"]
)
names = st.sampled_from([None, "shared"])
programs = st.lists(kinds, min_size=1, max_size=5).map(
    lambda drawn: [(kind, number) for number, kind in enumerate(drawn)]
)


@st.composite
def edits_of(draw, program):
    """Return the program after up to two edits."""
    edited = list(program)
    for new_number in range(100, 100 + draw(st.integers(0, 2))):
        edit = draw(st.sampled_from(["insert", "remove", "reorder", "other code", "other value"]))
        if edit == "insert" or not edited:
            edited.insert(draw(st.integers(0, len(edited))), (draw(kinds), new_number))
            continue
        index = draw(st.integers(0, len(edited) - 1))
        kind, number = edited.pop(index)
        if edit == "reorder":
            edited.insert(draw(st.integers(0, len(edited))), (kind, number))
        elif edit == "other code":
            edited.insert(index, (draw(kinds), number))
        elif edit == "other value":
            edited.insert(index, (kind, new_number))
    return edited


def twin(program):
    return [list(step) for step in program]
