"""A function's code and data as named parts, so that a change can be told by its name."""

import importlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property, partial
from hashlib import sha256
from importlib.util import find_spec
from types import FunctionType, ModuleType
from typing import Any

from durable_core.extend.fingerprints import Fingerprinter, Place
from durable_core.extend.hosts import is_own_file, is_standard_or_ours

Parts = dict[str, str]
"""By name, a text that stands for each."""

Buffers = dict[object, Any]
"""Arrays that have been hashed already."""

_MOST_NAMES = 8
_ADDRESS = re.compile(r"(tcp|tls|ucx|wss?)://\S+:\d+")
_PLACEMENTS = {("distributed", "Client")} | {
    ("durable_parallel", name) for name in ("Threads", "Processes", "Dask")
}
# With these, code chooses other code by a name that it computes.
_UNFOLLOWABLE = {"eval", "exec", "__import__", "import_module"}
_UNFOLLOWABLE_ATTRIBUTES = {
    "import_module",
    "run_path",
    "run_module",
    "exec_module",
    "__subclasses__",
}


def digest_of(*texts: object) -> str:
    return sha256(ascii(texts).encode()).hexdigest()[:32]


class _Walker(Fingerprinter):
    """It also notes what may name a file, and what keeps results between calls."""

    is_wary = True

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        self.caches: list[Any] = []
        self.values: dict[str, Any] = {}
        """By the name of their part."""

    def reach(self, place: Place, value: Any) -> None:
        self.values[str(place)] = value
        super().reach(place, value)

    def note_cache(self, cached: Any) -> None:
        self.caches.append(cached)

    def note_import(self, name: str) -> None:
        """The outcome must not depend on whether the function has run, and so imported it, yet."""
        package = name.partition(".")[0]
        if is_standard_or_ours(package):
            return
        if package not in sys.modules:
            spec = find_spec(package)
            places = [*(spec.submodule_search_locations or [spec.origin or ""])] if spec else []
            if not (places and is_own_file(str(places[0]))):
                self.libraries.add(package)
                return
        elif not self.is_own(package):
            self.libraries.add(package)
            return
        with suppress(Exception):  # it is no module, or the function will meet the same error
            importlib.import_module(name)
        super().note_import(name)


class _DataWalker(_Walker):
    """To it, a function or a class is only its name and what it holds."""

    sees_code = False


class Description:
    def __init__(self, fn: Any, buffers: Buffers) -> None:
        self._fn, self._buffers = fn, buffers
        walker = _Walker(buffers)
        self.name = name_of(fn)
        self.parts = _parts_of(fn, walker)
        for library in walker.libraries:
            if not is_standard_or_ours(library):
                self.parts[f"the version of {library}"] = _version_of(library)
        self.parts["the version of Python"] = str(sys.version_info[:2])
        if {"environ", "getenv"} & (walker.attributes | walker.names):
            named = walker.texts & os.environ.keys()
            self.parts |= {f"${name}": digest_of(os.environ[name]) for name in named}
            walker.texts |= {os.environ[name] for name in named}
            walker.values |= {f"${name}": os.environ[name] for name in named}
        if "sys" in walker.libraries and "argv" in walker.attributes:
            self.parts["sys.argv"] = digest_of(sys.argv[1:])
        names_dask = "Dask" in walker.names | walker.attributes
        self.placements = {k for k, v in walker.values.items() if _is_placement(v, names_dask)}
        """The parts that say only where maps run."""
        self.texts, self.caches = walker.texts, walker.caches
        dynamic = (walker.names & _UNFOLLOWABLE) | (walker.attributes & _UNFOLLOWABLE_ATTRIBUTES)
        if "sys" in walker.libraries and "modules" in walker.attributes:
            dynamic.add("sys.modules")
        self.doubts = walker.doubts | {
            f"what it reaches by {e} cannot be followed" for e in dynamic
        }
        self.digest = digest_of(sorted(self.parts.items()))

    @cached_property
    def data(self) -> Parts:
        """Those parts that stay the same when only code is edited."""
        surroundings = {k: v for k, v in self.parts.items() if k.startswith(("$", "sys.argv"))}
        walker = _DataWalker(self._buffers)
        parts = _parts_of(self._fn, walker)
        return {k: v for k, v in parts.items() if k not in walker.code_places} | surroundings

    def names_changed(self, earlier: Parts) -> list[str]:
        return [name for name in self.parts | earlier if self.parts.get(name) != earlier.get(name)]

    def shorten(self, names: Iterable[str]) -> str:
        """For a message. What lies in the function's own module needs no prefix."""
        module = self.name.partition(":")[0]
        short = list(dict.fromkeys(each.removeprefix(f"{module}.") for each in names))
        more = [f"{len(short) - _MOST_NAMES} more"] * (len(short) > _MOST_NAMES)
        return ", ".join([*short[:_MOST_NAMES], *more])


def _is_placement(value: Any, names_dask: bool) -> bool:
    kind = type(value)
    if kind is str:
        return names_dask and bool(_ADDRESS.fullmatch(value))
    return (str(kind.__module__).partition(".")[0], kind.__name__) in _PLACEMENTS


def name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    named = fn if hasattr(fn, "__qualname__") else type(fn)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"


def short_name(name: str) -> str:
    """A function's name without its module and the functions around it."""
    return name.partition(":")[2].rpartition("<locals>.")[2] or name


def _parts_of(fn: Any, walker: _Walker) -> Parts:
    own = short_name(name_of(fn))
    walker.values |= (held := dict(_held_by(fn, own)))
    parts = {name: walker.text_of(value) for name, value in held.items()}
    while isinstance(fn, partial):
        fn = fn.func
    code = walker.text_without_closure(fn) if type(fn) is FunctionType else walker.text_of(fn)
    parts[own if walker.sees_code else ""] = code
    walker.settle()
    parts |= {str(place): text for place, text in walker.places.items()}
    return {name: digest_of(text) for name, text in parts.items()}


def _held_by(fn: Any, own: str) -> Iterator[tuple[str, Any]]:
    if isinstance(fn, partial):
        yield f"what is bound to {own}", (len(fn.args), list(fn.keywords), vars(fn))
        yield from ((f"argument {n} of {own}", each) for n, each in enumerate(fn.args, 1))
        yield from ((f"the argument {name}", each) for name, each in fn.keywords.items())
        inner = _held_by(fn.func, own)
        yield from (
            ((f"{name}'" if isinstance(fn.func, partial) else name), v) for name, v in inner
        )
    elif type(fn) is FunctionType:
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is not assigned yet
                yield f"the variable {name}", cell.cell_contents


class ItemWalker(_Walker):
    """Each item's text holds all the code that it reaches, so that none depends on another item."""

    def __init__(self, buffers: Buffers) -> None:
        super().__init__(buffers)
        self._described: dict[int, tuple[Any, Description]] = {}

    def describe_item(self, item: Any) -> tuple[str, set[str], set[str]]:
        """Its text, what may name a file in it, and its doubts."""
        self.texts, self.doubts, self.libraries = set(), set(), set()
        self.forget()  # a generator may hand out one list again and again, changed
        text = self.text_of(item)
        versions = sorted(_version_of(e) for e in self.libraries if not is_standard_or_ours(e))
        return f"{text}{versions}", self.texts, self.doubts

    def stand_in(self, value: Any) -> str | None:
        if not isinstance(value, FunctionType | type | ModuleType):
            return None
        module = value.__name__ if isinstance(value, ModuleType) else value.__module__
        if not self.is_own(module) and not isinstance(value, FunctionType):
            return None
        if id(value) not in self._described:
            self._described[id(value)] = value, Description(value, self.buffers)
        description = self._described[id(value)][1]
        self.texts |= description.texts
        self.doubts |= description.doubts
        self.caches += description.caches
        return description.digest


@cache
def _version_of(library: str) -> str:
    """Installing another version leaves another file, whatever the library calls itself."""
    with suppress(ImportError, ValueError, OSError):
        if (spec := find_spec(library)) and spec.origin and spec.has_location:
            status, folder = os.stat(spec.origin), os.path.dirname(spec.origin)
            site = os.path.dirname(folder) if spec.submodule_search_locations else folder
            notes = [each for each in _installed_in(site) if each.startswith(f"{library.lower()}-")]
            return digest_of(library, notes, status.st_size, status.st_mtime_ns)
    return library


@cache
def _installed_in(site: str) -> list[str]:
    return sorted(each.lower() for each in os.listdir(site) if each.endswith(".dist-info"))
