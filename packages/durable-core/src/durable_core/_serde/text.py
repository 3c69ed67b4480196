"""What the serdes share about JSON text."""

import json
from typing import Any

from durable_core._basics.errors import SerializationError
from durable_core.limits import VALUE_DEPTH

compact_json = json.JSONEncoder(
    separators=(",", ":"), ensure_ascii=False, allow_nan=False, check_circular=False
).encode


def too_deep() -> SerializationError:
    return SerializationError(f"a value may nest {VALUE_DEPTH} deep, and may not contain itself.")


def no_store() -> SerializationError:
    return SerializationError(
        "it is kept in a blob store, but the handler has none. Restore @durable(blobs=...)."
    )


def is_unicode(text: str) -> bool:
    """False if it holds a lone surrogate, as an undecodable file name does."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def size_in_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


class Pieces(tuple[Any, ...]):
    """Buffers that are stored end to end, and so need not be copied into one first.

    They are read back as bytes, or as `Pieces` whose memory is the reader's to keep and to change.
    """

    @property
    def size(self) -> int:
        return sum(map(len, self))
