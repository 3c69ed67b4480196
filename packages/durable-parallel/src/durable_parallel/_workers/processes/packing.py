"""Pickles a batch's function once, and each item as it starts, and says why if that fails."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, BinaryIO

from durable_core import SerializationError, UsageError
from durable_core.extend.operations import DEFAULT_STORAGE, Identity, Kinds, StepPlan
from durable_parallel._tasks import Body
from durable_parallel._workers.processes.buffers import Packed, SharedBuffers
from durable_parallel._workers.processes.pickling import Pickling

PackedWithFiles = tuple[Packed, list[BinaryIO]]


class Packer:
    def __init__(self, batch: Identity, body: Body, storage: object, has_chunks: bool) -> None:
        self.pickling = Pickling()
        self._batch, path = batch, batch.path
        self._has_chunks = has_chunks
        self._checked: dict[str, PackedWithFiles] = {}
        self._buffers = SharedBuffers()
        try:
            self.body = self._pack(body)
        except Exception as error:
            raise self._refusal(f"The function of {path}", body, error) from error
        try:
            self.storage = None if storage is DEFAULT_STORAGE else self.pickling.dumps(storage)
        except Exception as error:
            raise SerializationError(
                f"{path} cannot send the handler's blobs and serde to a worker process: {error}. "
                "Give S3Blobs no client, so that each process makes its own, or use Threads()."
            ) from error

    def check_first(self, branch: Identity, item: Any) -> None:
        self._checked[branch.id] = self.pack(branch, item)

    def pack(self, branch: Identity, item: Any) -> PackedWithFiles:
        try:
            return self._checked.pop(branch.id, None) or self._pack(item)
        except Exception as error:
            path = branch.path
            if self._has_chunks and branch.items and not isinstance(error, MemoryError):
                offset = next((n for n, each in enumerate(item) if self._refuses(each)), 0)
                path = self._batch.item(Kinds.STEP, 0, None, branch.items[0] + offset).path
            raise self._refusal(path, item, error) from error

    def _pack(self, value: Any) -> PackedWithFiles:
        large: list[memoryview] = []
        pickled = self.pickling.dumps(value, large)
        return self._buffers.pack(pickled, large) if large else (Packed(pickled), [])

    def _refuses(self, value: Any) -> bool:
        return self.pickling.try_dumps(value) is None

    def _refusal(self, what: str, value: Any, error: Exception) -> Exception:
        if isinstance(error, MemoryError) or isinstance(error.__cause__, MemoryError):
            return SerializationError(
                f"{what} cannot be sent to a worker process, because memory ran out while it was "
                "pickled. Pass the name of a file that the function reads, or use Threads()."
            )
        kind = UsageError if isinstance(error, UsageError) else SerializationError
        return kind(
            f"{what} cannot be sent to a worker process, {blame(value, self._refuses)}: {error}. "
            "Use a top-level function of an importable module, which makes or finds such objects "
            "itself, or use Threads()."
        )


def blame(value: Any, refuses: Callable[[Any], bool]) -> str:
    """Follow what `value` holds, down to the last variable that cannot be pickled."""
    blamed = ""
    visited: set[int] = set()
    while len(visited) < 50:
        visited.add(id(value))
        parts = (part for part in _parts(value) if id(part[1]) not in visited)
        if (found := next((part for part in parts if refuses(part[1])), None)) is None:
            break
        name, value = found
        if name:
            blamed = f"because it uses the variable `{name}` ({type(value).__name__})"
    return blamed or f"because of a {type(value).__name__}"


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
        case StepPlan():
            yield from (("", each) for each in (value.fn, value.retry, value.serde))
        case MethodType():
            yield "", value.__self__
        case dict():
            yield from (("", each) for each in value.values())
        case list() | tuple():
            yield from (("", each) for each in value)


def _global_names(code: CodeType) -> set[str]:
    inner = (_global_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)
