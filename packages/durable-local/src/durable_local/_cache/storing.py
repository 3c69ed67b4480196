"""Reviews what workers report about their groups, and stores the results that may be reused."""

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

from durable_core.extend.hosts import DEFAULT_SERDE
from durable_local._cache.call_state import CallState
from durable_local._cache.chains import Chain
from durable_local._cache.dependencies import Observed, States
from durable_local._cache.reports import Part, Report
from durable_local._cache.table import Entry, Row
from durable_local._cache.tasks import CachedFunction, Tasks
from durable_local._cache.validity import Findings, uncheckable_in
from durable_parallel.extend.batches import End
from durable_parallel.extend.errors import receive_error


class Finished(NamedTuple):
    """How the tasks of a group have ended."""

    results: list[Any]
    """One for each task, which is None if it has failed."""
    errors: dict[int, Exception]
    """By the task's offset in the group."""


@dataclass
class _Worker:
    chain: Chain
    uncheckable: Findings = field(default_factory=Findings)
    """What has made all of its later results uncheckable."""


@dataclass
class _ReviewedGroup:
    tasks: Tasks
    indexes: Sequence[int]
    finished: Finished
    entries: defaultdict[CachedFunction, list[Entry]] = field(
        default_factory=partial(defaultdict, list)
    )
    """What is to be stored. Each function gets a row."""
    has_used_network: bool = False


class Storer:
    """Stores the groups of one call."""

    def __init__(self, call: CallState) -> None:
        self.has_seen_effect = False
        """Whether an item has written a file or used the network."""
        self._call = call
        self._workers: dict[str, _Worker] = {}

    def finish(self, tasks: Tasks, indexes: Sequence[int], end: End) -> Finished:
        if end.error is not None:  # The item has timed out, or has killed its workers.
            self._call.outer.doubt("an inner item has ended without saying what it used")
            return Finished([None] * len(tasks), dict.fromkeys(range(len(tasks)), end.error))

        table = self._call.table
        packed = table.storage.read(DEFAULT_SERDE, end.text, is_fresh=True)
        report = Report.unpack(packed)
        if report.worker not in self._workers:
            self._workers[report.worker] = _Worker(Chain(table))
        worker = self._workers[report.worker]

        group = _ReviewedGroup(tasks, indexes, _read_values(report))
        start = 0
        for part in report.parts:
            self._review(group, worker, part, range(start, start + part.size))
            start += part.size
        seconds = sum(part.seconds * part.size for part in report.parts)
        self._call.tally.note_computed(len(tasks) - len(group.finished.errors), seconds)

        text = end.text
        if group.entries and any(part.has_failed for part in report.parts):
            text = table.storage.draft(DEFAULT_SERDE, _without_errors(report).pack()).save()
        size = report.size_in_bytes()
        table.atomically(partial(self._store, group, worker, text, size))
        return group.finished

    def held(self) -> list[States]:
        """Return all that the workers may hold now."""
        return [states for worker in self._workers.values() for states in worker.chain.held()]

    @cached_property
    def _loaded_by_outer(self) -> States:
        """This visits every level of a recursion, so it is not worked out until it is needed."""
        with self._call.outer.unobserved():
            return self._call.outer.loaded()

    def _review(self, group: _ReviewedGroup, worker: _Worker, part: Part, offsets: range) -> None:
        call = self._call
        tasks = group.tasks
        observed = Observed(**part.observed)
        if observed.may_use_earlier_reads:
            observed.lasting = self._loaded_by_outer | observed.lasting
        # Only `cached_map` has quiet items, so a part of several items has one function.
        function = tasks.functions[offsets.start]
        with call.outer.unobserved():
            for checker in call.checkers:
                checker.review(observed, function.description)
            if observed.outputs:
                indexes = group.indexes[offsets.start : offsets.stop]
                call.files.note_writes(indexes, observed.outputs, is_reused=False)
            # Working this out resolves the module's path, which must not count for an outer item.
            _ = function.description.data
        worker.chain.extend(observed)
        if call.outer:
            worker.chain.save()  # What the outer item depends on is read from the table.
        worker.uncheckable = worker.uncheckable.then(uncheckable_in(observed.lasting))
        uncheckable = worker.uncheckable.then(uncheckable_in(observed.inputs))
        if observed.outputs or uncheckable.network:
            self.has_seen_effect = True
        if observed.doubts:
            call.outer.doubt(observed.doubts[0])

        states = observed.inputs | observed.outputs
        if call.info.is_batched and callable(call.options.inputs):
            for position in offsets:  # Each result may depend on the files of the whole batch.
                states |= tasks.declared[position]
        for run in _runs_of_like_tasks(group, offsets):
            declared = tasks.declared[run.start]
            entry = Entry(
                *(run.start, run.stop, states, worker.chain.head, declared),
                *(time.time(), observed.is_sample, part.seconds),
            )
            # An outer item may catch an error, so a failure counts for it just as a result does.
            if call.outer or not part.has_failed:
                call.hand_out(tasks, run, entry)
            if run.start in group.finished.errors:
                continue
            if observed.doubts:
                call.tally.note_not_reusable(observed.doubts[0])
            elif not tasks.doubts[run.start] and not (call.outer and observed.is_sample):
                call.tally.note_not_reusable(call.validator.why_uncheckable(uncheckable))
                group.has_used_network |= uncheckable.network is not None
                group.entries[function].append(entry)

    def _store(self, group: _ReviewedGroup, worker: _Worker, text: str, size: int) -> None:
        worker.chain.save()
        call_id = self._call.recorded_id() if group.has_used_network else None
        for function, entries in group.entries.items():
            self._store_description(function)
            row = Row(function.version, group.tasks.slots, entries, text, call_id)
            self._call.table.add(function.description.name, row, size)

    def _store_description(self, function: CachedFunction) -> None:
        """Store what the function's version consists of, so that a later change can be named."""
        if function.is_description_stored:
            return
        table = self._call.table
        description = function.description
        table.put_fact(description.digest, {"parts": description.parts, "data": description.data})
        table.put_fact(f"last version of {description.name}", description.digest)
        function.is_description_stored = True


def _read_values(report: Report) -> Finished:
    results = report.values.copy()
    errors: dict[int, Exception] = {}
    for offset in _failed_offsets(report):
        error = receive_error(report.unpickle(offset))
        assert isinstance(error, Exception)
        results[offset] = None
        errors[offset] = error
    if tuple not in map(type, results):  # Nothing is pickled.
        return Finished(results, errors)
    for offset, value in enumerate(results):
        if type(value) is tuple:
            try:
                results[offset] = report.unpickle(offset)
            except Exception as unreadable:
                results[offset] = None
                errors[offset] = unreadable
    return Finished(results, errors)


def _failed_offsets(report: Report) -> list[int]:
    offsets: list[int] = []
    start = 0
    for part in report.parts:
        if part.has_failed:
            offsets.extend(range(start, start + part.size))
        start += part.size
    return offsets


def _without_errors(report: Report) -> Report:
    """An error may hold what must not be kept on disk, such as a request with its token."""
    values = report.values.copy()
    for offset in _failed_offsets(report):
        values[offset] = None
    buffers = [] if report.parts[-1].has_failed else report.buffers
    return report._replace(values=values, buffers=buffers)


def _runs_of_like_tasks(group: _ReviewedGroup, offsets: range) -> list[range]:
    """Split a part's tasks into runs that one entry can stand for."""
    if len(offsets) == 1:
        return [offsets]
    has_errors = any(offset in offsets for offset in group.finished.errors)
    if not has_errors and group.tasks.part(offsets).are_alike():
        return [offsets]
    return [range(offset, offset + 1) for offset in offsets]
