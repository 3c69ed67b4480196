"""The default serde: plain JSON for JSON values, and `{"$t": tag, "v": data}` for the rest.

Large buffers may travel beside a value's text, as bytes. The text then holds their hashes.
"""

import json
import math
from binascii import a2b_base64, b2a_base64
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any, Final

from durable_core._serde.directory import DirectoryBlobs, UnnamedBlob
from durable_core._serde.text import Pieces, compact_json, is_unicode, no_store, too_deep
from durable_core.limits import VALUE_DEPTH

Fetch = Callable[[str, bool], Any]
"""A function `(key, in_pieces)` that returns a buffer, as `Pieces` or else as bytes."""

_MAX_OPEN_FILES = 4
BUFFER_MARK = '{"$t":"blob"'


class Buffers:
    """The large buffers that one value has set aside, to be stored as blobs.

    With a `folder`, the first few are written at once, so that the disk works while we hash them.
    """

    def __init__(self, threshold: int, folder: DirectoryBlobs | None = None) -> None:
        self.by_key: dict[str, Pieces] = {}
        self.files: dict[str, UnnamedBlob] = {}
        self._max_inline_bytes = threshold * 3 // 4  # Base64 would add a third.
        self._folder = folder

    def set_aside(self, pieces: Pieces) -> str | None:
        """Keep a buffer and return its key, or None if it is small enough to stay in the text."""
        if pieces.size <= self._max_inline_bytes:
            return None
        file = None
        if self._folder and len(self.files) < _MAX_OPEN_FILES:
            file = self._folder.begin(pieces)
        hasher = sha256()
        for piece in pieces:
            hasher.update(piece)
        key = hasher.hexdigest()
        self.by_key[key] = pieces
        if file:
            self.files[key] = file
        return key

    def fetch(self, is_used: bool, key: str, in_pieces: bool) -> bytes | Pieces:
        """Return a buffer that was set aside. It is copied if the decoded value `is_used`."""
        pieces = self.by_key[key]
        if not in_pieces:
            return b"".join(pieces)
        if is_used:
            return Pieces([bytearray().join(pieces)])
        return pieces


class BufferSerde:
    """A serde of ours that can set buffers aside."""

    def dumps(self, value: Any) -> str:
        """Return the text to store.

        Args:
            value: The value to write.
        """
        return self.dump_with(value, None)

    def loads(self, text: str) -> Any:
        """Return the value that a text stands for.

        Args:
            text: What `dumps` returned.
        """
        return self.load_with(text, None)

    def dump_with(self, value: Any, buffers: Buffers | None) -> str:
        """Return a value's text, and set its large buffers aside in `buffers` if that is given."""
        raise NotImplementedError

    def load_with(self, text: str, fetch: Fetch | None) -> Any:
        """Return a text's value, and get any buffers that were set aside from `fetch`."""
        raise NotImplementedError


def has_buffers(serde: object) -> bool:
    """Return whether a serde can set buffers aside. One that overrides `dumps` cannot."""
    return getattr(type(serde), "dumps", None) is BufferSerde.dumps


TAG = "$t"
_LONGEST_SCALAR = 4096  # A longer text may have to go to a blob store.
_LONGEST_INT_BITS = 2000  # A longer int can pass Python's limit on decimal digits.


def encode(value: Any, depth: int, buffers: Buffers | None) -> Any:
    """Return a value as JSON data, with a tag on each part that JSON would change or refuse."""
    # Types are compared exactly, since a subclass would come back as its base.
    kind = type(value)
    if kind is str:
        if value.isascii() or is_unicode(value):
            return value
    elif kind is int:
        if value.bit_length() <= _LONGEST_INT_BITS:
            return value
    elif value is None or kind is bool or (kind is float and math.isfinite(value)):
        return value
    elif depth >= VALUE_DEPTH:
        raise too_deep()
    elif kind is list:
        return [encode(member, depth + 1, buffers) for member in value]
    elif kind is dict and _has_plain_keys(value):
        return {key: encode(member, depth + 1, buffers) for key, member in value.items()}
    elif kind is bytes:
        key = buffers.set_aside(Pieces([value])) if buffers else None
        if key:
            return {TAG: "blob", "v": key}
        return _encode_bytes(value)
    elif kind is Pieces:
        key = buffers.set_aside(value) if buffers else None
        if key:
            return {TAG: "blob", "v": key, "pieces": True}
        return _encode_bytes(b"".join(value))
    # This is slow to import, and JSON values and bytes never need it.
    from durable_core._serde import tags

    tag, data = tags.encode(value, lambda inner: encode(inner, depth + 1, buffers))
    return {TAG: tag, "v": data}


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {TAG: "bytes", "v": b2a_base64(value, newline=False).decode()}


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    for key in value:
        if type(key) is not str or not (key.isascii() or is_unicode(key)):
            return False
    return TAG not in value


def _decode_object(data: dict[str, Any], fetch: Fetch | None = None) -> Any:
    if TAG not in data:
        return data
    if data[TAG] == "blob":
        if fetch is None:
            raise no_store()
        return fetch(data["v"], "pieces" in data)
    if data[TAG] == "bytes":
        return a2b_base64(data["v"])
    from durable_core._serde import tags

    return tags.decode(data[TAG], data["v"])


_decode_plain = json.JSONDecoder().decode
_decode_tagged = json.JSONDecoder(object_hook=_decode_object).decode


def scalar_text(value: Any) -> str | None:
    """Return the text of a simple scalar, or None for any other value.

    These are the commonest results, and they need neither an encoder nor a trial decoding.
    """
    kind = type(value)
    if kind is int:
        if value.bit_length() <= _LONGEST_INT_BITS:
            return repr(value)
    elif kind is str:
        if len(value) <= _LONGEST_SCALAR and value.isascii():
            return compact_json(value)
    elif kind is float:
        if math.isfinite(value):
            return repr(value)
    elif kind is bool:
        return "true" if value else "false"
    elif value is None:
        return "null"
    return None


class _Default(BufferSerde):
    """The class of the default serde, which has one instance."""

    def __reduce__(self) -> str:
        return "DEFAULT"  # Shortcuts recognize it by identity, in a worker too.

    def dump_with(self, value: Any, buffers: Buffers | None) -> str:
        return scalar_text(value) or compact_json(encode(value, 0, buffers))

    def load_with(self, text: str, fetch: Fetch | None) -> Any:
        if text.isdecimal() and text.isascii() and text[0] != "0":
            return int(text)  # This is several times as fast as the JSON decoder.
        if '"$t"' not in text:
            return _decode_plain(text)
        if fetch and BUFFER_MARK in text:
            return json.loads(text, object_hook=partial(_decode_object, fetch=fetch))
        return _decode_tagged(text)


DEFAULT: Final = _Default()
