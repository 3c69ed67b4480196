"""One call of a `Parallel`: look its tasks up as joblib submits them, and run the misses.

    joblib's thread --add--> waiting --our thread--> a hit ------------------.
           ^                              '--------> a miss --> a worker --> deliver
           '---- the batch's callback, in which joblib may submit more <-----'

joblib hands out a task only when an earlier one has ended, so we never see them all at once. It
holds a lock of its own while it submits, so `add` runs on one thread at a time.
"""

import sys
import threading
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from typing import Any, NamedTuple

from durable_core.extend.hosts import DiskError, Outage, add_note
from durable_local._cache.backend.identity import TaskIdentifier
from durable_local._cache.backend.internals import DelayedCall, unwrap_scikit_learn
from durable_local._cache.backend.options import BackendOptions
from durable_local._cache.backend.worker import ManagerKey, TaskExit, WorkerSetup, run_joblib_task
from durable_local._cache.lookup import MISSING
from durable_local._cache.messages import CallMessages
from durable_local._cache.session import Session, open_table
from durable_local._cache.table import CallStatus
from durable_local._cache.tasks import EqualItems, Tasks
from durable_local._cache.warm import warm_workers_of
from durable_local._errors import RunnerError, StoreError
from durable_local._views.text import printable
from durable_parallel import Processes
from durable_parallel.extend.batches import Abandoned, End, Unrecorded

Callback = Callable[[list[Any] | BaseException], None]
"""Gives joblib the results of a batch, or the error of one of its tasks."""


class _Batch:
    """The tasks that joblib has submitted together, and takes back together."""

    def __init__(self, size: int, callback: Callback) -> None:
        self.results: list[Any] = [None] * size
        self.unfinished = size
        self.callback = callback


class _SubmittedTask(NamedTuple):
    batch: _Batch
    position: int
    call: DelayedCall
    cached: Tasks
    """It holds this one task."""


class ParallelCall:
    """Serves one call on a thread of its own, until `close` is called."""

    def __init__(
        self,
        options: BackendOptions,
        worker_count: int,
        seen: EqualItems,
        nested: tuple[Any, int | None],
    ) -> None:
        """`seen` counts equal tasks, and `nested` is the backend and n_jobs for nested calls."""
        self._options = options
        self._nested = nested
        table = open_table(options.store)
        self._session = Session(table, options.cache, Processes(worker_count), seen)
        self._identifier = TaskIdentifier(self._session, options)
        self._messages = CallMessages("joblib", self._session.tally, options.cache.progress)
        self._total = 0
        self._open_batches: set[_Batch] = set()
        self._waiting: deque[_SubmittedTask] = deque()
        self._misses: list[_SubmittedTask] = []
        self._running: dict[int, _SubmittedTask] = {}
        self._started_count = 0

        self._workers_name: str | None = None
        self._function: Callable[..., Any] | None = None
        """The function that the workers have been sent."""
        self._runner: Unrecorded | None = None
        self._index_by_slot: dict[bytes, int] = {}
        """The place of each miss among all the tasks."""
        self._has_news = threading.Event()
        self._is_closed = False
        self._thread = threading.Thread(
            target=copy_context().run, args=(self._serve,), name="durable-joblib", daemon=True
        )
        self._thread.start()

    def add(self, calls: list[DelayedCall], callback: Callback) -> None:
        batch = _Batch(len(calls), callback)
        self._open_batches.add(batch)
        for position, call in enumerate(calls):
            cached = self._identifier.identify(call)
            self._waiting.append(_SubmittedTask(batch, position, call, cached))
        self._total += len(calls)
        self._wake()

    def close(self, status: CallStatus) -> None:
        """Stop the tasks that are still running, and record how the call has ended."""
        if sys.is_finalizing():  # A generator was left open, and our thread can no longer run.
            return
        self._is_closed = True
        self._wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

        overtaken = []
        if status is CallStatus.FINISHED:
            if not self._open_batches:
                overtaken = self._session.overtaken_writes()
            self._session.close(status)
        else:
            with suppress(StoreError):  # That must not hide what has stopped the call.
                self._session.close(status)
        if self._running and self._workers_name is not None:
            # We have not heard what those tasks have read, and their workers may still hold it.
            warm_workers_of(self._workers_name).replace()
        self._messages.close(self._total - len(self._waiting))
        if overtaken:  # joblib has handed out the results, so no task can run again.
            raise self._session.refusal_of(overtaken[0])

    def _wake(self) -> None:
        self._has_news.set()
        runner = self._runner
        if runner is not None:
            runner.wake()

    def _serve(self) -> None:
        try:
            while True:
                self._has_news.wait()
                self._has_news.clear()
                self._look_up_waiting()
                if self._misses:
                    self._runner = self._make_runner(self._misses[0])
                    self._runner.run(self._pull, self._take)
        except Abandoned:
            pass
        except Outage as fault:
            kind = StoreError if isinstance(fault, DiskError) else RunnerError
            self._fail(kind(f"{fault} What had ended is stored."))
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        for batch in list(self._open_batches):
            batch.callback(error)

    def _look_up_waiting(self) -> None:
        while self._waiting and not self._is_closed:
            task = self._waiting.popleft()
            [result] = self._session.look_up(task.cached).results
            if result is MISSING:
                self._index_by_slot[task.cached.slots[0]] = self._session.item_count - 1
                self._misses.append(task)
            else:
                self._deliver(task, result)
        if self._is_closed:
            raise Abandoned

    def _make_runner(self, first: _SubmittedTask) -> Unrecorded:
        """Return a runner on the warm workers of the first miss's function.

        Tasks of other functions share those workers, so that they still run side by side.
        """
        options = self._options
        if self._workers_name is None:
            self._workers_name = first.cached.functions[0].description.name
            if options.initializer is not None:
                self._workers_name += " with an initializer"
        if options.initializer is not None:
            # An initializer expects a new process, and may change it in ways that we cannot undo.
            warm_workers_of(self._workers_name).replace()

        self._function, _ = unwrap_scikit_learn(first.call[0])
        manager_key = ManagerKey() if "multiprocessing.managers" in sys.modules else None
        setup = WorkerSetup(
            manager_key, self._function, options.initializer, options.initargs, *self._nested
        )
        run = partial(run_joblib_task, setup)
        return self._session.runner(self._workers_name, run, None, options.inner_max_num_threads)

    def _pull(self) -> list[tuple[int, list[Any]]]:
        self._look_up_waiting()
        first_number = self._started_count
        works = []
        for task in self._misses:
            fn, positional, keywords = task.call
            item = (None if fn is self._function else fn, positional, keywords)
            works.append((item, task.cached.slots[0]))
            self._running[self._started_count] = task
            self._started_count += 1
        self._misses = []
        return [(first_number, works)] if works else []

    def _take(self, ends: list[End]) -> None:
        for end in ends:
            cached = Tasks.join(self._running[number].cached for number in end.indexes)
            indexes = [self._index_by_slot.pop(slot) for slot in cached.slots]
            finished = self._session.finish(cached, indexes, end)
            for offset, number in enumerate(end.indexes):
                task = self._running.pop(number)
                if offset in finished.errors:
                    task.batch.callback(_as_raised(finished.errors[offset]))
                else:
                    self._deliver(task, finished.results[offset])

    def _deliver(self, task: _SubmittedTask, result: Any) -> None:
        batch = task.batch
        batch.results[task.position] = result
        batch.unfinished -= 1
        if batch.unfinished == 0:
            self._open_batches.discard(batch)
            batch.callback(batch.results)


def say(line: str) -> None:
    print(printable(f"joblib: {line}"), file=sys.stderr)


def _as_raised(error: Exception) -> BaseException:
    """Return what a task has raised, with its traceback in a note, since joblib drops that."""
    trace = "".join(traceback.format_tb(error.__traceback__)).rstrip()
    raised: BaseException = error
    if isinstance(error, TaskExit):
        [raised] = error.args
    if trace:
        add_note(raised, f"In the worker:\n{trace}")
    return raised
