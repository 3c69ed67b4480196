"""batch_size="auto". A span is the items that a worker is given, and has no record.

    a gap --plan--> a Span --its worker--> Ran: as far as it got in time --cut--> chunks, and a gap

So a chunk's range is decided only as it is stored. It is known by its first index, and its name
holds its range. Replay adopts the stored ones, and plans the gaps between them anew.
"""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from durable_core.extend.operations import (
    ContextSlot,
    Identity,
    Kinds,
    Routine,
    Scope,
    Update,
    size_in_bytes,
)
from durable_core.limits import KIB
from durable_core.service import ErrorObject
from durable_parallel._branches.attempts import Attempts, await_turn
from durable_parallel._branches.base import Piece
from durable_parallel._branches.steps import StepsBody, StepsBranch
from durable_parallel._journal.gate import Abandoned
from durable_parallel._tasks import Cell, Closing, Pace, Ran, Supervisor, Task

_LONGEST = 4  # times the aim: items may turn slow, and other workers should then get their share
_SHORTEST = 0.1
_GROWTH = 16
_MAX_CHUNK_BYTES = (
    48 * KIB
)  # A chunk of twice this size fits a checkpoint, even once it is escaped.
_MOST_RETRIES = 64  # their next attempts are one step, however slow they are
_OF_RACES = (Kinds.LATENESS.subtype, Kinds.SLEEP.subtype)  # See late_branches.py.
_NAME = re.compile(r"map-item(?:s-(\d+))?-(\d+)")


class Sizer:
    """How fast the items have been. A stream keeps one for all of its windows."""

    aim: float = 0.05
    """The seconds of work in a span."""
    seconds_each: float = math.inf
    fastest: float = math.inf
    """Since a stream last asked. Unlike the last, it holds no worker's start."""
    largest: int = 0

    def note(self, count: int, seconds: float) -> None:
        self.seconds_each = max(seconds, 1e-6) / count
        self.fastest = min(self.fastest, self.seconds_each)
        self.largest = max(self.largest, count)

    def items_in(self, seconds: float) -> int:
        fastest, self.fastest = self.fastest, math.inf
        return int(seconds / fastest)

    def next_size(self, left: int, workers: int) -> int:
        aimed = self.aim / self.seconds_each
        share = max(math.ceil(left / workers), _SHORTEST * aimed)
        return max(1, int(min(aimed, share, _GROWTH * self.largest)))


class Cutter(NamedTuple):
    """Makes the branches of one map."""

    scope: Scope
    items: Sequence[Any]
    first_index: int
    sizer: Sizer
    least: int
    """How many items a chunk needs, for the map to stay within the quota of operations."""

    def branches(self, batch: ContextSlot) -> Iterator[StepsBranch]:
        records = batch.routine.journal.children(batch.identity.id) if batch.record else []
        stored = []
        for operation in (each.operation for each in records):
            if operation.get("SubType") in (Kinds.WORKER_DIED.subtype, *_OF_RACES):
                continue
            if name := _NAME.fullmatch(operation.get("Name") or ""):
                start, last = (int(n) - self.first_index for n in (name[1] or name[2], name[2]))
                indexes = range(start, min(last + 1, len(self.items)))
            if not (name and indexes and self.identity(indexes, True).id == operation["Id"]):
                raise batch.mismatch("items in another layout", 'batch_size="auto"')
            stored.append(self.step(indexes, is_chunk=name[1] is not None, is_new=False))
        end = 0
        for branch in sorted(stored, key=lambda each: each.index):
            yield from self.gap(range(end, branch.index))
            yield branch
            end = branch.indexes.stop
        yield from self.gap(range(end, len(self.items)))

    def gap(self, indexes: range) -> list["Span"]:
        return [Span(self, indexes)] if indexes else []

    def identity(self, indexes: range, is_chunk: bool) -> Identity:
        batch, start = self.scope.identity, indexes.start
        shown = range(self.first_index + start, self.first_index + indexes.stop)
        if not is_chunk:
            return batch.item(Kinds.STEP, start, f"map-item-{shown.start}", shown.start)
        return batch.chunk(Kinds.STEP, start, f"map-items-{shown[0]}-{shown[-1]}", shown)

    def step(self, indexes: range, is_chunk: bool, is_new: bool) -> StepsBranch:
        start, identity = indexes.start, self.identity(indexes, is_chunk)
        item = self.items[start : indexes.stop] if is_chunk else self.items[start]
        branch = StepsBranch(self.scope, identity, start, item, is_new, is_chunk)
        branch.spares_neighbours = is_chunk
        return branch


class Span(StepsBranch):
    spares_neighbours = True

    def __init__(self, cutter: Cutter, indexes: range) -> None:
        identity, first = cutter.identity(indexes, True), [cutter.items[indexes.start]]
        super().__init__(cutter.scope, identity, indexes.start, first, is_new=True, is_chunk=True)
        self.size, self._cutter = len(indexes), cutter

    def plan(self, workers: int) -> Iterable["Span"]:
        cutter, whole = self._cutter, self.indexes
        own = whole[: max(cutter.least, cutter.sizer.next_size(self.size, workers))]
        self.size, self.identity = len(own), cutter.identity(own, True)
        if self.size > 1:
            self.item = cutter.items[own.start : own.stop]
        return cutter.gap(whole[self.size :])

    def begin(self) -> tuple[Sequence[Update], Task]:
        """The task's inputs say how many items it must run, and for how long it may run more."""
        inputs = self._cutter.least, _LONGEST * self._cutter.sizer.aim
        return [], self._task(None, True, inputs, self._has_lost_a_worker)

    def fail(self, error: ErrorObject) -> Closing:
        raise AssertionError("Only the item that kills its workers fails.")

    def cut(self, cells: Sequence[Cell], seconds: float) -> tuple[list[Piece], Iterable["Span"]]:
        self._cutter.sizer.note(len(cells), seconds)
        self.has_begun = False  # its pieces stand for it from now on
        return self._make_pieces(cells), self._cutter.gap(self.indexes[len(cells) :])

    def save_finished_items(self, finished: Mapping[int, Cell]) -> Sequence[Sequence[Update]]:
        known = {**self._verdicts, **finished}
        cells = [known[index] for index in takewhile(known.__contains__, self.indexes)]
        if not cells:
            return ()
        return [piece.updates for piece in self._make_pieces(cells)]

    def _make_pieces(self, cells: Sequence[Cell]) -> list[Piece]:
        """Return the steps that record its first items, which have ended as `cells` say."""
        cutter = self._cutter
        ran = self.indexes[: len(cells)]
        last = cells[-1]
        # In a chunk it would be escaped once more, and might not fit.
        last_text = last if isinstance(last, str) else last.outcome.text
        is_large = size_in_bytes(last_text) > _MAX_CHUNK_BYTES
        pieces = []
        if chunked := ran[:-1] if is_large else ran:
            pieces.append(cutter.step(chunked, True, is_new=True).conclude(cells[: len(chunked)]))
        if is_large:
            pieces.append(cutter.step(ran[-1:], False, is_new=True).conclude([last]))
        return pieces


class SpansBody(StepsBody):
    @property
    def may_be_queued(self) -> bool:
        """Never, since a span is sized only when a worker is free for it."""
        return False

    def __call__(
        self, routine: Routine, task: Task, item: Any, supervisor: Supervisor | None
    ) -> Closing | Ran:
        if task.record:  # a later attempt at a stored chunk
            return super().__call__(routine, task, item, supervisor)
        attempt = Attempts(self.plan, self.batch, self.first_index, routine, task, supervisor).run
        cells: list[Cell] = []
        least, longest = task.inputs
        began, size, retries = time.monotonic(), 0, 0
        known = max(task.verdicts, default=-1) - task.key + 1  # these have run, so they must stay
        for index, each in enumerate(item, task.key):
            try:
                if self.limiter and index not in task.verdicts:
                    await_turn(self.limiter, routine, task, len(item) - len(cells), supervisor)
                cell = attempt(index, each)
            except Abandoned:
                if not cells:
                    raise
                break  # The finished items have had their effects, so they must be stored.
            cells.append(cell)
            if isinstance(cell, str):
                # A call of size_in_bytes would show in the time of a small item.
                size += (len(cell) if cell.isascii() else size_in_bytes(cell)) + 3
            else:
                size += size_in_bytes(cell.outcome.text) + 3
                retries += cell.delay is not None
            if len(cells) < known:
                continue
            if size > _MAX_CHUNK_BYTES or retries >= max(_MOST_RETRIES, least):
                break
            if (seconds := time.monotonic() - began) > longest:
                pace = Pace(routine.invocation.deadline, seconds / len(cells), has_progressed=True)
                if len(cells) >= least or pace.is_late():
                    break
        return Ran(task.key, cells)
