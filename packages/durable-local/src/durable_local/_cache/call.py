"""Runs one cached call: look its items up, run the misses, and retry those that fail.

    a list, or an Intake --windows--> look up --hits---------------------------> deliver
                                         '--misses--> the runner --> store --------^
                                                         ^--when due-- retries <-'

A *window* is a list of items that are looked up together. `cached_map`, `cached_imap` and `@cached`
each use a `MapCall`. They differ in where the items come from, and in what becomes of the results.
A call is used by one thread at a time, apart from the methods that stop it.
"""

import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from heapq import heappop, heappush
from typing import Any, NamedTuple

from durable_core.extend.hosts import DiskError, Outage, ThisProcess, add_note, in_seconds
from durable_local._cache.files.write_order import Write
from durable_local._cache.intake import Intake
from durable_local._cache.messages import CallMessages
from durable_local._cache.misses import Misses, NumberedMisses, longest_first
from durable_local._cache.nesting import ONE_AT_A_TIME
from durable_local._cache.options import CacheOptions
from durable_local._cache.reports import SCALARS
from durable_local._cache.running import is_async
from durable_local._cache.session import Session
from durable_local._cache.table import CallStatus
from durable_local._changes.names import name_of, short_name
from durable_local._errors import RunnerError, StoreError, without_traceback
from durable_parallel.extend.batches import End, Unrecorded

_MANY_ITEMS = 1000

Deliver = Callable[[Sequence[int], list[Any]], None]
"""Takes some indexes and their results. A new window comes first, with MISSING for each miss."""


class Failed(NamedTuple):
    """A marker delivered in place of the result of an item whose error is to be raised."""

    error: Exception


class MapCall:
    """One run of a cached map.

    Inside `serving`, either `add` windows of items and `compute`, or `follow` an intake.
    """

    def __init__(
        self,
        session: Session,
        fn: Callable[[Any], Any],
        options: CacheOptions,
        deliver: Deliver,
        is_stream: bool = False,
    ) -> None:
        """Unless it `is_stream`, a call may deliver a new result in place of an earlier one."""
        self._is_stream = is_stream
        self._session = session
        self._fn = fn
        self._name = name_of(fn)
        self._options = options
        self._deliver = deliver
        self._messages = CallMessages(short_name(self._name), session.tally, options.progress)

        self._item_count = 0
        self._has_all_items = False
        self._intake: Intake | None = None
        self._has_concurrent_code = False
        """Whether the user's code runs meanwhile, and may change the function or the items."""
        self._next_window: list[Any] | None = None
        """Items held back because the function has changed, and must be sent to workers again."""

        self._unstarted: list[Misses] = []
        self._numbered = NumberedMisses()
        self._retries: list[tuple[float, int, Misses]] = []
        """A heap of (due time, item's index, the one miss to retry)."""
        self._attempts: Counter[int] = Counter()
        """The failed attempts of each item that has not ended yet."""
        self._reused_writers: dict[int, Misses] = {}
        """By index, the hits that must run after all if an earlier item undoes their writes."""
        self._failure_count = 0
        self._first_failure: tuple[int, Exception] | None = None

        self._runner: Unrecorded | None = None
        self._retry_timer: threading.Timer | None = None
        self._retry_timer_due_at = math.inf
        self._is_stopped = False
        self._is_abandoned = False
        self._is_interrupted = False

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Record how the call ends, and raise its first failure unless the options say not to."""
        status = CallStatus.RAISED
        try:
            yield
            self._run_overtaken_items()
            if self._must_raise():
                raise self._noted_first_failure()
            status = CallStatus.FINISHED
        except GeneratorExit:
            status = CallStatus.FINISHED
            raise
        except KeyboardInterrupt as interrupt:
            status = CallStatus.INTERRUPTED
            self._messages.say("Interrupted. What had ended is stored.")
            raise without_traceback(interrupt) from None
        except Outage as fault:
            kind = StoreError if isinstance(fault, DiskError) else RunnerError
            raise kind(f"{fault} What had ended is stored.") from None
        except BaseException as error:
            if not isinstance(error, Exception):
                status = CallStatus.INTERRUPTED
            raise
        finally:
            self._close(status)

    def add(self, items: list[Any], is_last: bool) -> None:
        """Look a window of items up, deliver its hits, and queue its misses."""
        if items:
            self._look_up(items)
        if is_last:
            self._has_all_items = True
            self._messages.summarize(self._item_count)

    def compute(self) -> None:
        """Return once every miss has ended, or the call has stopped and nothing is running."""
        if not self._unstarted or self._is_stopped:
            return
        self._show_progress()
        runner = self._session.runner(self._name, self._fn, self._options.timeout)
        runner.expects_more = self._expects_more
        runner.shown_index = self._numbered.index_of
        if self._has_concurrent_code:
            runner.on_sent = self._check_function
        self._runner = runner
        try:
            runner.run(self._pull, self._take)
        finally:
            self._runner = None

    def follow(self, intake: Intake) -> None:
        """Add and compute the items of an intake as they arrive, and then raise what it raised."""
        self._intake = intake
        intake.wake = self.wake
        intake.let_window_fill()
        self._has_concurrent_code = intake.has_concurrent_code
        while not self._is_stopped:
            self._add_arrived_items()
            self.compute()
            if self._has_all_items:
                break
            if self._next_window is None:
                intake.await_items()
        self._raise_if_interrupted()
        # A plain loop would have met an item's failure before the iterator's.
        if intake.error is not None and not self._is_stopped and not self._must_raise():
            raise intake.error

    @property
    def is_stopped(self) -> bool:
        return self._is_stopped

    def wake(self) -> None:
        runner = self._runner
        if runner is not None:
            runner.wake()

    def stop(self) -> None:
        """Start nothing more. The items that are running end, and are stored."""
        self._is_stopped = True
        if self._intake is not None:
            self._intake.close()
        self.wake()

    def abandon(self) -> None:
        """Stop, and count the call as finished, since its consumer has all that it wants."""
        self._is_abandoned = True
        self.stop()

    def interrupt(self) -> None:
        """Act as on Ctrl-C, which only the main thread hears."""
        self._is_interrupted = True
        self.stop()

    def _close(self, status: CallStatus) -> None:
        self.stop()
        if self._retry_timer is not None:
            self._retry_timer.cancel()
        self._messages.close(self._item_count)
        if status is CallStatus.FINISHED:
            self._session.close(status)
        else:
            with suppress(StoreError):  # That must not hide what has stopped the call.
                self._session.close(status)

    def _raise_if_interrupted(self) -> None:
        if self._is_interrupted:
            raise KeyboardInterrupt

    def _add_arrived_items(self) -> None:
        """Add the items that have arrived."""
        intake = self._intake
        if intake is None or self._has_all_items:
            return
        items = self._next_window
        if items is not None and self._runner is not None:
            return
        self._next_window = None
        items = items or intake.take()
        if items and self._has_concurrent_code:
            has_changed = self._session.has_changed(self._fn)
            if has_changed and self._runner is not None and self._session.sends_function:
                self._next_window = items
                return
            if has_changed:
                self._session.forget(self._fn)
            self._session.look_afresh()
        self.add(items, intake.is_exhausted)

    def _look_up(self, items: list[Any]) -> None:
        session = self._session
        first_index = self._item_count
        if first_index == 0 and len(items) >= _MANY_ITEMS and session.is_new(self._fn):
            # Every item is a miss, so the workers can start while the keys are being made.
            session.runner(self._name, self._fn, self._options.timeout).warm_up(len(items))
        tasks, encoded = session.tasks_and_encoded_items(self._fn, items)
        found = session.look_up(tasks)
        self._item_count += len(items)
        indexes = range(first_index, self._item_count)

        if ThisProcess.is_worker and len(found.misses) > 1 and not is_async(self._fn):
            self._messages.warn(ONE_AT_A_TIME)
        self._forget_safe_writers()
        for position in found.writers:
            index = first_index + position
            own_tasks = tasks.pick([position])
            self._reused_writers[index] = Misses([index], [items[position]], own_tasks, None)
        if found.misses:
            may_change = self._has_concurrent_code and not SCALARS.issuperset(map(type, items))
            window = Misses(list(indexes), items, tasks, encoded if may_change else None)
            order = found.misses
            if session.worker_count > 1:
                order = longest_first(order, found.earlier_seconds)
            if len(order) < len(items) or order is not found.misses:
                window = window.pick(order)
            self._unstarted.append(window)
        self._deliver(indexes, found.results)

    def _forget_safe_writers(self) -> None:
        """Drop the hits that no miss can overtake any more, so that a stream does not keep them."""
        if not self._reused_writers:
            return
        unended = [min(misses.indexes) for misses in self._unstarted]
        unended += [index for _, index, _ in self._retries]
        first_unended = min(unended + self._numbered.least_indexes(), default=math.inf)
        suspects = _indexes_of(self._session.write_order.suspects())
        self._reused_writers = {
            index: writer
            for index, writer in self._reused_writers.items()
            if index > first_unended or index in suspects
        }

    def _run_overtaken_items(self) -> None:
        """Run the hits whose files an earlier item has overwritten. No item runs twice."""
        while not self._is_stopped and (writes := self._session.overtaken_writes()):
            for write in writes:
                if self._reused_writers.keys() >= set(write.indexes):
                    continue
                if self._must_raise():
                    return
                raise self._session.refusal_of(write)
            indexes = sorted(_indexes_of(writes))
            writers = [self._reused_writers.pop(index) for index in indexes]
            self._unstarted.append(Misses.join(writers))
            self._session.write_order.is_repeating = True
            self._session.tally.reused -= len(indexes)
            if self._is_stream:
                self._deliver = _discard
            self.compute()

    def _expects_more(self) -> bool:
        if self._retries:
            return True
        return self._intake is not None and not self._has_all_items and self._next_window is None

    def _pull(self) -> list[tuple[int, list[Any]]]:
        """Give the runner the new misses, and tell it to retry, pause or stop."""
        runner = self._runner
        assert runner is not None
        self._raise_if_interrupted()
        if self._is_stopped:
            runner.stop()
            return []
        self._add_arrived_items()
        self._start_due_retries(runner)
        if self._options.max_failures is not None:
            # With a bad token, every item would be tried once before the first ran out of attempts.
            may_fail = self._failure_count + len(self._attempts)
            runner.pause(may_fail > self._options.max_failures)
        runs = [self._numbered.add(misses) for misses in self._unstarted]
        self._unstarted.clear()
        return runs

    def _start_due_retries(self, runner: Unrecorded) -> None:
        now = time.monotonic()
        due = []
        while self._retries and self._retries[0][0] <= now:
            due.append(heappop(self._retries)[2])
        if due:
            runner.put_first(*self._numbered.add(Misses.join(due)))
        if not self._retries:
            return
        next_due = self._retries[0][0]
        if next_due < self._retry_timer_due_at or self._retry_timer_due_at <= now:
            if self._retry_timer is not None:
                self._retry_timer.cancel()
            self._retry_timer_due_at = next_due
            self._retry_timer = threading.Timer(next_due - now, self.wake)
            self._retry_timer.daemon = True
            self._retry_timer.start()

    def _take(self, ends: list[End]) -> None:
        """Store and deliver the groups that the runner has finished."""
        if self._has_concurrent_code and self._session.may_share_memory:
            self._check_function()
        for end in ends:
            misses = self._numbered.pop(end.indexes)
            self._check_items(misses)
            finished = self._session.finish(misses.tasks, misses.indexes, end)
            if finished.errors or self._attempts:
                self._settle(misses, finished.results, finished.errors)
            else:
                self._deliver(misses.indexes, finished.results)
        self._show_progress()

    def _check_function(self) -> None:
        """Keep results from being stored under a version of the function that did not give them."""
        if self._session.has_changed(self._fn):
            self._session.distrust(self._fn)

    def _check_items(self, misses: Misses) -> None:
        """Keep a result from being stored under what its item held when it was looked up."""
        if misses.encoded_items is not None:
            self._session.distrust_changed_items(misses.tasks, misses.items, misses.encoded_items)

    def _settle(self, misses: Misses, results: list[Any], errors: dict[int, Exception]) -> None:
        """Deliver the items of a group that have ended for good, and plan the others' retries."""
        ended = {}
        due_at = None
        for offset, index in enumerate(misses.indexes):
            if offset not in errors:
                self._attempts.pop(index, None)
                ended[index] = results[offset]
                continue
            error = errors[offset]
            self._attempts[index] += 1
            delay = self._options.retry(error, self._attempts[index])
            if delay is None:
                self._note_failure(index, error)
                ended[index] = error if self._options.errors == "return" else Failed(error)
            else:
                # Each delay has its own jitter, which would break a failed batch into single items.
                if due_at is None or self._options.batched is None:
                    due_at = time.monotonic() + in_seconds(delay, "A retry delay")
                heappush(self._retries, (due_at, index, misses.pick([offset])))
        self._deliver(list(ended), list(ended.values()))

    def _note_failure(self, index: int, error: Exception) -> None:
        del self._attempts[index]
        self._failure_count += 1
        if self._first_failure is None or index < self._first_failure[0]:
            self._first_failure = index, error
        if self._has_too_many_failures():
            self.stop()

    def _has_too_many_failures(self) -> bool:
        limit = self._options.max_failures
        return limit is not None and self._failure_count > limit

    def _must_raise(self) -> bool:
        if self._first_failure is None or self._is_abandoned:
            return False
        return self._options.errors == "raise" or self._has_too_many_failures()

    def _noted_first_failure(self) -> Exception:
        assert self._first_failure is not None
        index, error = self._first_failure
        if self._has_all_items and self._item_count == 1:
            return error
        tally = self._session.tally
        succeeded = tally.reused + tally.computed
        rest = f"{self._failure_count - 1:,} more failed, and {succeeded:,} succeeded"
        note = f"This is item {index} of {short_name(self._name)}. Besides, {rest}."
        if self._has_too_many_failures():
            limit = self._options.max_failures
            note += f" That is over max_failures={limit}, so no more were started."
        add_note(error, note)
        return error

    def _show_progress(self) -> None:
        total = self._item_count if self._has_all_items else None
        self._messages.update(total, self._failure_count)


def _indexes_of(writes: list[Write]) -> set[int]:
    return {index for write in writes for index in write.indexes}


def _discard(indexes: Sequence[int], results: list[Any]) -> None:
    """Take results that a stream's consumer already has."""
