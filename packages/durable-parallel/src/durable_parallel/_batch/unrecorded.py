"""Runs items on our workers without an execution, for callers that store results themselves.

Quick items run in groups. The function is given a whole group, runs as much of it as it likes, and
makes one result of that. So nothing here is done once for each item. An item is a group of its own
if there is a timeout, or if a worker has died among its neighbours and we must find out why.
"""

import math
import re
import time
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple, cast

from durable_core import DurableError, Duration, Retry, SerializationError, StepError
from durable_core.extend.operations import (
    HANDLER,
    Abort,
    Invocation,
    Kinds,
    Outcome,
    Routine,
    Scope,
    StepPlan,
    Storage,
    Update,
)
from durable_core.service import ErrorObject
from durable_parallel._batch.running import prepare_workers, run_to_end
from durable_parallel._batch.scheduler import WAKE_SCHEDULER, Scheduler
from durable_parallel._branches.base import Branch, Piece
from durable_parallel._branches.groups import Group, GroupsBody
from durable_parallel._branches.spans import Cutter, Sizer, Span
from durable_parallel._journal.detached import Detached
from durable_parallel._rates import Limiter
from durable_parallel._tasks import Cell, Kept, Report, Task, Workers
from durable_parallel._values.launcher import Launcher
from durable_parallel._values.settings import Processes, Settings
from durable_parallel._workers.machine import usable_cores

_GROUP_SECONDS = 0.02  # A kill loses this much of each worker's work on small items.
_MAX_GROUP_SIZE = 4096
_QUICKEST_TRIPS_PER_GROUP = 3


def _never() -> bool:
    return False


def _do_nothing() -> None:
    pass


def _same_index(index: int) -> int:
    return index


class End(NamedTuple):
    """How a group has ended."""

    indexes: range
    text: str
    """The function's result, as stored text."""
    error: DurableError | None


class _Forgetful(Detached):
    """A journal that discards whatever is posted."""

    def post(self, *updates: Update) -> None:
        pass


class _GroupSizer(Sizer):
    """Limits a group both by its work, and by its whole trip to a worker and back.

    Items may share a large object, which travels once with each group. Even the quickest trip is
    then longer than the aim, and only larger groups make up for that. So a trip may take a few
    times as long as the quickest.
    """

    aim = _GROUP_SECONDS
    _quickest_trip = math.inf
    _size_by_trip = 1

    def note_trip(self, count: int, seconds: float) -> None:
        seconds = max(seconds, 1e-6)
        self._quickest_trip = min(self._quickest_trip, seconds)
        allowed = max(self.aim, _QUICKEST_TRIPS_PER_GROUP * self._quickest_trip)
        self._size_by_trip = max(1, int(count * allowed / seconds))

    def next_size(self, left: int, workers: int) -> int:
        return min(super().next_size(left, workers), self._size_by_trip, _MAX_GROUP_SIZE)


class _SparseItems:
    """The items by index, from about the first that has not ended. Runs are added in order."""

    def __init__(self) -> None:
        self._items: list[Any] = []
        self._offset = 0
        """The index of the first in the list."""
        self._first_unended = 0
        self._stop_by_start: dict[int, int] = {}
        """The ranges that have ended after that."""

    def __getitem__(self, where: int | slice) -> Any:
        if isinstance(where, int):
            return self._items[where - self._offset]
        return self._items[where.start - self._offset : where.stop - self._offset]

    def add(self, start: int, items: list[Any]) -> range:
        if not self._items:
            self._offset = start
            self._first_unended = start
        assert start == self._offset + len(self._items)
        self._items += items
        return range(start, start + len(items))

    def remove(self, indexes: range) -> None:
        start = indexes.start - self._offset
        self._items[start : start + len(indexes)] = [None] * len(indexes)
        self._stop_by_start[indexes.start] = indexes.stop
        while self._first_unended in self._stop_by_start:
            self._first_unended = self._stop_by_start.pop(self._first_unended)
        unused = self._first_unended - self._offset
        if 2 * unused > len(self._items):  # To trim it each time would take quadratic time.
            del self._items[:unused]
            self._offset = self._first_unended


class _GroupCutter(Cutter):
    """Makes spans whose results go to `take`, and not into a history."""

    take: Callable[[list[End]], None]
    renumber: Callable[[str], str]

    def gap(self, indexes: range) -> list[Span]:
        return [_GroupSpan(self, indexes)] if indexes else []


class _GroupSpan(Span):
    """The items that one worker is given, which it runs as one group or as several."""

    def begin(self) -> tuple[Sequence[Update], Task]:
        self._began = time.monotonic()
        return super().begin()

    def cut(self, cells: Sequence[Cell], seconds: float) -> tuple[list[Piece], Iterable[Span]]:
        """Hand the groups' ends over. There are no pieces, since nothing is recorded."""
        cutter = cast(_GroupCutter, self._cutter)
        sizer = cast(_GroupSizer, cutter.sizer)
        sizer.note(len(cells), seconds)
        sizer.note_trip(len(cells), time.monotonic() - self._began)
        ran = self.indexes[: len(cells)]
        cast(_SparseItems, cutter.items).remove(ran)

        starts = list(compress(range(len(cells)), cells))
        ends = []
        for start, stop in zip(starts, [*starts[1:], len(cells)], strict=True):
            cell = cells[start]
            outcome = Outcome(cell) if isinstance(cell, str) else cell.outcome
            ends.append(End(ran[start:stop], outcome.text, _error_of(outcome, cutter.renumber)))
        cutter.take(ends)
        return [], cutter.gap(self.indexes[len(cells) :])


class _OpenScheduler(Scheduler):
    """A scheduler that is fed as it runs, and may wait for more although nothing is running."""

    expects_more: Callable[[], bool]
    is_paused = False
    winds_down = False  # It has no history, and no retry.

    def add_span(self, cutter: _GroupCutter, indexes: range) -> None:
        """Queue items, joined to the last waiting span if they follow on from it.

        So items that arrive one by one, while all the workers are busy, can still share a group.
        """
        if self._waiting and self._waiting[-1].indexes.stop == indexes.start:
            indexes = range(self._waiting.pop().indexes.start, indexes.stop)
        self.add(_GroupSpan(cutter, indexes))

    def add_first(self, cutter: _GroupCutter, indexes: range) -> None:
        """Queue items ahead of all the waiting ones."""
        spans = cutter.gap(indexes)
        while spans:
            self._ready.append(spans[0])
            spans = list(spans[0].plan(self.most_running))

    @property
    def next_branch(self) -> Branch | None:
        if self.is_paused and not self._ready:
            return None
        return super().next_branch

    def _admit(self, branch: Branch) -> bool:
        return not self._is_stopped

    def _advance(self, reports: Sequence[Report]) -> bool:
        is_idle = super()._advance(reports)
        return is_idle and (self._is_stopped or not self.expects_more())


class Unrecorded:
    """Runs a function once for each item on some workers, and records nothing.

    Args:
        name: The name by which errors refer to the items, as in `name[3]`.
        fn: Called in a worker with a `Group` of items.
        settings: Where the items run.
        timeout: How long one item may take, or None.
        storage: How results are turned into text.
        purpose: Keeps these warm worker processes apart from those of other batches.
        launcher: How worker processes are started, if not in the usual way.
    """

    def __init__(
        self,
        name: str,
        fn: Callable[[Group], Any],
        settings: Settings,
        timeout: Duration | None,
        storage: Storage,
        purpose: str,
        launcher: Launcher | None = None,
    ) -> None:
        self._launcher = launcher
        self._plan = StepPlan(fn, Retry.never(), None, timeout)
        self._settings = settings
        invocation = Invocation("", "{}", None, storage=storage, purpose=purpose, deadline=math.inf)
        self._scope = Scope(Routine(invocation, _Forgetful()), HANDLER.child(Kinds.MAP, 1, name))
        self._workers: Workers | None = None
        self._sizer = _GroupSizer()
        self.expects_more: Callable[[], bool] = _never
        """Says whether `run` must wait for `wake`, when nothing is running or waiting."""
        self.on_sent: Callable[[], object] = _do_nothing
        """Is called once the function has been packed for the workers."""
        self.shown_index: Callable[[int], int] = _same_index
        """Turns the index of an item that has not ended into the one that errors name it by."""
        self._limiter: Limiter | None = None
        self._is_stopped = False

    def warm_up(self, item_count: int) -> None:
        """Start the worker processes for some items now, before `run` needs them."""
        if isinstance(self._settings, Processes):
            purpose = self._scope.routine.invocation.purpose
            warm_up(self._settings, item_count, purpose, self._launcher)

    def go_one_by_one(self) -> None:
        """Make each item a group of its own."""
        self._sizer.aim = 0

    def limit_rate(self, limiter: Limiter) -> None:
        """Make each item a group of its own, which waits for its turn."""
        self._limiter = limiter
        self.go_one_by_one()

    def put_first(self, start: int, items: list[Any]) -> None:
        """Run these items before all waiting ones, even during a pause. Call it from `pull`."""
        self._scheduler.add_first(self._cutter, self._items.add(start, items))

    def pause(self, is_paused: bool) -> None:
        """Hold the waiting items back, or release them. Call it from `pull`."""
        self._scheduler.is_paused = is_paused

    def stop(self) -> None:
        """Start nothing more, so that `run` returns once the running groups end.

        Call it from `pull`.
        """
        if not self._is_stopped:
            self._is_stopped = True
            self._scheduler.stop(cancel_running=False)

    def wake(self) -> None:
        """Have `pull` called again, since it has more to give or will raise. Any thread may."""
        workers = self._workers
        if workers:
            workers.report(WAKE_SCHEDULER)

    def run(
        self,
        pull: Callable[[], Iterable[tuple[int, list[Any]]]],
        take: Callable[[list[End]], None],
    ) -> None:
        """Run the items that `pull` gives, until it gives no more.

        Both functions are called on one thread at a time.

        Args:
            pull: Returns lists of consecutive items, each with the index of its first item.
            take: Called with the groups that have ended, before their worker gets more.
        """
        scope = self._scope
        journal = _Forgetful()
        self._items = _SparseItems()
        items = cast(Sequence[Any], self._items)
        cutter = _GroupCutter(scope, items, 0, self._sizer, least=1)
        self._cutter = cutter
        cutter.take = take
        cutter.renumber = self._renumber

        def feed() -> None:
            scheduler.begun.clear()
            for start, run in pull():
                scheduler.add_span(cutter, self._items.add(start, run))

        scheduler = _OpenScheduler(scope.routine.invocation, None, _settle, feed, self._limiter)
        scheduler.expects_more = self.expects_more
        self._scheduler = scheduler
        feed()
        first = scheduler.next_branch
        if first:
            limiter_id = self._limiter.id if self._limiter else ""
            body = GroupsBody(self._plan, scope.identity, 0, limiter_id)
            kept = Kept()
            items_left = scheduler.waiting_items
            try:
                make = prepare_workers(
                    scope, self._settings, body, first, items_left, kept, self._launcher
                )
                self.on_sent()
                self._workers = make(journal)
                run_to_end(scheduler, self._workers, journal)
            except Abort as abort:
                error = cast(Exception, abort.error)  # Only a service revokes an invocation.
                raise self._renumbered(error) from error.__cause__
            except SerializationError as error:
                self._renumbered(error)
                raise
            finally:
                self._workers = None
                kept.release()

    def _index_to_show(self, index: int) -> int:
        return self.shown_index(index)

    def _renumber(self, text: str) -> str:
        """Replace the index in each mention of an item, such as `fetch[3]`."""

        def with_shown_index(mention: re.Match[str]) -> str:
            try:
                return f"{path}[{self._index_to_show(int(mention[1]))}]"
            except LookupError:  # The user's own text only looks like a mention.
                return mention[0]

        path = self._scope.identity.path
        return re.sub(rf"{re.escape(path)}\[(\d+)\]", with_shown_index, text)

    def _renumbered(self, error: Exception) -> Exception:
        error.args = tuple(self._renumber(arg) if type(arg) is str else arg for arg in error.args)
        return error


def warm_up(settings: Processes, task_count: int, purpose: str, launcher: Launcher | None) -> None:
    """Start the processes that an `Unrecorded` with these arguments will need, if none runs yet."""
    # This import is late, since a map on threads does not need the pool.
    from durable_parallel._workers.processes.pool import pool

    pool.warm_up(settings.count or usable_cores(), task_count, purpose, launcher)


def _settle(branch: Branch, outcome: Outcome, has_unstored: bool) -> None:
    raise AssertionError("A span hands its ends over as it is cut.")


def _error_of(outcome: Outcome, renumber: Callable[[str], str]) -> DurableError | None:
    if outcome.error is None:
        return None
    fields = {
        name: renumber(value) if isinstance(value, str) else value
        for name, value in outcome.error.items()
    }
    return StepError.as_raised(cast(ErrorObject, fields))
