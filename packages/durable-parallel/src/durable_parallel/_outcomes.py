"""Every stored list of outcomes: of a batch, a chunk, a part and a flow.

These are stored formats. Add to them, and never change what is there.
"""

import json
import re
import zlib
from base64 import b64decode, b64encode
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from durable_core.extend.operations import Failure, Outcome
from durable_core.limits import KIB, PAYLOAD_BYTES
from durable_parallel._values.results import CompletionReason, ItemStatus

_LETTERS = {
    ItemStatus.SUCCEEDED: "S",
    ItemStatus.FAILED: "F",
    ItemStatus.STARTED: "R",
    ItemStatus.CANCELLED: "C",
}
_STATUSES = {letter: status for status, letter in _LETTERS.items()}
_COMPRESSED = "zlib:"
# How many characters of each message to keep, and whether to compress, from the best on.
_WAYS_TO_FIT = [(None, False), (1000, False), (100, False), (1000, True), (100, True), (0, True)]

ENDED = (ItemStatus.SUCCEEDED, ItemStatus.FAILED)

Outcomes = list[Outcome | None]
"""One for each item: None if it has not ended."""

compact_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


def pack_statuses(statuses: Iterable[ItemStatus]) -> str:
    """As runs, such as `S17F1C2`."""
    text = "".join(f"{_LETTERS[status]}{len(list(run))}" for status, run in groupby(statuses))
    if len(text) <= 64 * KIB:
        return text
    # Very many scattered failures would not fit a checkpoint.
    return _compress(text)


def unpack_statuses(text: str) -> list[ItemStatus]:
    statuses: list[ItemStatus] = []
    for letter, count in re.findall(r"(\D)(\d+)", _decompress(text)):
        statuses += [_STATUSES[letter]] * int(count)
    return statuses


class StoredBatch(NamedTuple):
    layout: str
    reason: CompletionReason
    statuses: list[ItemStatus]
    outcomes: Outcomes | None = None
    """A summary, which is stored when they do not fit, has none."""


def pack_batch(batch: StoredBatch) -> str:
    """If the outcomes are too large to store, so is the text, but it may not hold them all."""
    stored: dict[str, Any] = {
        "layout": batch.layout,
        "reason": batch.reason,
        "statuses": pack_statuses(batch.statuses),
    }
    if batch.outcomes is not None:
        stored["outcomes"] = []
        size = 0
        for outcome in filter(None, batch.outcomes):
            stored["outcomes"].append(_to_cell(outcome))
            size += len(outcome.text) + 3
            if size > PAYLOAD_BYTES:
                break
    return compact_json(stored)


def unpack_batch(text: str) -> StoredBatch | None:
    """None if a serde of the user's wrote the text."""
    try:
        stored = json.loads(text)
    except ValueError:
        return None
    if not (isinstance(stored, dict) and {"layout", "reason", "statuses"} <= stored.keys()):
        return None
    statuses = unpack_statuses(stored["statuses"])
    batch = StoredBatch(stored["layout"], CompletionReason(stored["reason"]), statuses)
    if "outcomes" not in stored:
        return batch
    outcomes: Outcomes = [None] * len(statuses)
    ended = (index for index, status in enumerate(statuses) if status in ENDED)
    for index, cell in zip(ended, stored["outcomes"], strict=True):
        outcomes[index] = _from_cell(cell)
    return batch._replace(outcomes=outcomes)


def pack_flow(outcomes: Mapping[str, Outcome | None]) -> str:
    """By node name. A skipped node has None."""
    return compact_json({"nodes": {name: _to_cell(each) for name, each in outcomes.items()}})


def unpack_flow(text: str) -> dict[str, Outcome | None]:
    return {name: _from_cell(cell) for name, cell in json.loads(text)["nodes"].items()}


class StoredPart(NamedTuple):
    """A part's result. Its parent needs only the count until the whole map has ended."""

    failed: int
    outcomes: str
    """A chunk's text, or the reference to one in a blob store."""


def unpack_part(text: str) -> StoredPart | None:
    """None if it is the result of something else."""
    match json.loads(text or "null"):
        case {"failed": int(failed), "outcomes": str(outcomes)}:
            return StoredPart(failed, outcomes)
    return None


def pack_chunk(outcomes: Sequence[Outcome | None], limit: int | None = PAYLOAD_BYTES) -> str:
    """Each item is its result's text, null, or [error, message, path].

    Equal errors are stored once, and are shortened until the chunk fits `limit` bytes.
    """
    failures = {
        offset: Failure.from_wire(each.error)
        for offset, each in enumerate(outcomes)
        if each and each.error is not None
    }
    if not (failures and limit):
        return _chunk_text(outcomes, failures, None)
    for detail, is_compressed in _WAYS_TO_FIT:
        text = _chunk_text(outcomes, failures, detail)
        if is_compressed:
            text = _compress(text)
        if len(text.encode()) <= limit:
            return text
    # An item's path follows from its index, and is all that is left to drop.
    pathless = {offset: each._replace(path="") for offset, each in failures.items()}
    return _compress(_chunk_text(outcomes, pathless, 0))


def _chunk_text(
    outcomes: Sequence[Outcome | None], failures: Mapping[int, Failure], detail: int | None
) -> str:
    table: dict[tuple[Any, ...], int] = {}
    cells: list[Any] = [each and each.text for each in outcomes]
    for offset, failure in failures.items():
        kind = failure.error_type, failure.lineage, failure.raised_as
        trace = failure.stack_trace if detail is None else _frames(failure)[: 20 * detail]
        data = (failure.data,) if failure.data and detail is None else ()
        entry = table.setdefault((*kind, trace, *data), len(table))
        cells[offset] = [entry, failure.message[:detail], failure.path]
    return compact_json({"items": cells, "errors": list(table)})


def _compress(text: str) -> str:
    return _COMPRESSED + b64encode(zlib.compress(text.encode())).decode()


def _decompress(text: str) -> str:
    if not text.startswith(_COMPRESSED):
        return text
    return zlib.decompress(b64decode(text.removeprefix(_COMPRESSED))).decode()


def unpack_chunk(text: str) -> Outcomes:
    stored = json.loads(_decompress(text))
    outcomes: Outcomes = []
    for cell in stored["items"]:
        if isinstance(cell, list):
            entry, message, path = cell
            error_type, lineage, raised_as, trace, *data = stored["errors"][entry]
            failure = Failure(error_type, message, trace, path, tuple(lineage), raised_as, *data)
            cell = failure.to_wire()
        outcomes.append(_from_cell(cell))
    return outcomes


def _frames(failure: Failure) -> str:
    """The trace without its message, which is the part that differs between items."""
    return failure.stack_trace.removesuffix(f": {failure.message}")


def _to_cell(outcome: Outcome | None) -> Any:
    if outcome is None:
        return None
    return outcome.text if outcome.error is None else outcome.error


def _from_cell(cell: Any) -> Outcome | None:
    if cell is None:
        return None
    return Outcome(cell) if isinstance(cell, str) else Outcome(error=cell)
