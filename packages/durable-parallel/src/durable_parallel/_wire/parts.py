"""Takes a variable's value apart, so that a worker can follow some parts and keep its own others.

In `CONFIG = {"rate": 2, "client": boto3.client("s3")}`, the worker must take over the rate and keep
its client. Both processes take the value apart in the same way, and name each part by a plain key.
These parts have nothing to do with the parts of a map on `Lambdas`.
"""

import functools
from collections import ChainMap, Counter, UserDict, UserList, deque
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary

from durable_core.extend.fingerprints import (
    Policy,
    added_attributes_of,
    fingerprint,
    fingerprint_variable,
    is_dispatcher,
    is_weak,
    resolve_lazy,
    strong_copy_of,
    weak_base_of,
)
from durable_core.extend.operations import class_name, is_users_own
from durable_parallel._wire import internals
from durable_parallel._wire.messages import Unfollowable

MISSING: Any = object()
"""Stands for the value of a variable or a part that does not exist."""

_SETS = (set, frozenset, WeakSet)
_DICTIONARIES = (dict, WeakKeyDictionary, WeakValueDictionary)
_READ_BY_ATTRIBUTES = (SimpleNamespace, ChainMap, UserDict, UserList)


class Registration(NamedTuple):
    """One entry of a `singledispatch` registry. It has no parts, so it travels whole."""

    cls: type
    implementation: Any


class Entry(NamedTuple):
    """A dictionary's entry whose key is not plain data, such as a class or a member of an enum."""

    key: Any
    value: Any


class WeakEntry(Entry):
    """An `Entry` of a weak dictionary, whose key is often a client that only has notes attached."""


class EntryName(NamedTuple):
    """Names an `Entry` or a set's member in both processes, although a copy may not equal it."""

    key_fingerprint: str
    number: int
    """Tells apart the keys that have the same fingerprint."""
    key_type: str


class AttributeName(NamedTuple):
    """Names an attribute of a container."""

    name: str
    kind: bytes = b"attribute"
    """No plain key holds bytes, so this never equals one of the container's keys."""


def fingerprint_of(value: Any) -> str:
    """Return the fingerprint by which the parent and a worker compare a value."""
    return fingerprint_variable(value, POLICY)


def fingerprint_of_native(value: Any) -> str | None:
    """Return a fingerprint for a ctypes object, which is the same in every process. Else None."""
    if not internals.is_from_ctypes(value):
        return None
    from durable_parallel._wire.native import describe_native

    description = describe_native(value)
    if description is None:
        return None
    return f"ctypes {fingerprint(description, POLICY)}"


POLICY = Policy(stand_in=fingerprint_of_native)


def strong_fingerprint_of(value: Any) -> str:
    """Return a fingerprint that leaves out whatever a value holds only weakly."""

    def stand_in(part: Any) -> str | None:
        if is_weak(part):
            return "weak"
        return fingerprint_of_native(part)

    return fingerprint_variable(value, Policy(stand_in=stand_in))


def value_of(owner: Any, name: str) -> Any:
    """Return the value of a module's or a class's own variable, or `MISSING`."""
    return resolve_lazy(vars(owner).get(name, MISSING))


def dispatcher_of(value: object) -> Any:
    """Return the function that has the registry of a `singledispatch` function or method."""
    if isinstance(value, functools.singledispatchmethod):
        return value.dispatcher
    if is_dispatcher(value):
        return value
    return None


def attributes_from_dispatcher(fn: FunctionType) -> set[str]:
    """Return the attributes that `functools.wraps` has copied to `fn` from a dispatcher."""
    wrapped = vars(fn).get("__wrapped__")
    while isinstance(wrapped, FunctionType) and wrapped is not fn:
        if is_dispatcher(wrapped):
            return {name for name in vars(wrapped) if name in vars(fn) and name != "__wrapped__"}
        wrapped = vars(wrapped).get("__wrapped__")
    return set()


def parts_of(value: Any) -> dict[Any, Any]:
    """Return a value's parts by key. A library's object has none, since it is not looked into."""
    if isinstance(value, dict):
        return _parts_of_dict(value)
    if isinstance(value, list | tuple) and type(value) is not Registration:
        return dict(enumerate(value))
    if isinstance(value, set | frozenset | deque) or weak_base_of(value):
        return _parts_of_collection(value)
    dispatcher = dispatcher_of(value)
    if dispatcher is not None:
        return _registrations(dispatcher)
    if isinstance(value, FunctionType):
        return _parts_of_function(value)
    if isinstance(value, _READ_BY_ATTRIBUTES) or is_users_own(type(value).__module__):
        return dict(getattr(value, "__dict__", {}))
    return {}


def _parts_of_collection(collection: Any) -> dict[Any, Any]:
    """Return the contents and the attributes of a set, a deque or a weak container."""
    parts: dict[Any, Any]
    if isinstance(collection, deque):
        parts = dict(enumerate(collection))
    elif isinstance(collection, _SETS):
        counts: Counter[str] = Counter()
        parts = {_name_of(member, counts): member for member in list(collection)}
    else:
        parts = _parts_of_dict(strong_copy_of(collection), WeakEntry)
    for name, attribute in added_attributes_of(collection).items():
        parts[AttributeName(name)] = attribute
    return parts


def _parts_of_dict(entries: dict[Any, Any], entry_class: type[Entry] = Entry) -> dict[Any, Any]:
    parts: dict[Any, Any] = {}
    counts: Counter[str] = Counter()
    for key, value in list(entries.items()):
        if _is_plain_key(key):
            parts[key] = value
        else:
            parts[_name_of(key, counts)] = entry_class(key, value)
    return parts


def _name_of(key: object, counts: Counter[str]) -> EntryName:
    """Name a key or a member. `counts` says how often each fingerprint has been met so far."""
    text = fingerprint_of(key)
    name = EntryName(text, counts[text], type(key).__qualname__)
    counts[text] += 1
    return name


def _is_plain_key(key: object) -> bool:
    if type(key) is tuple:
        return all(_is_plain_key(member) for member in key)
    return type(key) in (str, int)


def _registrations(dispatcher: Any) -> dict[str, Registration]:
    registrations: dict[str, Registration] = {}
    for cls, implementation in dispatcher.registry.items():
        key = class_name(cls)
        while key in registrations:  # Classes that one function has made share a name.
            key += "'"
        registrations[key] = Registration(cls, implementation)
    return registrations


def _parts_of_function(fn: FunctionType) -> dict[Any, Any]:
    """Return a function's closure variables by number, and its code and attributes by name."""
    parts: dict[Any, Any] = dict(vars(fn))
    for name in attributes_from_dispatcher(fn):
        del parts[name]
    for number, cell in enumerate(fn.__closure__ or ()):
        with suppress(ValueError):  # The variable has no value yet.
            parts[number] = cell.cell_contents
    parts["__code__"] = fn.__code__
    parts["__defaults__"] = fn.__defaults__
    parts["__kwdefaults__"] = fn.__kwdefaults__
    return parts


def set_variable(owner: Any, name: str, value: Any) -> None:
    """Set an attribute, or delete it if `value` is `MISSING`."""
    if value is not MISSING:
        setattr(owner, name, value)
    elif name in vars(owner):
        delattr(owner, name)


def writer_of_part(owner: Any, key: Any, own_part: Any) -> Callable[[Any], None]:
    """Return a function that sets one part. `own_part` is its value now, or `MISSING`."""
    if type(key) is AttributeName:
        return functools.partial(_set_entry, vars(owner), key.name)
    if type(key) is not EntryName or isinstance(owner, frozenset):
        return functools.partial(_set_part, owner, key)
    held = own_part

    def write_member(member: Any) -> None:
        nonlocal held
        if held is not MISSING:
            owner.discard(held)
        if member is not MISSING:
            owner.add(member)
        held = member

    def write_entry(entry: Any) -> None:
        # An entry that exists keeps the worker's own key, which other variables may hold too.
        nonlocal held
        if held is MISSING:
            held = entry
        if entry is MISSING:
            _set_entry(owner, held.key, MISSING)
        else:
            _set_entry(owner, held.key, entry.value)

    return write_member if isinstance(owner, _SETS) else write_entry


def is_ordered_by_insertion(value: object) -> bool:
    """Return whether a value is a dictionary, to which `put_in_order` applies."""
    return isinstance(value, _DICTIONARIES)


def put_in_order(entries: Any, part_keys: list[Any]) -> None:
    """Put a dictionary's entries in the order of `part_keys`, which are keys from `parts_of`."""
    parts = parts_of(entries)
    for part_key in part_keys:
        if part_key in parts and type(part_key) is not AttributeName:
            key = parts[part_key].key if type(part_key) is EntryName else part_key
            _set_entry(entries, key, entries.pop(key))


def _set_part(owner: Any, key: Any, value: Any) -> None:
    """Set the part that `parts_of` gives under `key`, or remove it if `value` is `MISSING`."""
    dispatcher = dispatcher_of(owner)
    if dispatcher is not None:
        if value is not MISSING:  # Nothing can be unregistered, in the parent either.
            dispatcher.register(*value)
    elif isinstance(owner, FunctionType):
        _set_part_of_function(owner, key, value)
    elif isinstance(owner, list | deque):
        _set_element(owner, key, value)
    elif isinstance(owner, Entry):
        raise Unfollowable(
            "A global dictionary has changed under a key that cannot be sent to a worker process. "
            "Use a plain key, or use Threads()."
        )
    elif isinstance(owner, tuple | frozenset):
        kind = "tuple" if isinstance(owner, tuple) else "frozenset"
        raise Unfollowable(
            f"A global {kind} has changed, and holds what cannot be sent to a worker process. "
            "Keep the client in a variable of its own, or use Threads()."
        )
    elif isinstance(owner, _DICTIONARIES):
        _set_entry(owner, key, value)
    else:
        _set_entry(vars(owner), key, value)


def _set_element(elements: list[Any] | deque[Any], index: int, value: Any) -> None:
    if value is MISSING:
        if index < len(elements):
            del elements[index]
    elif index < len(elements):
        elements[index] = value
    elif index == len(elements):
        elements.append(value)
    else:
        kind = "list" if isinstance(elements, list) else "deque"
        raise Unfollowable(
            f"A global {kind} has gained what cannot be sent to a worker process, ahead of other "
            "elements. Keep the client in a variable of its own, or use Threads()."
        )


def _set_part_of_function(fn: FunctionType, key: int | str, value: Any) -> None:
    if key == "__code__" and len(value.co_freevars) != len(fn.__closure__ or ()):
        raise Unfollowable(
            f"{fn.__module__}.{fn.__qualname__} is not the function that a worker process gets by "
            "importing its module. Restart the program, or use Threads()."
        )
    if isinstance(key, str):
        set_variable(fn, key, value)
    elif value is not MISSING and fn.__closure__:
        fn.__closure__[key].cell_contents = value


def _set_entry(entries: Any, key: Any, value: Any) -> None:
    if value is MISSING:
        entries.pop(key, None)
    else:
        entries.update({key: value})
