"""Every private or undocumented name of another library that this package uses outside `_asyncio`.

Each name is read directly, so that an upgrade which removes it raises an error instead of changing
behaviour in silence. tests/test_wire_internals.py tries each function against the real library.

A worker imports this module as it starts, so it imports nothing that a worker lacks. The parent
imports it before it starts its first worker, so a slow import such as `logging` is made late.
"""

import _socket
import abc
import functools
import gc
import os
import struct
import sys
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

# The standard library.

CSV_SETTINGS_MODULE = "_csv"
"""Holds the field limit. Libraries such as pandas may import it without `csv`."""

LOCALE_SETTINGS_MODULE = "_locale"
"""Holds `setlocale`, and is much quicker to import than `locale`."""

SOCKET_SETTINGS_MODULE = "_socket"
"""Holds the default timeout, and is much quicker to import than `socket`."""

BareSocket = _socket.socket
"""The base class of `socket.socket`, which is all that a worker needs to talk to its parent."""


def receive_with_descriptors(
    connection: BareSocket, most_bytes: int, most_descriptors: int
) -> tuple[bytes, list[int]]:
    """Return the next bytes and file descriptors, as `socket.recv_fds` would."""
    room = _socket.CMSG_LEN(most_descriptors * struct.calcsize("i"))
    data, attachments, _, _ = connection.recvmsg(most_bytes, room)
    descriptors = []
    for _, kind, numbers in attachments:
        if kind == _socket.SCM_RIGHTS:
            descriptors += memoryview(numbers).cast("i").tolist()
    return data, descriptors


def interpreter_x_options() -> Mapping[str, str | bool]:
    """Return the `-X` options of this interpreter. One that was given no value maps to True."""
    return sys._xoptions


def warning_filters() -> Sequence[tuple[Any, ...]]:
    """Return the filters in force, which from Python 3.14 may lie in a context variable."""
    if sys.version_info >= (3, 14):
        return warnings._get_filters()
    return warnings.filters


def source_without_file(file_name: str) -> list[str] | None:
    """Return the lines that `linecache` was given for code with no file, such as a cell."""
    import linecache

    match linecache.cache.get(file_name):
        case (_, None, list(lines), _):
            return lines
    return None


def remember_source(file_name: str, lines: list[str]) -> None:
    """Have tracebacks quote `lines` for a file that this machine does not have."""
    import linecache

    # An entry with no time of modification is never checked against the disk.
    linecache.cache[file_name] = (0, None, lines, file_name)


def registered_classes(abstract: abc.ABCMeta) -> list[type]:
    """Return the classes that have been given to an abstract class's `register`."""
    references, *_ = abc._get_dump(abstract)  # type: ignore[attr-defined]
    classes = [reference() for reference in references]
    return [cls for cls in classes if cls is not None]


def binding_of_dispatch_method(value: Any) -> tuple[Any, Any, Any] | None:
    """Return the descriptor, instance and class of a bound `singledispatchmethod`, or None.

    Before Python 3.14, a bound one is a plain function.
    """
    if sys.version_info >= (3, 14) and type(value) is functools._singledispatchmethod_get:
        return value._unbound, value._obj, value._cls
    return None


def named_loggers() -> list[object]:
    """Return every logger but the root, along with the placeholders for their missing parents."""
    import logging

    return list(logging.root.manager.loggerDict.values())


def level_disabled_everywhere() -> int:
    """Return the level that was last given to `logging.disable`."""
    import logging

    return logging.root.manager.disable


# ctypes.

CTYPES_MODULE = "_ctypes"
"""Defines the metaclasses of all ctypes types."""


def is_from_ctypes(value: object) -> bool:
    """Return whether a value is a ctypes library, or one of its objects, types or metaclasses."""
    cls = type(value)
    if CTYPES_MODULE in (cls.__module__, type(cls).__module__):
        return True
    if cls is type:
        return value.__module__ == CTYPES_MODULE
    library_class = getattr(sys.modules.get("ctypes"), "CDLL", None)
    return library_class is not None and issubclass(cls, library_class)


def c_function_class() -> Any:
    """Return the base class of all C functions."""
    import ctypes

    return ctypes._CFuncPtr  # type: ignore[attr-defined]


def prototype_of(function_class: Any) -> tuple[Any, tuple[Any, ...] | None, bool]:
    """Return the `restype`, `argtypes` and `use_errno` of a class of C functions."""
    import ctypes

    use_errno = function_class._flags_ & ctypes._FUNCFLAG_USE_ERRNO  # type: ignore[attr-defined]
    # The functions of a library have no argument types until someone sets them.
    argtypes = vars(function_class).get("_argtypes_")
    return function_class._restype_, argtypes, bool(use_errno)


def how_library_was_opened(library: Any) -> tuple[str | None, bool]:
    """Return the name and the `use_errno` with which a `CDLL` was made."""
    name = library._name
    if name is not None:
        name = os.fsdecode(name)
    _, _, use_errno = prototype_of(library._FuncPtr)
    return name, use_errno


def library_attributes(library: Any) -> dict[str, Any]:
    """Return the attributes of a `CDLL`, without those that opening it has set."""
    attributes = dict(vars(library))
    for name in ("_name", "_handle", "_FuncPtr"):
        del attributes[name]
    return attributes


def library_of(function: Any) -> Any:
    """Return the `CDLL` in which a C function was looked up, or None."""
    import ctypes

    for kept in (function._objects or {}).values():
        if isinstance(kept, ctypes.CDLL):
            return kept
    return None


def is_plain_lookup(function: Any, library: Any) -> bool:
    """Return whether a C function came from `library[name]`, and not from a prototype."""
    return type(function) is library._FuncPtr and hasattr(function, "__name__")


def callback_of(function: Any) -> Any:
    """Return the Python function that a C callback calls, or None if it is no callback."""
    for kept in (function._objects or {}).values():
        if type(kept).__name__ == "CThunkObject":
            # Besides the function, a thunk holds only the types of its arguments and its result.
            for held in gc.get_referents(kept):
                if callable(held) and held not in (type(kept), type(function)._restype_):
                    return held
    return None


def array_shape(array_class: Any) -> tuple[Any, int]:
    """Return the type of an array's elements, and their number."""
    return array_class._type_, array_class._length_


def pointer_target(cls: Any) -> Any:
    """Return the type that a pointer type points to, or None for any other type."""
    import ctypes

    if cls.__bases__ == (ctypes._Pointer,):
        return cls._type_
    return None


def is_c_field(value: object) -> bool:
    """Return whether a class attribute is the descriptor of a structure's field."""
    return type(value).__name__ == "CField"


# Random generators.

SHARED_GENERATORS = {"random": "_inst", "numpy.random.mtrand": "_rand"}
"""By module, the variable with the generator behind `random.random` or `numpy.random.rand`."""


def shared_generator(module_name: str) -> object | None:
    """Return the generator behind a module's functions, or None if the module is not loaded."""
    module = sys.modules.get(module_name)
    if module is None:
        return None
    generator: object = getattr(module, SHARED_GENERATORS[module_name])
    return generator


# cloudpickle.


def track_class(cls: type, tracking_id: str) -> None:
    """Have cloudpickle send `cls` back under the id by which the parent knows its original."""
    from cloudpickle import cloudpickle

    cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS[cls] = tracking_id


# Dask.


def forget_events(scheduler: Any, topic: str) -> None:
    """Drop the events that Dask's scheduler keeps of a topic."""
    scheduler._broker.truncate(topic)


def forbid_rerun(scheduler: Any, key: str) -> None:
    """Have Dask's scheduler fail a task at its worker's first death, and not run it again."""
    task = scheduler.tasks[key]
    task.suspicious = max(task.suspicious, scheduler.allowed_failures)
