"""The stored form of a list of outcomes: of a batch, a chunk, a part or a flow.

    {"statuses": "S2F1C1", "items": ["1", "2", [0, "a message", "m[2]"]], "errors": [[...]]}

`items` has a cell for each item that has ended: its result's text, or its error's place in
`errors` with its message and path. Where that is too large, `items` is a text that stands for both
lists: a reference to a blob, or `zlib:` and base64. A summary has no `items`. A batch adds its
`layout` and `reason`, and a flow the `names` of its nodes.
"""

import json
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from durable_core._basics.failure import Failure
from durable_core._history.records import Outcome
from durable_core.limits import KIB

_COMPRESSED = "zlib:"
# How many characters of each message to keep, and whether to compress, from the best on.
_WAYS_TO_FIT = [(None, False), (1000, False), (100, False), (1000, True), (100, True), (0, True)]
_as_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode


class Outcomes(NamedTuple):
    """The outcomes of several items, which are stored as one text."""

    statuses: str
    """A letter for each item: Succeeded, Failed, still Running, or Cancelled before it began."""
    items: Sequence[Outcome | None] | None
    """Each item's outcome, or None for one that has not ended. A summary has no list at all."""
    header: dict[str, Any]

    @classmethod
    def of(cls, items: Sequence[Outcome | None], **header: Any) -> "Outcomes":
        """Return these outcomes with their statuses. An item with None counts as cancelled."""
        letters = []
        for outcome in items:
            if outcome is None:
                letters.append("C")
            elif outcome.error is None:
                letters.append("S")
            else:
                letters.append("F")
        return cls("".join(letters), items, header)

    @property
    def runs(self) -> str:
        """The statuses, as in `S17F1C2`."""
        text = "".join(f"{run[0]}{len(run)}" for run in re.findall("S+|F+|R+|C+", self.statuses))
        # Very many scattered failures would not fit a checkpoint.
        return text if len(text) <= 64 * KIB else _compress(text)

    @staticmethod
    def expand(runs: str) -> str:
        """Return a letter for each item, given runs: `S2F1` gives `SSF`."""
        pairs = re.findall(r"(\D)(\d+)", _decompress(runs))
        return "".join(letter * int(count) for letter, count in pairs)

    @staticmethod
    def count_if_all_succeeded(text: str) -> int:
        """Return how many outcomes a part's text holds if its start shows no failure, or else 0."""
        match = re.match(r'\{"statuses": ?"S(\d+)"', text)
        if match is None:
            return 0
        return int(match[1])

    def write(self, limit: int | None = None, put: Callable[[str], str] = str) -> str:
        """Return the text to store, with errors shortened until it fits `limit` bytes.

        `put` may set a large text aside, and return a reference to it.
        """
        head = {**self.header, "statuses": self.runs}
        if self.items is None:
            return _as_json(head)
        ended = list(filter(None, self.items))
        for detail, is_compressed in _WAYS_TO_FIT:
            body = _write_items(ended, detail, has_paths=True)
            text = _join(head, body, _compress(body) if is_compressed else put(body))
            if limit is None or "F" not in self.statuses or len(text.encode()) <= limit:
                return text
        # An item's path follows from its index, and is all that is left to drop.
        return _join(head, "", _compress(_write_items(ended, 0, has_paths=False)))

    @staticmethod
    def write_successes(
        texts: Sequence[str], header: dict[str, Any], put: Callable[[str], str] = str
    ) -> str:
        """Return what `write` would for items that have all succeeded, given only their texts."""
        head = {**header, "statuses": Outcomes("S" * len(texts), None, header).runs}
        body = _write_body(texts, [])
        return _join(head, body, put(body))

    @staticmethod
    def may_hold_failures(text: str) -> bool:
        """Return False if the start of a chunk's text shows that all its items have succeeded."""
        return re.match(r'\{"statuses":"S\d+"', text) is None

    @classmethod
    def read(cls, text: str, get: Callable[[str], str] | None = None) -> "Outcomes | None":
        """Return the outcomes in a stored text, or None if the text is something else.

        `get` returns the text that a reference stands for. Without it, items in a blob are left
        there, and the result is only a summary.
        """
        try:
            stored = json.loads(_decompress(get(text) if get else text))
            if "statuses" not in stored or "outcomes" in stored:
                return cls._read_older(stored, get)
            statuses = cls.expand(stored.pop("statuses"))
            body = {"items": stored.pop("items", None), "errors": stored.pop("errors", None)}
            aside = body["items"]
            if isinstance(aside, str) and (get or aside.startswith(_COMPRESSED)):
                body = json.loads(_decompress(get(aside) if get else aside))
            if not isinstance(body["items"], list):
                return cls(statuses, None, stored)
            return cls(statuses, _spread(statuses, _read_items(body)), stored)
        except (ValueError, TypeError, LookupError, AttributeError):
            return None

    @classmethod
    def _read_older(cls, stored: Any, get: Callable[[str], str] | None) -> "Outcomes | None":
        """Read parsed JSON that is not in today's form."""
        from durable_core._basics import format1

        text = format1.upgrade_outcomes(stored)
        if text is None:
            return None
        return cls.read(text, get)


def _join(head: dict[str, Any], body: str, stored: str) -> str:
    """Return one JSON object with the header and the items, or with what is `stored` for those."""
    if stored != body:
        return _as_json(head | {"items": stored})
    return f"{_as_json(head)[:-1]},{body[1:]}"  # This avoids encoding the body a second time.


def _write_items(ended: Sequence[Outcome], detail: int | None, has_paths: bool) -> str:
    """Return the JSON of the items and their errors. Equal errors are stored once.

    `detail` is how many characters of each message to keep, or None for all.
    """
    table: dict[tuple[Any, ...], int] = {}
    cells: list[Any] = []
    for outcome in ended:
        if outcome.error is None:
            cells.append(outcome.text)
            continue
        failure = Failure.from_wire(outcome.error)
        trace = failure.stack_trace
        data = failure.data
        if detail is not None:
            # The message is what differs between items. Without it, they can share a trace.
            trace = trace.removesuffix(f": {failure.message}")[: 20 * detail]
            data = ""
        entry = (failure.error_type, failure.lineage, failure.raised_as, trace, data)
        entry_index = table.setdefault(entry, len(table))
        path = failure.path if has_paths else ""
        cells.append([entry_index, failure.message[:detail], path])
    return _write_body(cells, list(table))


def _write_body(cells: Sequence[Any], errors: Sequence[Any]) -> str:
    return _as_json({"items": cells, "errors": errors})


def _read_items(body: Any) -> list[Outcome | None]:
    def read_error(entry: int, message: str, path: str) -> Outcome:
        error_type, lineage, raised_as, trace, *data = body["errors"][entry]
        failure = Failure(error_type, message, trace, path, tuple(lineage), raised_as, *data)
        return Outcome(error=failure.to_wire())

    return [read_error(*cell) if type(cell) is list else _read_cell(cell) for cell in body["items"]]


def _read_cell(cell: Any) -> Outcome | None:
    """Read a result's text. An upgraded list may also hold null, or an error written in full."""
    if cell is None:
        return None
    return Outcome(cell) if isinstance(cell, str) else Outcome(error=cell)


def _spread(statuses: str, ended: list[Outcome | None]) -> list[Outcome | None]:
    """Return an entry for every item, with None for those that have not ended."""
    if len(ended) == len(statuses):
        return ended
    ended.reverse()
    return [ended.pop() if letter in "SF" else None for letter in statuses]


def _compress(text: str) -> str:
    import base64
    import zlib

    return _COMPRESSED + base64.b64encode(zlib.compress(text.encode())).decode()


def _decompress(text: str) -> str:
    if not text.startswith(_COMPRESSED):
        return text
    import base64
    import zlib

    return zlib.decompress(base64.b64decode(text.removeprefix(_COMPRESSED))).decode()
