"""Gives a `MapCall` its items, and makes a list or an iterator of its results.

                       draws the items        runs the call          takes the results
    a list             -                      the caller's thread    the same
    any other map      the caller's thread    a thread of ours       the same
    a stream           a thread of ours       another                the caller's thread

So an iterator that blocks holds back neither the items that it has given, nor their results.
Inside a cached item this module starts no threads. The outer item's observers ignore what happens
while the inner call does its own reads, so no other code of that item may run at that time.
"""

import sys
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from itertools import islice
from queue import SimpleQueue
from typing import Any

from durable_local._cache.call import Failed, MapCall
from durable_local._cache.functions.body import Body, with_copied_arguments
from durable_local._cache.intake import Intake
from durable_local._cache.lookup import MISSING
from durable_local._cache.options import CacheOptions
from durable_local._cache.running import is_async
from durable_local._cache.session import Session, open_table, stays_in_process
from durable_local._cache.snapshots import Snapshots, draw_all
from durable_local._cache.table import Table
from durable_local._cache.tasks import EqualItems
from durable_parallel import Dask
from durable_parallel.extend.batches import take_next, wait_until_set

_GROUPS_AHEAD_PER_WORKER = 8
_DISTINCT_ITEMS_REMEMBERED = 100_000


def map_items(
    fn: Callable[[Any], Any],
    items: Iterable[Any],
    options: CacheOptions,
    opened_table: Table | None = None,
) -> list[Any]:
    """Do what `cached_map` does, with options that have been checked."""
    results: list[Any] = []

    def deliver(indexes: Sequence[int], values: list[Any]) -> None:
        if not indexes:
            return
        consecutive = range(indexes[0], indexes[0] + len(indexes))
        if indexes == consecutive or indexes == list(consecutive):
            results[consecutive.start : consecutive.stop] = values  # A new window extends the list.
            return
        for index, value in zip(indexes, values, strict=True):
            results[index] = value

    def new_session() -> Session:
        table = opened_table or open_table(options.store)
        return Session(table, options, options.workers, EqualItems(), is_async(fn))

    # Threads would see the iterator's reads and changes as if they were the items' own.
    if isinstance(items, Sized) or stays_in_process(options.workers, is_async(fn)):
        values = draw_all(items)
        if _needs_copies(fn, options):
            fn, values = with_copied_arguments(fn, values, options.ignore)
        call = MapCall(new_session(), fn, options, deliver)
        with call.serving():
            call.add(values, is_last=True)
            call.compute()
        return results

    iterator = iter(items)
    session = new_session()
    session.describe_now(fn)
    intake = Intake(session.batch_size, least_ahead=None)
    background = _Background(MapCall(session, fn, options, deliver), intake)
    try:
        intake.draw(iterator)
        if isinstance(intake.error, KeyboardInterrupt):
            raise intake.error
    except KeyboardInterrupt:
        background.interrupt()
        raise
    background.finish()
    return results


def stream_items(
    fn: Callable[[Any], Any], items: Iterator[Any], options: CacheOptions, ordered: bool
) -> Generator[Any, None, None]:
    """Do what `cached_imap` does, with options that have been checked."""
    if _needs_copies(fn, options):
        fn, _ = with_copied_arguments(fn, [], options.ignore)
    equal_items = EqualItems(_DISTINCT_ITEMS_REMEMBERED)
    table = open_table(options.store)
    session = Session(table, options, options.workers, equal_items, is_async(fn))
    outbox = _Outbox(ordered)
    call = MapCall(session, fn, options, outbox.put, is_stream=True)
    if session.is_nested:
        yield from _stream_in_turns(call, session, fn, items, outbox)
        return

    session.describe_now(fn)
    least_ahead = _GROUPS_AHEAD_PER_WORKER * session.worker_count * session.batch_size
    intake = Intake(session.batch_size, least_ahead)
    background = _Background(call, intake, outbox.end)
    _start_thread(intake.draw, items)
    try:
        for result in outbox.results():
            intake.note_consumed()
            yield result
    except GeneratorExit:
        if not sys.is_finalizing():  # By then our threads can no longer run.
            call.abandon()
            with suppress(Exception):  # It concerns items that the consumer has not asked for.
                background.finish()
        raise
    except KeyboardInterrupt:
        background.interrupt()
        raise
    call.stop()
    background.finish()


def _needs_copies(fn: Callable[[Any], Any], options: CacheOptions) -> bool:
    """Return whether a `@cached` function would otherwise run on the caller's own objects."""
    if not isinstance(fn, Body):
        return False
    # A cluster's workers may be threads of this process, which shows only once it is connected.
    return isinstance(options.workers, Dask) or stays_in_process(options.workers, is_async(fn))


def _stream_in_turns(
    call: MapCall,
    session: Session,
    fn: Callable[[Any], Any],
    items: Iterator[Any],
    outbox: "_Outbox",
) -> Iterator[Any]:
    """Draw, compute and yield one group after another, all on this thread."""
    snapshots = Snapshots()
    with call.serving():
        while not call.is_stopped:
            window = list(map(snapshots.take, islice(items, session.batch_size)))
            if not window:
                return
            if session.has_changed(fn):
                session.forget(fn)
            session.look_afresh()
            call.add(window, is_last=False)
            call.compute()
            outbox.end()
            yield from outbox.results()
            if outbox.has_met_failure:
                return


class _Outbox:
    """Carries results from the call to a stream's consumer."""

    def __init__(self, ordered: bool) -> None:
        self.has_met_failure = False
        self._is_ordered = ordered
        self._deliveries: SimpleQueue[Iterable[tuple[int, Any]] | None] = SimpleQueue()
        self._next_index = 0
        self._early: dict[int, Any] = {}
        """The results that have ended before that of the next index."""

    def put(self, indexes: Sequence[int], values: list[Any]) -> None:
        self._deliveries.put(zip(indexes, values, strict=True))

    def end(self) -> None:
        self._deliveries.put(None)

    def results(self) -> Iterator[Any]:
        """Yield what the consumer gets, up to the next `end` or an error that is to be raised."""
        for delivery in iter(partial(take_next, self._deliveries), None):
            ended = (pair for pair in delivery if pair[1] is not MISSING)
            for index, result in self._in_order(ended) if self._is_ordered else ended:
                if type(result) is Failed:
                    self.has_met_failure = True
                    return
                yield result if self._is_ordered else (index, result)

    def _in_order(self, ended: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, Any]]:
        self._early.update(ended)
        while self._next_index in self._early:
            index = self._next_index
            self._next_index += 1
            yield index, self._early.pop(index)


class _Background:
    """Runs a call on a thread of its own."""

    def __init__(self, call: MapCall, intake: Intake, on_end: Callable[[], object] = bool) -> None:
        self._call = call
        self._intake = intake
        self._on_end = on_end
        self._error: BaseException | None = None
        self._has_ended = threading.Event()
        self._thread = _start_thread(self._serve)

    def finish(self) -> None:
        """Wait for the call to end, and raise what it has raised."""
        if threading.current_thread() is self._thread:  # The garbage collector may close a stream.
            return
        try:
            wait_until_set(self._has_ended)
        except KeyboardInterrupt:
            self.interrupt()
            raise
        if self._error is not None:
            raise self._error

    def interrupt(self) -> None:
        """Pass Ctrl-C on to the call, and wait for it to end."""
        self._call.interrupt()
        wait_until_set(self._has_ended)

    def _serve(self) -> None:
        try:
            with self._call.serving():
                self._call.follow(self._intake)
        except BaseException as error:
            self._error = error
        finally:
            self._has_ended.set()
            self._on_end()


def _start_thread(target: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(
        target=copy_context().run, args=(target, *arguments), name="durable-cache", daemon=True
    )
    thread.start()
    return thread
