"""Sees the user's functions start, and lets them run at full speed.

From Python 3.12, `sys.monitoring` calls us once for each code object. Python 3.11 has no such
event, but it counts a code object's first calls, to decide when to optimize it. So there we read
those counters. A function that has run before is lent an equal copy of its code, with a new
counter. Whatever inspects, pickles or compiles the function meanwhile sees no difference.
"""

import atexit
import gc
import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import cache
from operator import attrgetter
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from durable_core.extend.hosts import is_own_file, is_users_own
from durable_local._usage.functions import Scope, codes_in, named_functions, own_scopes, scope_of

Report = Callable[[str, CodeType], None]
"""Takes a module's name, and the code of one of its functions that has started."""

_UNRESERVED_TOOL_IDS = (4, 3)
_COUNTER_OFFSET = 52  # This is where `co_warmup` lies in a code object of a 64-bit CPython 3.11.
_NEVER_RAN = -8
_value_of = attrgetter("value")


class Starts:
    """Reports every function as started. That is the safe answer where Python cannot tell us."""

    def __init__(self, report: Report) -> None:
        self._report = report

    def restart(self) -> None:
        """Report each function at its next start, even if it has been reported before."""
        for module, function in own_functions():
            self._report(module, function.__code__)

    def note_loaded(self, module: str, code: CodeType) -> None:
        """Take in the code of one of the user's modules, which is about to run."""
        for nested in codes_in(code):
            self._report(module, nested)

    def poll(self) -> None:
        """Report what has started and has not been reported yet."""

    def stop(self) -> None:
        """Leave the process as it was."""


class _MonitoredStarts(Starts):
    def __init__(self, report: Report, monitoring: Any, tool_id: int) -> None:
        super().__init__(report)
        self._monitoring = monitoring
        self._tool_id = tool_id
        self._started: deque[tuple[str, CodeType]] = deque()
        monitoring.use_tool_id(tool_id, "durable")
        monitoring.register_callback(tool_id, monitoring.events.PY_START, self._on_start)
        monitoring.set_events(tool_id, monitoring.events.PY_START)
        atexit.register(self.stop)  # Code still runs once this module's globals are cleared.

    def restart(self) -> None:
        self._monitoring.restart_events()

    def note_loaded(self, module: str, code: CodeType) -> None:
        pass

    def poll(self) -> None:
        while self._started:
            module, code = self._started.popleft()
            if is_users_own(module) and is_own_file(code.co_filename):
                self._report(module, code)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        monitoring = self._monitoring
        monitoring.set_events(self._tool_id, 0)
        monitoring.register_callback(self._tool_id, monitoring.events.PY_START, None)
        monitoring.free_tool_id(self._tool_id)

    def _on_start(self, code: CodeType, offset: int) -> object:
        scope = sys._getframe(1).f_globals
        module = scope.get("__name__")
        if type(module) is str and scope_of(sys.modules.get(module)) is scope:
            self._started.append((module, code))
        return self._monitoring.DISABLE


class _Loan(NamedTuple):
    function: FunctionType
    original: CodeType
    copy: CodeType


class _CountedStarts(Starts):
    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self._waiting: list[tuple[str, CodeType]] = []
        """The code that has yet to start. Holding it keeps its counter's memory valid."""
        self._counters: list[Any] = []
        self._loans: list[_Loan] = []
        self._search = _FunctionSearch()

    def restart(self) -> None:
        self.poll()
        watched = {id(code) for _, code in self._waiting}
        for module, function in self._search.find():
            code = function.__code__
            if id(code) in watched:
                continue
            if _counter_of(code).value != _NEVER_RAN:
                loan = _Loan(function, code, code.replace())
                self._loans.append(loan)
                code = loan.copy
                function.__code__ = code
            self._watch(module, code)

    def note_loaded(self, module: str, code: CodeType) -> None:
        for nested in codes_in(code):
            self._watch(module, nested)

    def poll(self) -> None:
        if sum(map(_value_of, self._counters)) == _NEVER_RAN * len(self._counters):
            return
        watched = list(zip(self._waiting, self._counters, strict=True))
        self._waiting = []
        self._counters = []
        for (module, code), counter in watched:
            if counter.value == _NEVER_RAN:
                self._waiting.append((module, code))
                self._counters.append(counter)
            else:
                self._report(module, code)

    def stop(self) -> None:
        for function, original, copy in reversed(self._loans):
            if function.__code__ is copy:  # Otherwise it has been reloaded in place since.
                function.__code__ = original

    def _watch(self, module: str, code: CodeType) -> None:
        self._waiting.append((module, code))
        self._counters.append(_counter_of(code))


def watch_starts(report: Report) -> Starts:
    """Return the best way that this Python has. Call its `restart` to begin."""
    monitoring = getattr(sys, "monitoring", None)
    if monitoring is not None:
        for tool_id in _UNRESERVED_TOOL_IDS:
            if monitoring.get_tool(tool_id) is None:
                return _MonitoredStarts(report, monitoring, tool_id)
    elif _can_read_counters():
        return _CountedStarts(report)
    return Starts(report)


def own_functions() -> list[tuple[str, FunctionType]]:
    """Return each function of the user's loaded modules, wherever it is held, and its module."""
    return _own_among(gc.get_objects(), own_scopes())


class _FunctionSearch:
    """Does what `own_functions` does again and again, mostly without a look at the whole heap.

    The collector of Python 3.11 keeps objects in three generations, by their age. Each search
    leaves a marker. While that is in the two young generations, so is all that was made after it.
    """

    def __init__(self) -> None:
        self._marker: list[None] = []
        self._scope_ids: set[int] | None = None
        self._found: list[weakref.ref[FunctionType]] = []

    def find(self) -> list[tuple[str, FunctionType]]:
        next_marker: list[None] = []
        scopes = own_scopes()
        scope_ids = set(map(id, scopes.values()))
        # The youngest are listed first, so that a collection in between can hide none.
        objects = gc.get_objects(0) + gc.get_objects(1)
        if scope_ids == self._scope_ids and id(self._marker) in map(id, objects):
            objects += [reference() for reference in self._found]
        else:
            objects = gc.get_objects()
        found = list(dict.fromkeys(_own_among(objects, scopes)))
        self._marker = next_marker
        self._scope_ids = scope_ids
        self._found = [weakref.ref(function) for _, function in found]
        return found


def _own_among(objects: list[Any], scopes: dict[str, Scope]) -> list[tuple[str, FunctionType]]:
    module_by_scope = {id(scope): name for name, scope in scopes.items()}
    functions = [found for found in objects if type(found) is FunctionType]
    if gc.get_freeze_count():  # The collector does not list what has been frozen.
        for scope in scopes.values():
            functions += named_functions(scope)
    return [
        (module_by_scope[id(function.__globals__)], function)
        for function in functions
        if id(function.__globals__) in module_by_scope
    ]


def _counter_of(code: CodeType) -> Any:
    import ctypes  # Only Python 3.11 pays for this import.

    return ctypes.c_short.from_address(id(code) + _COUNTER_OFFSET)


@cache
def _can_read_counters() -> bool:
    """Try it out, since a build may lack ctypes or lay its objects out differently."""
    if sys.implementation.name != "cpython":
        return False
    code = compile("None", "<frozen probe>", "eval")
    try:
        counter = _counter_of(code)
    except ImportError:
        return False
    before = counter.value
    FunctionType(code, {})()
    return bool(before == _NEVER_RAN and counter.value == _NEVER_RAN + 1)
