"""What a replay can tell about a history that the records do not say.

The local runner takes a survey before it retries a run. Branches then run one at a time, and
contexts that failed are entered too. Positions count the operations in the order of their visit.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from durable_core._basics.failure import Failure
from durable_core.service import ErrorObject


@dataclass
class UndoBlock:
    context_id: str | None
    opened: int
    has_undos: bool = False
    closed: int | None = None
    undone: int | None = None
    """Its undo operations lie from `closed` up to here."""


class Part(NamedTuple):
    """One of the things that a context ran side by side."""

    id: str
    path: str
    error: ErrorObject | None
    record_id: str
    """That of the record which holds it, alone or with others."""
    follows: Sequence[str] = ()
    """The ids of the parts whose ends it depended on."""
    notes: Sequence[str] = ()
    """The ids of other records that belong to it."""
    is_handled: bool = False


@dataclass
class Survey:
    positions: dict[str, int] = field(default_factory=dict)
    at_most_once: set[str] = field(default_factory=set)
    blocks: list[UndoBlock] = field(default_factory=list)
    parts: dict[str, list[Part]] = field(default_factory=dict)
    """By the id of their context."""
    without: dict[str, Callable[[Collection[str]], str]] = field(default_factory=dict)
    """For a record that holds several parts: its payload without the parts that have these ids."""
    inputs: dict[str, Callable[[], str]] = field(default_factory=dict)
    """For an invoke that runs several parts: the payload that today's code would give it."""
    raised_at: dict[str, int] = field(default_factory=dict)
    """Where a context's failure was raised, if that was later than its end."""
    is_concurrent: bool = False
    """Whether async tasks ran, so that an operation need not follow from those before it."""
    held: Collection[str] = ()
    """These seem to never end, which shows the operations that do not depend on them."""
    escaped: list[Failure] = field(default_factory=list)
    """The errors that async tasks ended with."""

    @property
    def position(self) -> int:
        return len(self.positions)

    def note_concurrency(self) -> None:
        self.is_concurrent = True

    def visit(self, id: str) -> None:
        self.positions.setdefault(id, len(self.positions))
