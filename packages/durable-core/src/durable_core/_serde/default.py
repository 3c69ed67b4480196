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
"""Given a key, it returns bytes or, if it is told to, `Pieces`."""

_MOST_OPEN_FILES = 4
BUFFER_MARK = '{"$t":"blob"'


class Buffers:
    """Those that one value has set aside. A `folder` begins to write each while it is hashed."""

    def __init__(self, threshold: int, folder: DirectoryBlobs | None = None) -> None:
        self.by_key: dict[str, Pieces] = {}
        self.files: dict[str, UnnamedBlob] = {}
        self._most_inline = threshold * 3 // 4  # base64 would add a third
        self._folder = folder

    def set_aside(self, pieces: Pieces) -> str | None:
        """Returns its key, or None if it is small enough to stay in the text."""
        if pieces.size <= self._most_inline:
            return None
        is_early = len(self.files) < _MOST_OPEN_FILES
        file, hasher = self._folder.begin(pieces) if self._folder and is_early else None, sha256()
        for piece in pieces:
            hasher.update(piece)
        self.by_key[key := hasher.hexdigest()] = pieces
        if file:
            self.files[key] = file
        return key

    def fetch(self, is_used: bool, key: str, in_pieces: bool) -> Any:
        pieces = self.by_key[key]
        if not in_pieces:
            return b"".join(pieces)
        return Pieces([bytearray().join(pieces)]) if is_used else pieces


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


TAG = "$t"
_LONGEST_SCALAR = 4096  # a longer text may have to go to a blob store
_LONGEST_INT_BITS = 2000  # longer ones can pass Python's limit on decimal digits


def encode(value: Any, depth: int, buffers: Buffers | None) -> Any:
    # Exact types: a subclass would come back as its base.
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
        return [encode(each, depth + 1, buffers) for each in value]
    elif kind is dict and _has_plain_keys(value):
        return {key: encode(each, depth + 1, buffers) for key, each in value.items()}
    elif kind is bytes:
        if buffers and (key := buffers.set_aside(Pieces([value]))):
            return {TAG: "blob", "v": key}
        return _encode_bytes(value)
    elif kind is Pieces:
        if buffers and (key := buffers.set_aside(value)):
            return {TAG: "blob", "v": key, "pieces": True}
        return _encode_bytes(b"".join(value))
    from durable_core._serde import tags  # slow to import, and JSON values and bytes never need it

    tag, data = tags.encode(value, lambda inner: encode(inner, depth + 1, buffers))
    return {TAG: tag, "v": data}


def _encode_bytes(value: bytes) -> dict[str, str]:
    return {TAG: "bytes", "v": b2a_base64(value, newline=False).decode()}


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    for key in value:
        if type(key) is not str or not (key.isascii() or is_unicode(key)):
            return False
    return TAG not in value


def _decode_object(found: dict[str, Any], fetch: Fetch | None = None) -> Any:
    if TAG not in found:
        return found
    if found[TAG] == "blob":
        if fetch is None:
            raise no_store()
        return fetch(found["v"], "pieces" in found)
    if found[TAG] == "bytes":
        return a2b_base64(found["v"])
    from durable_core._serde import tags

    return tags.decode(found[TAG], found["v"])


_decode_plain = json.JSONDecoder().decode
_decode_tagged = json.JSONDecoder(object_hook=_decode_object).decode


def scalar_text(value: Any) -> str | None:
    """For the commonest results, which need neither an encoder nor a trial decoding."""
    kind = type(value)
    if kind is int:
        return repr(value) if value.bit_length() <= _LONGEST_INT_BITS else None
    if kind is str:
        return compact_json(value) if len(value) <= _LONGEST_SCALAR and value.isascii() else None
    if kind is float:
        return repr(value) if math.isfinite(value) else None
    if kind is bool:
        return "true" if value else "false"
    return "null" if value is None else None


class _Default(BufferSerde):
    def __reduce__(self) -> str:
        return "DEFAULT"  # in a worker too, shortcuts know it by identity

    def dump_with(self, value: Any, buffers: Buffers | None) -> str:
        return scalar_text(value) or compact_json(encode(value, 0, buffers))

    def load_with(self, text: str, fetch: Fetch | None) -> Any:
        if text.isdecimal() and text.isascii() and text[0] != "0":  # several times as fast
            return int(text)
        if '"$t"' not in text:
            return _decode_plain(text)
        if fetch and BUFFER_MARK in text:
            return json.loads(text, object_hook=partial(_decode_object, fetch=fetch))
        return _decode_tagged(text)


DEFAULT: Final = _Default()
