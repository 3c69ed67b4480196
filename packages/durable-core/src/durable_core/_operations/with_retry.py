"""with_retry runs a whole block of operations again when it fails."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from durable_core._basics.retry import RetryStrategy
from durable_core._engine.scope import Scope
from durable_core._history.ids import Kinds
from durable_core._operations.attempt import retry_delay
from durable_core._operations.child import ContextSlot, run_child
from durable_core._operations.wait import wait
from durable_core._serde import Serde

T = TypeVar("T")


def with_retry(
    scope: Scope,
    body: Callable[[Scope, int], T],
    name: str | None,
    retry: RetryStrategy,
    serde: Serde[T] | None,
) -> T:
    slot = ContextSlot.reserve(scope, Kinds.CHILD, name)

    def attempts(child: Scope) -> Any:
        attempt = 1
        while True:
            try:
                return child.routine.call(child, partial(body, child, attempt))
            except Exception as error:
                if (delay := retry_delay(slot, retry, error, attempt)) is None:
                    raise
            wait(child, delay, f"{name}-backoff-{attempt}" if name else None)
            attempt += 1

    return run_child(slot, attempts, serde)
