"""An inbox is a chain of callbacks, each of which takes one message. This is a stored format.

Only the first is opened by the program. The journal opens each later one as soon as it sees the
last answered, so that senders need not wait for a `receive`, nor for replay to reach the inbox.
"""

import os
import re
from collections.abc import Iterable, Mapping

from durable_core._history.ids import Kinds, operation_id
from durable_core._history.records import Record, Update
from durable_core.service import FINISHED, Operation, OperationUpdate

_ENVELOPE = re.compile("durable-message:[0-9a-f]{32}:")


def seal(text: str) -> str:
    """With a nonce, by which a sender whose reply was lost finds its message in the history."""
    return f"durable-message:{os.urandom(16).hex()}:{text}"


def unseal(answer: str) -> str:
    """Whoever answers the callback by its id sends no envelope."""
    envelope = _ENVELOPE.match(answer)
    return answer[envelope.end() :] if envelope else answer


def next_message_id(id: str) -> str:
    return operation_id(id, "next")


def openings_after(answered: Iterable[Operation], history: Mapping[str, Operation]) -> list[Update]:
    updates = []
    for last in answered:
        if (id := next_message_id(last["Id"])) in history or _is_closed(last, history):
            continue
        wire: OperationUpdate = {"Id": id, "Type": "CALLBACK", "Action": "START"}
        wire |= {"SubType": Kinds.MESSAGE.subtype, "Name": last["Name"], "CallbackOptions": {}}
        if parent_id := last.get("ParentId"):
            wire["ParentId"] = parent_id
        updates.append(Update(wire, Record(last).facts))
    return updates


def _is_closed(operation: Operation, history: Mapping[str, Operation]) -> bool:
    while parent := history.get(operation.get("ParentId") or ""):
        if parent["Status"] in FINISHED:
            return True
        operation = parent
    return False
