"""Tells what has become of a run's messages, and which inboxes it waits on."""

import json
from typing import NamedTuple

from durable_core.extend.hosts import Kinds, Record, typed_name, unseal
from durable_core.extend.inboxes import is_inbox_closed
from durable_local._service.execution import Execution


class Message(NamedTuple):
    """A message, with the inbox's name and the text as its sender gave them."""

    inbox: str
    text: str


def received_by(execution: Execution, receive: Record) -> str | None:
    """Return the text of the message that a `receive` has taken, or None if it has taken none."""
    # The result of a receive is the id of the callback that holds the message.
    callback_id = json.loads(receive.result or "null")
    callback = execution.operations.get(callback_id)
    if not callback:
        return None
    return unseal(Record(callback).result)


def awaited_inboxes(execution: Execution) -> list[str]:
    """Return the names of the open inboxes, if a `receive` or a `wait_any` is waiting."""
    open_operations = [
        operation
        for id, operation in list(execution.operations.items())
        if operation["Status"] == "STARTED" and not execution.is_abandoned(id)
    ]
    if not any(operation.get("SubType") in Kinds.RACES for operation in open_operations):
        return []

    names = []
    for operation in open_operations:
        is_inbox = operation.get("SubType") == Kinds.MESSAGE.subtype
        if is_inbox and not is_inbox_closed(operation, execution.operations):
            names.append(typed_name(operation["Name"]) or "")
    return list(dict.fromkeys(names))


def never_received(root: Execution) -> list[Message]:
    """Return the messages that wait in a run, with the names and texts that their senders gave."""
    # This is imported late, since a job imports this module only to draw its progress.
    from durable_local._service.unreceived import find_unreceived

    return [Message(typed_name(name) or "", unseal(text)) for name, text in find_unreceived(root)]
