"""Digests an operation, so that the local runner can tell when an edit has put another there.

The `Step` fact is a list of words, as in `3.12:5e1f:09ab row=1c2d row.id=77aa row.paid=*`:

    first word   The function's name and instructions, in the form that code_digests.py gives.
    NAME=DIGEST  A value that was bound to the function as the step began. An object or a small
                 dict also has a word for each field, as `row.id`. A variable of a function that
                 the step holds reads `helper:rate`.
    NAME=*       A value that the step changed, as it may a log. It will not be the same again.
    NAME=~DIGEST A large value of which only the start was read, since reading_budget.py left no
                 time for more. Nothing can show that it is still the same.

bound_data.py describes the data.
"""

from binascii import crc32
from collections.abc import Collection, Mapping
from functools import partial
from operator import is_
from time import thread_time
from types import BuiltinFunctionType, CodeType, FunctionType, MethodDescriptorType, MethodType
from typing import Any, NamedTuple

from durable_core._history import bound_data
from durable_core._history.bound_data import (
    CALLABLE_TYPES,
    UNREADABLE,
    describe_data,
    describe_scalar,
    fields_of,
)
from durable_core._history.code_digests import PYTHON, digest_code, digest_texts
from durable_core._history.reading_budget import ReadingBudget
from durable_core._history.records import Request
from durable_core._inspect.functions import closure_of, defaults_of

CHANGED = "*"
_UNREAD = "~"
_LAMBDA = "<lambda>"
_MAX_NAMES = 4096
_MAX_SIZE_FOR_NEW_NAME = 10_000

_used_names: set[str] = set()
"""The names that operations have had in this invocation. Losing them only costs some readings."""

# A new name will probably stay unique, and then its operation's digest is never compared. So such
# operations read nothing very large, and do not use up the time of the others.
_budget = ReadingBudget()
_budget_for_new_names = ReadingBudget()


class StoredStep(NamedTuple):
    """The parts of a `Step` fact."""

    code: str
    values: dict[str, str]
    """By its name, the digest of each bound value, or `CHANGED`."""

    @classmethod
    def read(cls, fact: str) -> "StoredStep":
        """Split a `Step` fact into its parts."""
        code, *words = fact.split(" ")
        values = dict(word.split("=") for word in words if "=" in word)
        return cls(code, values)

    @property
    def changed_names(self) -> set[str]:
        """The names of the values that the step changed as it ran."""
        return {name for name, digest in self.values.items() if digest == CHANGED}

    def unread_names(self, ignored: Collection[str] = ()) -> list[str]:
        """Return the names of the large values that were not read, and that the step left alone."""
        values = _without(self.values, {*ignored, *self.changed_names})
        return [name for name, digest in values.items() if digest.startswith(_UNREAD)]


_Mutable = tuple[object, dict[str, str], dict[str, object] | None]
"""A value that a step may change, its digests, and its fields if they are all scalars."""


class StepDigest:
    """What an operation's function is, and what is bound to it at this moment."""

    __slots__ = ("_budget", "_earlier", "_held", "_mutables", "code", "function_name", "values")

    def __init__(
        self, fn: object, stored: StoredStep | None = None, name: str | None = None
    ) -> None:
        """Digest the function of the operation that is called `name`.

        To compare it with a `stored` step, pass that. Each large value is then read as far as it
        was for that step. Otherwise it is read in full if there is time.
        """
        self._earlier = None if stored is None else stored.values
        """The digests of an earlier reading, which the next one must be comparable with."""
        self._budget = _budget
        if name and name not in _used_names:
            self._budget = _budget_for_new_names
            if len(_used_names) >= _MAX_NAMES:
                _used_names.clear()
            _used_names.add(name)
        self.code = ""
        self.function_name = ""
        """The name by which a traceback shows the function, if it is written in Python."""
        self.values: dict[str, str] = {}
        """By its name, the digest of each bound value."""
        self._mutables: dict[str, _Mutable] = {}
        self._held: tuple[int, ...] = ()
        """The ids of the functions met so far, since closures may refer to each other."""
        bound: Mapping[str, object]
        if type(fn) is FunctionType and not fn.__defaults__ and not fn.__kwdefaults__:
            # Most steps are like this, and each call that is spared shows in their speed.
            code = fn.__code__
            self.code = digest_code(code)
            self.function_name = code.co_name
            bound = {}
            cells = fn.__closure__
            if cells:
                for position, variable in enumerate(code.co_freevars):
                    try:
                        bound[variable] = cells[position].cell_contents
                    except ValueError:  # The variable has no value yet.
                        continue
        elif type(fn) is Request:
            self._add_name(fn.target, "")
            bound = fn.values
        else:
            bound = self._open_callable(fn, "")
        for variable, value in bound.items():
            self._add_value(variable, value)

    @staticmethod
    def forget_large_values() -> None:
        """Let go of all that was remembered during an invocation."""
        _used_names.clear()
        _budget.reset()
        _budget_for_new_names.reset()
        bound_data.forget_large_values()

    def fact(self, has_run: bool = False) -> str:
        """Return the `Step` fact. If the operation `has_run`, mark the values that it changed."""
        if has_run and self._mutables:
            self._mark_changes()
        fact = self.code
        for name, digest in self.values.items():
            fact = f"{fact} {name}={digest}"
        return fact

    def fact_in_place_of(self, stored: StoredStep | None) -> str:
        """Return the `Step` fact that makes a stored step count as this one, which has not run."""
        if stored is None:  # Nothing says which values the step changes, so none of them may count.
            changed: Collection[str] = self._mutables
        else:
            changed = stored.changed_names
        self.values |= dict.fromkeys(changed, CHANGED)
        return self.fact()

    def has_code_of(self, stored: StoredStep, is_strict: bool = True) -> bool:
        """Return whether the code is the same.

        Instructions cannot be compared across versions of Python, so then only the name counts.
        That says nothing of a lambda, which passes only if the check is not strict.
        """
        if stored.code.startswith(f"{PYTHON}:"):
            return stored.code == self.code
        if is_strict and self.is_lambda:
            return False
        return self.has_name_of(stored)

    def has_name_of(self, stored: StoredStep) -> bool:
        """Return whether the function has the same name. All lambdas share one."""
        return stored.code.split(":")[1] == self.code.split(":")[1]

    @property
    def is_lambda(self) -> bool:
        """Whether the function is a lambda, which only its code tells from another."""
        return self.function_name == _LAMBDA

    def differences(self, stored: StoredStep, ignored: Collection[str] = ()) -> list[str]:
        """Return the names of the values that differ, apart from those that the step changes.

        Edited code may bind more values, or fewer, or the same ones under other names. So there a
        value that has gone counts only if another may have taken its place, or if none is left.
        """
        ignored = {*ignored, *stored.changed_names}
        before = _without(stored.values, ignored)
        now = _without(self.values, ignored)
        if self.has_code_of(stored):
            return [name for name in before | now if before.get(name) != now.get(name)]

        differing = [name for name in before if name in now and before[name] != now[name]]
        gone = [name for name in before if name not in now]
        added = [name for name in now if name not in before]
        for name in list(gone):
            for new_name in added:
                is_same_field = name.partition(".")[2] == new_name.partition(".")[2]
                if is_same_field and before[name] == now[new_name]:
                    gone.remove(name)
                    added.remove(new_name)
                    break
        if added or not now:
            return differing + gone
        return differing

    def is_scalar(self, name: str) -> bool:
        """Return whether a value is a single number, text, time or path, and not a field of one."""
        return name in self.values and variable_of(name) not in self._mutables

    def unreadable_objects(self) -> dict[str, object]:
        """Return the bound objects whose data cannot be read, by name."""
        unreadable = _digest(UNREADABLE)
        return {
            name: value
            for name, (value, _, _) in self._mutables.items()
            if self.values[name] == unreadable
        }

    def _mark_changes(self) -> None:
        for name, (value, before, scalars) in self._mutables.items():
            if scalars is not None and _still_has_fields(value, scalars):
                continue
            self._earlier = before
            _, now, _ = self._read_mutable(name, value)
            for part in before | now:
                if before.get(part) != now.get(part):
                    self.values[part] = CHANGED

    def _open_callable(self, fn: Any, holder: str) -> Mapping[str, object]:
        """Add the code or the name of anything that can be called, and return its bound values.

        `holder` is the variable that holds it, and is empty for the operation's own function.
        """
        cls = type(fn)
        if cls is FunctionType:
            self._add_code(fn.__code__, holder)
            if fn.__defaults__ or fn.__kwdefaults__:
                return closure_of(fn) | defaults_of(fn)
            return closure_of(fn) if fn.__closure__ else {}
        if issubclass(cls, partial):
            bound = {**self._open_callable(fn.func, holder)}
            bound.update(_name_arguments(fn.func, fn.args))
            for keyword, value in fn.keywords.items():
                bound[_as_word(keyword)] = value
            return bound
        if cls is MethodType:
            return {**self._open_callable(fn.__func__, holder), "self": fn.__self__}
        if cls is BuiltinFunctionType:
            self._add_name(fn.__qualname__, holder)
            return {"self": fn.__self__}
        if issubclass(cls, type):
            self._add_name(fn.__name__, holder)
            return {}
        if cls is MethodDescriptorType:  # As `str.upper` is.
            self._add_name(fn.__qualname__, holder)
            return {}
        if type(cls.__call__) is FunctionType:
            self._add_code(cls.__call__.__code__, holder)
        else:
            self._add_name(cls.__name__, holder)
        return {"self": fn}

    def _add_values(self, bound: Mapping[str, object], prefix: str) -> None:
        for name, value in bound.items():
            self._add_value(prefix + name, value)

    def _add_value(self, name: str, value: object) -> None:
        text = None if type(value) is dict else describe_scalar(value)
        if text is not None:
            self.values[name] = _digest(text)
        elif type(value) not in CALLABLE_TYPES:
            mutable = self._read_mutable(name, value)
            self._mutables[name] = mutable
            self.values |= mutable[1]
        elif id(value) not in self._held:
            self._held += (id(value),)
            self._add_values(self._open_callable(value, name), f"{name}:")

    def _read_mutable(self, name: str, value: object) -> _Mutable:
        """Digest a value. Each field counts apart, so a step that changes one keeps the others."""
        fields = fields_of(value)
        if fields is None:
            return value, {name: self._digest_data(name, value)}, None
        digests = {name: _digest(type(value).__name__)}
        scalars: dict[str, object] | None = fields
        for field, member in fields.items():
            path = f"{name}.{field}"
            text = describe_scalar(member)
            if text is None:
                digests[path] = self._digest_data(path, member)
                scalars = None
            else:
                digests[path] = _digest(text)
        return value, digests, scalars

    def _digest_data(self, name: str, value: object) -> str:
        """Digest all of a value, or else its start, with a mark that says so."""
        skipped: list[int] = []
        text = describe_data(value, skipped)
        if not skipped:
            return _digest(text)
        if not self._may_read_all(name, sum(skipped)):
            return _UNREAD + _digest(text)
        started_at = thread_time()
        text = describe_data(value, None)
        self._budget.spend(thread_time() - started_at)
        return _digest(text)

    def _may_read_all(self, name: str, size: int) -> bool:
        if self._earlier is not None and name in self._earlier:
            return not self._earlier[name].startswith((_UNREAD, CHANGED))
        if self._budget is _budget_for_new_names and size > _MAX_SIZE_FOR_NEW_NAME:
            return False
        return self._budget.allows_reading()

    def _add_code(self, code: CodeType, holder: str) -> None:
        if not holder:
            self.code = digest_code(code)
            self.function_name = code.co_name
        elif code.co_name == _LAMBDA:
            self.values[holder] = _digest(digest_code(code))
        else:
            # A function that the step only holds counts by name, since it is not its own code.
            self.values[holder] = _digest(code.co_name)

    def _add_name(self, name: str, holder: str) -> None:
        """Add a callable that has no code in Python."""
        if holder:
            self.values[holder] = _digest(name)
        else:
            self.code = f"{PYTHON}:{digest_texts([name])}:"


def variable_of(name: str) -> str:
    """Return the variable that a value's name starts with: `row` for `row.id`."""
    return name.partition(".")[0]


def _without(values: dict[str, str], ignored: Collection[str]) -> dict[str, str]:
    return {
        name: digest
        for name, digest in values.items()
        if name not in ignored and variable_of(name) not in ignored
    }


def _digest(text: str) -> str:
    # Values are compared in pairs, so 32 bits are enough, and a checksum costs a third of a hash.
    return hex(crc32(text.encode("utf-8", "surrogatepass")))


def _still_has_fields(value: object, fields: dict[str, object]) -> bool:
    """Return whether a value's fields hold the very objects that they did."""
    now = value if type(value) is dict else fields_of(value)
    if now is None or now.keys() != fields.keys():
        return False
    return all(map(is_, now.values(), fields.values()))


def _name_arguments(fn: object, arguments: tuple[object, ...]) -> dict[str, object]:
    """Name positional arguments after the parameters of `fn`, or else by their numbers."""
    parameters: tuple[str, ...] = ()
    if type(fn) is FunctionType:
        parameters = fn.__code__.co_varnames[: fn.__code__.co_argcount]
    named = dict(zip(parameters, arguments, strict=False))
    for position in range(len(named), len(arguments)):
        named[f"argument#{position + 1}"] = arguments[position]
    return named


def _as_word(keyword: str) -> str:
    """Return a keyword in a form that a fact can hold, since `**` accepts any text."""
    if keyword.isidentifier():
        return keyword
    return f"keyword#{_digest(keyword)}"
