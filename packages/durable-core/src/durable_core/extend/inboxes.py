"""What tools need to send messages, or to report what became of them.

This is a module of its own so that starting a handler does not import the index of messages.
"""

from durable_core._history.inboxes import InboxIndex
from durable_core._history.messages import (
    InboxMessage,
    describe_unreceived,
    is_closed,
    is_inbox_closed,
    left_id,
    next_message_id,
)

__all__ = [
    "InboxIndex",
    "InboxMessage",
    "describe_unreceived",
    "is_closed",
    "is_inbox_closed",
    "left_id",
    "next_message_id",
]
