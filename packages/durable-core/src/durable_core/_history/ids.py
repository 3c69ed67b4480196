"""The identity of an operation: its id, its name and its path.

An id is the hash of the parent's id and the operation's position. Ids are the same as those of
AWS's SDK, except that a map's ends in a digest of its items.
"""

import re
from hashlib import blake2b
from typing import NamedTuple

from durable_core.limits import NAME_LENGTH

# A backslash is escaped only where it would be read as an escape, so plain ASCII stays as it is.
_FORBIDDEN = re.compile(r"[^ -~]|\\(?=u\{)")
_ESCAPE = re.compile(r"\\u\{(10[0-9a-f]{4}|[0-9a-f]{1,5})\}")


def wire_name(name: str | None) -> str | None:
    """Return a name as the service takes it, which is as 1 to 256 printable ASCII characters."""
    if not name:
        return None
    if not (name.isascii() and name.isprintable()) or "\\" in name:
        name = _FORBIDDEN.sub(lambda match: f"\\u{{{ord(match[0]):x}}}", name)
    if len(name) <= NAME_LENGTH:
        return name
    # The digest keeps two long names apart, so that a rename is still noticed.
    suffix = "..." + blake2b(name.encode(), digest_size=6).hexdigest()
    return name[: NAME_LENGTH - len(suffix)] + suffix


def typed_name(name: str | None) -> str | None:
    """Undo the escapes of `wire_name`. What it cut off cannot be restored."""
    return name and _ESCAPE.sub(lambda match: chr(int(match[1], 16)), name)


def short_id(id: str) -> str:
    """Return the start of an operation's id, by which order markers and retries name it.

    Markers store it, so its length is part of the stored format.
    """
    return id[:12]


def operation_id(prefix: str, position: int | str) -> str:
    """Return the id of the operation at `position` in the context whose id is `prefix`."""
    text = f"{prefix}-{position}" if prefix else str(position)
    return blake2b(text.encode()).hexdigest()[:64]


def deadline_id(number: int) -> str:
    """Return the id of a wait that only brings a new invocation, outside the program's own ids."""
    return operation_id("deadline", number)


class Kind(NamedTuple):
    """A kind of operation, as the service and as paths name it."""

    type: str
    """The service's type. A virtual context has none, and leaves no record of its own."""
    subtype: str
    label: str
    """What stands for the operation in a path if it has no name."""


class Kinds:
    """Every kind of operation. Types and subtypes are a stored format."""

    STEP = Kind("STEP", "Step", "step")
    CONDITION = Kind("STEP", "WaitForCondition", "wait_for_condition")
    STATE = Kind("STEP", "State", "set_state")
    STATE_COPY = Kind("STEP", "StateCopy", "state")
    SPAWN = Kind("STEP", "Spawn", "spawn")
    CLOSING = Kind("STEP", "Closing", "closing")
    SUCCESSOR = Kind("STEP", "ContinueAsNew", "continue_as_new")
    CANCEL_REQUEST = Kind("CALLBACK", "CancelRequest", "cancel request")
    INHERITED_CANCEL_REQUEST = Kind("STEP", "CancelRequest", "cancel request")
    CANCEL_FORWARDING = Kind("STEP", "CancelForwarding", "cancel forwarding")
    CANCELLATION = Kind("STEP", "Cancellation", "cancelled")
    PAST_WAIT = Kind("STEP", "PastWait", "wait")
    WAIT = Kind("WAIT", "Wait", "wait")
    CALLBACK = Kind("CALLBACK", "Callback", "callback")
    INVOKE = Kind("CHAINED_INVOKE", "ChainedInvoke", "invoke")
    CHILD = Kind("CONTEXT", "RunInChildContext", "context")
    WAIT_FOR_CALLBACK = Kind("CONTEXT", "WaitForCallback", "wait_for_callback")
    RACE = Kind("CONTEXT", "WaitAny", "wait_any")
    MESSAGE = Kind("CALLBACK", "Message", "message")
    RECEIVE = Kind("CONTEXT", "Receive", "receive")
    MESSAGE_COPY = Kind("STEP", "MessageCopy", "message copy")
    MESSAGES_LEFT = Kind("STEP", "MessagesLeft", "messages left")
    MESSAGES_INHERITED = Kind("STEP", "MessagesInherited", "messages inherited")
    MESSAGES_UNSEEN = Kind("STEP", "MessagesUnseen", "messages unseen")
    MAP = Kind("CONTEXT", "Map", "map")
    MAP_ITEM = Kind("CONTEXT", "MapIteration", "item")
    PARALLEL = Kind("CONTEXT", "Parallel", "parallel")
    PARALLEL_BRANCH = Kind("CONTEXT", "ParallelBranch", "branch")
    PART = Kind("CHAINED_INVOKE", "MapPart", "part")
    PART_DELAY = Kind("WAIT", "PartDelay", "delay")
    FLOW = Kind("CONTEXT", "Flow", "flow")
    NODE = Kind("CONTEXT", "FlowNode", "node")
    CHOICE = Kind("STEP", "FlowChoice", "choice")
    WORKER_DIED = Kind("STEP", "WorkerDied", "step")
    ORDER = Kind("STEP", "Order", "order")
    LATENESS = Kind("STEP", "Lateness", "lateness")
    UNDO = Kind("CONTEXT", "Undo", "undo")
    EARLY_END = Kind("STEP", "EarlyEnd", "end")
    SLEEP = Kind("WAIT", "Sleep", "sleep")
    TIMEOUT = Kind("WAIT", "Timeout", "timeout")
    VIRTUAL = Kind("", "", "context")
    STREAM = Kind("", "", "imap")

    BATCHES = (MAP.subtype, PARALLEL.subtype)
    RACES = (RACE.subtype, RECEIVE.subtype)
    HANDOVERS = (MESSAGE_COPY.subtype, MESSAGES_LEFT.subtype, MESSAGES_INHERITED.subtype)
    """The records that pass unread messages on."""
    HIDDEN = frozenset(
        {
            ORDER.subtype,
            LATENESS.subtype,
            UNDO.subtype,
            EARLY_END.subtype,
            SLEEP.subtype,
            TIMEOUT.subtype,
            PART_DELAY.subtype,
            MESSAGE.subtype,
            MESSAGES_UNSEEN.subtype,
            STATE_COPY.subtype,
            CLOSING.subtype,
            CANCEL_REQUEST.subtype,
            CANCEL_FORWARDING.subtype,
            *HANDOVERS,
        }
    )
    """The SDK's own markers, timers and callbacks, which show in a history alone."""


def inner_path(context: str, label: str) -> str:
    """Return the path of an operation in the context whose path is `context`."""
    return f"{context}/{label}" if context else label


def item_path(batch: str, index: int) -> str:
    """Return the path of one item of a batch, such as `count[17]`."""
    return f"{batch}[{index}]"


def range_path(batch: str, indexes: range) -> str:
    """Return the path of several items of a batch, such as `count[0-99]`."""
    return f"{batch}[{indexes[0]}-{indexes[-1]}]"


class Identity(NamedTuple):
    """What identifies one operation. It is plain data, so it can be sent to another process."""

    kind: Kind
    id: str
    parent_id: str | None
    name: str | None
    path: str
    """The name by which people know the operation, as in `count[17]/parse`."""
    depth: int = 0
    closed: bool = False
    """Whether it lies in a finished context, where nothing new may happen."""
    items: tuple[int, int] | None = None
    """If its parent is a batch: the first of the items that it belongs to, and their count."""
    seed: str = ""
    """A map's id without the digest. The ids of its children follow from this."""

    def child(
        self, kind: Kind, position: int | str, name: str | None = None, label: str | None = None
    ) -> "Identity":
        """Return the operation at `position` in this context. `label` or `name` ends its path."""
        path = inner_path(self.path, label or name or f"{kind.label}#{position}")
        return self._at(kind, position, name, path, None)

    def item(
        self, kind: Kind, position: int | str, name: str | None, index: int, label: str = ""
    ) -> "Identity":
        """Return one item of this batch. A `label` takes the place of its index in the path."""
        path = inner_path(self.path, label) if label else item_path(self.path, index)
        return self._at(kind, position, name, path, (index, 1))

    def chunk(self, kind: Kind, position: int | str, name: str, indexes: range) -> "Identity":
        """Return a chunk or a part, which holds several items of this batch."""
        items = indexes.start, len(indexes)
        return self._at(kind, position, name, range_path(self.path, indexes), items)

    def marker(self, first_count: int, number: int) -> "Identity":
        """Return a marker of the order of events, for async code that began at `first_count`."""
        position = f"order-{first_count}-{number}"
        return self.child(Kinds.ORDER, position, label=f"order#{number}")

    def with_id(self, id: str) -> "Identity":
        """Return a copy with another id. This is several times as fast as `_replace`."""
        return tuple.__new__(Identity, (self[0], id, *self[2:]))

    def window(self, number: int) -> "Identity":
        """Return one of the maps of this stream. All of them share the stream's path."""
        return self._at(Kinds.MAP, number, self.name, self.path, None)

    def _at(
        self,
        kind: Kind,
        position: int | str,
        name: str | None,
        path: str,
        items: tuple[int, int] | None,
    ) -> "Identity":
        own_kind, own_id, parent_id, _, _, depth, closed, own_items, seed = self
        if own_kind.type:
            parent_id = own_id
        else:  # A virtual context has no record, so its children take its place in its parent.
            items = own_items
        id = operation_id(seed or own_id, position)
        # Every operation comes here, and `tuple.__new__` is twice as fast as the constructor.
        fields = kind, id, parent_id, name, path, depth + 1, closed, items, ""
        return tuple.__new__(Identity, fields)


HANDLER = Identity(Kinds.VIRTUAL, "", None, None, "")


def hidden_identity(kind: Kind, id: str) -> Identity:
    """Return the identity of a record of the SDK's own at the top, where AWS never prunes it."""
    return Identity(kind, id, None, None, kind.label)
