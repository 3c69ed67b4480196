"""Makes users' text safe for a terminal, and makes durations and sizes readable."""

import json
from datetime import datetime
from typing import Any

_SECONDS_PER_UNIT = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def printable(text: str, keep: str = "") -> str:
    """Escape the control characters, except those in `keep`, since they could steer a terminal."""
    if text.isprintable():
        return text
    characters = []
    for character in text:
        if character.isprintable() or character in keep:
            characters.append(character)
        else:
            characters.append(_escape(character))
    return "".join(characters)


def _escape(character: str) -> str:
    """Return the escape sequence that JSON has for a character."""
    if character == "\x7f":  # `json` may leave this one as it is.
        return r"\u007f"
    return json.dumps(character).strip('"')


def brief(text: str, length: int = 100) -> str:
    """Return a text that is cut to at most `length` characters, and then made printable."""
    if len(text) > length:
        text = text[: length - 3] + "..."
    return printable(text)


def as_json(value: Any) -> str:
    """Return a value as indented JSON that is safe to print."""
    text = json.dumps(value, indent=2, ensure_ascii=False, default=datetime.isoformat)
    # `printable` uses JSON's own escapes, so the result is still valid JSON.
    return printable(text, keep="\n")


def plural(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 part` or `3 parts`."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}s"


def duration_text(seconds: float) -> str:
    """Return a duration such as `250 ms`, `4.2 s` or `3d 2h`, with at most two units."""
    if seconds < 1:
        return f"{max(0, round(1000 * seconds))} ms"
    if seconds < 60:
        return f"{seconds:.1f} s"
    parts: list[tuple[int, str]] = []
    rest = round(seconds)
    for unit, size in _SECONDS_PER_UNIT:
        count, rest = divmod(rest, size)
        if count or parts:
            parts.append((count, unit))
    return " ".join(f"{count}{unit}" for count, unit in parts[:2] if count)


def batch_end(status: str, total: int, successes: int, failures: int) -> str:
    """Return the words for how a batch has ended, given the status of its own record.

    That record succeeds whatever becomes of the items, so its status alone would mislead.
    """
    if status != "succeeded":
        return status
    if successes + failures < total:
        return "ended early"
    if failures:
        return "ended with failures"
    return status


def size_text(size: float) -> str:
    """Return a number of bytes as a text such as `512 B`, `12 MiB` or `1.5 GiB`."""
    for unit in ("B", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"
