"""`ctx.wait_until` waits for a moment, in plain and in async handlers."""

from datetime import UTC, datetime, timedelta, timezone

import pytest

from durable_core import replay_safe
from durable_local import Faults
from support import error_of, result_of, run

REPLAYED = Faults(replay_always=True)


def plain(offset, ctx):
    when = replay_safe.now(ctx).astimezone(timezone(timedelta(hours=9))) + offset
    ctx.wait_until(when, name="due")
    return (replay_safe.now(ctx) - when).total_seconds()


async def with_await(offset, ctx):
    when = await replay_safe.now(ctx) + offset
    await ctx.wait_until(when, name="due")
    return (await replay_safe.now(ctx) - when).total_seconds()


@pytest.mark.parametrize("body", [plain, with_await])
def test_it_ends_at_the_moment_and_never_before(body):
    offset = timedelta(days=31, milliseconds=500)

    seconds_late = result_of(lambda ctx: body(offset, ctx), faults=REPLAYED)

    assert 0 <= seconds_late < 60


@pytest.mark.parametrize("body", [plain, with_await])
def test_a_moment_in_the_past_does_not_suspend(body):
    finished = run(lambda ctx: body(timedelta(seconds=-1), ctx))

    assert finished.status == "SUCCEEDED"
    assert finished.invocations == 1


def test_replay_of_a_past_moment_finds_the_operations_after_it():
    def body(ctx):
        ctx.wait_until(datetime(2020, 1, 1, tzinfo=UTC))
        ctx.wait(1)
        return ctx.step(lambda: "after")

    assert result_of(body, faults=REPLAYED) == "after"


@pytest.mark.parametrize(
    ("when", "error_type", "hint"),
    [
        (datetime(2030, 1, 1), "ValueError", "time zone"),
        (timedelta(days=1), "TypeError", "use wait"),
        (datetime(2999, 1, 1, tzinfo=UTC), "LimitError", "continue_as_new"),
    ],
)
def test_a_moment_that_cannot_be_waited_for_is_refused(when, error_type, hint):
    error = error_of(lambda ctx: ctx.wait_until(when))

    assert error.error_type == error_type
    assert hint in error.message
