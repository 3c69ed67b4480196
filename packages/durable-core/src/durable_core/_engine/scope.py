"""A scope numbers the operations of one context."""

import weakref
from collections.abc import Callable
from typing import Any

from durable_core._basics.errors import UsageError
from durable_core._engine.strand import Strand
from durable_core._history.ids import Identity, Kind, operation_id
from durable_core._history.journal import Journal
from durable_core._history.records import Record

_VIRTUAL_DEPTH = 4  # how many virtual contexts, one at the start of another, are looked through


def first_record(journal: Journal, id: str) -> Record | None:
    """The record at `id` or, if that is a virtual context, of the first operation in it."""
    for _ in range(_VIRTUAL_DEPTH):
        if record := journal.get(id):
            return record
        id = operation_id(id, 1)
    return None


class Scope:
    def __init__(self, strand: Strand, identity: Identity) -> None:
        self.strand = strand
        self.identity = identity
        """That of its context. It is `closed` if the context has finished."""
        self.context: Callable[[], object] = type(None)
        """A weak reference to the context that user code was given for it."""
        self._count = 0
        self._outer = strand.active if isinstance(strand.active, Scope) else None

    def next_identity(self, kind: Kind, name: str | None) -> Identity:
        self.check_usable()
        if name is not None and type(name) is not str:
            if not isinstance(name, str):
                raise TypeError(f"A name must be text, not {name!r}.")
            name = str.__str__(name)  # an enum's member would be shown by its Python name
        self._count += 1
        label = name or f"{kind.label}#{self._count}"
        path = f"{self.identity.path}/{label}" if self.identity.path else label
        return self.identity.child(kind, self._count, name, path)

    @property
    def count(self) -> int:
        """How many positions have been taken."""
        return self._count

    @property
    def next_id(self) -> str:
        return operation_id(self.identity.id, self._count + 1)

    def serve_through(self, context: object) -> None:
        self.context = weakref.ref(context)

    def fork(self, strand: Strand, identity: Identity, count: int) -> "Scope":
        """A scope for a forked strand, which goes on after `count` positions."""
        other = strand.active = Scope(strand, identity)
        other._count = count
        if identity.id == self.identity.id:
            other._outer = self._outer
        return other

    def catch_up(self, fork: "Scope") -> None:
        """Pass over the positions that a fork has taken."""
        self._count = max(self._count, fork._count)

    def check_usable(self) -> None:
        strand = self.strand
        if strand.active is not self or not strand.is_current:
            raise UsageError(self._why_unusable())
        if strand.signal is not None:
            raise strand.signal

    @property
    def is_replaying(self) -> bool:
        strand = self.strand
        if strand.is_live:
            return False
        if self.identity.closed or strand.has_run_before:
            return True
        if first_record(strand.journal, self.next_id):
            return True
        return self._outer is not None and self._outer.is_replaying

    def _why_unusable(self) -> str:
        mine = f"The context of {self}"
        active = self.strand.active
        if active is self:
            return (
                f"{mine} was used on another thread, or in a forked process. "
                "Use durable_parallel for concurrent work."
            )
        if isinstance(active, Scope):
            return (
                f"{mine} was used inside {active}. A child or a branch "
                "must use the context that it is given, and that context ends with it."
            )
        return (
            f"{mine} was used inside a step, or after it had ended. A step cannot start durable "
            "operations: group them with ctx.run_in_child_context instead."
        )

    def __str__(self) -> str:
        return self.identity.path or "the handler"

    def __reduce__(self) -> Any:
        raise UsageError(
            f"the context of {self} cannot leave its process. "
            "A branch must use the context that it is given, not its parent's"
        )
