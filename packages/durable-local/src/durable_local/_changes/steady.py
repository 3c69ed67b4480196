"""Tells cheaply that a function's description is still right.

A description is made of values that the function reaches. If each of them is immutable, or is a
container whose elements we can list, then comparing identities shows that nothing has changed.
Only the kinds of value in `_IMMUTABLE` and `_parts_of` are known to be like that. With any other,
the function must be described again for each call.

Each thing that may change gets a reader, which is a function that lists what it holds now. For a
global `RATES = {"eu": 0.2}`, one reader gives the dict that the name refers to, and another gives
that dict's keys and values. `holds` calls all the readers, and compares with what they first gave.
"""

import re
import sys
from collections.abc import Callable, Iterable
from datetime import timedelta
from operator import is_
from pathlib import PosixPath, PurePosixPath
from types import BuiltinFunctionType, FunctionType, GenericAlias, MethodType, ModuleType, UnionType
from typing import Any

from durable_core.extend.fingerprints import closure_of, read_code
from durable_core.extend.hosts import is_users_own
from durable_local._changes.description import Description
from durable_local._changes.source import scope_of

_IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, range, type(...)}
    | {PosixPath, PurePosixPath, re.Pattern, timedelta}
)
# With one of these, code may reach values that it does not name.
_REFLECTION = frozenset(
    {
        "__globals__",
        "__import__",
        "eval",
        "exec",
        "f_globals",
        "globals",
        "import_module",
        "modules",
    }
)
_MAX_ELEMENTS = 100_000
# This stands for a missing variable. It also separates one reader's values from the next one's.
_ABSENT = object()

Reader = Callable[[], list[Any]]


class _Unknown(Exception):
    """A value may change in a way that we cannot see."""


class Steadiness:
    """A record of the objects that a description was made from, to compare with later.

    `open_types` are further classes whose instances have all their state in `__dict__`.
    """

    def __init__(self, fn: Any, description: Description, open_types: tuple[type, ...]) -> None:
        self._open_types = open_types
        self._readers: list[Reader] = []
        self._values: list[Any] = []
        """What the readers gave. Holding these keeps their ids from being reused."""
        self._seen: dict[int, Any] = {}
        self.is_known = True
        """Whether every change would be seen."""
        try:
            self._visit_description(fn, description)
        except (_Unknown, RuntimeError):  # Data may be too deep, or another thread may change it.
            self.is_known = False
            self._readers.clear()
            self._values.clear()
        self._seen.clear()

    def holds(self) -> bool:
        """Return True only if the function would be described as it was."""
        if not self.is_known:
            return False
        values = []
        for read in self._readers:
            values += read()
            values.append(_ABSENT)
        return len(values) == len(self._values) and all(map(is_, values, self._values))

    def _visit_description(self, fn: Any, description: Description) -> None:
        names = description.global_names | description.attribute_names
        if description.evaluating_scopes or description.doubts or names & _REFLECTION:
            raise _Unknown
        self._visit(fn)
        for variable, value in description.variables.items():
            if variable.owner:
                raise _Unknown
            self._watch_names(scope_of(variable.module), [variable.name])
            self._visit(value)
        for module_name in description.own_modules:
            self._watch_module(module_name, description)

    def _watch(self, read: Reader) -> list[Any]:
        """Add a reader, and return the values that it gives now."""
        values = read()
        self._readers.append(read)
        self._values += [*values, _ABSENT]
        if len(self._values) > _MAX_ELEMENTS:
            raise _Unknown
        return values

    def _watch_names(self, scope: dict[str, Any], names: Iterable[str]) -> list[Any]:
        """Watch which objects some variables refer to, and return those objects."""
        wanted = list(names)
        absents = [_ABSENT] * len(wanted)
        return self._watch(lambda: list(map(scope.get, wanted, absents)))

    def _watch_module(self, name: str, description: Description) -> None:
        """See a reload, which may bring other statements, and any variable that is added."""
        scope = scope_of(name)
        self._watch_names(sys.modules, [name])
        self._watch_names(scope, ["__spec__", *description.attribute_names])
        self._watch(lambda: list(scope))

    def _visit(self, value: Any) -> None:
        cls = type(value)
        if cls in _IMMUTABLE or value is _ABSENT or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        for part in self._parts_of(value):
            self._visit(part)

    def _parts_of(self, value: Any) -> Iterable[Any]:
        """Watch what may change in a value, and return what it holds."""
        cls = type(value)
        if cls in (tuple, frozenset):
            return value  # type: ignore[no-any-return]
        if cls in (list, set):
            return self._watch(lambda: list(value))
        if cls is dict:
            return self._watch(lambda: [*value, *value.values()])
        if cls is FunctionType:
            return self._parts_of_function(value)
        if cls is MethodType:
            return value.__func__, value.__self__
        if cls is BuiltinFunctionType:
            return [value.__self__]
        if cls is GenericAlias:
            return value.__origin__, value.__args__
        if cls is UnionType:
            return [value.__args__]
        if cls in self._open_types:
            return [vars(value)]
        if cls is ModuleType:
            return ()  # The description lists those of its variables that count.
        if issubclass(cls, type) and not is_users_own(value.__module__):
            return ()
        if cls.__module__ == "logging" and cls.__name__ in ("Logger", "RootLogger"):
            return ()  # A logger holds no data.
        raise _Unknown

    def _parts_of_function(self, fn: FunctionType) -> list[Any]:
        has_users_globals = is_users_own(fn.__globals__.get("__name__"))
        if (
            not has_users_globals
            and not is_users_own(fn.__module__)
            and "<locals>" not in fn.__qualname__
        ):
            return []  # Only the name of a library's function counts.

        self._watch(lambda: [fn.__code__, fn.__doc__, fn.__qualname__, fn.__module__])
        parts: list[Any] = []
        parts += self._watch(lambda: [fn.__defaults__, fn.__kwdefaults__, fn.__dict__])
        if fn.__closure__:
            parts += self._watch(lambda: list(closure_of(fn).values()))
        if has_users_globals:
            try:
                parts += self._watch(lambda: [fn.__annotations__])
            except NameError:  # From Python 3.14, one may name what only a type checker imports.
                raise _Unknown from None
            parts += self._watch_names(fn.__globals__, read_code(fn.__code__).globals)
        return parts
