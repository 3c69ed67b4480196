"""Sends weak containers and references, together with their targets.

Whatever keeps a target alive in the parent may never reach the worker. So each copy holds its own
targets, for as long as the copy itself lasts. A reference's callback is not sent, since it would
never be called.
"""

from typing import Any
from weakref import WeakMethod, WeakSet, ref

from durable_core.extend.fingerprints import (
    HELD_TARGETS,
    added_attributes_of,
    strong_copy_of,
    weak_base_of,
)

_PICKLING_METHODS = ("__reduce__", "__reduce_ex__", "__getstate__")


class _HeldReference(ref[Any]):
    target: object


class _HeldMethod(WeakMethod[Any]):
    target: object


def reduce_weak(value: Any) -> Any:
    """Return how to pickle a weak container or reference, or None to leave that to its class."""
    cls = type(value)
    if cls in (ref, _HeldReference):
        return _load_reference, (_HeldReference, value())
    if cls in (WeakMethod, _HeldMethod):
        return _load_reference, (_HeldMethod, value())
    base = weak_base_of(value)
    if base is None:
        return None
    if any(getattr(cls, name) is not getattr(base, name) for name in _PICKLING_METHODS):
        return None
    # The contents are the state and not an argument, since a target may refer to the container.
    state = strong_copy_of(value), added_attributes_of(value)
    return _new_container, (cls, base), state, None, None, _fill


def _load_reference(cls: Any, target: object) -> Any:
    if target is None:
        return ref(WeakSet())  # The parent's target is gone, and this one goes at once.
    reference = cls(target)
    reference.target = target
    return reference


def _new_container(cls: type, base: Any) -> Any:
    container: Any = object.__new__(cls)
    base.__init__(container)
    return container


def _fill(container: Any, state: tuple[Any, dict[str, Any]]) -> None:
    contents, attributes = state
    vars(container).update(attributes)
    vars(container)[HELD_TARGETS] = contents
    weak_base_of(container).update(container, contents)
