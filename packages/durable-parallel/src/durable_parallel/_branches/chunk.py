"""A chunk is several items of map_steps that share one step.

The step succeeds even if they fail: its payload holds each outcome. While some are still to be
retried, it carries those of the others from one attempt to the next.
"""

from collections.abc import Collection, Mapping, Sequence
from contextvars import copy_context
from typing import Any, NamedTuple

from durable_core.extend.operations import (
    USE_BLOBS,
    Identity,
    Outcome,
    Part,
    Scope,
    StepPlan,
    StepSlot,
    Strand,
    Verdict,
)
from durable_core.limits import PAYLOAD_BYTES
from durable_core.service import ErrorObject
from durable_parallel._branches.step import IsAnnounced, StepBranch, await_attempt, end_attempt
from durable_parallel._outcomes import Outcomes, pack_chunk, unpack_chunk
from durable_parallel._tasks.task import Closing, Supervisor, Task


class ChunkBranch(StepBranch):
    def __init__(
        self,
        scope: Scope,
        identity: Identity,
        index: int,
        items: Sequence[Any],
        is_new: bool,
        first_index: int,
    ) -> None:
        super().__init__(scope, identity, index, items, is_new)
        self.size = len(items)
        self._first_index = first_index

    def _split(self, outcome: Outcome) -> Sequence[Outcome]:
        outcomes = unpack_chunk(self.slot.get_text(outcome.text))
        if len(outcomes) != self.size:
            raise self.slot.mismatch(f"a batch of {len(outcomes)}", f"{self.size} items")
        return [each for each in outcomes if each]

    def report_to_survey(self) -> list[Part]:
        items = [
            _item_identity(self.scope.identity, self._first_index, index) for index in self.indexes
        ]
        pairs = list(zip(items, self.outcomes, strict=True))

        def without(ids: Collection[str]) -> str:
            return pack_chunk([None if item.id in ids else outcome for item, outcome in pairs])

        if survey := self.scope.strand.invocation.survey:
            survey.without[self.identity.id] = without
        return [
            Part(item.id, item.path, outcome.error, self.identity.id) for item, outcome in pairs
        ]

    def fail(self, error: ErrorObject) -> Closing:
        slot = self._reread()
        outcomes = _ended(slot, self.index, self.size, self._verdicts)
        outcome = _pack(slot, [each or Outcome(error=error) for each in outcomes])
        return [*slot.opening(), slot.ending(outcome)], outcome


class ChunkBody(NamedTuple):
    plan: StepPlan
    batch: Identity
    first_index: int

    def __call__(
        self,
        strand: Strand,
        task: Task[IsAnnounced],
        items: Sequence[Any],
        supervisor: Supervisor | None,
    ) -> Closing:
        slot = await_attempt(strand, task)
        outcomes = _ended(slot, task.key, task.size, task.verdicts)
        delays = []
        for offset, item in enumerate(items):
            if outcomes[offset]:
                continue
            index = task.key + offset
            verdict = task.verdicts.get(index) or self._attempt(slot, index, item, supervisor)
            if verdict.delay is None:
                outcomes[offset] = verdict.outcome
            else:
                delays.append(verdict.delay)
        return end_attempt(slot, task, Verdict(_pack(slot, outcomes), max(delays, default=None)))

    def _attempt(
        self, chunk: StepSlot, index: int, item: Any, supervisor: Supervisor | None
    ) -> Verdict:
        chunk.strand.go_live()  # so that a cancelled chunk stops between items
        slot = StepSlot(
            chunk.strand, _item_identity(self.batch, self.first_index, index), chunk.record
        )
        verdict, _ = copy_context().run(
            slot.run_attempt, self.plan, item, chunk_id=chunk.identity.id
        )
        if supervisor and self.plan.timeout is not None:  # a later item may get us killed
            supervisor.keep(index, verdict)
        return verdict


def _ended(slot: StepSlot, first: int, size: int, verdicts: Mapping[int, Verdict]) -> Outcomes:
    """The outcomes from earlier attempts, and from a process that was lost during this one."""
    outcomes: Outcomes = [None] * size
    if slot.record and slot.record.result:
        outcomes = unpack_chunk(slot.get_text(slot.record.result))
    if len(outcomes) != size:
        raise slot.mismatch(f"a batch of {len(outcomes)}", f"{size} items")
    for index, verdict in verdicts.items():
        if verdict.delay is None:
            outcomes[index - first] = verdict.outcome
    return outcomes


def _pack(slot: StepSlot, outcomes: Sequence[Outcome | None]) -> Outcome:
    has_blobs = slot.strand.invocation.storage.blobs is not None
    text = slot.put_text(pack_chunk(outcomes, None if has_blobs else PAYLOAD_BYTES))
    if len(text.encode()) <= PAYLOAD_BYTES:
        return Outcome(text)
    largest = max(len(pack_chunk([each]).encode()) for each in outcomes)
    if (count := PAYLOAD_BYTES // largest) > 0:
        return Outcome(
            slot.fit(text, f"Pass a smaller batch_size, such as {count}, or {USE_BLOBS}")
        )
    return Outcome(slot.fit(text))


def _item_identity(batch: Identity, first_index: int, index: int) -> Identity:
    """The identity that it would have as a step of its own, so batch_size changes no key."""
    return batch.child(StepSlot.KIND, index, None, f"{batch.path}[{first_index + index}]")
