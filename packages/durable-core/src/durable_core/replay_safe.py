"""Random numbers, times and ids that replay as they first were. Each is a step."""

from __future__ import annotations

from datetime import UTC, datetime, timedelta
from random import SystemRandom
from typing import TYPE_CHECKING

from durable_core._api.context import Context, scope_of

if TYPE_CHECKING:
    from uuid import UUID

__all__ = ["now", "random", "timestamp", "uuid4"]


def random(ctx: Context, *, name: str | None = "random") -> float:
    """A number from 0 up to, but not including, 1."""
    return ctx.step(SystemRandom().random, name=name)


def now(ctx: Context, *, name: str | None = "now") -> datetime:
    """The time in UTC, to the millisecond."""
    clock = scope_of(ctx).strand.invocation.now
    epoch = datetime.fromtimestamp(0, UTC)
    return ctx.step(lambda: epoch + timedelta(milliseconds=int(clock() * 1000)), name=name)


def timestamp(ctx: Context, *, name: str | None = "timestamp") -> float:
    """The time in seconds since the Unix epoch."""
    return ctx.step(scope_of(ctx).strand.invocation.now, name=name)


def uuid4(ctx: Context, *, name: str | None = "uuid4") -> UUID:
    """A random UUID."""
    import uuid

    return ctx.step(uuid.uuid4, name=name)
