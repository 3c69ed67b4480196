"""Large buffers travel beside a value's text, as bytes, and the text holds their hashes."""

from collections.abc import Callable
from hashlib import sha256
from typing import Any

Fetch = Callable[[str], bytes]

BUFFER_MARK = '{"$t":"blob"'


class Buffers:
    """Those that one value has set aside."""

    def __init__(self, threshold: int) -> None:
        self.by_key: dict[str, bytes] = {}
        self._most_inline = threshold * 3 // 4  # base64 would add a third

    def set_aside(self, data: bytes) -> str | None:
        """Returns its key, or None if it is small enough to stay in the text."""
        if len(data) <= self._most_inline:
            return None
        self.by_key[key := sha256(data).hexdigest()] = data
        return key


class BufferSerde:
    """A serde of ours that can set buffers aside."""

    def dumps(self, value: Any) -> str:
        return self.dump_with(value, None)

    def loads(self, text: str) -> Any:
        return self.load_with(text, None)

    def dump_with(self, value: Any, buffers: Buffers | None) -> str:
        raise NotImplementedError

    def load_with(self, text: str, fetch: Fetch | None) -> Any:
        raise NotImplementedError


def has_buffers(serde: object) -> bool:
    """Not if a subclass has changed what it writes."""
    return getattr(type(serde), "dumps", None) is BufferSerde.dumps
