"""The statuses of a batch's items, as the ranges that its summary stores: `S17F1C2`."""

import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable
from itertools import groupby

from durable_core.limits import KIB
from durable_parallel._results import ItemStatus

_LETTERS = {
    ItemStatus.SUCCEEDED: "S",
    ItemStatus.FAILED: "F",
    ItemStatus.STARTED: "R",
    ItemStatus.CANCELLED: "C",
}
_STATUSES = {letter: status for status, letter in _LETTERS.items()}
_COMPRESSED = "zlib:"


def pack_statuses(statuses: Iterable[ItemStatus]) -> str:
    text = "".join(f"{_LETTERS[status]}{len(list(run))}" for status, run in groupby(statuses))
    if len(text) <= 64 * KIB:
        return text
    # Very many scattered failures would not fit a checkpoint.
    return _COMPRESSED + b64encode(zlib.compress(text.encode())).decode()


def unpack_statuses(text: str) -> list[ItemStatus]:
    if text.startswith(_COMPRESSED):
        text = zlib.decompress(b64decode(text.removeprefix(_COMPRESSED))).decode()
    statuses: list[ItemStatus] = []
    for letter, count in re.findall(r"(\D)(\d+)", text):
        statuses += [_STATUSES[letter]] * int(count)
    return statuses
