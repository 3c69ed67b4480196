"""The branches of map_steps: one step for each item, or for each batch of items."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from durable_core import DurableError, RetryStrategy, Serde, StepError
from durable_core.extend import (
    Failure,
    Outcome,
    Place,
    Record,
    Slot,
    Update,
    compact_json,
    next_attempt,
    recall_step,
    retry_delay,
    retry_update,
    size_in_bytes,
    step_failure,
)
from durable_core.limits import PAYLOAD_BYTES
from durable_core.service import FINISHED, ErrorObject, Status
from durable_parallel._branches import Branch
from durable_parallel._tasks import Task

Outcomes = list[Outcome | None]
"""One for each item of a batch: None while it has yet to end."""

_SMALLER_BATCH = "Pass a smaller batch_size, return less, or pass item_serde=Offload(...)."


class Items(NamedTuple):
    first: int
    values: Sequence[Any]


class StepBranch(Branch):
    """A step for one item. Its payload is that item's result, as for any step."""

    item: Items

    @property
    def indexes(self) -> range:
        return range(self.index, self.index + len(self.item.values))

    def recall(self) -> Outcome | None:
        record = self.slot.record
        return recall_step(self.slot) if record and record.status in FINISHED else None

    def begin(self) -> Task:
        slot = self.slot
        invocation = slot.strand.invocation
        is_fresh, self.has_begun = not self.has_begun, True
        record = None if is_fresh else slot.strand.journal.get(slot.place.id)
        # Only the first START may go ahead of its result, since a START erases stored items.
        is_announced = is_fresh and invocation.announce_steps and not invocation.replay_only
        if is_announced:
            slot.strand.journal.post(slot.update("START"))
        return Task(self.index, slot.place, record, is_fresh, is_announced)

    def give_up(self, cause: str) -> tuple[Sequence[Update], Outcome]:
        slot = self.slot
        slot.record = slot.strand.journal.get(slot.place.id)
        update, outcome = self._close_with(Outcome(error=self._death(cause)))
        return [*next_attempt(slot)[1], update], outcome

    def _close_with(self, death: Outcome) -> tuple[Update, Outcome]:
        return _close_item(self.slot, death)

    @staticmethod
    def rebuild_error(error: ErrorObject) -> DurableError:
        return StepError(Failure.from_wire(error))


class BatchBranch(StepBranch):
    """A step for several items. It succeeds even if they fail: its payload holds each outcome."""

    def split(self, outcome: Outcome) -> Sequence[Outcome]:
        outcomes = _unpack(outcome.text)
        if len(outcomes) != len(self.indexes):
            raise self.slot.mismatch(f"a batch of {len(outcomes)}", f"{len(self.indexes)} items")
        return [each for each in outcomes if each]

    def _close_with(self, death: Outcome) -> tuple[Update, Outcome]:
        earlier = _carried(self.slot.record, len(self.indexes))
        return _close_batch(self.slot, [each or death for each in earlier])


class StepBody(NamedTuple):
    """One attempt at the items that have yet to end."""

    fn: Callable[[Any], Any]
    serde: Serde[Any]
    retry: RetryStrategy
    is_batched: bool

    def __call__(
        self, slot: Slot, items: Items, is_announced: bool
    ) -> tuple[Sequence[Update], Outcome]:
        recall_step(slot)  # suspends during a retry delay
        slot.strand.go_live()
        attempt, start = next_attempt(slot)
        start = [] if is_announced else start
        outcomes = _carried(slot.record if self.is_batched else None, len(items.values))
        map_path = slot.place.path.rpartition("[")[0]
        delays, last_error = [], None
        for offset, value in enumerate(items.values):
            if outcomes[offset] is None:
                path = f"{map_path}[{items.first + offset}]"
                item_slot = Slot(slot.strand, Place(*slot.place[:4], path))
                outcome, delay = self._attempt(item_slot, value, attempt)
                if delay is None:
                    outcomes[offset] = outcome
                else:
                    delays.append(delay)
                    last_error = outcome.error
        if delays:
            state = {"Payload": _pack(slot, outcomes)} if self.is_batched else {"Error": last_error}
            slot.strand.journal.post(*start, retry_update(slot, max(delays), **state))
            raise slot.suspend(Status.PENDING)
        update, outcome = (
            _close_batch(slot, outcomes) if self.is_batched else _close_item(slot, outcome)
        )
        return [*start, update], outcome

    def _attempt(self, slot: Slot, value: Any, attempt: int) -> tuple[Outcome, int | None]:
        try:
            result = slot.strand.call(None, partial(self.fn, value))
        except Exception as error:
            failure = step_failure(error, slot.place.path)
            return Outcome(error=failure), retry_delay(slot, self.retry, error, attempt)
        text = slot.encode(self.serde, result)
        slot.decode(self.serde, text)  # so that an unreadable result is never stored
        return Outcome(text), None


def _close_item(slot: Slot, outcome: Outcome) -> tuple[Update, Outcome]:
    if outcome.error is not None:
        return slot.update("FAIL", Error=outcome.error), outcome
    text = slot.fit(outcome.text, "Return less, or pass item_serde=Offload(...).")
    return slot.update("SUCCEED", Payload=text), outcome


def _close_batch(slot: Slot, outcomes: Outcomes) -> tuple[Update, Outcome]:
    text = _pack(slot, outcomes)
    return slot.update("SUCCEED", Payload=text), Outcome(text)


def _carried(record: Record | None, count: int) -> Outcomes:
    return _unpack(record.result) if record and record.result else [None] * count


def _pack(slot: Slot, outcomes: Outcomes) -> str:
    """Each item is its result's text, null, or [error, path], with equal errors stored once."""
    failures = {
        offset: Failure.from_wire(each.error)
        for offset, each in enumerate(outcomes)
        if each and each.error is not None
    }
    # A batch in which everything fails must still fit, so its errors are shortened as needed.
    for detail in (None, 1000, 100, 0):
        table: dict[tuple[Any, ...], int] = {}
        cells: list[Any] = [each and each.text for each in outcomes]
        for offset, failure in failures.items():
            kind = failure.error_type, failure.lineage, failure.raised_as
            trace = failure.stack_trace if detail is None else _frames(failure)[: 20 * detail]
            entry = table.setdefault((*kind, trace), len(table))
            cells[offset] = [entry, failure.message[:detail], failure.path]
        text = compact_json({"items": cells, "errors": list(table)})
        if size_in_bytes(text) <= PAYLOAD_BYTES or not failures:
            break
    return slot.fit(text, _SMALLER_BATCH)


def _frames(failure: Failure) -> str:
    """The trace without its message, which is the part that differs between items."""
    return failure.stack_trace.removesuffix(f": {failure.message}")


def _unpack(text: str) -> Outcomes:
    stored = json.loads(text)

    def error(entry: int, message: str, path: str) -> Outcome:
        error_type, lineage, raised_as, trace = stored["errors"][entry]
        failure = Failure(error_type, message, trace, path, tuple(lineage), raised_as)
        return Outcome(error=failure.to_wire())

    return [
        Outcome(cell) if isinstance(cell, str) else cell and error(*cell)
        for cell in stored["items"]
    ]
