"""Runs a batch, which is a map or a parallel: runs its items, decides its end, and stores that."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import repeat
from typing import Any

from durable_core import DurableError, LimitError, NonDeterminismError, Progress, UsageError
from durable_core.extend.operations import (
    ContextSlot,
    Facts,
    Identity,
    Kinds,
    Outcome,
    Outcomes,
    Routine,
    Suspend,
    digest_function,
    needs_fetching,
)
from durable_core.limits import BATCH_ITEMS, CONTEXT_BYTES, ID_STEM, OPERATIONS
from durable_core.service import ErrorObject, Status
from durable_parallel._batch.end_order import Ordering
from durable_parallel._batch.format1 import check_items_of_format_1
from durable_parallel._batch.resting import RestingBranches, may_rest
from durable_parallel._batch.running import run_branches, run_waiting_in_place, tell_progress
from durable_parallel._batch.scheduler import Scheduler
from durable_parallel._batch.spec import Job
from durable_parallel._batch.undoing import EarlyEnd
from durable_parallel._batch.winding_up import raise_if_cancelled, winding_up_for
from durable_parallel._branches.base import Branch, Results
from durable_parallel._values.results import (
    BatchItem,
    BatchResult,
    CompletionReason,
    ItemStatus,
    defer,
)
from durable_parallel._values.settings import Completion, reason_to_end

# The history stores each item's status as one of these letters.
_STATUSES = {
    "S": ItemStatus.SUCCEEDED,
    "F": ItemStatus.FAILED,
    "R": ItemStatus.STARTED,
    "C": ItemStatus.CANCELLED,
}


def run_batch(routine: Routine, identity: Identity, job: Job) -> "Batch":
    """Run a job, or replay it, as the operation with this identity. Return the ended batch."""
    try:
        return run_waiting_in_place(
            routine, lambda: Batch(ContextSlot.claim(routine, identity), job).run()
        )
    finally:
        if job.kept.value and not job.next_window:
            routine.invocation.bridge.block(job.kept.release)


class Batch:
    """One map, parallel or window of a stream, in one invocation.

    It keeps its items' outcomes in columns (`_statuses`, `_texts` and `_errors`), since there may
    be millions of them.
    """

    result: BatchResult[Any]
    """What the caller gets. For a window it has no items, since the stream uses `value_of`."""
    next_window = 0
    """For a window, the size of the next one, or 0 for the default size."""

    def __init__(self, slot: ContextSlot, job: Job) -> None:
        _check_size(slot, job)
        self._facts: Facts = {"FirstIndex": job.first_index}
        if job.pair is not None:
            self._facts |= job.pair(slot)
        if job.next_window:
            self._facts["Role"] = "window"
        if job.is_cut_short:
            self._facts["IsCutShort"] = True
        invocation = slot.routine.invocation
        identity = slot.identity
        if job.fn and invocation.runner.note_map and not invocation.runner.is_part:
            key = invocation.execution_arn[-12:] + identity.id[:ID_STEM]
            slot.routine.block(partial(invocation.runner.note_map, key, identity.path, job.fn))
        if job.fn and invocation.runner.is_local and not identity.name:
            if invocation.runner.note_step is not None:
                invocation.runner.note_step(identity, job.fn)
            if not slot.has_ended:
                self._facts["Step"] = digest_function(job.fn).fact()
        if job.prepare:
            job.prepare(slot)
        self.slot = slot
        self._texts = [""] * job.count
        self._errors: dict[int, ErrorObject] = {}
        self._job = job
        self._statuses = ["C"] * job.count
        self._fresh = bytearray(job.count)
        """For each item, 1 if its result was made in this invocation."""
        self._failed_flat: list[Facts] = []
        """The facts of the flat branches that failed, which have no record of their own."""
        self._successes = 0
        self._failures = 0
        self._reason: CompletionReason | None = None
        self._winding_up = winding_up_for(slot)
        self._scheduler = Scheduler(
            slot.routine.invocation,
            job.max_concurrency,
            self._on_branch_end,
            limiter=job.limiter,
            ordering=_ordering_for(job.completion),
            may_cancel_running=job.completion.cancel_running,
            winding_up=self._winding_up,
        )
        if job.limiter:
            job.limiter.recall(slot)

    def run(self) -> "Batch":
        """Restore the stored result, rebuild one that was too large to store, or run the items."""
        slot = self.slot
        stored = slot.recall()
        if stored:
            self.result = self._restore(stored)
        elif slot.record and slot.only_rebuilds:
            self.result = self._rebuild(slot.record.result)
        else:
            self._run_items(lambda start: True)
            if self._winding_up:
                self._winding_up.raise_if_cut_short()
            self.result = self._close()
        # The scheduler refers to this batch. That cycle would keep a stream's spent windows alive
        # until the next garbage collection.
        del self._scheduler
        if self._job.next_window:
            slot.hand_over(0)  # The stream hands over its results one by one.
        else:
            slot.hand_over()
        return self

    @property
    def outcomes(self) -> list[Outcome | None]:
        """The outcome of each item, or None for one that has not ended."""
        return [
            Outcome(self._texts[index], self._errors.get(index)) if status in "SF" else None
            for index, status in enumerate(self._statuses)
        ]

    def _close(self) -> BatchResult[Any]:
        """Store the outcomes of the items as the batch's result, and return that result."""
        slot = self.slot
        job = self._job
        reason = self._reason or CompletionReason.ALL_COMPLETED
        header: dict[str, Any] = {"layout": job.layout.name, "reason": reason}
        if job.next_window:
            self.next_window = job.next_window(self._scheduler.most_running)
            if self.next_window:
                header["next"] = self.next_window
        summary = Outcomes("".join(self._statuses), None, header)
        result = self._result(reason)
        text = ""
        is_large = False
        successes = summary.statuses.count("S")
        ended_count = successes + len(self._errors)
        if job.serde:
            text, result = slot.encode(job.serde, result)
        elif sum(map(len, self._texts)) + 3 * ended_count > CONTEXT_BYTES:
            is_large = True  # Each item also takes two quotes and a comma.
        elif successes == job.count:
            text = Outcomes.write_successes(self._texts, header)
        else:
            text = summary._replace(items=self.outcomes).write()
        facts: Facts = {"Statuses": summary.runs, "Branches": self._failed_flat}
        slot.close(Outcome(text, facts=facts), summary.write, is_large)
        return result

    def _run_items(self, is_wanted: Callable[[int], bool]) -> None:
        """Run the branches whose first index `is_wanted`, and collect their outcomes."""
        slot = self.slot
        job = self._job
        scope = slot.enter()
        resting = None
        if may_rest(slot, job) and not self._is_winding_up:
            resting = RestingBranches(slot, scope, job)
            branches = list(resting.built)
            self._successes += resting.success_count
        else:
            branches = list(job.make_branches(slot, scope, is_wanted))
        begun = _begun_indexes(branches)
        check_items_of_format_1(slot, job.items, job.first_index, begun)
        early_end = self._recall_early_end(branches)
        unfinished = []
        for branch in branches:
            outcome = branch.recall()
            if outcome:
                self._settle(branch, outcome)
                if branch.runs_elsewhere:
                    self._scheduler.order.note_ended_part(branch)
            else:
                unfinished.append(branch)
        self._tell_progress()
        # Ended branches count first, so that a decision which they imply starts nothing new.
        for branch in sorted(unfinished, key=lambda branch: not branch.only_rebuilds):
            self._scheduler.add(branch)
        if resting is not None:
            self._scheduler.add_resting(resting)
        body = job.make_body(slot.identity)
        try:
            run_branches(
                slot, scope, self._scheduler, job.workers, body, job.is_async, self._facts, job.kept
            )
        except Suspend as suspend:
            if resting is not None:
                branches = resting.built  # The scheduler may have built more of them.
            is_waiting = bool(suspend.awaits or suspend.out_of_time)
            if is_waiting and self._reason and any(branch.only_undoes for branch in branches):
                early_end.store(self._reason, branches)
            raise
        early_end.lift()
        if resting is not None:
            resting.build_succeeded()
            branches = resting.built
        for branch in dict.fromkeys([*branches, *self._scheduler.begun]):
            self._collect(branch)

    def _recall_early_end(self, branches: list[Branch]) -> EarlyEnd:
        """Stop at once if the batch has ended already, and only waits for undo steps."""
        slot = self.slot
        early_end = EarlyEnd(slot)
        if early_end.reason and slot.record and slot.record.status == Status.READY:
            slot.routine.journal.check()
            early_end.lift()  # A retry has opened the batch again.
        if early_end.reason:
            self._reason = early_end.reason
            self._scheduler.stop(cancel_running=False)
            for branch in branches:
                if branch.index in early_end.ended_flat:
                    branch.only_rebuilds = True
        return early_end

    def _collect(self, branch: Branch) -> None:
        """Copy the outcomes of a branch's items into the batch's columns."""
        indexes = slice(branch.index, branch.index + branch.size)
        if branch.has_ended:
            texts, errors = branch.results
            self._texts[indexes] = texts
            self._statuses[indexes] = "S" * len(texts)
            for place, error in errors.items():
                self._errors[branch.index + place] = error
                self._statuses[branch.index + place] = "F"
            self._fresh[indexes] = bytes([branch.is_fresh]) * branch.size
        elif branch.has_begun:
            self._statuses[indexes] = "R" * branch.size

    def _on_branch_end(self, branch: Branch, outcome: Outcome, has_unstored: bool) -> None:
        self._settle(branch, outcome)
        self._tell_progress()

    def _settle(self, branch: Branch, outcome: Outcome) -> None:
        """Count a branch's outcome, and stop the scheduler if the completion policy says so."""
        branch.end(outcome)
        if self._winding_up:
            self._winding_up.note_end(outcome)
        if outcome.error is not None and not branch.identity.kind.type:
            place: Facts = {"Path": branch.identity.path, "Items": branch.identity.items or ()}
            self._failed_flat.append(place | (outcome.facts or {}))
        failures = branch.count_failures()
        self._failures += failures
        self._successes += branch.size - failures
        if self._reason is None:
            batch = self.slot.identity
            job = self._job
            progress = Progress(batch.id, batch.path, job.count, self._successes, self._failures)
            try:
                self._reason = reason_to_end(job.completion, progress)
            except Exception as error:
                message = f"The decide function of {progress.path} raised {error!r}."
                raise self.slot.routine.abort(UsageError(message)) from error
            if self._reason and not self._is_winding_up:
                self._scheduler.stop(job.completion.cancel_running)

    @property
    def _is_winding_up(self) -> bool:
        return self._winding_up is not None and self._winding_up.is_requested

    def _path(self, index: int) -> str:
        return self.slot.identity.item(Kinds.STEP, index, None, self._job.first_index + index).path

    def _tell_progress(self) -> None:
        tell_progress(self.slot, self._job.count, self._successes, self._failures)

    def plain_values(self) -> list[Any] | None:
        """Return all the results, if every item has succeeded and they are quick to decode."""
        if self._statuses.count("S") < self._job.count:
            return None
        return self.slot.decode_at_once(self._job.item_serde, self._texts)

    def value_of(self, index: int) -> Any:
        """Return the result of an item that has ended, or raise its error."""
        assert self._statuses[index] in "SF"
        if index in self._errors:
            raise self._error_of(index, self._errors[index])
        return self.slot.decode(self._job.item_serde, self._texts[index], self._fresh[index] == 1)

    def _error_of(self, index: int, stored: ErrorObject) -> DurableError:
        error = self._job.layout.rebuild_error(stored, self._path(index))
        # A batch is handed over whole, so one item's error stands for them all.
        return self.slot.blame(error, index if self._job.next_window else 0)

    def _result(self, reason: CompletionReason) -> BatchResult[Any]:
        job = self._job
        decode = self.slot.decode
        items: list[BatchItem[Any]] = []
        if job.next_window:
            return BatchResult(items, reason)
        values = None if job.defers_decoding else self.plain_values()
        if values:
            # This is the usual case, and `map` makes a million items faster than a loop does.
            succeeded = repeat(ItemStatus.SUCCEEDED)
            return BatchResult(list(map(BatchItem, range(job.count), succeeded, values)), reason)
        statuses = map(_STATUSES.__getitem__, self._statuses)
        for index, (status, text) in enumerate(zip(statuses, self._texts, strict=True)):
            item: BatchItem[Any]
            if index in self._errors:
                item = BatchItem(index, status, error=self._error_of(index, self._errors[index]))
            elif status is not ItemStatus.SUCCEEDED:
                item = BatchItem(index, status)
            elif job.defers_decoding or needs_fetching(text):
                load = partial(decode, job.item_serde, text, self._fresh[index] == 1)
                item = defer(BatchItem(index, status), "result", load)
            else:
                item = BatchItem(index, status, decode(job.item_serde, text))
            items.append(item)
        return BatchResult(items, reason)

    def _adopt_summary(self, stored: Outcomes) -> CompletionReason:
        """Check a stored summary against the job, take its statuses, and return its reason."""
        job = self._job
        layout = stored.header["layout"]
        if (layout, len(stored.statuses)) != (job.layout.name, job.count):
            recorded = f"{len(stored.statuses)} items ({layout})"
            raise self.slot.mismatch(recorded, f"{job.count} items ({job.layout.name})")
        self._statuses = list(stored.statuses)
        self.next_window = stored.header.get("next", 0)
        self._reason = CompletionReason(stored.header["reason"])
        return self._reason

    def _restore(self, outcome: Outcome) -> BatchResult[Any]:
        """Return the result that a finished batch has stored, or raise its stored failure."""
        slot = self.slot
        if outcome.error is not None:
            raise_if_cancelled(slot, outcome.error)
            raise slot.error(outcome.error, slot.identity.path)
        if self._job.serde:
            result: BatchResult[Any] = slot.decode(self._job.serde, outcome.text)
            return result
        stored = Outcomes.read(outcome.text)
        if stored is None or stored.items is None or "layout" not in stored.header:
            raise slot.mismatch("a result that another serde wrote", "no serde")
        texts, errors = Results.of(stored.items)
        self._texts = list(texts)
        self._errors = dict(errors)
        return self._result(self._adopt_summary(stored))

    def _rebuild(self, text: str) -> BatchResult[Any]:
        """Collect again the items that the summary lists as ended, and enter no other."""
        slot = self.slot
        job = self._job
        stored = Outcomes.read(text)
        if stored is None or "layout" not in stored.header:
            # A check of a history enters every batch, even one whose whole result is stored.
            return self._restore(Outcome(text))
        reason = self._adopt_summary(stored)
        self._run_items(lambda start: stored.statuses[start] in "SF")
        for index, (recorded, replayed) in enumerate(
            zip(stored.statuses, self._statuses, strict=True)
        ):
            if recorded != replayed:
                change = (
                    f"was recorded as {_STATUSES[recorded]}, but replays as {_STATUSES[replayed]}"
                )
                error = NonDeterminismError(f"{self._path(index)} {change}.")
                raise slot.routine.abort(slot.blame(error))
        result = self._result(reason)
        if job.serde:
            _, result = slot.encode(job.serde, result)
        return result


def _begun_indexes(branches: list[Branch]) -> Iterator[int]:
    """Yield the index of each item whose branch has begun."""
    for branch in branches:
        if branch.has_begun:
            yield from branch.indexes


def _ordering_for(policy: Completion) -> Ordering:
    """Return the least ordering under which the batch ends alike, whenever it is resumed."""
    # A batch that is meant to end early should not run its losers' next steps. One that ends early
    # only on a failure seldom does, and should not give up its concurrency for that.
    if policy.min_successful or policy.decide:
        return Ordering.RESUMES
    if policy.tolerated_failures is None and policy.tolerated_failure_percent is None:
        return Ordering.NONE
    return Ordering.ENDS


def _check_size(slot: ContextSlot, job: Job) -> None:
    """Abort with `LimitError` if the execution could not record this batch."""
    path = slot.identity.path
    count = job.count
    if slot.record and count <= job.layout.most_items:
        return
    if count > BATCH_ITEMS:
        message = (
            f"{path} has at least {count:,} items, but a batch may have {BATCH_ITEMS:,}. "
            "Make each item a range of the work."
        )
        raise slot.routine.abort(LimitError(message))
    used = slot.routine.journal.count()
    left = OPERATIONS - 1  # The batch itself takes one.
    if slot.routine.invocation.runner.has_quota:
        left = max(0, left - used)
    needed = job.layout.operations(count)
    if needed > left and job.next_window:
        message = (
            f"{path} needs {needed:,} more operations after {job.first_index:,} items, but an "
            f"execution may have {OPERATIONS:,}. Give imap a larger batch_size"
            f"{'' if job.first_index else ', or a smaller window'}."
        )
        raise slot.routine.abort(LimitError(message))
    if needed > left:
        least = math.ceil(count / max(left, 1))
        remedy = f"Use map_steps with batch_size={least} or more, or workers=Lambdas()."
        if job.layout.name.startswith("parts"):
            remedy = f"Pass part_size={least} or more."
        message = (
            f"{path} needs {needed:,} operations for {count:,} items, but an execution may have "
            f"{OPERATIONS:,} and {left:,} are left. {remedy}"
        )
        raise slot.routine.abort(LimitError(message))
