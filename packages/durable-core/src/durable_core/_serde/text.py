"""What the serdes share about JSON text."""

import json
from typing import Any

from durable_core._basics.errors import SerializationError
from durable_core.limits import VALUE_DEPTH

compact_json = json.JSONEncoder(
    separators=(",", ":"), ensure_ascii=False, allow_nan=False, check_circular=False
).encode


def too_deep() -> SerializationError:
    """Return the error for a value that is nested too deeply."""
    return SerializationError(f"a value may nest {VALUE_DEPTH} deep, and may not contain itself.")


def no_store() -> SerializationError:
    """Return the error for a reference to a blob, in a handler that has no blob store."""
    return SerializationError(
        "it is kept in a blob store, but the handler has none. Restore @durable(blobs=...)."
    )


def is_unicode(text: str) -> bool:
    """Return whether a text is free of lone surrogates, which an undecodable file name has."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def size_in_bytes(text: str) -> int:
    """Return the length of a text in UTF-8."""
    return len(text) if text.isascii() else len(text.encode())


class Pieces(tuple[Any, ...]):
    """Buffers that are stored end to end, and so need not be copied into one first.

    They are read back as bytes, or as `Pieces` whose memory is the reader's to keep and to change.
    """

    @property
    def size(self) -> int:
        """The total number of bytes."""
        return sum(map(len, self))
