"""The attributes that plain and async contexts share."""

import weakref
from abc import ABC
from functools import cached_property
from typing import TYPE_CHECKING, Any

from durable_core._engine.invocation import CONTEXT_FIELDS
from durable_core._engine.scope import Scope

if TYPE_CHECKING:
    from durable_core._engine.logger import ReplayLogger


class BaseContext:
    """The part of a context that describes the invocation. Subclasses add the operations."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self.__durable__ = scope  # Other packages find the scope under this name.
        scope.context = weakref.ref(self)

    @cached_property
    def logger(self) -> "ReplayLogger":
        """A `logging` adapter that is silent during replay."""
        from durable_core._engine.logger import ReplayLogger  # logging is slow to import

        scope = self._scope
        return ReplayLogger(scope.routine.invocation, scope.identity, lambda: self.is_replaying)

    @property
    def is_replaying(self) -> bool:
        """Whether an earlier invocation has already run this line. Never branch on it."""
        return self._scope.is_replaying

    @property
    def execution_arn(self) -> str:
        """The ARN of the execution."""
        return self._scope.routine.invocation.execution_arn

    @property
    def lambda_context(self) -> Any:
        """Lambda's context object. A worker process gets a copy of its plain fields."""
        return self._scope.routine.invocation.lambda_context

    @property
    def recursive_level(self) -> int:
        """How many `recurse(with_level=True)` calls lie above this execution."""
        return self._scope.routine.invocation.recursive_level

    # A type checker that saw this method would accept any attribute.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """Offer the fields of Lambda's context, which decorators such as Powertools' expect."""
            if name in (
                *CONTEXT_FIELDS,
                "identity",
                "client_context",
                "get_remaining_time_in_millis",
            ):
                return getattr(self.lambda_context, name)
            return object.__getattribute__(self, name)


class BaseAsyncContext(BaseContext, ABC):
    """The base that an async context must have. It exists to be subclassed by other packages.

    It lets core's annotations speak of `durable_parallel.AsyncContext`. A subclass finds its scope
    in `__durable__`, adds the operations, and overrides `is_replaying`. It cannot rely on an
    `__init__` of its own, since a plain context is turned into it by assigning `__class__`.
    """


def scope_of(ctx: BaseContext) -> Scope:
    """Return the scope of a context. Raise `TypeError` if `ctx` is not a context."""
    if not isinstance(ctx, BaseContext):
        raise TypeError(f"The first argument must be the Context, not a {type(ctx).__name__}.")
    return ctx.__durable__
