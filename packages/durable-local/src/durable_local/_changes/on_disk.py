"""The states of what code and data have on disk: libraries, compiled modules and open files."""

import os
import stat
import sys
from collections.abc import Hashable, Iterable
from contextlib import suppress
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from typing import Any

from durable_core.extend.fingerprints import Fact
from durable_local._changes.names import digest_of, short_path
from durable_local._changes.reading import MAX_HASHED_BYTES, hash_file

Buffers = dict[Hashable, Any]
"""The arrays and files that have been hashed already in one call."""


@cache
def version_of(library: str) -> str:
    """Return a text that changes when another version of a top-level package is installed."""
    with suppress(ImportError, ValueError, OSError):
        spec = find_spec(library)
        if spec and spec.origin and spec.has_location:
            site = os.path.dirname(spec.origin)
            if spec.submodule_search_locations:
                site = os.path.dirname(site)
            prefix = f"{library.lower()}-"
            records = [name for name in _installed_in(site) if name.startswith(prefix)]
            # An installation leaves a new file, whatever the distribution calls itself.
            status = os.stat(spec.origin)
            return digest_of(library, records, status.st_size, status.st_mtime_ns)
    return library


@cache
def _installed_in(site: str) -> list[str]:
    return sorted(name.lower() for name in os.listdir(site) if name.endswith(".dist-info"))


def state_of_extension(module_name: str) -> str | None:
    """Return a digest of a compiled module, or None if the module is not compiled."""
    scope = getattr(sys.modules.get(module_name), "__dict__", {})
    path = scope.get("__file__")
    if isinstance(path, str) and path.endswith(tuple(EXTENSION_SUFFIXES)):
        return _first_state_of(path)
    return None


@cache
def _first_state_of(path: str) -> str:
    """Return the state that a compiled module had when this was first asked.

    A process cannot reload a compiled module, so a later build is not the one that it runs.
    """
    return state_of_file(path, {})


def state_of_file(path: str, buffers: Buffers, may_open: bool = True) -> str:
    """Return a digest of a file's content, or of its size and time if it is not to be read."""
    try:
        status = os.stat(path)
        # SQLite and DuckDB make an empty log when a database is first read.
        if not stat.S_ISREG(status.st_mode) or status.st_size == 0:
            return "empty"
        identity = (status.st_ino, status.st_size, status.st_mtime_ns)
        if status.st_size > MAX_HASHED_BYTES or not may_open:
            return digest_of(identity)
        if (path, identity) not in buffers:
            digest, _ = hash_file(path)
            buffers[path, identity] = digest
        return str(buffers[path, identity])
    except OSError:
        return "empty"


def states_of_open_files(facts: Iterable[tuple[Fact, str]], buffers: Buffers) -> dict[str, str]:
    """Return the state of each file that the facts name, by its path as it is shown."""
    paths = {path for fact, path in facts if fact is Fact.FILE}
    states = {}
    for path in sorted(paths):
        # Closing any descriptor of a file drops the locks that a database holds on it. A database
        # is known by the log that is listed with it.
        is_database = f"{path}-wal" in paths or f"{path}.wal" in paths
        states[_shown_path(path)] = state_of_file(path, buffers, may_open=not is_database)
    return states


def _shown_path(path: str) -> str:
    """Return a path relative to the working directory, if it lies inside it."""
    with suppress(OSError):
        return short_path(os.path.abspath(path), os.getcwd())
    return path
