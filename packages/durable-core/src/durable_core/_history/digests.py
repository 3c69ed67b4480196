"""Digests of a map's items, by which a stored result stays with the item that it came from.

A false alarm would fail a good run, so doubt means equal. What must stay true:

- A digest follows value, and never identity, hash seeds or the order of a set or a dictionary.
- Equal numbers are the same, whatever their types. A function or a class is its name.
- A handle to the outside, such as a lock, a logger, a client or a context, is its type.
- Whatever several items share is read once.

Digests are a stored format: a running execution fails if one changes.
"""

import dataclasses
import io
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from enum import Enum
from functools import cached_property, partial
from hashlib import blake2b, sha256
from numbers import Number
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

from durable_core._basics.calling import require_callable

_DEPTH = 40  # what lies deeper counts as equal, which also ends every circle
_LONGEST_TEXT = 64  # a longer description is replaced by its hash
_BLOCK = 2**17  # how many elements of an array are copied at a time
_EMPTY_HASHER = blake2b(digest_size=8)
_HANDLE_PACKAGES = frozenset(
    """_thread asyncio botocore concurrent logging multiprocessing queue socket sqlalchemy sqlite3
    ssl subprocess threading unittest""".split()  # noqa: SIM905
)


class _Known(NamedTuple):
    value: object
    """Held, so that nothing else can come to have its id."""
    text: str
    height: int


class Digester:
    """Describes items as text, and hashes that. A stream keeps one for all of its windows."""

    WIDTH = 16
    """Of a digest, in hex digits."""
    BLANK = "-" * WIDTH
    """Stands for the digest of an item that may be anything."""

    depth = _DEPTH

    def __init__(self, key: Callable[[Any], object] | None = None) -> None:
        if key is not None:
            require_callable(key, "item_key")
        self._key = key
        self._known: dict[object, _Known] = {}
        self._shared: set[object] = set()
        self._least_room = self.depth

    def describe(self, items: Iterable[Any]) -> list[str]:
        values = items if self._key is None else map(self._key, items)
        texts = [
            hex(each) if type(each) is int else self._text(each, self.depth) for each in values
        ]
        self._known = {key: self._known[key] for key in self._shared if self._is_buffer(key)}
        self._shared = set()
        return texts

    @staticmethod
    def of_all(texts: list[str]) -> str:
        return Digester.of_each([",".join(texts)])

    @staticmethod
    def of_each(texts: list[str]) -> str:
        digests = []
        for text in texts:
            hasher = _EMPTY_HASHER.copy()  # twice as fast as making one
            hasher.update(text.encode("utf-8", "surrogatepass"))
            digests.append(hasher.digest())
        return b"".join(digests).hex()

    def _is_buffer(self, key: object) -> bool:
        """Only those are kept from one window to the next, where anything else may differ."""
        value = self._known[key].value
        return isinstance(value, bytes) or _package(value) in ("numpy", "pandas", "polars")

    def _text(self, value: Any, room: int) -> str:
        kind = type(value)
        if kind is int:
            return hex(value)
        if kind is str and len(value) <= _LONGEST_TEXT:
            return f"{len(value)}'{value}"
        if kind is float:
            return hex(int(value)) if value.is_integer() else repr(value)
        if value is None:
            return "None"
        if not room:
            return self._too_deep()
        # A description holds at any depth, unless the walk was cut short below it.
        key = _memory_of(value)
        known = self._known.get(key)
        if known is None or known.height >= room:
            known = self._known.get((key, room))
        if known:
            self._shared.add(key if key in self._known else (key, room))
            self._least_room = min(self._least_room, room - known.height)
            return known.text
        outer, self._least_room = self._least_room, room
        try:
            text = self._describe(value, room - 1)
        except Exception:
            text = self._unreadable(value)
        if len(text) > _LONGEST_TEXT or kind not in (tuple, list, dict):
            if len(text) > _LONGEST_TEXT:
                text = hash_of(text.encode(errors="surrogatepass"))
            height = room - self._least_room
            self._known[key if self._least_room else (key, room)] = _Known(value, text, height)
        self._least_room = min(outer, self._least_room)
        return text

    def _too_deep(self) -> str:
        self._least_room = 0
        return "..."

    def _unreadable(self, value: Any) -> str:
        return type(value).__qualname__

    def _describe(self, value: Any, room: int) -> str:
        def join(tag: str, parts: Iterable[Any]) -> str:
            return f"{tag}({','.join([self._text(each, room) for each in parts])})"

        name = type(value).__qualname__
        if isinstance(value, tuple):
            return join("", value)
        if isinstance(value, list):
            return join("list", value)
        if isinstance(value, str):
            return f"{len(value)}'{str.__str__(value)}"
        if isinstance(value, bytes | bytearray):
            return hash_of(value)
        if isinstance(value, dict) or (isinstance(value, Mapping) and not _has_close(value)):
            return f"dict({','.join(sorted(join('', pair) for pair in value.items()))})"
        if isinstance(value, Set):
            return f"set({','.join(sorted(self._text(each, room) for each in value))})"
        if (parts := _as_data(value)) is not NotImplemented:
            return self._text(parts, room)
        if (parts := read_library(value)) is not NotImplemented:
            before = len(self._known)
            text = self._text(parts, room)
            while len(self._known) > before:  # they may be copies, which must not pile up
                self._shared.discard(self._known.popitem()[0])
            return text
        if isinstance(value, Number):
            return _describe_number(value)
        if is_handle(value):
            return name
        if (state := _state(value)) is not None:
            return join(name, [state])
        _, arguments, *rest = value.__reduce_ex__(4)
        return join(name, [arguments, *rest[:1], *(list(each or ()) for each in rest[1:3])])


def hash_of(data: Any) -> str:
    return "#" + sha256(data).hexdigest()[:32]


def _package(value: object) -> str:
    return str(type(value).__module__).partition(".")[0]


def _memory_of(value: Any) -> object:
    """The same for two views of the same elements."""
    if type(value).__name__ == "ndarray" and value.nbytes > _BLOCK and _package(value) == "numpy":
        return elements_of(value)
    return id(value)


def elements_of(array: Any) -> object:
    """Where a NumPy array's elements lie, and how they are read."""
    return array.__array_interface__["data"][0], array.shape, array.strides, str(array.dtype)


def _describe_number(value: Any) -> str:
    if isinstance(value, complex):
        return repr(value) if value.imag else _describe_number(value.real)
    with suppress(OverflowError):
        if value != value or abs(value) == float("inf"):
            return repr(float(value))
        if abs(value) < 1e300 and value == int(value):
            return hex(int(value))
        if value == float(value):
            return repr(float(value))
    return str(value.as_integer_ratio())


def _as_data(value: Any) -> Any:
    """What stands for a value whose own attributes would mislead, or else NotImplemented."""
    match value:
        case int():
            return int(value)
        case Enum():
            return type(value).__qualname__, value.name
        case datetime() if value.utcoffset() is not None:
            return "UTC", value.astimezone(UTC).isoformat()
        case date() | time():
            return "when", value.isoformat()
        case timedelta():
            return "timedelta", value.days, value.seconds, value.microseconds
        case range():
            return "range", *value[:2], *value[-1:]
        case os.PathLike():
            return "path", os.fspath(value)
        case type() | FunctionType() | BuiltinFunctionType() | ModuleType():
            return "named", getattr(value, "__qualname__", value.__name__)
        case MethodType():
            return value.__func__, value.__self__
        case partial():
            return value.func, value.args, value.keywords
        case memoryview():
            return value.tobytes()
        case io.BytesIO() | io.StringIO():
            return value.getvalue()
        case io.IOBase() if isinstance(name := getattr(value, "name", None), str):
            return "file", name
    return NotImplemented


def read_library(value: Any) -> Any:
    for base in type(value).__mro__:
        if reader := _READERS.get(str(base.__module__).partition(".")[0]):
            return reader(value)
    return NotImplemented


def _read_numpy(value: Any) -> Any:
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.generic) and value.dtype.kind in "biufc":
        return complex(value) if value.dtype.kind in "fc" else int(value)
    if not isinstance(value, numpy.ndarray | numpy.generic):
        return NotImplemented
    if getattr(value, "filename", None):  # a memory map is a place in a file, which may be written
        whole = value
        while isinstance(whole.base, numpy.ndarray):
            whole = whole.base
        start = value.offset + value.ctypes.data - whole.ctypes.data
        return os.fspath(value.filename), start, value.shape, value.strides
    if hasattr(value, "mask") and hasattr(value, "compressed"):
        return numpy.ma.getmaskarray(value), value.compressed()
    array = numpy.asarray(value)
    if array.dtype.names:  # field by field, since the padding between them may hold anything
        return {name: array[name] for name in array.dtype.names}
    if array.dtype.kind in "OT" or array.dtype.char in "gG":
        return array.shape, array.ravel().tolist()
    hasher = sha256()
    flags = ["external_loop", "buffered", "zerosize_ok"]
    for block in numpy.nditer(array, flags, buffersize=_BLOCK, order="C"):
        hasher.update(numpy.ascontiguousarray(block).view("u1"))
    return array.shape, array.dtype.str, hasher.hexdigest()


def _read_pandas(value: Any) -> Any:
    pandas = sys.modules["pandas"]
    if isinstance(value, pandas.DataFrame):
        return value.columns, value.index, [column.to_numpy() for _, column in value.items()]
    if isinstance(value, pandas.Series):
        return value.name, value.index, value.to_numpy()
    return value.to_numpy() if hasattr(value, "to_numpy") else repr(value)


def _read_columns(value: Any) -> Any:
    """Polars and Arrow, whose equal values may be cut into other chunks."""
    if hasattr(value, "get_columns"):
        return value.columns, value.get_columns()
    if hasattr(value, "column_names"):
        return value.column_names, value.columns
    if hasattr(value, "as_py"):
        return value.as_py()
    return sys.modules["numpy"].asarray(value) if hasattr(value, "to_numpy") else NotImplemented


_READERS: dict[str, Callable[[Any], Any]] = {
    "numpy": _read_numpy,
    "pandas": _read_pandas,
    "polars": _read_columns,
    "pyarrow": _read_columns,
    "torch": lambda v: v.detach().cpu().numpy() if hasattr(v, "detach") else NotImplemented,
    "uuid": lambda value: ("uuid", value.int),
    "boto3": lambda v: {name: getattr(v, name) for name in v.meta.identifiers},
}


def _has_close(value: object) -> bool:
    return any(callable(getattr(type(value), name, None)) for name in ("close", "aclose"))


def is_handle(value: Any) -> bool:
    if _package(value) in _HANDLE_PACKAGES or "__durable__" in getattr(value, "__dict__", ()):
        return True
    if not _has_close(value) or dataclasses.is_dataclass(value):
        return False
    import pickle

    try:  # an image or a data set can be closed too, but is data
        pickle.Pickler(SimpleNamespace(write=len), 5, buffer_callback=bool).dump(value)
    except Exception:
        return True
    return False


def _state(value: Any) -> dict[str, Any] | None:
    """The attributes that count, or None if only pickle's protocol can tell."""
    kind: Any = type(value)
    if dataclasses.is_dataclass(kind):
        names = [each.name for each in dataclasses.fields(kind) if each.compare]
        return {name: getattr(value, name, None) for name in names}
    if hasattr(kind, "model_fields"):
        return dict(value)
    if kind.__reduce__ is not object.__reduce__ or kind.__new__ is not object.__new__:
        return None
    found = value.__getstate__() or {}
    if isinstance(found, tuple) and len(found) == 2 and isinstance(found[1], dict):  # with slots
        found = (found[0] or {}) | found[1]
    if not isinstance(found, dict):
        return {"": found}
    compared = set(getattr(getattr(kind.__eq__, "__code__", None), "co_names", ())) & found.keys()
    return {
        name: found[name]
        for name in compared or found
        if not isinstance(getattr(kind, name, None), cached_property)
    }
