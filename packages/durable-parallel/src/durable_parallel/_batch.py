"""What map, map_steps and parallel share: run the items, decide the end, and store it."""

import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from durable_core import DurableError, LimitError, NonDeterminismError, Progress, Serde, UsageError
from durable_core.extend import (
    Outcome,
    Place,
    Scope,
    Slot,
    child_error,
    closing_updates,
    compact_json,
    is_replay_of_children,
    recall_context,
)
from durable_core.limits import OPERATIONS, PAYLOAD_BYTES
from durable_parallel._branches import Branch
from durable_parallel._completion import Completion, reason_to_end
from durable_parallel._results import BatchItem, BatchResult, CompletionReason, ItemStatus
from durable_parallel._running import run_branches, tell_progress
from durable_parallel._scheduler import Scheduler
from durable_parallel._settings import Processes, Threads
from durable_parallel._statuses import pack_statuses, unpack_statuses
from durable_parallel._tasks import Body

_ENDED = (ItemStatus.SUCCEEDED, ItemStatus.FAILED)


class Layout(NamedTuple):
    """How a batch's items lie in the history."""

    name: str
    """It is stored: "nested", "flat", or "steps of N"."""
    branch_type: type[Branch]
    branch_size: int = 1


@dataclass(frozen=True)
class Job:
    count: int
    layout: Layout
    describe: Callable[[Scope, int], tuple[Place, Any]]
    """The place and the item of the branch that begins at an index."""
    body: Body
    workers: Threads | Processes
    max_concurrency: int | None
    completion: Completion
    item_serde: Serde[Any]
    serde: Serde[Any] | None


class Batch:
    def __init__(self, slot: Slot, job: Job) -> None:
        self._slot = slot
        self._job = job
        self._statuses = [ItemStatus.CANCELLED] * job.count
        self._outcomes: list[Outcome | None] = [None] * job.count
        self._successes = self._failures = 0
        self._reason: CompletionReason | None = None
        self._scheduler = Scheduler(slot.strand, job.max_concurrency, self._ended)

    def run(self) -> BatchResult[Any]:
        slot, job = self._slot, self._job
        if stored := recall_context(slot):
            return self._restore(stored)
        if slot.record and is_replay_of_children(slot):
            return self._rebuild(slot.record.result)
        if slot.record is None:
            self._check_quota()
        self._run_items(range(0, job.count, job.layout.branch_size))
        self._reason = self._reason or CompletionReason.ALL_COMPLETED
        result = self._result()
        if job.serde:
            text = slot.encode(job.serde, result)
            result = slot.decode(job.serde, text)
        else:
            text = self._in_full()
        updates = closing_updates(slot, Outcome(text), lambda: compact_json(self._summary()))
        slot.strand.journal.commit(*updates)
        return result

    def _run_items(self, starts: Iterable[int]) -> None:
        slot, job = self._slot, self._job
        scope = Scope.inside(slot)
        branches = []
        for index in starts:
            place, item = job.describe(scope, index)
            branches.append(
                job.layout.branch_type(slot.strand, place, index, item, slot.record is None)
            )
        unfinished = []
        for branch in branches:
            if outcome := branch.recall():
                self._settle(branch, outcome)
            else:
                unfinished.append(branch)
        self._tell_progress()
        # Ended branches count first, so that a decision which they imply starts nothing new.
        for branch in sorted(unfinished, key=lambda branch: not branch.only_rebuilds):
            self._scheduler.add(branch)
        run_branches(slot, scope, self._scheduler, job.workers, job.body, unfinished)
        for branch in unfinished:
            if branch.has_begun and self._outcomes[branch.index] is None:
                for index in branch.indexes:
                    self._statuses[index] = ItemStatus.STARTED

    def _ended(self, branch: Branch, outcome: Outcome) -> None:
        self._settle(branch, outcome)
        self._tell_progress()

    def _settle(self, branch: Branch, outcome: Outcome) -> None:
        for index, each in enumerate(branch.split(outcome), branch.index):
            self._outcomes[index] = each
            if each.error is None:
                self._statuses[index] = ItemStatus.SUCCEEDED
                self._successes += 1
            else:
                self._statuses[index] = ItemStatus.FAILED
                self._failures += 1
        if self._reason is None:
            place, total = self._slot.place, self._job.count
            progress = Progress(place.id, place.path, total, self._successes, self._failures)
            try:
                self._reason = reason_to_end(self._job.completion, progress)
            except Exception as error:
                message = f"The decide function of {progress.path} raised {error!r}."
                raise self._slot.strand.abort(UsageError(message)) from error
            if self._reason:
                self._scheduler.stop()

    def _tell_progress(self) -> None:
        tell_progress(self._slot, self._job.count, self._successes, self._failures)

    def _check_quota(self) -> None:
        job, strand = self._job, self._slot.strand
        left = OPERATIONS - strand.journal.count() - 1
        needed = -(-job.count // job.layout.branch_size)
        if needed > left and job.layout.name != "flat":  # a flat branch may record nothing
            remedy = f"Use map_steps with batch_size={-(-job.count // max(left, 1))} or more"
            message = (
                f"{self._slot.place.path} needs {needed:,} operations for {job.count:,} items, but "
                f"an execution may have {OPERATIONS:,} and {max(left, 0):,} are left. {remedy}, "
                "or split the work with ctx.recurse."
            )
            raise strand.abort(LimitError(message))

    def _result(self) -> BatchResult[Any]:
        assert self._reason
        decode = partial(self._slot.decode, self._job.item_serde)
        rebuild_error = self._job.layout.branch_type.rebuild_error
        items: list[BatchItem[Any]] = []
        for index, (status, outcome) in enumerate(zip(self._statuses, self._outcomes, strict=True)):
            error: DurableError | None = None
            if outcome and outcome.error is not None:
                error = rebuild_error(outcome.error)
            value = decode(outcome.text) if outcome and not error else None
            items.append(BatchItem(index, status, value, error))
        return BatchResult(items, self._reason)

    # The stored form is the summary, with every ended item's outcome added if they fit.

    def _summary(self) -> dict[str, Any]:
        statuses = pack_statuses(self._statuses)
        return {"layout": self._job.layout.name, "reason": self._reason, "statuses": statuses}

    def _in_full(self) -> str:
        outcomes, size = [], 0
        for outcome in filter(None, self._outcomes):
            outcomes.append(outcome.text if outcome.error is None else outcome.error)
            size += len(outcome.text) + 3
            if size > PAYLOAD_BYTES:  # the rest would only make it larger
                break
        return compact_json(self._summary() | {"outcomes": outcomes})

    def _adopt(self, stored: dict[str, Any]) -> None:
        job = self._job
        statuses = unpack_statuses(stored["statuses"])
        if (stored["layout"], len(statuses)) != (job.layout.name, job.count):
            recorded = f"{len(statuses)} items ({stored['layout']})"
            raise self._slot.mismatch(recorded, f"{job.count} items ({job.layout.name})")
        self._statuses = statuses
        self._reason = CompletionReason(stored["reason"])

    def _restore(self, outcome: Outcome) -> BatchResult[Any]:
        if outcome.error is not None:
            raise child_error(outcome.error, self._slot.place.path)
        if serde := self._job.serde:
            return self._slot.decode(serde, outcome.text)  # type: ignore[no-any-return]
        stored = _parse(outcome.text)
        if stored is None:
            raise self._slot.mismatch("a result that another serde wrote", "no serde")
        self._adopt(stored)
        ended = (index for index, status in enumerate(self._statuses) if status in _ENDED)
        for index, each in zip(ended, stored["outcomes"], strict=True):
            self._outcomes[index] = Outcome(each) if isinstance(each, str) else Outcome(error=each)
        return self._result()

    def _rebuild(self, text: str) -> BatchResult[Any]:
        """Collect again the items that the summary lists as ended, and enter no other."""
        slot, job = self._slot, self._job
        if (stored := _parse(text)) is None:  # a check of a saved history enters every context
            return self._restore(Outcome(text))
        self._adopt(stored)
        recorded = list(self._statuses)
        self._run_items(
            i for i in range(0, job.count, job.layout.branch_size) if recorded[i] in _ENDED
        )
        for index, (then, now) in enumerate(zip(recorded, self._statuses, strict=True)):
            if then != now:
                message = (
                    f"{slot.place.path}[{index}] was recorded as {then}, but replays as {now}."
                )
                raise slot.strand.abort(NonDeterminismError(message))
        result = self._result()
        return slot.decode(job.serde, slot.encode(job.serde, result)) if job.serde else result


def _parse(text: str) -> dict[str, Any] | None:
    """The stored form, or None if a serde of the user's wrote the text."""
    try:
        stored = json.loads(text)
    except ValueError:
        return None
    is_ours = isinstance(stored, dict) and {"layout", "reason", "statuses"} <= stored.keys()
    return stored if is_ours else None
