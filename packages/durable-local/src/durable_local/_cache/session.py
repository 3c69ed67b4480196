"""One call's traffic with the table: which tasks are hits, and how a miss is stored."""

import os
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from durable_core import DurableError, Duration
from durable_core.extend.hosts import DEFAULT_SERDE, ThisProcess
from durable_local._cache.attempt import attempt, loads
from durable_local._cache.table import Entry, Table
from durable_local._changes import files
from durable_local._changes.description import (
    Buffers,
    Description,
    ItemWalker,
    digest_of,
    short_name,
)
from durable_parallel import Dask, Processes, Threads
from durable_parallel.extend.batches import End, Unrecorded
from durable_parallel.extend.errors import receive_error

MISSING: Any = object()

# By purpose: what its warm workers have read and may still hold, and how often that went stale.
_held_by_workers: dict[str, tuple[files.States, int]] = {}


@dataclass(eq=False)
class Function:
    description: Description
    named: files.States
    outputs: set[str]
    last_version: str | None
    named_id: str = ""
    """Once it is filed in the table."""
    usable_versions: dict[str, bool] = field(default_factory=dict)


class Task(NamedTuple):
    function: Function
    slot: str
    """It stands for the function's name, the item, and how many equal items came before."""
    texts: set[str]
    named: files.States
    is_doubtful: bool


class Session:
    def __init__(self, table: Table, allow_stale: bool, seen: Counter[str]) -> None:
        """`seen` counts equal items."""
        self.reused = self.stale = self.computed = 0
        self._table, self._allow_stale, self._seen = table, allow_stale, seen
        self._buffers: Buffers = {}
        self._items = ItemWalker(self._buffers)
        self._functions: dict[int, tuple[Any, Function]] = {}
        self._outputs: dict[str, set[str]] = {}
        self._states: dict[str, str] = {}
        self._changes: dict[tuple[str, Function], str | None] = {}
        self._chains: dict[str, str] = {}
        self._reasons: dict[str, None] = {}
        self._doubts: dict[str, None] = {}
        self._held: files.States = {}

    def task(self, fn: Any, item: Any) -> Task:
        function = self._function(fn)
        text, texts, doubts = self._items.describe_item(item)
        description = function.description
        doubts = doubts | description.doubts
        self._doubts |= dict.fromkeys(sorted(doubts))
        self._seen[same := digest_of(description.digest, text)] += 1
        slot = digest_of(description.name, text, self._seen[same])
        named = files.named_files(texts, self._table.store) if texts else {}
        return Task(function, slot, texts, named, bool(doubts))

    def look_up(self, task: Task) -> Any:
        """Its result, or MISSING."""
        function = task.function
        entries = {} if task.is_doubtful else self._table.find(task.slot)
        own = function.description.digest
        for version in sorted(entries, key=own.__ne__):  # then the newest first
            if version == own or self._is_usable(function, version):
                result = self._read(task, entries[version])
                if result is not MISSING:
                    self.reused += 1
                    self.stale += version != own
                    return result
            if not self._allow_stale:
                break
        return MISSING

    def runner(
        self, name: str, fn: Callable[[Any], Any], workers: Any, timeout: Duration | None
    ) -> Unrecorded:
        """Its workers hold nothing from a file that has changed since they read it."""
        caches = [
            *self._items.caches,
            *(c for _, f in self._functions.values() for c in f.description.caches),
        ]
        if ThisProcess.is_worker:  # or nesting would multiply processes
            workers = Threads(1)
        if not isinstance(workers, Processes):  # they may be this process's threads
            for cached in caches:
                cached.cache_clear()
            if not ThisProcess.is_worker:
                files.forget_kept()
        held, renewals = _held_by_workers.get(name, ({}, 0))
        if any(files.state_of(path) != state for path, state in held.items()):
            held, renewals = {}, renewals + 1
        self._held, _held_by_workers[name] = held, (held, renewals)
        codes = (getattr(each.__wrapped__, "__code__", None) for each in caches)
        cached_code = frozenset((code.co_filename, code.co_qualname) for code in codes if code)
        # A cluster's workers outlive the call, but get new copies of the user's modules for each.
        kept: files.States | None = {} if isinstance(workers, Dask) else None
        caller = files.Caller(self._table.store, files.working_directory(), os.uname().nodename)
        run = partial(attempt, fn, os.urandom(8).hex(), caller, cached_code, kept)
        short = short_name(name)
        purpose = f"{name} {renewals}"
        self._runner = Unrecorded(short, run, workers, timeout, self._table.storage, purpose)
        return self._runner

    def finish(
        self, ends: list[End], task_of: Callable[[int], Task]
    ) -> list[tuple[int, Any, Exception | None]]:
        """Store how misses have ended. Returns each one's index, and its result or its error."""
        entries: list[tuple[str, str, Entry]] = []
        finished = [(n, *self._finish(task_of(n), text, error, entries)) for n, text, error in ends]
        self._table.add(entries)
        return finished

    def _finish(
        self, task: Task, text: str, failure: DurableError | None, entries: list[Any]
    ) -> tuple[Any, Exception | None]:
        if failure is not None:  # it has timed out, or has killed its workers
            return None, failure
        table, function = self._table, task.function
        ended = table.storage.read(DEFAULT_SERDE, text, is_fresh=True)
        if ended["outputs"]:  # a kill must not repeat what an item that had ended has written
            self._runner.go_one_by_one()
        for path in set(map(os.path.abspath, ended["outputs"])) - function.outputs:
            function.outputs.add(path)
            table.add_output(function.description.name, path)
        worker, news = ended["kept"]
        if news:
            self._held |= news
            self._chains[worker] = table.add_fact([self._chains.get(worker, ""), news])
        if "error" in ended:
            error = receive_error(loads(ended["error"]))
            assert isinstance(error, Exception)
            return None, error
        if not task.is_doubtful:
            self._file(function)
            # What was not there before, the item has made, in native code too.
            named = files.named_files(task.texts, table.store) | task.named if task.texts else {}
            entry = Entry(text, named, function.named_id, self._chains.get(worker, ""))
            entries.append((task.slot, function.description.digest, entry))
        try:
            result = loads(ended["result"])
        except Exception as unreadable:
            return None, unreadable
        self.computed += 1
        return result, None

    def summary(self, total: int) -> str:
        """How many were reused or, if none was, why."""
        line = f"reused {self.reused:,} of {total:,} results"
        if self.stale:
            line += f", {self.stale:,} of them from earlier code"
        if self._doubts:
            return f"{line}: {'; '.join(self._doubts)}, so what depends on that is not cached"
        if not self.reused:
            return f"{line}: {self._why_none()}"
        return f"{line}: {next(iter(self._reasons))}" if self._reasons else line

    def _why_none(self) -> str:
        for _, function in self._functions.values():
            description = function.description
            last = function.last_version
            earlier = self._table.fact(last) if last and last != description.digest else None
            if earlier and not self._reasons:
                return f"{description.shorten(description.names_changed(earlier['parts']))} changed"
        return next(iter(self._reasons), "none is stored yet")

    def _function(self, fn: Any) -> Function:
        if id(fn) not in self._functions:
            description = Description(fn, self._buffers)
            name, named = description.name, files.named_files(description.texts, self._table.store)
            if name not in self._outputs:
                self._outputs[name] = self._table.outputs(name)
            last = self._table.fact(f"last {name}")
            self._functions[id(fn)] = fn, Function(description, named, self._outputs[name], last)
        return self._functions[id(fn)][1]

    def _file(self, function: Function) -> None:
        if not function.named_id:
            description, function.named_id = (
                function.description,
                self._table.add_fact(function.named),
            )
            fact = {"parts": description.parts, "data": function.description.data}
            self._table.add_fact(fact, description.digest)
            self._table.add_fact(description.digest, f"last {description.name}")

    def _is_usable(self, function: Function, version: str) -> bool:
        """Whether it may stand in. Other code may name other data, but none may have changed."""
        if self._allow_stale and version not in function.usable_versions:
            earlier, data = self._table.fact(version), function.description.data
            bound = {name for name in data if "." not in name}
            function.usable_versions[version] = bool(earlier) and all(
                earlier["data"].get(name) == data[name]
                for name in bound | (data.keys() & earlier["data"])
            )
        return function.usable_versions.get(version, False)

    def _read(self, task: Task, entry: Entry) -> Any:
        try:
            ended = self._table.storage.read(DEFAULT_SERDE, entry.text)
            function = task.function
            changed = (
                self._first_change(ended["files"].items())
                or _first_difference(entry.named, task.named, function.outputs)
                or self._shared_change(entry.shared, function)
                or self._kept_change(entry.kept, function)
            )
            if changed is None:
                files.note_reads([*ended["files"], *task.named, *function.named])
                return loads(ended["result"])
            self._reasons[f"{changed} changed"] = None
        except Exception:
            self._reasons["a stored result could not be read"] = None
        return MISSING

    def _first_change(self, states: Iterable[tuple[str, str]]) -> str | None:
        for path, state in states:
            if path not in self._states:
                self._states[path] = files.state_of(path)
            if self._states[path] != state:
                return path
        return None

    def _shared_change(self, id: str, function: Function) -> str | None:
        if (key := (id, function)) not in self._changes:
            self._changes[key] = _first_difference(
                self._table.fact(id), function.named, function.outputs
            )
        return self._changes[key]

    def _kept_change(self, id: str, function: Function) -> str | None:
        links = []
        while id and (id, function) not in self._changes:
            before, states = self._table.fact(id)
            links.append((id, states))
            id = before
        change = self._changes.get((id, function))
        for id, states in reversed(links):
            inputs = (each for each in states.items() if not _is_among(each[0], function.outputs))
            change = self._changes[id, function] = change or self._first_change(inputs)
        return change


def _first_difference(then: files.States, now: files.States, outputs: set[str]) -> str | None:
    different = (path for path in then | now if then.get(path) != now.get(path))
    return next((path for path in different if not _is_among(path, outputs)), None)


def _is_among(path: str, outputs: set[str]) -> bool:
    return bool(outputs) and os.path.abspath(path) in outputs
