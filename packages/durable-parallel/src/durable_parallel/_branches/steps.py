"""A branch that is one step: an item of map_steps, or a chunk of several.

An item's payload is its result, as for any step. A chunk succeeds even if its items fail, and its
payload holds each outcome. While some are still to be retried, it carries those of the others from
one attempt to the next.
"""

from collections.abc import Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from durable_core.extend.operations import (
    USE_BLOBS,
    Identity,
    Kinds,
    Outcome,
    Outcomes,
    Routine,
    Scope,
    StepPlan,
    StepSlot,
    Update,
    Verdict,
)
from durable_core.limits import PAYLOAD_BYTES
from durable_core.service import ErrorObject, Status
from durable_parallel._branches.base import Branch
from durable_parallel._tasks import Closing, Supervisor, Task


class StepsBranch(Branch):
    def __init__(
        self, scope: Scope, identity: Identity, index: int, item: Any, is_new: bool, is_chunk: bool
    ) -> None:
        super().__init__(scope, identity, index, item)
        self.slot = (StepSlot if is_new else StepSlot.claim)(scope.routine, identity)
        self.has_begun = self.slot.record is not None
        if is_chunk:
            self.is_chunk, self.size = True, len(item)

    def recall(self) -> Outcome | None:
        return self.slot.recall() if self.slot.has_ended else None

    def still_awaits(self) -> Mapping[str, str] | None:
        record = self.slot.record
        if record and record.status == Status.PENDING:
            return {self.identity.id: record.status}
        return None

    def begin(self) -> tuple[Sequence[Update], Task]:
        """The task's inputs say whether its START has been posted."""
        if self.has_begun:
            return [], self._task(self._reread().record, False, False)
        # Only the first START may go ahead of its result, since a START erases stored items.
        is_announced = self.scope.routine.invocation.announce_steps
        opening = _opening(self.slot, self.is_chunk) if is_announced else []
        return opening, self._task(None, True, is_announced)

    def fail(self, error: ErrorObject) -> Closing:
        slot, outcome = self._reread(), Outcome(error=error)
        if self.is_chunk:
            ended = _ended(slot, self.index, self.size, self._verdicts)
            outcome = _pack(slot, [each or outcome for each in ended])
        return [*_opening(slot, self.is_chunk), slot.ending(outcome)], outcome

    def _split(self, outcome: Outcome) -> Sequence[Outcome]:
        if not self.is_chunk:
            return (outcome,)
        return [each for each in _unpack(self.slot, outcome.text, self.size) if each]

    def _reread(self) -> StepSlot:
        return StepSlot.claim(self.scope.routine, self.identity)


class StepsBody(NamedTuple):
    plan: StepPlan
    batch: Identity
    first_index: int
    is_chunk: bool

    def __call__(
        self, routine: Routine, task: Task, item: Any, supervisor: Supervisor | None
    ) -> Closing:
        slot = StepSlot(routine, task.identity, task.record)
        announce = list if task.inputs else partial(_opening, slot, self.is_chunk)
        if self.is_chunk:
            attempt = partial(self._attempt_chunk, slot, task, item, supervisor)
        else:
            attempt = partial(slot.run_attempt, self.plan, item)
        return slot.drive(attempt, announce, waits=False)

    def _attempt_chunk(
        self, slot: StepSlot, task: Task, items: Sequence[Any], supervisor: Supervisor | None
    ) -> Verdict:
        outcomes = _ended(slot, task.key, task.size, task.verdicts)
        delays = []
        for offset, item in enumerate(items):
            if outcomes[offset]:
                continue
            index = task.key + offset
            verdict = task.verdicts.get(index) or self._attempt_item(slot, index, item, supervisor)
            if verdict.delay is None:
                outcomes[offset] = verdict.outcome
            else:
                delays.append(verdict.delay)
        return Verdict(_pack(slot, outcomes), max(delays, default=None))

    def _attempt_item(
        self, chunk: StepSlot, index: int, item: Any, supervisor: Supervisor | None
    ) -> Verdict:
        chunk.routine.go_live()  # so that a cancelled chunk stops between items
        # The identity that it would have as a step of its own, so batch_size changes no key.
        identity = self.batch.item(Kinds.STEP, index, None, self.first_index + index)
        slot = StepSlot(chunk.routine, identity, chunk.record)
        verdict = copy_context().run(slot.run_attempt, self.plan, item, chunk_id=chunk.identity.id)
        if supervisor and self.plan.timeout is not None:  # a later item may get us killed
            supervisor.keep(index, verdict)
        return verdict


def _opening(slot: StepSlot, is_chunk: bool) -> list[Update]:
    return slot.opening("chunk" if is_chunk else "item")


def _ended(
    slot: StepSlot, first: int, size: int, verdicts: Mapping[int, Verdict]
) -> list[Outcome | None]:
    """The outcomes from earlier attempts, and from a process that was lost during this one."""
    outcomes: list[Outcome | None] = [None] * size
    if slot.record and slot.record.result:
        outcomes = _unpack(slot, slot.record.result, size)
    for index, verdict in verdicts.items():
        if verdict.delay is None:
            outcomes[index - first] = verdict.outcome
    return outcomes


def _unpack(slot: StepSlot, text: str, size: int) -> list[Outcome | None]:
    stored = Outcomes.read(text, slot.get_text)
    if stored is None or stored.items is None:
        raise slot.mismatch("a step of its own", f"a batch of {size}")
    if len(stored.items) != size:
        raise slot.mismatch(f"a batch of {len(stored.items)}", f"{size} items")
    return list(stored.items)


def _pack(slot: StepSlot, outcomes: Sequence[Outcome | None]) -> Outcome:
    text = Outcomes.of(outcomes).write(PAYLOAD_BYTES, slot.put_text)
    if len(text.encode()) <= PAYLOAD_BYTES:
        return Outcome(text)
    largest = max(len(Outcomes.of([each]).write(PAYLOAD_BYTES).encode()) for each in outcomes)
    if count := PAYLOAD_BYTES // largest:
        remedy = f"Pass a smaller batch_size, such as {count}, or {USE_BLOBS}"
        return Outcome(slot.fit(text, remedy))
    return Outcome(slot.fit(text))
