"""A scope numbers the operations of one context."""

from threading import get_ident
from typing import Any, Self

from durable_core._errors import LimitError, UsageError
from durable_core._ids import operation_id
from durable_core._slot import Kind, Place, Slot, first_record
from durable_core._strand import Strand
from durable_core.limits import CONTEXT_DEPTH
from durable_core.service import FINISHED


class Scope:
    def __init__(self, strand: Strand, *, closed: bool = False) -> None:
        self.strand = strand
        self.prefix = ""
        self.parent_id: str | None = None
        self.path = ""
        self.depth = 0
        self.closed = closed
        self._count = 0
        self._outer: Scope | None = None

    @classmethod
    def inside(cls, slot: Slot) -> Self:
        place, strand = slot.place, slot.strand
        if place.depth >= CONTEXT_DEPTH:
            message = f"Contexts may nest {CONTEXT_DEPTH} deep, and {place.path} is deeper."
            raise strand.abort(LimitError(f"{message} Use a loop, or ctx.recurse."))
        finished = slot.record is not None and slot.record.status in FINISHED
        scope = cls(strand, closed=place.closed or finished)
        scope.prefix = place.id
        scope.parent_id = place.id if place.kind.type else place.parent_id
        scope.path = place.path
        scope.depth = place.depth + 1
        scope._outer = strand.active if isinstance(strand.active, Scope) else None
        return scope

    def reserve(self, kind: Kind, name: str | None) -> Slot:
        """Take the next position, and check it against the history."""
        self.check_usable()
        if name is not None and not isinstance(name, str):
            raise TypeError(f"A name must be text, not {name!r}.")
        self._count += 1
        label = name or f"{kind.label}#{self._count}"
        path = f"{self.path}/{label}" if self.path else label
        return Slot.claim(self.strand, self.place(kind, self._count, name, path))

    def place(self, kind: Kind, position: int | str, name: str | None, path: str) -> Place:
        id = operation_id(self.prefix, position)
        return Place(kind, id, self.parent_id, name, path, self.depth, self.closed)

    def check_usable(self) -> None:
        strand = self.strand
        if strand.active is not self or strand.thread != get_ident():
            raise UsageError(self._why_unusable())
        if strand.signal is not None:
            raise strand.signal

    @property
    def is_replaying(self) -> bool:
        strand = self.strand
        if strand.is_live:
            return False
        if self.closed or strand.has_run_before:
            return True
        if first_record(strand.journal, operation_id(self.prefix, self._count + 1)):
            return True
        return self._outer is not None and self._outer.is_replaying

    def _why_unusable(self) -> str:
        mine = f"The context of {self.path or 'the handler'}"
        active = self.strand.active
        if active is self:
            return f"{mine} was used on another thread. Use durable_parallel for concurrent work."
        if isinstance(active, Scope):
            return (
                f"{mine} was used inside {active.path or 'the handler'}. A child or a branch "
                "must use the context that it is given, and that context ends with it."
            )
        return (
            f"{mine} was used inside a step, or after it had ended. A step cannot start durable "
            "operations: group them with ctx.run_in_child_context instead."
        )

    def __reduce__(self) -> Any:
        raise UsageError(
            f"the context of {self.path or 'the handler'} cannot leave its process. "
            "A branch must use the context that it is given, not its parent's"
        )
