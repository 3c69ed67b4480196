"""What the service needs from the place that keeps a run's entries, and such a place in memory."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

from durable_core import Blobs, RunExistsError
from durable_local._errors import StoreError
from durable_local._service.chains import LinkChange
from durable_local._service.execution import Entry


class Log(Protocol):
    """Where a run's entries are kept, and through which other processes add theirs."""

    is_served: bool
    """Whether a client has started the run, so that servers take it up when it is due."""

    def news(self) -> list[Entry]:
        """Return the entries that have not yet been read, or written, through this object."""

    def rewind(self) -> None:
        """Make `news` begin again at the first entry."""

    def atomically(self, action: Callable[[], None]) -> None:
        """Keep other writers out. What `action` appends is stored whole, or not at all."""

    def append(self, entries: list[Entry], state: str, due: int | None = None) -> None:
        """Add entries, after which the run has this `LocalService.state` and `due`."""

    def begin_link(
        self, change: LinkChange, entries: list[Entry], state: str, due: int | None
    ) -> None:
        """End the link of one execution, and append the first entries of its successor's."""

    def enter_link(self, number: int) -> None:
        """Note that the reader has come to this link, whose folder `blobs` is from now on."""

    def blobs_of_link(self, number: int) -> Blobs | None:
        """Return the folder for the large values of one execution of a chain."""

    def claimed(self) -> AbstractContextManager[object]:
        """Be the run's only runner, or raise `RunnerError`."""

    def is_claimed(self) -> bool:
        """Return whether any runner is driving the run."""

    def blocked_reason(self) -> str | None:
        """Return why a server's code could not go on with the run, or None if it is not blocked."""

    def damaged(self, error: Exception) -> StoreError:
        """Return the error to raise for an entry that makes no sense."""

    @property
    def blobs(self) -> Blobs | None:
        """The run's own folder for large values."""


class MemoryLog:
    """A `Log` that lives only in this process, and so needs no lock and no transaction."""

    is_served = False

    def __init__(self, entries: Iterable[Entry], blobs: Blobs | None = None) -> None:
        self.blobs = blobs
        self._entries = list(entries)
        self._read_count = 0
        self._earlier_links: dict[str, list[Entry]] = {}

    def news(self) -> list[Entry]:
        unread = self._entries[self._read_count :]
        self._read_count = len(self._entries)
        return unread

    def rewind(self) -> None:
        self._read_count = 0

    def atomically(self, action: Callable[[], None]) -> None:
        action()

    def append(self, entries: list[Entry], state: str, due: int | None = None) -> None:
        self._entries += entries
        self._read_count = len(self._entries)

    def begin_link(
        self, change: LinkChange, entries: list[Entry], state: str, due: int | None
    ) -> None:
        self._earlier_links[change.ended_name] = self._entries + change.last_entries
        self._entries = list(entries)
        self._read_count = len(entries)

    def enter_link(self, number: int) -> None:
        pass

    def blobs_of_link(self, number: int) -> Blobs | None:
        return None

    def earlier_link(self, name: str) -> "MemoryLog | None":
        """Return a copy of the log of an execution that has continued as new, if there is one."""
        if name not in self._earlier_links:
            return None
        return MemoryLog(self._earlier_links[name])

    def claimed(self) -> AbstractContextManager[object]:
        return nullcontext()

    def is_claimed(self) -> bool:
        return True

    def blocked_reason(self) -> str | None:
        return None

    def damaged(self, error: Exception) -> StoreError:
        return StoreError(f"This is not an execution's history ({error!r}).")


def name_of_a_link(name: str) -> RunExistsError:
    """Return the error for a new run that would have the name of an execution in a chain."""
    return RunExistsError(
        f"{name!r} is the name of an execution that continue_as_new has started. Choose another."
    )


def state_of(stored_state: str, log: Log) -> str:
    """Return the word that the command line shows for a run with this `LocalService.state`."""
    if log.blocked_reason() is not None:
        return "blocked"
    if stored_state != "ATTACHED":
        return stored_state.lower()
    return "running" if log.is_claimed() else "interrupted"
