"""Users' text, made safe for a terminal, and durations made readable."""

import json
from datetime import datetime
from typing import Any

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def printable(text: str, keep: str = "") -> str:
    """Spell out control characters, which could otherwise steer the terminal."""
    if text.isprintable():
        return text
    return "".join(
        each
        if each.isprintable() or each in keep
        else json.dumps(each).strip('"').replace("\x7f", r"\u007f")
        for each in text
    )


def brief(text: str, length: int = 100) -> str:
    return printable(text if len(text) <= length else text[: length - 3] + "...")


def as_json(value: Any) -> str:
    text = json.dumps(value, indent=2, ensure_ascii=False, default=datetime.isoformat)
    return printable(text, keep="\n")  # its escapes are JSON's own


def duration_text(seconds: float) -> str:
    if seconds < 1:
        return f"{max(0, round(1000 * seconds))} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    parts: list[tuple[int, str]] = []
    rest = round(seconds)
    for unit, size in _UNITS:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append((count, unit))
    return " ".join(f"{count}{unit}" for count, unit in parts[:2] if count)


def batch_end(status: str, total: int, successes: int, failures: int) -> str:
    """A batch's own record succeeds whatever becomes of its items, which would mislead."""
    if status != "succeeded":
        return status
    if successes + failures < total:
        return "ended early"
    return "ended with failures" if failures else status


def size_text(size: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
