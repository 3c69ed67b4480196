"""Any text is a valid name, but the service takes only 1-256 printable ASCII characters."""

import re
from hashlib import blake2b

from durable_core.limits import NAME_LENGTH

# A backslash is escaped only where it would be read as an escape, so plain ASCII stays as it is.
_FORBIDDEN = re.compile(r"[^ -~]|\\(?=u\{)")
_ESCAPE = re.compile(r"\\u\{(10[0-9a-f]{4}|[0-9a-f]{1,5})\}")


def wire_name(name: str | None) -> str | None:
    if not name:
        return None
    if not (name.isascii() and name.isprintable()) or "\\" in name:
        name = _FORBIDDEN.sub(lambda found: f"\\u{{{ord(found[0]):x}}}", name)
    if len(name) <= NAME_LENGTH:
        return name
    # The digest keeps two long names apart, so that a rename is still noticed.
    suffix = "..." + blake2b(name.encode(), digest_size=6).hexdigest()
    return name[: NAME_LENGTH - len(suffix)] + suffix


def typed_name(name: str | None) -> str | None:
    """Undo the escapes of `wire_name`. What it cut off cannot be restored."""
    return name and _ESCAPE.sub(lambda found: chr(int(found[1], 16)), name)
