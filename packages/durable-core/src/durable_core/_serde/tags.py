"""The tags of the default serde. They are a stored format: add to them, never change them.

The tags "bytes" and "blob" are in default.py.
"""

from base64 import b64decode, b64encode
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple
from uuid import UUID

from durable_core._basics.errors import SerializationError
from durable_core._serde import data, instances, zones
from durable_core._serde.attributes import Encode
from durable_core._serde.text import compact_json

# These are the factories of a defaultdict that can be stored, by their stored names.
_FACTORIES: dict[str, Any] = {
    "list": list,
    "set": set,
    "dict": dict,
    "int": int,
    "float": float,
    "str": str,
    "Counter": Counter,
    "": None,
}


class Tag(NamedTuple):
    """The stored name of a type, and how its values are written and read."""

    name: str
    write: Callable[[Any, Encode], Any]
    read: Callable[[Any], Any]
    """Rebuilds a value from data in which every inner value is already decoded."""


def _text(value: Any, encode: Encode) -> Any:
    return encode(str(value))


def _items(value: Any, encode: Encode) -> list[Any]:
    return list(map(encode, value))


def _members(value: Any, encode: Encode) -> list[Any]:
    return sorted(map(encode, value), key=compact_json)  # Equal sets must give equal text.


def _pairs(value: Any, encode: Encode) -> list[Any]:
    return [[encode(key), encode(member)] for key, member in value.items()]


def _base64(value: bytes, encode: Encode) -> str:
    return b64encode(value).decode()


def _write_clock(value: datetime | time, encode: Encode) -> Any:
    """Write a time as `text`, `[text, fold]` or `[text, fold, *zone]`."""
    if value.tzinfo:
        zone = zones.describe_named(value.tzinfo)
        if zone:
            return [value.replace(tzinfo=None).isoformat(), value.fold, *zone]
    # A zone with no name, such as boto3's, is kept as its offset at that moment.
    if value.fold:
        return [value.isoformat(), value.fold]
    return value.isoformat()


def _clock_reader(kind: Any) -> Callable[[Any], Any]:
    def read(data: Any) -> Any:
        if isinstance(data, str):
            data = [data, 0]
        text, fold, *zone = data
        value = kind.fromisoformat(text).replace(fold=fold)
        if zone:
            return value.replace(tzinfo=zones.find(*zone))
        return value

    return read


def _write_defaultdict(value: Any, encode: Encode) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if factory is value.default_factory:
            return [name, _pairs(value, encode)]
    raise SerializationError("a defaultdict's factory cannot be stored. Return dict(value).")


def _without_freezegun(kind: type) -> Any:
    """Return the real `date` or `datetime` for the subclass that freezegun puts in its place."""
    if kind.__module__ != "freezegun.api":
        return kind
    return next((base for base in kind.__mro__ if base.__module__ == "datetime"), kind)


# This module is imported when it is first needed, which may be in a test that has frozen time.
_DATE = _without_freezegun(date)
_DATETIME = _without_freezegun(datetime)

_PATH = Tag("path", _text, Path)
TAGS: dict[type, Tag] = {
    # These four are tagged only where JSON would change or refuse them.
    str: Tag(
        "str",
        lambda value, encode: _base64(value.encode(errors="surrogatepass"), encode),
        lambda data: b64decode(data).decode(errors="surrogatepass"),
    ),
    int: Tag("int", lambda value, encode: hex(value), lambda data: int(data, 16)),
    float: Tag("float", _text, float),
    dict: Tag("dict", _pairs, dict),
    tuple: Tag("tuple", _items, tuple),
    set: Tag("set", _members, set),
    frozenset: Tag("frozenset", _members, frozenset),
    bytearray: Tag("bytearray", _base64, lambda data: bytearray(b64decode(data))),
    complex: Tag("complex", _text, complex),
    range: Tag(
        "range",
        lambda value, encode: _items((value.start, value.stop, value.step), encode),
        lambda data: range(*data),
    ),
    Decimal: Tag("decimal", _text, Decimal),
    Fraction: Tag(
        "fraction",
        lambda value, encode: _items(value.as_integer_ratio(), encode),
        lambda data: Fraction(*data),
    ),
    UUID: Tag("uuid", _text, UUID),
    _DATE: Tag("date", _text, _DATE.fromisoformat),
    time: Tag("time", _write_clock, _clock_reader(time)),
    _DATETIME: Tag("datetime", _write_clock, _clock_reader(_DATETIME)),
    timedelta: Tag(
        "timedelta",
        lambda value, encode: [value.days, value.seconds, value.microseconds],
        lambda data: timedelta(*data),
    ),
    PosixPath: _PATH,
    WindowsPath: _PATH,
    PurePosixPath: Tag("posixpath", _text, PurePosixPath),
    PureWindowsPath: Tag("windowspath", _text, PureWindowsPath),
    OrderedDict: Tag("ordereddict", _pairs, OrderedDict),
    Counter: Tag("counter", _pairs, lambda data: Counter(dict(data))),
    defaultdict: Tag(
        "defaultdict", _write_defaultdict, lambda data: defaultdict(_FACTORIES[data[0]], data[1])
    ),
    deque: Tag(
        "deque",
        lambda value, encode: [_items(value, encode), value.maxlen],
        lambda data: deque(*data),
    ),
}
_READERS = {tag.name: tag.read for tag in TAGS.values()}


def encode(value: Any, encode_inner: Encode) -> tuple[str, Any]:
    """Return the tag and the data for a value that plain JSON cannot hold."""
    tag = TAGS.get(type(value)) or TAGS.get(_without_freezegun(type(value)))
    if tag:
        return tag.name, tag.write(value, encode_inner)
    return data.encode(value, encode_inner) or instances.encode(value, encode_inner)


def decode(tag: str, stored: Any) -> Any:
    """Rebuild the value for which `encode` returned this tag and data."""
    if tag in _READERS:
        return _READERS[tag](stored)
    if tag in data.LIBRARIES:
        return data.decode(tag, stored)
    return instances.decode(tag, stored)
