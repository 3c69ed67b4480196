"""Messages on a worker's socket: a length, then a pickled tuple of the SDK's own data."""

import pickle
import struct
from collections.abc import Iterator
from typing import Any

Message = tuple[Any, ...]

READ_SIZE = 64 * 1024  # larger buffers are mapped afresh for each read, which is slow
_LENGTH = struct.Struct("!Q")


def frame(*message: Any) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(data)) + data


class FrameReader:
    """Finds whole messages in a stream. Half of one, from a worker that died, is never seen."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[Message]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(buffer)[0]
            if len(buffer) < end:
                return
            message = pickle.loads(buffer[_LENGTH.size : end])
            del buffer[:end]
            yield message
