"""The default serde: plain JSON for JSON values, and `{"$t": tag, "v": data}` for the rest."""

import json
import math
from typing import Any

from durable_core._serde import Serde
from durable_core._serde.text import compact_json, is_unicode, too_deep
from durable_core.limits import VALUE_DEPTH

TAG = "$t"
_LONGEST_INT_BITS = 2000  # longer ones can pass Python's limit on decimal digits


def encode(value: Any, depth: int) -> Any:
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
        return [encode(each, depth + 1) for each in value]
    elif kind is dict and _has_plain_keys(value):
        return {key: encode(each, depth + 1) for key, each in value.items()}
    from durable_core._serde import tags  # slow to import, and JSON values never need it

    tag, data = tags.encode(value, lambda inner: encode(inner, depth + 1))
    return {TAG: tag, "v": data}


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    for key in value:
        if type(key) is not str or not (key.isascii() or is_unicode(key)):
            return False
    return TAG not in value


def _decode_object(found: dict[str, Any]) -> Any:
    if TAG not in found:
        return found
    from durable_core._serde import tags

    return tags.decode(found[TAG], found["v"])


_decode_plain = json.JSONDecoder().decode
_decode_tagged = json.JSONDecoder(object_hook=_decode_object).decode


class _Default:
    def dumps(self, value: Any) -> str:
        return repr(encoded) if type(encoded := encode(value, 0)) is int else compact_json(encoded)

    def loads(self, text: str) -> Any:
        return _decode_tagged(text) if '"$t"' in text else _decode_plain(text)


DEFAULT: Serde[Any] = _Default()
