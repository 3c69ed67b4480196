"""Reads weak containers and references, whose own attributes do not show what they hold."""

from typing import Any
from weakref import WeakKeyDictionary, WeakSet, WeakValueDictionary, ref

HELD_TARGETS = "_durable_targets"
"""The attribute in which a worker's copy of a weak container keeps its targets alive."""

_BOOKKEEPING: dict[type, set[str]] = {
    base: {HELD_TARGETS, *vars(base())}
    for base in (WeakKeyDictionary, WeakSet, WeakValueDictionary)
}


def weak_base_of(value: object) -> Any:
    """Return which of Python's three weak containers a value is an instance of, or None."""
    for base in type(value).__mro__:
        if base is WeakValueDictionary or base is WeakKeyDictionary or base is WeakSet:
            return base
    return None


def is_weak(value: object) -> bool:
    """Return whether a value is a weak container or a weak reference."""
    return issubclass(type(value), ref) or weak_base_of(value) is not None


def strong_copy_of(container: Any) -> Any:
    """Return what a weak container holds now, as an ordinary set or dictionary."""
    base = weak_base_of(container)
    if base is WeakSet:
        return set(base.__iter__(container))
    return dict(base.items(container))


def added_attributes_of(container: object) -> dict[str, Any]:
    """Return the attributes that a subclass or a program has given to a container."""
    bookkeeping = _BOOKKEEPING.get(weak_base_of(container), ())
    attributes = getattr(container, "__dict__", {})
    return {name: value for name, value in attributes.items() if name not in bookkeeping}
