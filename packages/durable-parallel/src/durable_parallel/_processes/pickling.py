"""Pickles a scope's function and items, and names the culprit if that cannot be done."""

import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import cloudpickle

from durable_core import SerializationError, UsageError
from durable_core.extend import Slot, classes
from durable_parallel._branches import Branch
from durable_parallel._steps import Items
from durable_parallel._tasks import Body

Sources = dict[str, tuple[str, int]]
"""The file, and its time of change, of each module that a worker must import."""


class Parcel(NamedTuple):
    body: bytes
    items: dict[int, bytes]
    sources: Sources


def pack(slot: Slot, body: Body, branches: Sequence[Branch]) -> Parcel:
    packer = Packer()
    what, value = f"The function of {slot.place.path}", body
    try:
        packed_body, items = packer.dumps(body), {}
        for branch in branches:
            what, value = branch.slot.place.path, branch.item
            items[branch.index] = packer.dumps(value)
    except Exception as error:
        if isinstance(value, Items):
            index = value.first + next(i for i, v in enumerate(value.values) if packer.refuses(v))
            what = f"{slot.place.path}[{index}]"
        kind = UsageError if isinstance(error, UsageError) else SerializationError
        message = (
            f"{what} cannot be sent to a worker process{packer.blame(value)}: {error}. "
            "Use a top-level function of an importable module, which makes or finds such objects "
            "itself, or use Threads()."
        )
        raise slot.strand.abort(kind(message)) from error
    return Parcel(packed_body, items, packer.sources)


class Packer:
    def __init__(self) -> None:
        self.sources: Sources = {}
        self._seen: set[str] = set()

    def dumps(self, value: Any) -> bytes:
        file = io.BytesIO()
        _Pickler(file, self).dump(value)
        return file.getvalue()

    def try_dumps(self, value: Any) -> bytes | None:
        try:
            return self.dumps(value)
        except Exception:
            return None

    def refuses(self, value: Any) -> bool:
        return self.try_dumps(value) is None

    def blame(self, value: Any) -> str:
        """Follow what `value` holds, down to the last variable that cannot be pickled."""
        blamed = ""
        visited: set[int] = set()
        while len(visited) < 50:
            visited.add(id(value))
            parts = (part for part in _parts(value) if id(part[1]) not in visited)
            if (found := next((part for part in parts if self.refuses(part[1])), None)) is None:
                break
            name, value = found
            if name:
                blamed = f", because it uses the variable `{name}` ({type(value).__name__})"
        return blamed or f", because of a {type(value).__name__}"

    def note(self, name: str) -> None:
        """Have a module's contents pickled by value, if a worker could not import it."""
        module = sys.modules.get(name)
        if name in self._seen or module is None:
            return
        self._seen.add(name)
        file = getattr(module, "__file__", None)
        is_python = file.endswith(".py") if file else "." not in name
        if name == "__main__" or name.partition(".")[0] in sys.stdlib_module_names or not is_python:
            return
        if not _is_importable(name):
            cloudpickle.register_pickle_by_value(module)
        elif file:
            with suppress(OSError):  # a module in a zip file
                self.sources[name] = file, os.stat(file).st_mtime_ns


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO, packer: Packer) -> None:
        super().__init__(file)
        self._packer = packer

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type):
            classes.remember(obj)  # a result may hold it, and its module need not be registered
        if isinstance(obj, type | FunctionType):
            self._packer.note(obj.__module__)
        elif isinstance(obj, ModuleType):
            self._packer.note(obj.__name__)
        reduced = super().reducer_override(obj)
        match obj, reduced:
            # cloudpickle drops a nested class's qualified name, by which histories know it.
            case type(), (_, _, (dict(attributes), _), *_):
                attributes["__qualname__"] = obj.__qualname__
        return reduced


def _is_importable(name: str) -> bool:
    """Whether importing `name` afresh would find the module that is loaded under that name."""
    parent = name.rpartition(".")[0]
    if parent and not (hasattr(sys.modules.get(parent), "__path__") and _is_importable(parent)):
        return False
    path = sys.modules[parent].__path__ if parent else None
    for finder in sys.meta_path:
        if spec := finder.find_spec(name, path):
            file = getattr(sys.modules[name], "__file__", None)
            if file and spec.origin:
                return os.path.realpath(spec.origin) == os.path.realpath(str(file))
            return not file and not spec.has_location
    return False


def _parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What pickling `value` would take along, with the names of those that are variables."""
    match value:
        case FunctionType():
            code = value.__code__
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                with suppress(ValueError):  # a variable that is not assigned yet
                    yield name, cell.cell_contents
            names = _global_names(code)
            yield from (
                (name, value.__globals__[name]) for name in names & value.__globals__.keys()
            )
            parameters = code.co_varnames[: code.co_argcount]
            yield from zip(parameters[::-1], (value.__defaults__ or ())[::-1], strict=False)
        case partial():
            yield from (("", each) for each in (value.func, *value.args))
            yield from value.keywords.items()
        case MethodType():
            yield "", value.__self__
        case dict():
            yield from (("", each) for each in value.values())
        case list() | tuple():
            yield from (("", each) for each in value)


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
