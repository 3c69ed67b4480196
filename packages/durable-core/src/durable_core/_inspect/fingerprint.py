"""Fingerprints: texts that change whenever a value's code or data does.

A fingerprint is used to decide whether something must be sent or computed again. A needless change
only costs time, so in doubt two values count as different. These rules hold:

- Order and type count. Identity, hash seeds, comments and line numbers do not.
- A function's fingerprint holds its code, closure and defaults, but not its globals. Each global
  that it reaches is a `Variable` with a fingerprint of its own, so that a change has a name.
- Of a library's function or class only the name counts, and the survey lists the library.
- An object counts by its state. `library_state` and `handles` read those whose pickle misleads,
  and the survey hears of any that cannot be read.
- A worker keeps its own clients, so unless the policy is cautious they count as their type.
"""

import marshal
import pickle
import sys
import weakref
from collections.abc import Hashable
from datetime import date, time
from enum import Enum
from functools import partial
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from durable_core._inspect.contents import read_exactly, state_of, wrapped_by
from durable_core._inspect.definitions import (
    Pieces,
    bound_arguments,
    take_class_apart,
    take_function_apart,
)
from durable_core._inspect.functions import CACHED_FUNCTION, resolve_lazy
from durable_core._inspect.handles import can_be_closed, read_opaque, stays_in_its_process
from durable_core._inspect.hashing import elements_of, hash_of, package_of
from durable_core._inspect.names import find_by_name
from durable_core._inspect.origin import is_users_own
from durable_core._inspect.survey import Fact, Facts, Policy, Survey, Variable
from durable_core._inspect.weak import added_attributes_of, is_weak, strong_copy_of

DEFAULT_POLICY = Policy()

_MAX_DEPTH = 150
_MAX_TEXT_LENGTH = 64  # A longer text is replaced by its hash.
_MANY_ELEMENTS = 64  # A larger container is first tried as plain data, which is far quicker.
_LARGE_ARRAY_BYTES = 2**20

_CONTAINERS = (tuple, list, dict, set, frozenset)
_SHOWN_BY_REPR = (bool, complex, range, type(...), type(NotImplemented))
_SHARED_GENERATORS = {
    "Random": ("random", "_inst"),
    "RandomState": ("numpy.random.mtrand", "_rand"),
}
_VALUE_PACKAGES = ("builtins", "collections", "datetime", "decimal", "fractions", "re", "uuid")
_NO_FACTS: Facts = frozenset()


def fingerprint(value: Any, policy: Policy | Survey = DEFAULT_POLICY) -> str:
    """Return a text that stands for a value's code and data.

    Pass a `Survey` in place of its policy to learn what the value reaches. `read_variables` then
    gives the fingerprints of those variables.
    """
    survey = policy if isinstance(policy, Survey) else Survey(policy)
    return _Walk(survey).text_of(value, _MAX_DEPTH)


def fingerprint_variable(value: Any, policy: Policy | Survey = DEFAULT_POLICY) -> str:
    """Return the fingerprint of a variable's value. A module there is not being passed around."""
    survey = policy if isinstance(policy, Survey) else Survey(policy)
    if issubclass(type(value), ModuleType):
        return f"module {survey.note_module(value)}"
    return fingerprint(value, survey)


def fingerprint_without_closure(fn: FunctionType, survey: Survey) -> str:
    """Return a function's fingerprint, for a caller that reads the closure's variables by name."""
    tag, (_closure, *others) = take_function_apart(fn, survey)
    return tag + fingerprint(others, survey)


def read_variables(survey: Survey) -> dict[Variable, str]:
    """Fingerprint the variables that have been reached since the last call, and all they reach."""
    new_texts = {}
    while (variable := survey.next_unread()) is not None:
        fact_count = len(survey.facts)
        new_texts[variable] = fingerprint_variable(survey.values[variable], survey)
        survey.facts_of[variable] = survey.facts_since(fact_count)
    survey.texts |= new_texts
    return new_texts


class _HashedBuffer(NamedTuple):
    reference: "weakref.ref[Any]"
    """The array is held weakly, so that a stream of large items does not pile up."""
    text: str
    facts: Facts


class _Walk:
    """One pass over a value and all that it holds.

    A value that holds itself is written as `^n`, where n says how many levels up it was met. Such
    a text depends on the way by which the walk came, so it is remembered only for this walk.
    """

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._open: dict[int, int] = {}
        """For each value that is being read, by its id, the depth that was left when it began."""
        self._known_in_cycles: dict[tuple[int, int], tuple[object, str]] = {}
        self._cuts = 0
        """How often the walk has stopped short, at a cycle or at the greatest depth."""

    def text_of(self, value: Any, depth_left: int) -> str:
        cls = type(value)
        if cls is int:
            return hex(value)
        if cls is float or value is None:
            return repr(value)
        if cls is str:
            self._survey.note_string(value)
            if len(value) <= _MAX_TEXT_LENGTH:
                return f"{len(value)}'{value}"
        elif (buffer_key := _buffer_key(value)) is not None:
            return self._text_of_buffer(buffer_key, value)

        if id(value) in self._open:
            self._cuts += 1
            return f"^{self._open[id(value)] - depth_left}"
        if depth_left == 0:
            self._cuts += 1
            self._survey.note(Fact.DOUBT, f"a value is nested over {_MAX_DEPTH} deep")
            return "..."
        if id(value) in self._survey.known:
            _, text, facts = self._survey.known[id(value)]
            self._survey.facts += facts
            return text
        if (id(value), depth_left) in self._known_in_cycles:
            self._cuts += 1
            return self._known_in_cycles[id(value), depth_left][1]

        cuts_before = self._cuts
        fact_count = len(self._survey.facts)
        try:
            text = self.read(value, depth_left - 1)
        except Exception:
            self._survey.note(Fact.DOUBT, f"a {cls.__qualname__} cannot be compared")
            text = cls.__qualname__
        if len(text) > _MAX_TEXT_LENGTH:
            text = hash_of(text.encode(errors="surrogatepass"))
        elif cls in (tuple, list, dict) and len(value) <= _MANY_ELEMENTS:
            return text  # Reading a small container again costs less than remembering it.

        if self._cuts == cuts_before:
            facts = _NO_FACTS
            if len(self._survey.facts) > fact_count:
                facts = self._survey.facts_since(fact_count)
            self._survey.known[id(value)] = value, text, facts
        else:
            self._known_in_cycles[id(value), depth_left] = value, text
        return text

    def read(self, value: Any, depth_left: int) -> str:
        self._open[id(value)] = depth_left + 1
        try:
            tag, parts = _take_apart(value, self._survey)
            texts = [self.text_of(part, depth_left) for part in parts]
        finally:
            del self._open[id(value)]
        if tag in ("set", "frozenset"):
            texts.sort()
        return f"{tag}({','.join(texts)})"

    def _text_of_buffer(self, key: Hashable, value: Any) -> str:
        survey = self._survey
        hashed: _HashedBuffer | None = survey.buffers.get(key)
        if hashed is None or hashed.reference() is None:
            inner = Survey(Policy(is_cautious=True))
            text = _Walk(inner).read(value, _MAX_DEPTH)
            variables = sorted(read_variables(inner).items())
            text = hash_of(ascii([text, variables]).encode())
            hashed = _HashedBuffer(weakref.ref(value), text, inner.facts_since(0))
            survey.buffers[key] = hashed
        for fact, subject in hashed.facts:
            if fact is Fact.LIBRARY:
                survey.note_library(subject)
            else:
                survey.note(fact, subject)
        return hashed.text


def _buffer_key(value: Any) -> Hashable | None:
    """Return a key for a large array or frame, which is taken not to change during a call."""
    cls = type(value)
    is_array = cls.__name__ == "ndarray"
    if is_array and value.nbytes >= _LARGE_ARRAY_BYTES and not value.dtype.hasobject:
        return elements_of(value)
    is_frame = cls.__name__ == "DataFrame" and cls.__module__.startswith(("pandas", "polars"))
    if is_frame and len(value) >= _MANY_ELEMENTS:
        return id(value)
    return None


def _take_apart(value: Any, survey: Survey) -> Pieces:
    cls = type(value)
    if cls in _CONTAINERS:
        return _take_container_apart(value, survey)
    if cls is str:
        return f"{len(value)}'{value}", ()
    if cls in (bytes, bytearray, memoryview):
        return cls.__name__ + hash_of(bytes(value)), ()
    if cls in _SHOWN_BY_REPR:
        return repr(value), ()
    if survey.policy.stand_in is not None:
        text = survey.policy.stand_in(value)
        if text:
            return text, ()
    if issubclass(cls, ModuleType):
        return f"module {survey.note_module(value, is_passed_around=True)}", ()
    if issubclass(cls, type):
        return take_class_apart(value, survey)
    if cls is FunctionType:
        return take_function_apart(value, survey)
    return _take_object_apart(value, survey)


def _take_object_apart(value: Any, survey: Survey) -> Pieces:
    cls = type(value)
    # A generator and a memory map can be closed like a handle, but they hold data.
    if cls.__module__ == "unittest.mock" or cls.__name__ in ("generator", "mmap"):
        raise TypeError(f"A {cls.__name__} cannot be read.")
    if cls is CACHED_FUNCTION:
        survey.cached_functions.append(value)
    if cls.__name__ in _SHARED_GENERATORS:
        module_name, name = _SHARED_GENERATORS[cls.__name__]
        if value is find_by_name(module_name, name):
            return f"{module_name}.{name}", ()  # Each process has its own.
    if _is_path(value):
        return "path", (cls, str(value))
    if isinstance(value, partial):
        return cls.__name__, (value.func, *bound_arguments(value, survey))
    resolved = resolve_lazy(value)
    if resolved is not value:
        return "lazy", [resolved]
    if is_weak(value):
        return _take_weak_apart(value, survey)

    wrapped = wrapped_by(value)
    if wrapped is not None:
        return cls.__name__, wrapped
    if isinstance(value, Enum):
        return "member", (cls, value.name, value.value)
    if isinstance(value, date | time):
        return "when", (cls, value.isoformat(), str(getattr(value, "tzinfo", "")), repr(value))
    if "__durable__" in getattr(value, "__dict__", ()):
        return _take_handle_apart(value)
    if survey.policy.is_cautious:
        return _take_state_apart_cautiously(value, survey)
    if stays_in_its_process(value):
        return _take_handle_apart(value)
    return _take_state_apart(value)


def _take_weak_apart(value: Any, survey: Survey) -> Pieces:
    """A weak container or reference counts by the targets that are alive."""
    if survey.policy.is_cautious:
        survey.note(Fact.NEW_RULE)
    if isinstance(value, weakref.ref):
        return "weak reference", [value()]
    return "weak", (type(value), strong_copy_of(value), added_attributes_of(value))


def _take_state_apart(value: Any) -> Pieces:
    cls = type(value)
    data = read_exactly(value)
    if data is not NotImplemented:
        return "data", (cls, data)
    if isinstance(value, set | frozenset):
        return "members", (cls, set(value), getattr(value, "__dict__", None))
    return "object", (cls, *state_of(value))


def _take_state_apart_cautiously(value: Any, survey: Survey) -> Pieces:
    # Workers never come here, and would start more slowly with this import.
    from durable_core._inspect.library_state import read_specially

    cls = type(value)
    try:
        reading = read_specially(value)
        if reading is None:
            tag, parts = _take_state_apart(value)
            _note_origin(value, tag, survey)
            return tag, parts
    except Exception:
        if hasattr(cls, "__next__"):  # No statement tells how far an iterator has come.
            raise
        reading = read_opaque(value)

    survey.note(Fact.NEW_RULE)
    for path in reading.files:
        survey.note(Fact.FILE, path)
    if not reading.is_complete:
        survey.note(Fact.UNREADABLE, f"a {cls.__qualname__} cannot be compared")
    return "reading", (cls, reading.state)


def _note_origin(value: Any, tag: str, survey: Survey) -> None:
    """Note where the code or the data of an object that was read by its state comes from."""
    cls = type(value)
    if cls.__name__ == "memmap" and value.filename:
        survey.note(Fact.FILE, str(value.filename))
    if str(cls.__module__).startswith("_cython_"):
        # Such a class says only that the value is compiled, and not whose code it is.
        module_name = value.__module__
        if is_users_own(module_name):
            survey.own_modules.add(module_name)
        is_of_library = not is_users_own(module_name) and not module_name.startswith("_cython_")
        survey.note_library(module_name if is_of_library else "cython")
    is_plain = tag == "data" or package_of(value) in _VALUE_PACKAGES or is_users_own(cls.__module__)
    if can_be_closed(value) or not is_plain:
        survey.note(Fact.NEW_RULE)


def _take_container_apart(container: Any, survey: Survey) -> Pieces:
    if len(container) > _MANY_ELEMENTS:
        text = _hash_plain_data(container)
        if text is not None:
            return text, ()
    if type(container) is dict:
        return "dict", [part for pair in container.items() for part in pair]
    return type(container).__name__, container


class _PlainDataChecker(pickle.Pickler):
    """Raises ValueError at the first value that is not of an exact built-in type."""

    def reducer_override(self, value: Any) -> Any:
        raise ValueError


def _hash_plain_data(container: object) -> str | None:
    """Hash a container of built-in values at C speed. Return None if it holds anything else."""
    try:
        # marshal alone would take an array for its bytes.
        _PlainDataChecker(SimpleNamespace(write=len), 5).dump(container)
        # Later versions of marshal's format depend on which values are the same object.
        return hash_of(marshal.dumps(container, 2))  # type: ignore[arg-type]
    except (ValueError, RecursionError):
        return None


def _take_handle_apart(handle: Any) -> Pieces:
    cls = type(handle)
    if is_users_own(cls.__module__):
        # The user's own class may hold settings beside its connection.
        return "handle", (cls, getattr(handle, "__dict__", None))
    if callable(handle) and "__wrapped__" in getattr(handle, "__dict__", ()):
        return "wrapper", [handle.__wrapped__]
    return f"handle {cls.__qualname__}", ()


def _is_path(value: object) -> bool:
    pathlib = sys.modules.get("pathlib")  # Importing it would slow every worker's start.
    return pathlib is not None and isinstance(value, pathlib.PurePath)
