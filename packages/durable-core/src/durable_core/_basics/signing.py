"""Signs what a function sends to itself: the parts of a map, and the messages of a `recurse`.

Anyone who may invoke a function chooses its input, so only a signature shows that the SDK wrote
one. The caller and the callee are one version of one function, so they share a key.
"""

import json
import os
from typing import Any

KEY_VARIABLE = "DURABLE_PART_KEY"

# `durable build` writes this file at the top of the package.
_KEY_FILE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "part.key")


def sign(fields: dict[str, Any]) -> str | None:
    """Return the signature of these fields, or None if the function has no key.

    It follows their values and not their text, since Lambda may write the JSON anew.
    """
    key = _read_key()
    if not key:
        return None

    import hmac

    text = json.dumps(fields, sort_keys=True)
    return hmac.digest(key, text.encode(), "sha256").hex()


def is_signed(fields: dict[str, Any], signature: object) -> bool:
    """Return whether `signature`, which may be any JSON value, is that of these fields."""
    import hmac

    expected = sign(fields)
    signature_text = json.dumps(signature)
    return expected is not None and hmac.compare_digest(json.dumps(expected), signature_text)


def has_key() -> bool:
    """Return whether this function can sign."""
    return bool(_read_key())


def _read_key() -> bytes:
    key = os.environ.get(KEY_VARIABLE)
    if key:
        return os.fsencode(key)
    try:
        with open(_KEY_FILE, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""
