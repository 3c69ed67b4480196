"""The default serde: plain JSON for JSON values, and `{"$t": tag, "v": data}` for the rest.

Large buffers may travel beside a value's text, as bytes. The text then holds their hashes.
"""

import json
import math
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from typing import Any, Final

from durable_core._serde.text import compact_json, is_unicode, no_store, too_deep
from durable_core.limits import VALUE_DEPTH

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


TAG = "$t"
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
    elif kind is bytes and buffers and (key := buffers.set_aside(value)):
        return {TAG: "blob", "v": key}
    from durable_core._serde import tags  # slow to import, and JSON values never need it

    tag, data = tags.encode(value, lambda inner: encode(inner, depth + 1, buffers))
    return {TAG: tag, "v": data}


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
        return fetch(found["v"])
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
        return compact_json(value) if value.isascii() else None
    return "null" if value is None else None


class _Default(BufferSerde):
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
