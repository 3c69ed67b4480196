"""Random numbers, times and ids that replay as they first were. Each is a step."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar, cast, overload

from durable_core._api.base_context import BaseAsyncContext, BaseContext, scope_of
from durable_core._api.context import Context
from durable_core._basics.delays import random_fraction
from durable_core._serde import Serde
from durable_core._serde.default import DEFAULT

if TYPE_CHECKING:
    from uuid import UUID

__all__ = ["now", "random", "timestamp", "uuid4"]

T = TypeVar("T")


@overload
def random(ctx: Context, *, name: str | None = ...) -> float: ...
@overload
def random(ctx: BaseAsyncContext, *, name: str | None = ...) -> Coroutine[Any, Any, float]: ...
def random(ctx: BaseContext, *, name: str | None = "random") -> Any:
    """Return a random number from 0 up to, but not including, 1. Replay returns the same one.

    Args:
        ctx: The context in which to run the step. With an async context, await the result.
        name: The step's label in the history.
    """
    return _record(ctx, random_fraction, name)


@overload
def now(ctx: Context, *, name: str | None = ...) -> datetime: ...
@overload
def now(ctx: BaseAsyncContext, *, name: str | None = ...) -> Coroutine[Any, Any, datetime]: ...
def now(ctx: BaseContext, *, name: str | None = "now") -> Any:
    """Return the time in UTC, to the millisecond. Replay returns the same time.

    Args:
        ctx: The context in which to run the step. With an async context, await the result.
        name: The step's label in the history.
    """
    clock = scope_of(ctx).routine.invocation.now
    epoch = datetime.fromtimestamp(0, UTC)
    return _record(ctx, lambda: epoch + timedelta(milliseconds=int(clock() * 1000)), name)


@overload
def timestamp(ctx: Context, *, name: str | None = ...) -> float: ...
@overload
def timestamp(ctx: BaseAsyncContext, *, name: str | None = ...) -> Coroutine[Any, Any, float]: ...
def timestamp(ctx: BaseContext, *, name: str | None = "timestamp") -> Any:
    """Return the time in seconds since the Unix epoch. Replay returns the same time.

    Args:
        ctx: The context in which to run the step. With an async context, await the result.
        name: The step's label in the history.
    """
    return _record(ctx, scope_of(ctx).routine.invocation.now, name)


@overload
def uuid4(ctx: Context, *, name: str | None = ...) -> UUID: ...
@overload
def uuid4(ctx: BaseAsyncContext, *, name: str | None = ...) -> Coroutine[Any, Any, UUID]: ...
def uuid4(ctx: BaseContext, *, name: str | None = "uuid4") -> Any:
    """Return a random UUID. Replay returns the same one.

    Args:
        ctx: The context in which to run the step. With an async context, await the result.
        name: The step's label in the history.
    """
    import uuid

    return _record(ctx, uuid.uuid4, name)


def _record(ctx: BaseContext, fn: Callable[[], T], name: str | None) -> T:
    serde: Serde[T] = DEFAULT  # The handler's own serde may not know these types.
    return cast(Context, ctx).step(fn, name=name, serde=serde)
