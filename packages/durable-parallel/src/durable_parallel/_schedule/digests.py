"""Notices that the items of an unfinished batch have moved, which would mix up their results.

Only the local runner has a place for this: it keeps a short digest of each item.
"""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from datetime import date
from enum import Enum
from hashlib import blake2b
from itertools import islice
from os import PathLike
from typing import Any

_WIDTH = 16
_UNKNOWN = "-" * _WIDTH
_MOST_PARTS = 64  # of an item. Seeing less can only miss a move, since moved items are equal.
_MOST_TEXT = 512


def digest_items(items: Iterable[Any]) -> str:
    return "".join(map(_digest, items))


def find_move(recorded: str, items: Sequence[Any], begun: Iterable[int]) -> int | None:
    """The index of an item that has begun, and is now another's place. New items are no move."""
    current = digest_items(items)
    if current == recorded:
        return None
    then, now = (
        [text[start : start + _WIDTH] for start in range(0, len(text), _WIDTH)]
        for text in (recorded, current)
    )
    known_then, known_now = set(then) - {_UNKNOWN}, set(now) - {_UNKNOWN}
    for index in begun:
        has_changed = index < len(then) and then[index] != now[index]
        if has_changed and (now[index] in known_then or then[index] in known_now):
            return index
    return None


def _digest(item: Any) -> str:
    try:
        text = repr(list(islice(_parts(item), _MOST_PARTS)))
    except (TypeError, ValueError):  # not plain, or too long a number
        return _UNKNOWN
    return blake2b(text.encode(), digest_size=_WIDTH // 2).hexdigest()


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, str | bytes):
        yield len(value), value[:_MOST_TEXT], value[-_MOST_TEXT:]
    elif value is None or isinstance(value, int | float | range | date | Enum | PathLike):
        yield value
    elif isinstance(value, list | tuple | dict):
        yield len(value)
        for each in value.items() if isinstance(value, dict) else value:
            yield from _parts(each)
    elif dataclasses.is_dataclass(type(value)):
        yield from _parts([getattr(value, each.name, None) for each in dataclasses.fields(value)])
    else:
        raise TypeError
