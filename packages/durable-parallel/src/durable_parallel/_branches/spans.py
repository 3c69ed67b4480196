"""Implements `batch_size="auto"`, where the size of each chunk follows from the items' speed.

A *span* is the items that one worker is given. It has no record. The worker runs as many of them as
it has time for, and only those are stored, as a chunk. For a map of 1,000 items:

    plan    The span of items 0-999 takes 0-99, and leaves 100-999 as a new span.
    run     The items turn out slow, so the worker stops after 0-59.
    cut     Items 0-59 are stored as the chunk "map-items-0-59". Items 60-99 become a new span.

So a chunk's range is decided only as it is stored. It is known by its first index, and its name
holds its range. Replay adopts the stored chunks, and makes spans of the gaps between them.
"""

import math
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from durable_core.extend.operations import (
    Abort,
    ContextSlot,
    Identity,
    Kinds,
    Routine,
    Scope,
    Update,
    size_in_bytes,
)
from durable_core.limits import KIB
from durable_parallel._branches.attempts import Attempts, await_turn
from durable_parallel._branches.base import Piece
from durable_parallel._branches.steps import StepsBody, StepsBranch
from durable_parallel._journal.gate import Abandoned
from durable_parallel._tasks import Cell, Closing, Halted, Pace, Ran, Supervisor, Task

# A span stops after this many times the aim. Items may turn slow, and other workers should then get
# their share.
_MAX_TIME_FACTOR = 4
# The last items are shared among the workers, in spans of at least this fraction of the aim.
_MIN_TIME_FACTOR = 0.1
# A span is at most this many times as large as the largest so far.
_MAX_GROWTH = 16
# A chunk of twice this size fits a checkpoint, even once it is escaped.
_MAX_CHUNK_BYTES = 48 * KIB
# The next attempts at a chunk's failed items are one step, however slow they are.
_MAX_RETRIED_ITEMS = 64
_RACE_SUBTYPES = (Kinds.LATENESS.subtype, Kinds.SLEEP.subtype)  # See late_branches.py.
_STEP_NAME = re.compile(r"map-item(?:s-(\d+))?-(\d+)")


class Sizer:
    """Sizes spans by how fast the items have been. A stream keeps one for all its windows."""

    aim: float = 0.05
    """The seconds of work in a span."""
    seconds_each: float = math.inf
    """The seconds that each item took in the latest span."""
    fastest: float = math.inf
    """The lowest `seconds_each` since `items_in` was called, which leaves out workers' starts."""
    largest: int = 0
    """The most items that a span has run."""

    def note(self, count: int, seconds: float) -> None:
        """Note that a span has run `count` items in `seconds`."""
        self.seconds_each = max(seconds, 1e-6) / count
        self.fastest = min(self.fastest, self.seconds_each)
        self.largest = max(self.largest, count)

    def items_in(self, seconds: float) -> int:
        """Return how many items one worker could run in `seconds`, and start measuring anew."""
        fastest = self.fastest
        self.fastest = math.inf
        return int(seconds / fastest)

    def next_size(self, left: int, workers: int) -> int:
        """Return how many of the `left` items the next span takes."""
        aimed = self.aim / self.seconds_each
        share = max(math.ceil(left / workers), _MIN_TIME_FACTOR * aimed)
        return max(1, int(min(aimed, share, _MAX_GROWTH * self.largest)))


class Cutter(NamedTuple):
    """Makes the branches of one map."""

    scope: Scope
    items: Sequence[Any]
    first_index: int
    sizer: Sizer
    least: int
    """How many items a chunk needs, for the map to stay within the quota of operations."""

    def branches(self, batch: ContextSlot) -> Iterator[StepsBranch]:
        """Yield the stored steps in order, with a span for each gap between them."""
        end = 0
        for branch in sorted(self._stored_steps(batch), key=lambda branch: branch.index):
            yield from self.gap(range(end, branch.index))
            yield branch
            end = branch.indexes.stop
        yield from self.gap(range(end, len(self.items)))

    def _stored_steps(self, batch: ContextSlot) -> Iterator[StepsBranch]:
        """Yield a branch for each step in the history, whose name says which items it holds."""
        if not batch.record:
            return
        for record in batch.routine.journal.children(batch.identity.id):
            operation = record.operation
            if operation.get("SubType") in (Kinds.WORKER_DIED.subtype, *_RACE_SUBTYPES):
                continue
            name = _STEP_NAME.fullmatch(operation.get("Name") or "")
            if name is None:
                raise _other_layout(batch)
            first, last = name.groups()
            is_chunk = first is not None  # The name of a single item has only one number.
            start = int(first or last) - self.first_index
            stop = int(last) - self.first_index + 1
            indexes = range(start, min(stop, len(self.items)))
            if not indexes or self.identity(indexes, is_chunk=True).id != operation["Id"]:
                raise _other_layout(batch)
            yield self.step(indexes, is_chunk, is_new=False)

    def gap(self, indexes: range) -> list["Span"]:
        """Return a list with one span of these items, or an empty list if there are none."""
        return [Span(self, indexes)] if indexes else []

    def identity(self, indexes: range, is_chunk: bool) -> Identity:
        """Return the identity of the step that holds these items."""
        batch = self.scope.identity
        start = indexes.start
        shown = range(self.first_index + start, self.first_index + indexes.stop)
        if not is_chunk:
            return batch.item(Kinds.STEP, start, f"map-item-{shown.start}", shown.start)
        return batch.chunk(Kinds.STEP, start, f"map-items-{shown[0]}-{shown[-1]}", shown)

    def step(self, indexes: range, is_chunk: bool, is_new: bool) -> StepsBranch:
        """Return the branch of the step that holds these items."""
        start = indexes.start
        identity = self.identity(indexes, is_chunk)
        item = self.items[start : indexes.stop] if is_chunk else self.items[start]
        return StepsBranch(self.scope, identity, start, item, is_new, is_chunk)


def _other_layout(batch: ContextSlot) -> BaseException:
    return batch.mismatch("items in another layout", 'batch_size="auto"')


class Span(StepsBranch):
    """Consecutive items that have not run yet, and that no stored chunk holds."""

    def __init__(self, cutter: Cutter, indexes: range) -> None:
        identity = cutter.identity(indexes, is_chunk=True)
        # A span may be huge until it is planned, so at first it holds only one of its items.
        first = [cutter.items[indexes.start]]
        super().__init__(cutter.scope, identity, indexes.start, first, is_new=True, is_chunk=True)
        self.size = len(indexes)
        self._cutter = cutter

    def plan(self, workers: int) -> Iterable["Span"]:
        cutter = self._cutter
        all_indexes = self.indexes
        size = max(cutter.least, cutter.sizer.next_size(self.size, workers))
        taken = all_indexes[:size]
        self.size = len(taken)
        self.identity = cutter.identity(taken, is_chunk=True)
        if self.size > 1:
            self.item = cutter.items[taken.start : taken.stop]
        return cutter.gap(all_indexes[self.size :])

    def begin(self) -> tuple[Sequence[Update], Task]:
        """The task's inputs say how many items it must run, and for how long it may run more."""
        inputs = self._cutter.least, _MAX_TIME_FACTOR * self._cutter.sizer.aim
        return [], self._task(None, True, inputs, self._has_lost_a_worker)

    def cut(self, cells: Sequence[Cell], seconds: float) -> tuple[list[Piece], Iterable["Span"]]:
        self._cutter.sizer.note(len(cells), seconds)
        self.has_begun = False  # Its pieces stand for it from now on.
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
        chunked = ran[:-1] if is_large else ran
        if chunked:
            pieces.append(cutter.step(chunked, True, is_new=True).conclude(cells[: len(chunked)]))
        if is_large:
            pieces.append(cutter.step(ran[-1:], False, is_new=True).conclude([last]))
        return pieces


class SpansBody(StepsBody):
    """Runs a span's items until it has enough for one chunk, by time or by size."""

    @property
    def may_be_queued(self) -> bool:
        """Never, since a span is sized only when a worker is free for it."""
        return False

    def __call__(
        self, routine: Routine, task: Task, items: Any, supervisor: Supervisor | None
    ) -> Closing | Ran | Halted:
        if task.record:  # This is a later attempt at a stored chunk.
            return super().__call__(routine, task, items, supervisor)
        attempt = Attempts(self.plan, self.batch, self.first_index, routine, task, supervisor).run
        cells: list[Cell] = []
        least, longest = task.inputs
        began = time.monotonic()
        size = 0
        retries = 0
        # This many items ran in a worker that was then lost, so the chunk must include them.
        already_run = max(task.verdicts, default=-1) - task.key + 1
        for index, item in enumerate(items, task.key):
            try:
                if self.limiter and index not in task.verdicts:
                    await_turn(self.limiter, routine, task, len(items) - len(cells), supervisor)
                cell = attempt(index, item)
            except Abandoned:
                if not cells:
                    raise
                break  # The finished items have had their effects, so they must be stored.
            except Abort as abort:
                return Halted(task.key, abort, dict(enumerate(cells, task.key)))
            cells.append(cell)
            if isinstance(cell, str):
                # A call of size_in_bytes would show in the time of a small item.
                size += (len(cell) if cell.isascii() else size_in_bytes(cell)) + 3
            else:
                size += size_in_bytes(cell.outcome.text) + 3
                if cell.delay is not None:
                    retries += 1
            if len(cells) < already_run:
                continue
            if size > _MAX_CHUNK_BYTES or retries >= max(_MAX_RETRIED_ITEMS, least):
                break
            seconds = time.monotonic() - began
            if seconds > longest:
                pace = Pace(routine.invocation.deadline, seconds / len(cells), has_progressed=True)
                if len(cells) >= least or pace.is_late():
                    break
        return Ran(task.key, cells)
