"""A scope numbers the operations of one context."""

import inspect
from collections.abc import Callable
from types import CodeType
from typing import Any

from durable_core._basics.errors import ContinueAsNew, UsageError
from durable_core._engine.routine import Routine
from durable_core._history.ids import Identity, Kind, operation_id
from durable_core._history.journal import Journal
from durable_core._history.records import Record

# A virtual context may begin with another. `first_record` looks through this many levels.
_VIRTUAL_DEPTH = 4


def first_record(journal: Journal, id: str) -> Record | None:
    """Return the record at `id` or, for a virtual context, that of its first operation."""
    for _ in range(_VIRTUAL_DEPTH):
        record = journal.get(id)
        if record:
            return record
        id = operation_id(id, 1)
    return None


class Scope:
    """The SDK's side of one context. It gives each operation the next position, and so its id."""

    continuation: ContinueAsNew | None = None
    """The signal that the handler's `continue_as_new` has raised. It holds even if caught."""

    belongs_to_task = False
    """Whether its positions are those of an async task, which may have several operations open."""

    def __init__(self, routine: Routine, identity: Identity) -> None:
        self.routine = routine
        self.identity = identity
        """The identity of its context, which is `closed` if the context has finished."""
        self.context: Callable[[], object] = type(None)
        """A weak reference to the context that user code was given for it."""
        self.blocks = 0
        """How many compensating blocks it has had."""
        self.nursery: Any = None
        """The object of durable_parallel that runs the context's function, if that is async."""
        self.inboxes: dict[str, Any] = {}
        """The `Cursor` of each inbox that the context has opened, by name."""
        self.count = 0
        """How many positions have been taken."""
        self.outer = routine.active if isinstance(routine.active, Scope) else None

    def next_identity(self, kind: Kind, name: str | None, is_name_in_path: bool = True) -> Identity:
        """Take the next position, and return the identity of the operation that is there."""
        self.check_usable()
        if name is not None and type(name) is not str:
            if not isinstance(name, str):
                raise TypeError(f"A name must be text, not {name!r}.")
            name = str.__str__(name)  # An enum's member would be shown by its Python name.
        self.count += 1
        if not is_name_in_path:
            return self.identity.child(kind, self.count, name, f"{kind.label}#{self.count}")
        return self.identity.child(kind, self.count, name)

    @property
    def next_id(self) -> str:
        """The id that the next operation will have."""
        return operation_id(self.identity.id, self.count + 1)

    def fork(self, routine: Routine, identity: Identity, count: int) -> "Scope":
        """Return the scope of a forked routine, which goes on after `count` positions."""
        other = Scope(routine, identity)
        routine.active = other
        other.count = count
        if identity.id == self.identity.id:
            other.outer = self.outer
        return other

    def catch_up(self, fork: "Scope") -> None:
        """Pass over the positions that a fork has taken."""
        if fork.count > self.count:
            self.count = fork.count

    def check_usable(self) -> None:
        """Raise `UsageError`, or a latched signal, unless the caller may start operations here."""
        routine = self.routine
        if routine.active is not self or not routine.is_current:
            raise UsageError(self._why_unusable())
        if routine.signal is not None:
            raise routine.signal

    @property
    def is_replaying(self) -> bool:
        """Whether the history shows that an earlier invocation has passed this point."""
        routine = self.routine
        if routine.is_live:
            return False
        if self.identity.closed or routine.has_run_before:
            return True
        if first_record(routine.journal, self.next_id):
            return True
        return self.outer is not None and self.outer.is_replaying

    def _why_unusable(self) -> str:
        subject = f"The context of {self}"
        active = self.routine.active
        if active is self:
            return (
                f"{subject} was used on another thread, or in a forked process. "
                "Use durable_parallel for concurrent work."
            )
        if isinstance(active, Scope):
            return (
                f"{subject} was used inside {active}. A child or a branch "
                "must use the context that it is given, and that context ends with it."
            )
        return (
            f"{subject} was used inside a step, or after it had ended. A step cannot start durable "
            "operations: group them with ctx.run_in_child_context instead."
        )

    def __str__(self) -> str:
        return self.identity.path or "the handler"

    def __reduce__(self) -> Any:
        raise UsageError(
            f"the context of {self} cannot leave its process. "
            "A branch must use the context that it is given, not its parent's"
        )


class DecoratedAsyncScope(Scope):
    """The scope of an async handler under a plain decorator, which must return the coroutine.

    If the decorator runs it instead, as with `asyncio.run`, the context is never made async. The
    decorator itself may use the context as plain code, so only the handler's own calls are refused.
    """

    handler_code: CodeType

    @classmethod
    def take_over(cls, scope: Scope, handler_code: CodeType) -> None:
        """Make `scope` one of this class, so that no other handler pays for the check."""
        scope.__class__ = cls
        vars(scope)["handler_code"] = handler_code

    def check_usable(self) -> None:
        super().check_usable()
        if self.nursery is not None:
            return
        frame = inspect.currentframe()
        while frame is not None:
            if frame.f_code is self.handler_code:
                raise UsageError(
                    f"{self.handler_code.co_name} is async, but a decorator runs it on an event "
                    "loop of its own, as asyncio.run does. Remove that decorator, or have it "
                    "return the coroutine: @durable runs async handlers itself."
                )
            frame = frame.f_back
