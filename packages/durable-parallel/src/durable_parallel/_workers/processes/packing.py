"""Pickles a batch's function once, and each item as it starts, and says why if that fails."""

from typing import Any, BinaryIO

from durable_core import SerializationError, UsageError
from durable_core.extend.operations import DEFAULT_STORAGE
from durable_parallel._tasks.task import Body
from durable_parallel._workers.processes.blame import blame
from durable_parallel._workers.processes.buffers import Packed, SharedBuffers
from durable_parallel._workers.processes.pickling import Pickling

PackedWithFiles = tuple[Packed, list[BinaryIO]]


class Packer:
    def __init__(self, path: str, body: Body, storage: object, has_chunks: bool) -> None:
        self.pickling = Pickling()
        self._path = path
        self._has_chunks = has_chunks
        self._checked: dict[int, PackedWithFiles] = {}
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

    def check_first(self, index: int, path: str, item: Any) -> None:
        self._checked[index] = self.pack(index, path, item)

    def pack(self, index: int, path: str, item: Any) -> PackedWithFiles:
        try:
            return self._checked.pop(index, None) or self._pack(item)
        except Exception as error:
            if self._has_chunks and not isinstance(error, MemoryError):
                offset = next((n for n, each in enumerate(item) if self._refuses(each)), 0)
                path = f"{self._path}[{index + offset}]"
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
