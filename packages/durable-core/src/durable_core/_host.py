"""What an invocation is given by whatever runs it: Lambda or the local runner."""

from collections.abc import Sequence
from typing import NamedTuple

from durable_core._observers import Observer
from durable_core._record import Label
from durable_core.service import ServiceClient


class Host(NamedTuple):
    client: ServiceClient
    announce_steps: bool = False
    observers: Sequence[Observer] = ()
    clock_skew: float = 0
    """How many seconds the service's clock is ahead of this machine's."""
    labels: dict[str, Label] | None = None
    """If given, it learns each operation's label, by id, before the service hears of it."""
    visited: set[str] | None = None
    """If given, the handler only replays, and this learns the ids that it reached."""
