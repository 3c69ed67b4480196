"""Whichever call fails, nothing with an effect sees two values from one pure step."""

import os
import time
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import Poll
from durable_local import Faults
from support import Tally, error_of, result_of, run, swept


def draw(ctx):
    """A new value each time that it runs, so that a second run shows."""
    return ctx.step(lambda: os.urandom(8).hex(), pure=True)


def act(tally, label, value, ctx, **options):
    return ctx.step(lambda: tally(f"{label} {value}"), **options)


def in_sequence(tally, label, ctx, workers):
    note = lambda kind, value: tally(f"{label}-{kind} {value}")  # noqa: E731
    act(tally, f"{label}-step", draw(ctx) + draw(ctx), ctx)
    act(tally, f"{label}-child", ctx.run_in_child_context(draw, virtual=True), ctx)
    ctx.wait_for_condition(partial(note, "check"), initial=draw(ctx), poll=Poll(bool))
    dp.map_steps(ctx, partial(note, "item"), [draw(ctx)], workers=workers)
    dp.parallel(ctx, [partial(act, tally, f"{label}-branch", draw(ctx))], workers=workers)
    for flat in (False, True):
        (value,) = dp.parallel(ctx, [draw], workers=workers, flat=flat).results()
        act(tally, f"{label}-after-{flat}", value, ctx)


def in_branches(tally, label, ctx, workers):
    branch = lambda inner, n: in_sequence(tally, n, inner, dp.Threads(1))  # noqa: E731
    dp.map(ctx, branch, range(2), workers=workers).raise_for_failures()


def in_a_flow(tally, label, ctx, workers):
    graph = dp.Flow()
    first = graph.node("first", draw)
    relay = graph.node("relay", lambda node: node.value(first), after=first)
    ends = [
        graph.node(f"after {a.name}", lambda n, a=a: act(tally, a.name, n.value(a), n), after=a)
        for a in (first, relay)
    ]
    dp.flow(ctx, graph, outputs=ends, workers=workers)


@pytest.mark.sweep
@pytest.mark.parametrize("fault", ["fail_before_write", "fail_after_write"])
@pytest.mark.parametrize("program", [in_sequence, in_branches, in_a_flow])
def test_an_effect_sees_one_value_whichever_call_fails(program, fault, workers, tmp_path):
    def seen(call):
        tally = Tally(tmp_path / str(call))
        body = lambda ctx: program(tally, "top", ctx, workers)  # noqa: E731
        finished = run(body, faults=Faults(**{fault: call}))
        assert finished.status == "SUCCEEDED", finished.tree()
        return finished.checkpoint_calls, sorted(mark.split()[0] for mark in set(tally.marks))

    calls, labels = seen(None)
    assert len(labels) == len(set(labels)) >= 2
    for call in swept(range(1, calls + 1)):
        assert seen(call)[1] == labels, call


def test_pure_steps_share_a_call_and_replay():
    values = []

    def body(ctx):
        values.append([draw(ctx) for _ in range(100)])
        ctx.wait(1)

    finished = run(body)
    assert (finished.checkpoint_calls, values[0]) == (1, values[1])


def test_a_second_of_pure_work_is_stored_without_being_asked(monkeypatch):
    skipped, real = [], time.monotonic

    def body(ctx):
        for _ in range(3):
            ctx.step(lambda: skipped.append(2), pure=True)

    monkeypatch.setattr(time, "monotonic", lambda: real() + sum(skipped))
    assert run(body).checkpoint_calls == 3


def test_pure_results_are_stored_when_the_handler_fails():
    finished = run(lambda ctx: draw(ctx) / 0)
    assert [each.status for each in finished.operations] == ["SUCCEEDED"]


def test_a_pure_step_may_be_retried():
    assert result_of(lambda ctx: ctx.step(lambda info: 1 / (info.attempt - 1), pure=True)) == 1


def test_pure_and_at_most_once_are_refused_together():
    error = error_of(lambda ctx: ctx.step(int, pure=True, at_most_once=True))
    assert "both pure and at_most_once" in error.message
