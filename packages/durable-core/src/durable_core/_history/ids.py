"""Who an operation is. Ids equal those of AWS's Python SDK, so two runs can be compared."""

from hashlib import blake2b
from typing import NamedTuple


def operation_id(prefix: str, position: int | str) -> str:
    text = f"{prefix}-{position}" if prefix else str(position)
    return blake2b(text.encode()).hexdigest()[:64]


class Kind(NamedTuple):
    type: str
    """The service's type. A virtual context has none, and leaves no record of its own."""
    subtype: str
    label: str
    """What stands for the operation in a path if it has no name."""


VIRTUAL = Kind("", "", "context")


class Identity(NamedTuple):
    """It is plain data, so it can be sent to another process."""

    kind: Kind
    id: str
    parent_id: str | None
    name: str | None
    path: str
    depth: int = 0
    closed: bool = False
    """Whether it lies in a finished context, where nothing new may happen."""

    def child(self, kind: Kind, position: int | str, name: str | None, path: str) -> "Identity":
        """The identity of the operation at `position` in this context."""
        parent_id = self.id if self.kind.type else self.parent_id
        id = operation_id(self.id, position)
        return Identity(kind, id, parent_id, name, path, self.depth + 1, self.closed)


HANDLER = Identity(VIRTUAL, "", None, None, "")
