"""Keeps a server to the code that it started with.

Python loads a file as it is at that moment. So after an edit, a new worker, a new process of a map
or an import inside a step would bring new code into a run that has been running old code. The
first worker therefore notes what the user's files hold, and each of the three is refused once a
file holds something else.
"""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path
from typing import NamedTuple

from durable_core.extend.hosts import Outage, worker_process_checks
from durable_core.extend.operations import Abort, is_users_own


class Sources(NamedTuple):
    """The user's code, as it was when the server started."""

    digests: dict[str, bytes]
    """By path, what each of the user's modules held when the server started."""
    loaded: frozenset[str]
    """The paths of the modules that loading the handlers imports."""

    def find_edit(self, paths: Iterable[str]) -> str | None:
        """Return a sentence that names an edited file among these, or None if there is none."""
        for path in paths:
            if path in self.digests and _digest_of(path) != self.digests[path]:
                return f"{path} has been edited since the server started. Restart the server."
        return None


def read_folders(folders: Iterable[Path]) -> Sources:
    """Note the modules that can be imported from these folders, before any is loaded."""
    paths = [str(file) for folder in folders for file in _modules_in(folder)]
    return Sources({path: _digest_of(path) for path in paths}, frozenset())


def add_loaded_modules(sources: Sources) -> Sources:
    """Return the sources with the user's modules that are loaded now, wherever they lie."""
    loaded = set()
    for name, module in list(sys.modules.items()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and is_users_own(name):
            loaded.add(path)
    digests = {path: _digest_of(path) for path in loaded} | sources.digests
    return Sources(digests, frozenset(loaded))


class EditGuard:
    """Ends an invocation that is about to load an edited file, in this process or in a new one."""

    def __init__(self, sources: Sources) -> None:
        self._sources = sources
        self.refusal: str | None = None
        """Why it has last ended an invocation."""

    def install(self) -> None:
        """Check every later import, and every start of a map's worker process."""
        sys.meta_path.insert(0, self)
        worker_process_checks.append(lambda: self._check(self._sources.digests))

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        """Check the file that an import would load, and leave the loading to the other finders."""
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            self._check([spec.origin])

    def _check(self, paths: Iterable[str]) -> None:
        edit = self._sources.find_edit(paths)
        if edit is not None:
            self.refusal = edit
            raise Abort(Outage(edit))


def _modules_in(folder: Path, outer_folders: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the modules in a folder and in its packages."""
    with suppress(OSError):
        if folder.resolve() in outer_folders:  # A link leads back.
            return
        yield from folder.glob("*.py")
        for marker in folder.glob("*/__init__.py"):
            yield from _modules_in(marker.parent, (*outer_folders, folder.resolve()))


def _digest_of(path: str) -> bytes:
    try:
        return hashlib.sha256(Path(path).read_bytes()).digest()
    except OSError:
        return b""
