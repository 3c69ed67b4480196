"""Drawn programs are cancelled at a drawn moment. Whatever has run must be undone, and only that.

A program is a list of nodes, each a kind, a name and, for a group, the programs in it. Every
program runs in a compensating block, and stores the node at which it was handed `Cancelled`.
"""

import asyncio
import random
from collections import Counter, defaultdict
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import Cancelled, StepInfo
from durable_local import Faults
from support.cancellable_shop import HOUR, Shop

PLAIN_GROUPS = ["child", "virtual", "map"]
ASYNC_GROUPS = [*PLAIN_GROUPS, "plain child", "gather", "gather", "group", "group"]


def draw_program(rng, is_async, name="p", depth=0):
    program = []
    for position in range(rng.randint(1, 3)):
        kinds = ["step", "step", "step", "wait"]
        if is_async:
            kinds += ["async step", "sleep"]
        if depth < 2 and rng.random() < 0.6 - 0.2 * depth:
            kinds = ASYNC_GROUPS if is_async else PLAIN_GROUPS
        kind = rng.choice(kinds)
        node_name = f"{name}.{position}"
        inner = []
        if kind in ASYNC_GROUPS:
            count = 2 if kind in ("map", "gather", "group") else 1
            is_inner_async = is_async and kind != "plain child"
            for index in range(count):
                inner.append(draw_program(rng, is_inner_async, f"{node_name}.{index}", depth + 1))
        program.append((kind, node_name, inner))
    return program


class Trial(Shop):
    """One run of a program. It cancels itself in the step with the number `cancel_in_step`."""

    def __init__(self, faults, cancel_in_step):
        super().__init__(faults)
        self.cancel_in_step = cancel_in_step
        self.keys = defaultdict(set)
        """By effect, the idempotency keys of the steps that have had it."""
        self.finished = set()
        """The names of the programs that have run to their end."""
        self.places = []
        """Pairs of where `Cancelled` was raised, and where the history says that it was."""

    def undo(self, name, info: StepInfo):
        self.effects.append(f"undo {name}")
        self.keys[f"undo {name}"].add(info.idempotency_key)

    def work(self, name, info: StepInfo):
        self.keys[f"do {name}"].add(info.idempotency_key)
        self.effects.append(f"do {name}")
        if len(self.effects) == self.cancel_in_step:
            self.run.cancel()

    async def work_async(self, name, info: StepInfo):
        await asyncio.sleep(0)
        self.work(name, info)
        await asyncio.sleep(0.001)

    def run_plain(self, ctx, program):
        with ctx.compensating() as undo:
            for kind, name, inner in program:
                try:
                    self.run_plain_node(ctx, undo, kind, name, inner)
                except Cancelled:
                    self.places.append((name, ctx.step(partial(str, name))))
                    raise
        self.finished.add(program_of(name))

    def run_plain_node(self, ctx, undo, kind, name, inner):
        if kind == "step":
            ctx.step(partial(self.work, name))
            undo.add(partial(self.undo, name))
        elif kind == "wait":
            ctx.wait(HOUR)
        elif kind == "map":
            dp.map(ctx, self.run_plain, inner)
        else:
            body = partial(self.run_plain, program=inner[0])
            ctx.run_in_child_context(body, virtual=kind == "virtual")

    async def run_async(self, ctx, program):
        async with ctx.compensating() as undo:
            for kind, name, inner in program:
                try:
                    await self.run_async_node(ctx, undo, kind, name, inner)
                except* Cancelled:
                    self.places.append((name, await ctx.step(partial(str, name))))
                    raise
        self.finished.add(program_of(name))

    async def run_async_node(self, ctx, undo, kind, name, inner):
        if kind in ("step", "async step"):
            await ctx.step(partial(self.work if kind == "step" else self.work_async, name))
            undo.add(partial(self.undo, name))
        elif kind == "wait":
            await ctx.wait(HOUR)
        elif kind == "sleep":
            await asyncio.sleep(HOUR)
        elif kind == "map":
            await dp.map(ctx, self.run_async, inner)
        elif kind == "gather":
            await asyncio.gather(*(self.run_async(ctx, program) for program in inner))
        elif kind == "group":
            async with asyncio.TaskGroup() as group:
                for program in inner:
                    group.create_task(self.run_async(ctx, program))
        else:
            run = self.run_plain if kind == "plain child" else self.run_async
            body = partial(run, program=inner[0])
            await ctx.run_in_child_context(body, virtual=kind == "virtual")


@pytest.mark.parametrize("mode", ["once", "replayed", "crash"])
@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("seed", range(12))
def test_exactly_the_steps_that_ran_in_open_blocks_are_undone(seed, is_async, mode):
    rng = random.Random(seed)
    program = [*draw_program(rng, is_async), *[("wait", f"p.end{n}", []) for n in range(2)]]
    crash = {rng.choice(["fail_before_write", "fail_after_write"]): rng.randint(2, 14)}
    faults = {"once": {}, "replayed": {"replay_always": True}, "crash": crash}[mode]
    trial = Trial(Faults(**faults), cancel_in_step=rng.randint(1, 5))

    run = trial.open(partial(trial.run_async if is_async else trial.run_plain, program=program))
    run.advance(rng.choice([100, HOUR + 100]))
    if run.status == "RUNNING":
        run.cancel()
    trial.cancel_in_step = None
    trial.skip(rng.choice([0, 5 * HOUR]))
    run.resume()

    assert run.error.error_type == "Cancelled", run.error.stack_trace
    for place, stored_place in trial.places:
        assert place == stored_place
    for effect, count in Counter(trial.effects).items():
        assert len(trial.keys[effect]) == 1
        # A step runs again, under its one key, if its invocation ends before it is stored.
        # `replay_always` spares only the steps that have stored their START, and an undo has not.
        if mode == "crash":
            assert count <= 2
        elif mode == "once" or effect.startswith("do "):
            assert count == 1

    done = {effect[3:] for effect in trial.effects if effect.startswith("do ")}
    undone = [effect[5:] for effect in trial.effects if effect.startswith("undo ")]
    assert set(undone) == {name for name in done if program_of(name) not in trial.finished}
    undone_programs = [program_of(name) for name in dict.fromkeys(undone)]
    for index, outer in enumerate(undone_programs):
        assert not any(later.startswith(f"{outer}.") for later in undone_programs[index + 1 :])


def program_of(node_name):
    return node_name.rpartition(".")[0]
