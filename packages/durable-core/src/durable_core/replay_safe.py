"""Random numbers, times and ids that replay as they first were. Each is a step."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from random import SystemRandom
from typing import TYPE_CHECKING, TypeVar

from durable_core._api.context import Context, scope_of
from durable_core._serde import Serde
from durable_core._serde.default import DEFAULT

if TYPE_CHECKING:
    from uuid import UUID

__all__ = ["now", "random", "timestamp", "uuid4"]

T = TypeVar("T")


def random(ctx: Context, *, name: str | None = "random") -> float:
    """A number from 0 up to, but not including, 1."""
    return _record(ctx, SystemRandom().random, name)


def now(ctx: Context, *, name: str | None = "now") -> datetime:
    """The time in UTC, to the millisecond."""
    clock = scope_of(ctx).strand.invocation.now
    epoch = datetime.fromtimestamp(0, UTC)
    return _record(ctx, lambda: epoch + timedelta(milliseconds=int(clock() * 1000)), name)


def timestamp(ctx: Context, *, name: str | None = "timestamp") -> float:
    """The time in seconds since the Unix epoch."""
    return _record(ctx, scope_of(ctx).strand.invocation.now, name)


def uuid4(ctx: Context, *, name: str | None = "uuid4") -> UUID:
    """A random UUID."""
    import uuid

    return _record(ctx, uuid.uuid4, name)


def _record(ctx: Context, fn: Callable[[], T], name: str | None) -> T:
    serde: Serde[T] = DEFAULT  # the handler's own may not know these types
    return ctx.step(fn, name=name, serde=serde)
