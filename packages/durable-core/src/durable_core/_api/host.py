"""What an invocation is given by whatever runs it: Lambda or the local runner."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Self

from durable_core._history.facts import Facts
from durable_core._history.journal import DirectJournal
from durable_core._history.notifier import Notifier
from durable_core._history.observers import InvocationInfo, Observer
from durable_core._history.records import Update
from durable_core._history.tracing import Trace, Tracer
from durable_core._serde.storage import DEFAULT_STORAGE, Storage
from durable_core.service import Event, ServiceClient


@dataclass(frozen=True)
class Host:
    client: ServiceClient
    announce_steps: bool = False
    observers: Sequence[Observer] = ()
    clock_skew: float = 0
    """How many seconds the service's clock is ahead of this machine's."""
    is_local: bool = False
    """Whether it is the local runner, which keeps facts, and shows failures itself."""
    storage: Storage = DEFAULT_STORAGE
    trace_header: str | None = None
    """In place of the one in Lambda's environment."""
    reruns: Mapping[str, int] = field(default_factory=dict)
    take_facts: Callable[[list[Update]], None] | None = None
    """Given each call's updates, with their facts, just before the client is."""
    time_to_sit_out: Callable[[Mapping[str, str]], float | None] | None = None
    """Given what is awaited: how long to sleep before asking again, or None to suspend."""

    def with_options(
        self, announce_steps: bool, observers: Sequence[Observer], storage: Storage
    ) -> Self:
        """Add what the handler itself asks for."""
        return replace(
            self,
            announce_steps=self.announce_steps or announce_steps,
            observers=(*observers, *self.observers),
            storage=self.choose_storage(storage),
        )

    def choose_storage(self, handlers: Storage) -> Storage:
        return handlers

    def trace_of(self, invocation: InvocationInfo) -> Trace | None:
        for observer in self.observers:
            if isinstance(observer, Tracer):
                with suppress(Exception):  # as an observer, it fails in the same way and is logged
                    return observer.trace_of(invocation)
        return None

    def note_suspension(self, awaits: Collection[str]) -> None:
        """The invocation is about to return PENDING, until one of these operations changes."""

    def note_failure(self, facts: Facts) -> None:
        """The invocation is about to return FAILED."""

    def open_journal(self, event: Event) -> DirectJournal:
        notifier = Notifier(self.observers, event["DurableExecutionArn"])
        return DirectJournal(event, self.client, notifier, self.take_facts)
