"""Signs the events of parts. Parent and part are one version of one function, so share a key."""

import json
import os
from typing import Any

from durable_core import UsageError

VARIABLE = "DURABLE_PART_KEY"
_FILE = os.path.join(os.path.dirname(__file__), "part.key")  # durable build writes it


def sign(fields: dict[str, Any]) -> str | None:
    """None if there is no key. It follows values, since Lambda may write the JSON anew."""
    import hmac

    key = _key()
    text = json.dumps(fields, sort_keys=True)
    return hmac.digest(key, text.encode(), "sha256").hex() if key else None


def is_signed(fields: dict[str, Any], signature: object) -> bool:
    import hmac

    expected = sign(fields)
    given = json.dumps(signature)
    return expected is not None and hmac.compare_digest(json.dumps(expected), given)


def require_key(path: str) -> None:
    if not _key():
        raise UsageError(
            f"{path} cannot run on Lambdas without a key to sign its parts. Build the zip with "
            f"durable build, or set {VARIABLE} on the function to a long random secret."
        )


def _key() -> bytes:
    if key := os.environ.get(VARIABLE):
        return os.fsencode(key)
    try:
        with open(_FILE, "rb") as file:
            return file.read()
    except FileNotFoundError:
        return b""
