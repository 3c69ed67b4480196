"""Names for functions and files, and digests for texts."""

import os
from functools import partial
from hashlib import sha256
from typing import Any


def digest_of(*texts: object) -> str:
    """Return 32 hex digits that stand for the `repr` of the arguments."""
    return sha256(ascii(texts).encode()).hexdigest()[:32]


def short_path(path: str, folder: str) -> str:
    """Return an absolute path as a message shows it: relative to `folder`, if it lies inside."""
    return path.removeprefix(os.path.join(folder, ""))


def without_partials(fn: Any) -> Any:
    """Return the callable inside any number of `functools.partial` objects."""
    while isinstance(fn, partial):
        fn = fn.func
    return fn


def name_of(fn: Any) -> str:
    """Return a callable's module and qualified name, as in `app:Model.fit`."""
    named = without_partials(fn)
    if not hasattr(named, "__qualname__"):
        named = type(named)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"


def short_name(name: str) -> str:
    """Return a function's name without its module and the functions around it."""
    _, _, qualified_name = name.partition(":")
    _, _, innermost_name = qualified_name.rpartition("<locals>.")
    return innermost_name or name
