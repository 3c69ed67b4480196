"""A batch is a map or a parallel: run its items, decide its end, and store that."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from durable_core import DurableError, LimitError, NonDeterminismError, Progress, Serde, UsageError
from durable_core.extend.operations import ContextSlot, Identity, Outcome, Scope, needs_fetching
from durable_core.limits import BATCH_ITEMS, OPERATIONS
from durable_core.service import ErrorObject
from durable_parallel._branches.base import Branch
from durable_parallel._outcomes import ENDED, Outcomes, StoredBatch, pack_batch, unpack_batch
from durable_parallel._schedule.digests import digest_items, find_move
from durable_parallel._schedule.running import run_branches, tell_progress
from durable_parallel._schedule.scheduler import Scheduler
from durable_parallel._tasks.task import Body
from durable_parallel._values.completion import Completion, reason_to_end
from durable_parallel._values.deferred import defer
from durable_parallel._values.results import BatchItem, BatchResult, CompletionReason, ItemStatus
from durable_parallel._values.settings import Processes, Threads, check_settings


class Layout(NamedTuple):
    """How a batch's items lie in the history."""

    name: str
    """It is stored: "nested", "flat", "steps of N" or "parts of N"."""
    rebuild_error: Callable[[ErrorObject, str], DurableError]
    branch_size: int = 1

    def operations(self, items: int) -> int:
        """How many the items need at least. A flat branch may record nothing."""
        return 0 if self.name == "flat" else -(-items // self.branch_size)

    @property
    def most_items(self) -> int:
        if self.name == "flat":
            return BATCH_ITEMS
        return min(BATCH_ITEMS, OPERATIONS * self.branch_size)


@dataclass(frozen=True, kw_only=True)
class Job:
    items: Sequence[Any]
    count: int
    layout: Layout
    make_branch: Callable[[Scope, int, bool], Branch[Any]]
    """Takes the batch's scope, the index of the branch's first item, and whether all is new."""
    make_body: Callable[[Identity], Body]
    workers: Threads | Processes
    max_concurrency: int | None
    completion: Completion
    item_serde: Serde[Any] | None
    serde: Serde[Any] | None
    first_index: int = 0
    """That of its first item in paths and names, if it is a part, or a window of a stream."""
    defers_decoding: bool = False
    is_async: bool = False
    """Whether its functions are known to be."""

    def __post_init__(self) -> None:
        check_settings(self.workers, self.max_concurrency)
        if not isinstance(self.completion, Completion):
            raise TypeError(f"completion must be a Completion, not {self.completion!r}.")


class Batch:
    def __init__(self, slot: ContextSlot, job: Job) -> None:
        _check_size(slot, job)
        self._slot = slot
        self._job = job
        self._statuses = [ItemStatus.CANCELLED] * job.count
        self.outcomes: Outcomes = [None] * job.count
        self._successes = self._failures = 0
        self._reason: CompletionReason | None = None
        self._scheduler = Scheduler(slot.strand.invocation, job.max_concurrency, self._ended)

    def run(self) -> BatchResult[Any]:
        slot, job = self._slot, self._job
        if stored := slot.recall():
            if slot.strand.invocation.survey:
                self._survey(stored)
            return self._restore(stored)
        if slot.record and slot.only_rebuilds:
            return self._rebuild(slot.record.result)
        self._run_items(range(0, job.count, job.layout.branch_size))
        reason = self._reason or CompletionReason.ALL_COMPLETED
        summary = StoredBatch(job.layout.name, reason, self._statuses)
        result = self._result(reason)
        if job.serde:
            text, result = slot.encode(job.serde, result)
        else:
            text = pack_batch(summary._replace(outcomes=self.outcomes))
        slot.close(Outcome(text), lambda: pack_batch(summary))
        return result

    def _survey(self, outcome: Outcome) -> None:
        """Go through the items that have ended, if any has failed."""
        job, stored = self._job, unpack_batch(outcome.text)
        starts: Iterable[int] = range(0, job.count, job.layout.branch_size)
        if stored:
            self._adopt(stored)
            starts = [index for index in starts if stored.statuses[index] in ENDED]
        if not stored or ItemStatus.FAILED in stored.statuses:
            self._reason = CompletionReason.ALL_COMPLETED
            self._run_items(starts, only_ended=stored is None)

    def _run_items(self, starts: Iterable[int], only_ended: bool = False) -> None:
        slot, job = self._slot, self._job
        scope = slot.enter()
        branches = [job.make_branch(scope, index, slot.record is None) for index in starts]
        self._check_order(branches)
        unfinished = []
        for branch in branches:
            if outcome := branch.recall():
                self._settle(branch, outcome)
            elif branch.only_rebuilds or not only_ended:
                unfinished.append(branch)
        self._tell_progress()
        # Ended branches count first, so that a decision which they imply starts nothing new.
        for branch in sorted(unfinished, key=lambda branch: not branch.only_rebuilds):
            self._scheduler.add(branch)
        digests = None
        if slot.record is None and slot.strand.invocation.is_local:
            digests = digest_items(job.items)
        body = job.make_body(slot.identity)
        run_branches(slot, scope, self._scheduler, job.workers, body, job.is_async, digests)
        for branch in branches:
            self._collect(branch)

    def _collect(self, branch: Branch[Any]) -> None:
        if branch.has_ended:
            for index, outcome in enumerate(branch.outcomes, branch.index):
                self.outcomes[index] = outcome
                is_good = outcome.error is None
                self._statuses[index] = ItemStatus.SUCCEEDED if is_good else ItemStatus.FAILED
        elif branch.has_begun:
            for index in branch.indexes:
                self._statuses[index] = ItemStatus.STARTED

    def _check_order(self, branches: Sequence[Branch[Any]]) -> None:
        slot = self._slot
        if not (slot.record and slot.record.digests) or slot.only_rebuilds:
            return
        begun = (index for each in branches if each.has_begun for index in each.indexes)
        if (index := find_move(slot.record.digests, self._job.items, begun)) is not None:
            message = (
                f"{self._path(index)} began with another item: the items have moved "
                "since an earlier invocation. List them in a step, so that they stay the same."
            )
            raise slot.strand.abort(NonDeterminismError(message))

    def _ended(self, branch: Branch[Any], outcome: Outcome, has_unstored: bool) -> None:
        self._settle(branch, outcome)
        self._tell_progress()

    def _settle(self, branch: Branch[Any], outcome: Outcome) -> None:
        branch.end(outcome)
        if survey := self._slot.strand.invocation.survey:
            parts = survey.parts.setdefault(self._slot.identity.id, [])
            parts += branch.report_to_survey()
        failures = branch.count_failures()
        self._failures += failures
        self._successes += branch.size - failures
        if self._reason is None:
            own, job = self._slot.identity, self._job
            progress = Progress(own.id, own.path, job.count, self._successes, self._failures)
            try:
                self._reason = reason_to_end(job.completion, progress)
            except Exception as error:
                message = f"The decide function of {progress.path} raised {error!r}."
                raise self._slot.strand.abort(UsageError(message)) from error
            if self._reason:
                self._scheduler.stop(job.completion.cancel_running)

    def _path(self, index: int) -> str:
        return f"{self._slot.identity.path}[{self._job.first_index + index}]"

    def _tell_progress(self) -> None:
        tell_progress(self._slot, self._job.count, self._successes, self._failures)

    def _result(self, reason: CompletionReason) -> BatchResult[Any]:
        job = self._job
        items: list[BatchItem[Any]] = []
        for index, (status, outcome) in enumerate(zip(self._statuses, self.outcomes, strict=True)):
            if outcome is None:
                item: BatchItem[Any] = BatchItem(index, status)
            elif outcome.error is None:
                if job.defers_decoding or needs_fetching(outcome.text):
                    load = partial(self._slot.decode, job.item_serde, outcome.text)
                    item = defer(BatchItem(index, status), "result", load)
                else:
                    item = BatchItem(index, status, self._slot.decode(job.item_serde, outcome.text))
            else:
                path = self._path(index)
                item = BatchItem(index, status, error=job.layout.rebuild_error(outcome.error, path))
            items.append(item)
        return BatchResult(items, reason)

    def _adopt(self, stored: StoredBatch) -> None:
        job = self._job
        if (stored.layout, len(stored.statuses)) != (job.layout.name, job.count):
            recorded = f"{len(stored.statuses)} items ({stored.layout})"
            raise self._slot.mismatch(recorded, f"{job.count} items ({job.layout.name})")
        self._statuses = list(stored.statuses)
        self._reason = stored.reason

    def _restore(self, outcome: Outcome) -> BatchResult[Any]:
        slot = self._slot
        if outcome.error is not None:
            raise slot.error(outcome.error, slot.identity.path)
        if serde := self._job.serde:
            return slot.decode(serde, outcome.text)  # type: ignore[no-any-return]
        stored = unpack_batch(outcome.text)
        if stored is None or stored.outcomes is None:
            raise slot.mismatch("a result that another serde wrote", "no serde")
        self._adopt(stored)
        self.outcomes = stored.outcomes
        return self._result(stored.reason)

    def _rebuild(self, text: str) -> BatchResult[Any]:
        """Collect again the items that the summary lists as ended, and enter no other."""
        slot, job = self._slot, self._job
        if (stored := unpack_batch(text)) is None:  # a check of a history enters every context
            return self._restore(Outcome(text))
        self._adopt(stored)
        starts = range(0, job.count, job.layout.branch_size)
        self._run_items(index for index in starts if stored.statuses[index] in ENDED)
        for index, (then, now) in enumerate(zip(stored.statuses, self._statuses, strict=True)):
            if then != now:
                message = f"{self._path(index)} was recorded as {then}, but replays as {now}."
                raise slot.strand.abort(NonDeterminismError(message))
        result = self._result(stored.reason)
        return slot.encode(job.serde, result)[1] if job.serde else result


def _check_size(slot: ContextSlot, job: Job) -> None:
    path, count = slot.identity.path, job.count
    if slot.record and count <= job.layout.most_items:
        return
    if count > BATCH_ITEMS:
        message = (
            f"{path} has at least {count:,} items, but a batch may have {BATCH_ITEMS:,}. "
            "Make each item a range of the work."
        )
        raise slot.strand.abort(LimitError(message))
    left = max(0, OPERATIONS - slot.strand.journal.count() - 1)
    if (needed := job.layout.operations(count)) > left:
        least = -(-count // max(left, 1))
        remedy = f"Use map_steps with batch_size={least} or more, or workers=Lambdas()."
        if job.layout.name.startswith("parts"):
            remedy = f"Pass part_size={least} or more."
        message = (
            f"{path} needs {needed:,} operations for {count:,} items, but an execution may have "
            f"{OPERATIONS:,} and {left:,} are left. {remedy}"
        )
        raise slot.strand.abort(LimitError(message))
