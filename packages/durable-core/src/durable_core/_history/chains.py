"""How one execution hands over to the next, by `continue_as_new`. This is a stored format.

The executions of one run form a *chain*. The first has the name that the run was given, and its
successors are named `<first name>--1`, `<first name>--2` and so on. One that has handed over
succeeds with this result:

    {"__durable_continued_as": "subscription--2"}

Its successor's input is an envelope:

    {"__durable_successor": {the fields of `Succession`}, "input": payload, "messages": {...}}

If that would be too large, "input" and "messages" go to a blob, to which "blob" then refers.

A user's input may have the envelope's shape. We cannot sign the envelope as a `recurse` signs its
messages (see signing.py), since the successor may run newer code, which has another key. So an
input counts as an envelope only if the execution has the very name that the envelope gives it.
Clients refuse to start a run with one.
"""

import json
import re
from typing import Any, NamedTuple, Self

from durable_core._history.ids import operation_id

SUCCESSOR_KEY = "__durable_successor"
CONTINUED_KEY = "__durable_continued_as"

CLOSING_ID = operation_id("continue", "closing")
"""The id of the step with which an execution stops taking messages and cancellations.

Its result is a JSON object that always has the successor's "function". If the payload is too large,
"blob" refers to the rest.
"""
SUCCESSOR_ID = operation_id("continue", "successor")
"""The id of the step that starts the successor. Its result is that one's name, as JSON."""

_SUCCESSOR_NAME = r"(?s)(?P<first>.+)--(?P<number>[1-9][0-9]{0,8})"
_LONGEST_MARKER = 4096


class Succession(NamedTuple):
    """What a successor is told about its chain. Unlike its payload, this never goes to a blob."""

    first_name: str
    number: int
    """Its place in the chain, in which the first execution has the number 0."""
    predecessor_arn: str
    function: str
    """The function, with its alias, by which it was started."""
    state: Any
    """The latest value of `ctx.set_state`."""
    message_ids: list[str]
    """The `id_envelope` of each recent message that had an id, oldest first."""
    is_cancelled: bool
    """Whether the run has been asked to cancel, and no handler has been told yet."""

    @property
    def name(self) -> str:
        """The name of the execution that is told this."""
        return name_in_chain(self.first_name, self.number)

    @classmethod
    def read(cls, input_text: str, execution_name: str) -> Self | None:
        """Return what an execution's input says of its chain, or None if it is no successor."""
        if SUCCESSOR_KEY not in input_text:
            return None
        try:
            fields = json.loads(input_text)[SUCCESSOR_KEY]
            # A later release may add fields, and an alias may be moved back to this one.
            succession = cls(*[fields[name] for name in cls._fields])
        except (ValueError, RecursionError, TypeError, KeyError):
            return None
        if succession.name != execution_name or type(succession.number) is not int:
            return None
        return succession


def name_in_chain(first_name: str, number: int) -> str:
    """Return the name of a chain's execution. The first has the number 0."""
    if number == 0:
        return first_name
    return f"{first_name}--{number}"


def split_successor_name(name: str) -> tuple[str, int] | None:
    """Return the first name and the number in a name like a successor's, or else None.

    A user may give any run such a name, so only `Succession.read` proves that it is a successor.
    """
    match = re.fullmatch(_SUCCESSOR_NAME, name)
    if match is None:
        return None
    return match["first"], int(match["number"])


def successor_function(closing_text: str) -> str:
    """Return the function that is to run the successor, given the result of `CLOSING_ID`."""
    return str(json.loads(closing_text)["function"])


def continued_as(result_text: str | None) -> str | None:
    """Return the successor that an execution's result names, or None for an ordinary result."""
    if not result_text or len(result_text) > _LONGEST_MARKER or CONTINUED_KEY not in result_text:
        return None
    try:
        result = json.loads(result_text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(result, dict) or result.keys() != {CONTINUED_KEY}:
        return None
    return str(result[CONTINUED_KEY])
