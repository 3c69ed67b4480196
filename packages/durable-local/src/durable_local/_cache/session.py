"""One call's dealings with the cache: which tasks are hits, and how a miss is run and stored."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from durable_core import Duration
from durable_core.extend.hosts import ThisProcess
from durable_local._cache.attempt import attempt, enclosing_items
from durable_local._cache.batching import join_batch
from durable_local._cache.call_state import CallState
from durable_local._cache.dependencies import CallInfo, States
from durable_local._cache.files.places import note_inner_cache
from durable_local._cache.files.write_order import Write
from durable_local._cache.functions.body import Body
from durable_local._cache.lookup import Found, Lookup
from durable_local._cache.nesting import OuterItems
from durable_local._cache.options import DEFAULT_WORKERS, CacheOptions
from durable_local._cache.randomness.seeds import SeedChecker, seeds_for
from durable_local._cache.running import cancel_async_items
from durable_local._cache.storing import Finished, Storer
from durable_local._cache.table import CallStatus, Table, kept_table, working_directory
from durable_local._cache.tasks import CachedFunction, EqualItems, Tasks
from durable_local._cache.unwatched import UnwatchedReviewer
from durable_local._cache.validity import Validator
from durable_local._cache.warm import WarmWorkers, warm_workers_of
from durable_local._cache.watch.launch import launcher_for
from durable_local._cache.writers import WriterLock
from durable_local._changes.description import Description
from durable_local._changes.items import ItemWalker
from durable_local._changes.names import short_name, short_path
from durable_local._changes.on_disk import Buffers
from durable_local._errors import RunnerError
from durable_parallel import Dask, Processes, Threads
from durable_parallel.extend.batches import BatchRunner, End, Unrecorded, limiter_for, most_running
from durable_parallel.extend.groups import read_sklearn_config

_FUNCTION_CHANGED = "the function's data changed during the call"
_FUNCTION_CHANGED_ON_THREADS = (
    f"{_FUNCTION_CHANGED}, and a stream on threads cannot tell whether an item or your loop did "
    "that, so use cached_map or worker processes"
)
_ITEM_CHANGED = "an item changed after it was drawn, so give each item an object of its own"

_ASYNC_ITEMS_AT_ONCE = 64


class Session:
    """Looks tasks up, and stores the results of those that had to run. Call `close` at the end."""

    def __init__(
        self,
        table: Table,
        options: CacheOptions,
        workers: Any,
        equal_items: EqualItems,
        is_async: bool = False,
    ) -> None:
        """Calls that share `equal_items` get results of their own for items that are equal."""
        workers = _choose_workers(workers, is_async)
        self._table = table
        self._options = options
        self._workers = workers
        self._equal_items = equal_items
        self._outer = OuterItems(enclosing_items())
        self._call = describe_call(table, options, workers, self._outer, is_async)
        if options.refresh:
            self._outer.count_refresh()
        self._state = CallState(table, options, self._call, self._outer)
        self._checkers = self._state.checkers
        self._storer = Storer(self._state)
        self.tally = self._state.tally
        self._buffers: Buffers = {}
        self._items = ItemWalker(self._buffers, options.ignore)
        self._files = self._state.files
        self.write_order = self._files.write_order
        self.item_count = 0
        """How many tasks have been looked up."""
        self._files.code_in_items.append(self._items)
        for checker in self._checkers:
            checker.expect(self._items.codes)
            if isinstance(checker, UnwatchedReviewer):
                checker.items = self._items
        self._functions: dict[int, tuple[Any, CachedFunction]] = {}
        self._warm: WarmWorkers | None = None
        self._writer_lock: WriterLock | None = None
        self._limiter = limiter_for(options.rate)
        self._seeds: tuple[tuple[str, str], ...] | None = None
        self._function_buffers: Buffers = {}
        self.batch_size = options.batched or 1
        self.is_nested = bool(self._outer)
        self.sends_function = self._call.workers != "threads"
        self.may_share_memory = self._call.workers != "processes"
        """Whether workers may see the program's data as it changes. Dask's can be threads too."""

    @property
    def worker_count(self) -> int:
        return most_running(self._workers)

    def describe_now(self, fn: Any) -> None:
        """Read a function and the seeds before the program goes on beside the call."""
        self._function(fn)
        self._function_buffers = self._buffers.copy()
        self._seeds = seeds_for(fn)
        for checker in self._checkers:
            if isinstance(checker, SeedChecker):
                checker.seeds = dict(self._seeds)

    def has_changed(self, fn: Any) -> bool:
        """Return whether a function's code or data differs from what its tasks are keyed by."""
        with self._outer.unobserved():
            function = self._function(fn)
            if function.has_changed:
                return True
            try:
                description = Description(fn, self._buffers, self._options.ignore)
            except RuntimeError:  # Another thread has changed a container while we read it.
                return True
        return description.digest != function.version

    def distrust(self, fn: Any) -> None:
        """Store no more results of the tasks that have been made for a function so far."""
        self._function(fn).has_changed = True

    def forget(self, fn: Any) -> None:
        """Have a function that has changed described anew for its next tasks."""
        _, function = self._functions.pop(id(fn))
        function.has_changed = True
        if self._outer:
            self._outer.count_code(function.description.codes)

    def distrust_changed_items(
        self, tasks: Tasks, items: list[Any], encoded_before: list[bytes]
    ) -> None:
        """Keep the results of items that have changed from being stored. No bytes mean no check."""
        try:
            encoded_now, _ = self._items.encode(items, tasks.functions[0].description)
        except RuntimeError:  # Another thread has changed a container while we read it.
            encoded_now = [b""] * len(items)
        for position, before in enumerate(encoded_before):
            if before and before != encoded_now[position]:
                self._doubt(tasks, position, _ITEM_CHANGED)

    def look_afresh(self) -> None:
        """Forget what earlier windows have seen of files and arrays, which may have changed."""
        self._buffers.clear()
        self._buffers.update(self._function_buffers)
        self._files.look_afresh()
        self._state.validator = Validator(
            self._table, self._options, self._checkers, self._call.age_limit
        )

    def note_ignored_variables(self, names: set[str]) -> None:
        """Hear which entries of `ignore` name parameters of a task, and so are no paths."""
        self._files.note_ignored_variables(names)

    def describe(self, value: Any) -> tuple[str, set[str]]:
        """Return the text and the doubts of a value that counts for many items."""
        return self._items.describe_item(value)

    def is_new(self, fn: Any) -> bool:
        """Return whether no result has ever been stored under this function's name."""
        with self._outer.unobserved():
            return self._function(fn).last_version is None

    def tasks(self, fn: Any, items: Sequence[Any], inputs: tuple[str, ...] | None = None) -> Tasks:
        """Return the tasks for a window of items, which must not be empty.

        `inputs` are the paths declared for each, if the options cannot tell them from the item.
        """
        return self.tasks_and_encoded_items(fn, items, inputs)[0]

    def tasks_and_encoded_items(
        self, fn: Any, items: Sequence[Any], inputs: tuple[str, ...] | None = None
    ) -> tuple[Tasks, list[bytes]]:
        """Return what `tasks` does, and the bytes that stand for each item."""
        with self._outer.unobserved():
            function = self._function(fn)
            description = function.description
            encoded_items, doubts_by_position = self._items.encode(items, description)
        keys = self._equal_items.keys_for(description, encoded_items, self._call.is_batched)
        doubts = [frozenset(description.doubts)] * len(items)
        for position, own_doubts in doubts_by_position.items():
            doubts[position] |= own_doubts
        if callable(self._options.inputs):
            declared = [self._declared(item, inputs) for item in items]
        else:
            declared = [self._declared(None, inputs)] * len(items)
        return Tasks([function] * len(items), keys, keys.copy(), declared, doubts), encoded_items

    def look_up(self, tasks: Tasks, is_dry_run: bool = False) -> Found:
        """Look up what `tasks` has returned, and count its hits and misses. It may change slots."""
        self._files.note_items(tasks.keys)
        first_index = self.item_count
        self.item_count += len(tasks)
        return Lookup(self._state, tasks, first_index, is_dry_run).run()

    def overtaken_writes(self) -> list[Write]:
        """Return the writes that earlier items have undone. No item may be running."""
        with self._outer.unobserved():
            return self.write_order.overtaken()

    def refusal_of(self, write: Write) -> RunnerError:
        """Return the error for an overtaken write whose item cannot run again in this call."""
        return RunnerError(
            f"{short_path(write.path, self._call.folder)} is not as item {write.last_index} left "
            "it, since an earlier item had to run and has written it too. The results are stored. "
            "Make the call again, or give each item a file of its own."
        )

    def runner(
        self,
        name: str,
        fn: Callable[[Any], Any],
        timeout: Duration | None,
        native_threads: int | None = None,
    ) -> Unrecorded:
        """Return what runs misses, each of which it must be given as its item and its slot.

        `name` is the function's, whose warm workers it may use.
        """
        if self._writer_lock is None:
            with self._outer.unobserved():
                self._writer_lock = WriterLock(self._table.folder)
        purpose = name
        if isinstance(self._workers, Processes):
            if self._options.refresh and self._warm is None:
                warm_workers_of(name).replace()  # They may hold the very reply that is out of date.
            self._warm = warm_workers_of(name)
            max_age = None if self._options.max_age is None else self._call.age_limit
            purpose = self._warm.purpose(self._state.validator, max_age)
        seeds = seeds_for(fn) if self._seeds is None else self._seeds
        run = partial(attempt, fn, self._call._replace(seeds=seeds))
        storage = self._table.storage
        with self._outer.unobserved():
            launcher = launcher_for(name)._replace(native_threads=native_threads)
        if self._call.is_async and self._call.workers == "threads":
            timeout = None  # The item is cancelled on its loop, so no thread need be abandoned.
        kind = BatchRunner if self._call.is_batched else Unrecorded
        self._runner = kind(
            short_name(name), run, self._workers, timeout, storage, purpose, launcher
        )
        if isinstance(self._runner, BatchRunner):
            self._runner.batch_size = self.batch_size
            self._runner.join = join_batch
        if self._call.is_async:
            self._runner.go_one_by_one()  # No item may wait behind a slow one.
        if self._limiter is not None:
            if isinstance(fn, Body):  # A cached function is usually called for one item at a time.
                self._limiter.share_turns(name)
            self._runner.limit_rate(self._limiter)
        return self._runner

    def finish(self, tasks: Tasks, indexes: Sequence[int], end: End) -> Finished:
        """Store how a group of misses has ended. `indexes` are the tasks' places in the call."""
        if any(function.has_changed for function in set(tasks.functions)):
            phrase = _FUNCTION_CHANGED if self.sends_function else _FUNCTION_CHANGED_ON_THREADS
            for position in range(len(tasks)):
                self._doubt(tasks, position, phrase)
        finished = self._storer.finish(tasks, indexes, end)
        if self._storer.has_seen_effect:
            self._runner.go_one_by_one()  # A kill must not repeat the effects of an ended item.
        return finished

    def close(self, status: CallStatus) -> None:
        cancel_async_items(self._call.id)
        if self._writer_lock is not None:
            self._writer_lock.release()
        if self._warm is not None and status is CallStatus.INTERRUPTED:
            self._warm.replace()  # We have not heard what the items that were running have read.
        elif self._warm is not None:
            self._warm.note_held(self._storer.held())
        with self._outer.unobserved():
            for checker in self._checkers:
                checker.end_call()
            self._table.save_uses()
        if self._outer:
            self._outer.count_code(self._items.codes)
            for _, function in self._functions.values():
                self._outer.count_code(function.description.codes)
        if self._state.is_recorded:
            self._table.end_call(self._call.id, status)

    def _doubt(self, tasks: Tasks, position: int, phrase: str) -> None:
        tasks.doubts[position] |= {phrase}
        self.tally.note_not_reusable(phrase)

    def _function(self, fn: Any) -> CachedFunction:
        if id(fn) not in self._functions:
            description = Description(fn, self._buffers, self._options.ignore)
            self._files.note_ignored_variables(description.ignored_names)
            last_version = self._table.last_version(description.name)
            self._functions[id(fn)] = fn, CachedFunction(description, last_version)
        return self._functions[id(fn)][1]

    def _declared(self, item: Any, inputs: tuple[str, ...] | None) -> States:
        if self._options.inputs is None:
            return {}
        if inputs is None:
            inputs = self._options.inputs_of(item)
        with self._outer.unobserved():
            return self._files.declared_states(inputs)


def describe_call(
    table: Table, options: CacheOptions, workers: Any, outer: OuterItems, is_async: bool
) -> CallInfo:
    """Return what the workers and the checkers of a new call are told of it."""
    return CallInfo(
        id=os.urandom(8).hex(),
        store=table.store,
        folder=working_directory(),
        machine=os.uname().nodename,
        workers=_kind_of_workers(workers),
        ignore=options.ignore,
        ends_group_at_failure=options.max_failures is not None,
        is_nested=bool(outer),
        age_limit=outer.age_limit(options.max_age),
        is_batched=options.is_batched,
        is_async=is_async,
        timeout=options.timeout,
        loop_level=outer.loop_level(),
        sklearn_config=read_sklearn_config(),
    )


def open_table(store: str | os.PathLike[str], stays_open: bool = False) -> Table:
    """Open a call's table, and keep an outer item from depending on the store or its folders.

    If it `stays_open`, later calls share its connection.
    """
    outer = OuterItems(enclosing_items())
    with outer.unobserved():
        if stays_open:
            table = kept_table(working_directory(), store).for_another_call()
        else:
            table = Table(store)
    if outer:
        note_inner_cache(str(table.folder))
    return table


def stays_in_process(workers: Any, is_async: bool) -> bool:
    """Return whether a call would run its items on threads, or is made inside a cached item."""
    return bool(enclosing_items()) or isinstance(_choose_workers(workers, is_async), Threads)


def _choose_workers(workers: Any, is_async: bool) -> Any:
    if is_async and (workers is DEFAULT_WORKERS or ThisProcess.is_worker):
        return workers if isinstance(workers, Threads) else Threads(_ASYNC_ITEMS_AT_ONCE)
    if ThisProcess.is_worker:
        return Threads(1)  # Otherwise nesting would multiply processes.
    return workers


def _kind_of_workers(workers: object) -> Literal["processes", "threads", "dask"]:
    if isinstance(workers, Processes):
        return "processes"
    return "dask" if isinstance(workers, Dask) else "threads"
