"""Looks a window of tasks up: finds their stored results, and says why the others must run."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import compress, repeat
from operator import is_
from typing import Any, NamedTuple

from durable_core.extend.hosts import DEFAULT_SERDE
from durable_local._cache.call_state import CallState, samples_given
from durable_local._cache.reports import Report
from durable_local._cache.table import Entry, Row
from durable_local._cache.tally import NOT_CACHED
from durable_local._cache.tasks import CachedFunction, Tasks, slot_of_sample
from durable_local._cache.validity import UNREADABLE

MISSING: Any = object()

_UNWANTED = -1
_NEEDS_SEED = "it drew random numbers, so give it a seed or a random_state to reuse it"

Matches = dict[int, int]
"""For some tasks, by their position in the window, the offset of their result in a row."""


class Found(NamedTuple):
    """What a look-up has found. Tasks are known by their position in the window."""

    results: list[Any]
    """Each task's stored result, or MISSING."""
    misses: list[int]
    reasons: dict[int, str]
    """Why each miss must run. A new item, or an item of a new function, has no reason."""
    earlier_seconds: dict[int, float]
    """How long a miss took when it last ran, under any version of the code."""
    writers: list[int]
    """The hits that may have written files. An earlier miss may yet undo that."""


class Lookup:
    """One look-up of tasks that all have the same function. Nothing of it is kept afterwards."""

    def __init__(self, call: CallState, tasks: Tasks, first_index: int, is_dry_run: bool) -> None:
        """A dry run only tells hits from misses. Its results are not meant to be used."""
        self._first_index = first_index
        self._writers: list[int] = []
        self._is_dry_run = is_dry_run
        self._call = call
        self._tasks = tasks
        self._function = tasks.functions[0]
        self._results: list[Any] = [MISSING] * len(tasks)
        self._reasons: dict[int, str] = {}
        self._earlier_seconds: dict[int, float] = {}
        self._report: tuple[int, Report | None] = (0, None)
        """The id of the row that was read last, and its report."""

    def run(self) -> Found:
        self._move_further_samples()
        if self._function.last_version is not None:
            self._search()
        misses = self._misses()
        reasons = self._reasons_of(misses)
        # Of reasons that are equally common, the user is told the one of the earliest item.
        counts = Counter(map(reasons.__getitem__, sorted(reasons)))
        if self._function.last_version is None and len(misses) > len(reasons):
            counts["none is stored yet"] = len(misses) - len(reasons)
        self._call.tally.reasons.update(counts)
        return Found(self._results, misses, reasons, self._earlier_seconds, self._writers)

    def _reasons_of(self, misses: list[int]) -> dict[int, str]:
        tasks = self._tasks
        reasons = {}
        if samples_given:
            for position in misses:
                if tasks.slots[position] != tasks.keys[position]:
                    reasons[position] = _NEEDS_SEED
        for position, reason in self._reasons.items():
            if self._results[position] is MISSING:  # Earlier code may have stood in.
                reasons[position] = reason
        for position in compress(range(len(tasks)), tasks.doubts):
            reasons[position] = f"{min(tasks.doubts[position])}{NOT_CACHED}"
        return reasons

    def _move_further_samples(self) -> None:
        """A process is never given the same random sample twice, so the next has its own slot."""
        if not samples_given:
            return
        version = self._function.version
        for position, key in enumerate(self._tasks.keys):
            given = samples_given.get((key, version))
            if given:
                self._tasks.slots[position] = slot_of_sample(key, given)

    def _misses(self) -> list[int]:
        are_missing = map(is_, self._results, repeat(MISSING))
        return list(compress(range(len(self._results)), are_missing))

    def _search(self) -> None:
        table = self._call.table
        name = self._function.description.name
        version = self._function.version
        wanted = self._positions_by_slot(range(len(self._tasks)))
        for row in table.find(name, wanted, version):
            for entry, matches in _take_matches(row, wanted):
                self._try_entry(row, entry, matches)

        # What is still wanted has no result of today's version.
        if self._call.options.allow_stale:
            self._search_earlier_code()
        if wanted:
            for row in table.find(name, wanted, None):
                self._explain_by(row, wanted)

    def _positions_by_slot(self, positions: Iterable[int]) -> dict[bytes, int]:
        slots = self._tasks.slots
        doubts = self._tasks.doubts
        return {slots[position]: position for position in positions if not doubts[position]}

    def _search_earlier_code(self) -> None:
        wanted = self._positions_by_slot(self._misses())
        untried_by_version: dict[str, dict[bytes, int]] = {}
        for row in self._call.table.find(self._function.description.name, wanted, None):
            if not self._may_stand_in(row.version):
                continue
            if row.version not in untried_by_version:
                untried_by_version[row.version] = wanted.copy()
            for entry, matches in _take_matches(row, untried_by_version[row.version]):
                unmet = {
                    position: offset
                    for position, offset in matches.items()
                    if self._results[position] is MISSING
                }
                if unmet:
                    self._try_entry(row, entry, unmet)

    def _try_entry(self, row: Row, entry: Entry, matches: Matches) -> None:
        if entry.is_sample and self._call.outer:
            return
        if self._call.options.refresh:
            self._refuse(entry, matches, "refresh=True was passed")
        elif callable(self._call.options.inputs):  # Each task may then declare other files.
            for position, offset in matches.items():
                self._reuse(row, entry, {position: offset})
        else:
            self._reuse(row, entry, matches)

    def _reuse(self, row: Row, entry: Entry, matches: Matches) -> None:
        """Take the results of tasks that declare the same files, or else note why not."""
        call = self._call
        declared = self._tasks.declared[next(iter(matches))]
        with call.outer.unobserved():
            verdict = call.validator.judge(entry, declared, row.call_id)
        if verdict.refusal is not None:
            self._refuse(entry, matches, verdict.refusal)
            return
        positions = self._load(row, entry, matches)
        if not positions or self._is_dry_run:
            return

        if verdict.finishes_call:
            call.table.adopt(row, call.recorded_id())
            call.tally.note_resumed(len(positions), time.time() - entry.computed_at)
        with call.outer.unobserved():
            indexes = [self._first_index + position for position in positions]
            if call.files.note_writes(indexes, entry.states, is_reused=True):
                self._writers += positions
            for checker in call.checkers:
                checker.note_reused(entry.states)
        call.hand_out(self._tasks, positions, entry)
        is_stale = row.version != self._function.version
        if is_stale:
            call.outer.doubt("an inner call has reused a result of earlier code")
        call.tally.note_hits(len(positions), is_stale)

    def _load(self, row: Row, entry: Entry, matches: Matches) -> list[int]:
        """Put some stored results in their places. Return the positions of the readable ones."""
        report = self._report_of(row)
        if report is None:
            self._refuse(entry, matches, UNREADABLE)
            return []
        positions = []
        for position, offset in matches.items():
            result = report.values[offset]
            if type(result) is tuple and not self._is_dry_run:
                try:
                    result = report.unpickle(offset)
                except Exception:
                    self._refuse(entry, [position], UNREADABLE)
                    continue
            self._results[position] = result
            positions.append(position)
        return positions

    def _report_of(self, row: Row) -> Report | None:
        if self._report[0] != row.id:
            table = self._call.table
            try:
                packed = table.storage.read(DEFAULT_SERDE, row.report)
                self._report = row.id, Report.unpack(packed, with_parts=False)
            except Exception:
                self._report = row.id, None
            table.note_use(row)
        return self._report[1]

    def _refuse(self, entry: Entry, positions: Iterable[int], reason: str) -> None:
        for position in positions:
            self._reasons.setdefault(position, reason)
            self._earlier_seconds.setdefault(position, entry.seconds)

    def _explain_by(self, row: Row, wanted: dict[bytes, int]) -> None:
        """Say what has changed since the tasks in a row of another version were computed."""
        if row.version == self._function.version:
            return
        tasks = self._tasks
        for entry, matches in _take_matches(row, wanted):
            if entry.is_sample and self._call.outer:
                continue
            # A further sample would have been computed under the earlier code too.
            firsts = [place for place in matches if tasks.slots[place] == tasks.keys[place]]
            self._refuse(entry, firsts, self._change_since(row.version))

    def _change_since(self, version: str) -> str:
        changes = self._function.changes_since
        if version not in changes:
            description = self._function.description
            earlier = self._call.table.fact(version)
            if earlier is None:
                changes[version] = UNREADABLE
            else:
                names = description.names_changed(earlier["parts"])
                changes[version] = f"{description.shorten(names)} changed"
        return changes[version]

    def _may_stand_in(self, version: str) -> bool:
        """Return whether another version is earlier code of this function, with the same data."""
        function = self._function
        if version not in function.may_stand_in:
            earlier = self._call.table.fact(version)
            is_usable = version != function.version and earlier is not None
            function.may_stand_in[version] = is_usable and _has_same_data(function, earlier["data"])
        return function.may_stand_in[version]


def _take_matches(row: Row, wanted: dict[bytes, int]) -> Iterator[tuple[Entry, Matches]]:
    """Yield each entry that has wanted slots. Remove those, so that no older row is tried."""
    for entry in row.entries:
        positions = map(wanted.pop, row.slots[entry.start : entry.stop], repeat(_UNWANTED))
        matches = dict(zip(positions, range(entry.start, entry.stop), strict=True))
        matches.pop(_UNWANTED, None)
        if matches:
            yield entry, matches


def _has_same_data(function: CachedFunction, earlier_data: dict[str, str]) -> bool:
    """Other code may name other globals. What is bound to the function must all be the same."""
    data = function.description.data
    bound = {name for name in data if "." not in name}
    compared = bound | (data.keys() & earlier_data.keys())
    return all(earlier_data.get(name) == data[name] for name in compared)
