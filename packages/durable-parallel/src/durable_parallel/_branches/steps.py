"""A branch that is one step: an item of map_steps, or a chunk of several.

An item's payload is its result, as for any step. A chunk succeeds even if its items fail, and its
payload holds each outcome. While some are still to be retried, it carries those of the others from
one attempt to the next. A chunk that is cut short, because its map is cancelled or has met a fatal
error, stores its finished items in the same way.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, cast

from durable_core.extend.operations import (
    USE_BLOBS,
    Abort,
    Identity,
    Kinds,
    Outcome,
    Outcomes,
    Record,
    Routine,
    Scope,
    StepPlan,
    StepSlot,
    Update,
    Verdict,
)
from durable_core.limits import PAYLOAD_BYTES
from durable_core.service import ErrorObject, Status
from durable_parallel._branches.attempts import Attempts, await_turn
from durable_parallel._branches.base import Branch, Piece, Results
from durable_parallel._journal.gate import Abandoned
from durable_parallel._tasks import Cell, Closing, Halted, Ran, Supervisor, Task

_MIN_RETRY_SECONDS = 1  # The service refuses a shorter delay.


class StepsBranch(Branch):
    """The parent's side of one step of a map, which holds an item or a chunk of items."""

    def __init__(
        self, scope: Scope, identity: Identity, index: int, item: Any, is_new: bool, is_chunk: bool
    ) -> None:
        super().__init__(scope, identity, index, item)
        if is_new:
            self.slot = StepSlot(scope.routine, identity)
        else:
            self.slot = StepSlot.claim(scope.routine, identity)
        self.has_begun = self.slot.record is not None
        self.is_fresh = not self.has_begun
        self._has_lost_a_worker = False
        self._suspect: int | None = None
        """The index of the item that was running when the worker last died, if that is known."""
        if is_chunk:
            self.is_chunk = True
            self.size = len(item)

    def recall(self) -> Outcome | None:
        return self.slot.recall() if self.slot.has_ended else None

    def still_awaits(self) -> Mapping[str, str] | None:
        record = self.slot.record
        if record and record.status == Status.PENDING:
            return {self.identity.id: record.status}
        return None

    def must_wind_up(self) -> bool:
        # An attempt that was interrupted is stored. No further one begins.
        record = self._reread().record if self.has_begun else None
        return record is not None and record.status == Status.STARTED

    def last_delay(self) -> Record | None:
        return self.scope.routine.journal.get(self.identity.id)

    def begin(self) -> tuple[Sequence[Update], Task]:
        """The task's inputs say whether its START has been posted, and whether it is a chunk."""
        if self.has_begun:
            inputs = False, self.is_chunk
            return [], self._task(self._reread().record, False, inputs, self._has_lost_a_worker)
        # Only the first START may go ahead of its result, since a START erases stored items.
        is_announced = self.scope.routine.invocation.announce_steps
        opening = _opening(self.slot, self.is_chunk) if is_announced else []
        return opening, self._task(None, True, (is_announced, self.is_chunk))

    def fail(self, error: ErrorObject) -> Closing:
        slot = self._reread()
        outcome = Outcome(error=error)
        assert not self.is_chunk, "Only the item that kills its workers fails."
        return [*_opening(slot, is_chunk=False), slot.ending(outcome)], outcome

    def save_finished_items(self, finished: Mapping[int, Cell]) -> Sequence[Sequence[Update]]:
        slot = self._reread()
        if slot.has_ended or (slot.record and slot.record.status == Status.PENDING):
            return ()  # Its attempt was over, and it has stored the items itself.
        if not finished and not self._verdicts:
            return ()
        outcomes = _outcomes_so_far(slot, self.index, self.size, self._verdicts)
        for index, cell in finished.items():
            if _can_be_stored(slot, cell):
                outcomes[index - self.index] = _outcome_of(cell)
        if not any(outcomes):
            return ()
        outcome = _pack(slot, outcomes, _count_cancellations(slot) + 1)
        return [[*_opening(slot, is_chunk=True), slot.ending(outcome, _MIN_RETRY_SECONDS)]]

    def conclude(self, cells: Sequence[Cell]) -> Piece:
        """Return what records this step's first attempt, which has run as part of a span."""
        verdicts = [cell for cell in cells if not isinstance(cell, str)]
        delays = [verdict.delay for verdict in verdicts if verdict.delay is not None]
        delay = max(delays, default=None)
        outcome: Outcome | None
        if self.is_chunk and not verdicts:
            # This is the usual case, in which an `Outcome` would cost more than a small item does.
            texts = cast(Sequence[str], cells)
            outcome = Outcome(Outcomes.write_successes(texts, {}, self.slot.put_text))
            self._results = Results(texts, {})
        else:
            outcomes = list(map(_outcome_of, cells))
            outcome = _pack(self.slot, outcomes) if self.is_chunk else outcomes[0]
            if delay is None:
                self._results = Results.of(outcomes)
        assert outcome
        self.has_begun = True
        updates = [*_opening(self.slot, self.is_chunk), self.slot.ending(outcome, delay)]
        return Piece(self, updates, outcome if delay is None else None)

    def note_death(self, verdicts: Mapping[int, Verdict]) -> None:
        super().note_death(verdicts)
        if not self.is_chunk:
            return
        suspect = None
        # After a first death, a chunk reports each item's end. So we know which one was running.
        if self._has_lost_a_worker or self.size == 1:
            suspect = self._first_unfinished_item()
        if self._suspect not in (None, suspect):
            self.deaths = 1  # Another item is to blame this time, so the count starts again.
        self._suspect = suspect
        self._has_lost_a_worker = True

    def _first_unfinished_item(self) -> int | None:
        """Return the index of the first item that has no stored outcome and no verdict."""
        outcomes = _outcomes_so_far(self._reread(), self.index, self.size, {})
        for index, outcome in zip(self.indexes, outcomes, strict=True):
            if outcome is None and index not in self._verdicts:
                return index
        return None

    def give_up(self, cause: str, stack: str) -> Closing | None:
        if not self.is_chunk:
            return super().give_up(cause, stack)
        index = self._suspect
        if index is not None:
            assert self.identity.items
            shown = self.identity.items[0] + index - self.index
            path = self.scope.identity.item(Kinds.STEP, index, None, shown).path
            verdict = Verdict(Outcome(error=self._death_error(path, cause, stack)))
            self._verdicts = {**self._verdicts, index: verdict}
        return None

    def _split(self, outcome: Outcome) -> Sequence[Outcome]:
        if not self.is_chunk:
            return (outcome,)
        return [
            item_outcome
            for item_outcome in _unpack(self.slot, outcome.text, self.size)
            if item_outcome
        ]

    def _reread(self) -> StepSlot:
        return StepSlot.claim(self.scope.routine, self.identity)


class StepsBody(NamedTuple):
    """The worker's side of a map's steps. It makes attempts at an item or at a chunk."""

    plan: StepPlan
    batch: Identity
    first_index: int
    limiter: str = ""
    """The id of the map's limiter, if it has a `rate`."""

    @property
    def may_be_queued(self) -> bool:
        """Whether its tasks may follow each other closely, as `QueueingWorkers` offer.

        A kill for one task's timeout could hit the next, and a rate gives each its own turn.
        """
        return self.plan.timeout is None and not self.limiter

    def __call__(
        self, routine: Routine, task: Task, item: Any, supervisor: Supervisor | None
    ) -> Closing | Ran | Halted:
        slot = StepSlot(routine, task.identity, task.record)
        is_announced, is_chunk = task.inputs
        # `list` returns no updates, since the scheduler has posted the START already.
        announce = list if is_announced else partial(_opening, slot, is_chunk)
        if is_chunk:
            return self._run_chunk(slot, task, item, supervisor, announce)
        attempt = partial(slot.run_attempt, self.plan, item, is_item=True)
        if supervisor is not None:  # Unlike a chunk's, its result leaves only in its report.
            routine.left_blobs = supervisor.left_blobs
        if self.limiter:
            attempt = partial(self._in_turn, attempt, routine, task, supervisor)
        return slot.drive(attempt, announce, waits=False)

    def _in_turn(
        self,
        attempt: Callable[[], Verdict],
        routine: Routine,
        task: Task,
        supervisor: Supervisor | None,
    ) -> Verdict:
        await_turn(self.limiter, routine, task, 1, supervisor)
        return attempt()

    def _run_chunk(
        self,
        slot: StepSlot,
        task: Task,
        items: Sequence[Any],
        supervisor: Supervisor | None,
        announce: Callable[[], list[Update]],
    ) -> Closing | Halted:
        """Run a chunk. If it is aborted, report the items that it has finished."""
        outcomes = _outcomes_so_far(slot, task.key, task.size, task.verdicts)
        attempt = partial(self._attempt_chunk, slot, task, items, supervisor, outcomes)
        try:
            return slot.drive(attempt, announce, waits=False)
        except Abort as abort:
            numbered = enumerate(outcomes, task.key)
            finished = {index: Verdict(outcome) for index, outcome in numbered if outcome}
            return Halted(task.key, abort, finished)

    def _attempt_chunk(
        self,
        slot: StepSlot,
        task: Task,
        items: Sequence[Any],
        supervisor: Supervisor | None,
        outcomes: list[Outcome | None],
    ) -> Verdict:
        """Make one attempt at each item of a chunk that has no outcome yet, and fill that in."""
        cancellations = _count_cancellations(slot)
        if cancellations:
            task = _without_attempts(task, cancellations)
        attempts = Attempts(self.plan, self.batch, self.first_index, slot.routine, task, supervisor)
        delays = []
        left = outcomes.count(None)
        try:
            for offset, item in enumerate(items):
                if not outcomes[offset]:
                    if self.limiter:
                        await_turn(self.limiter, slot.routine, task, left, supervisor)
                        left -= 1
                    cell = attempts.run(task.key + offset, item)
                    outcomes[offset] = _outcome_of(cell)
                    if not isinstance(cell, str) and cell.delay is not None:
                        delays.append(cell.delay)
        except Abandoned:
            if not any(outcomes):
                raise
            # The finished items have had their effects. They are stored as if the others were to
            # be tried again, which happens only if a retry lets the map go on.
            cancellations += 1
            delays.append(_MIN_RETRY_SECONDS)
        return Verdict(_pack(slot, outcomes, cancellations), max(delays, default=None))


def _can_be_stored(slot: StepSlot, cell: Cell) -> bool:
    """Return whether an item's outcome is small enough for a chunk that holds nothing else."""
    text = Outcomes.of([_outcome_of(cell)]).write(PAYLOAD_BYTES, slot.put_text)
    return len(text.encode()) <= PAYLOAD_BYTES


def _count_cancellations(slot: StepSlot) -> int:
    """Return how many of a chunk's stored attempts were cut short, as when its map is cancelled."""
    if slot.record is None or not slot.record.result:
        return 0
    stored = Outcomes.read(slot.record.result, slot.get_text)
    assert stored is not None
    count: int = stored.header.get("cancelled", 0)
    return min(count, slot.record.attempts)


def _without_attempts(task: Task, count: int) -> Task:
    """Return the task with `count` attempts taken off, so that they use up no item's retries."""
    assert task.record is not None
    details = {**task.record.details, "Attempt": task.record.attempts - count}
    operation: Any = {**task.record.operation, "StepDetails": details}
    return task._replace(record=Record(operation))


def _outcome_of(cell: Cell) -> Outcome | None:
    """Return an item's final outcome, or None if it is to be tried again."""
    if isinstance(cell, str):
        # This skips the Python code of the constructor, which would show for small items.
        return tuple.__new__(Outcome, (cell, None, None))
    return cell.outcome if cell.delay is None else None


def _opening(slot: StepSlot, is_chunk: bool) -> list[Update]:
    return slot.opening("chunk" if is_chunk else "item")


def _outcomes_so_far(
    slot: StepSlot, first: int, size: int, verdicts: Mapping[int, Verdict]
) -> list[Outcome | None]:
    """Return each item's outcome so far, or None for an item that has to run.

    They come from earlier attempts, and from a process that was lost during this one.
    """
    outcomes: list[Outcome | None] = [None] * size
    if slot.record and slot.record.result:
        outcomes = _unpack(slot, slot.record.result, size)
    for index, verdict in verdicts.items():
        if verdict.delay is None:
            outcomes[index - first] = verdict.outcome
    return outcomes


def _unpack(slot: StepSlot, text: str, size: int) -> list[Outcome | None]:
    """Return the outcomes of the items in a chunk's stored payload."""
    stored = Outcomes.read(text, slot.get_text)
    if stored is None or stored.items is None:
        raise slot.mismatch("a step of its own", f"a batch of {size}")
    if len(stored.items) != size:
        raise slot.mismatch(f"a batch of {len(stored.items)}", f"{size} items")
    return list(stored.items)


def _pack(slot: StepSlot, outcomes: Sequence[Outcome | None], cancellations: int = 0) -> Outcome:
    """Return the outcome of a chunk, whose payload holds those of its items."""
    stored = Outcomes.of(outcomes)
    if cancellations:
        stored.header["cancelled"] = cancellations
    text = stored.write(PAYLOAD_BYTES, slot.put_text)
    if len(text.encode()) <= PAYLOAD_BYTES:
        return Outcome(text)
    largest = max(len(Outcomes.of([outcome]).write(PAYLOAD_BYTES).encode()) for outcome in outcomes)
    count = PAYLOAD_BYTES // largest
    if count:
        remedy = f"Pass a smaller batch_size, such as {count}, or {USE_BLOBS}"
        return Outcome(slot.fit(text, remedy))
    return Outcome(slot.fit(text))
