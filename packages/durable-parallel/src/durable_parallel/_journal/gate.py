"""The contract of a journal that many threads share, and the gate through which each writes.

A gate can be shut while the others stay open, which is how a branch or a task is cancelled.
"""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

from durable_core.extend.operations import Record, Suspend, Update, find_taker, is_interruption

NEXT_REPLY: Mapping[str, str] = {"": ""}
"""Pass this to `watch` to be woken by the reply to the next call, whatever that shows."""


class SharedJournal(Protocol):
    """A journal that many threads may use at once, and that sends posts by itself.

    The first six methods are those of durable-core's `Journal`.
    """

    def get(self, id: str) -> Record | None: ...
    def children(self, id: str) -> list[Record]: ...
    def count(self) -> int: ...
    def check(self) -> None: ...
    def post(self, *updates: Update) -> None: ...
    def commit(self, *updates: Update) -> None: ...

    def commit_then(self, updates: tuple[Update, ...], done: Callable[[], None]) -> None:
        """Commit without blocking. `done` is called on any thread, also if storing fails."""

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        """Store what is posted, then call `wake`, on any thread, once a record has changed."""

    def poison(self, signal: BaseException) -> None:
        """Raise `signal` at every later write, so that running branches stop."""

    @property
    def failure(self) -> BaseException | None:
        """The exception that a write would raise, or None."""

    @property
    def is_stopping(self) -> bool:
        """Whether the operation that writes here has been cancelled."""

    @property
    def may_block_posts(self) -> bool:
        """Whether a `post` might have to wait now."""

    @property
    def is_in_worker(self) -> bool:
        """Whether it writes through a parent process."""


class Unawaited(partial[None]):
    """A `done` callback for `commit_then`, whose caller will not commit again soon.

    The journal does not delay its next call in the hope of that caller's next update.
    """


class Abandoned(BaseException):
    """Raised in a branch that its batch no longer needs.

    It is not an `Exception`, so it is never recorded, and runs no undo step.
    """

    def __str__(self) -> str:
        return "The batch has ended without this branch. Let this pass: catch Exception only."


def is_urgent(signal: BaseException) -> bool:
    """Return whether a signal ends work at once, without waiting for what is still running."""
    return isinstance(signal, Abandoned) or is_interruption(signal)


class Latch:
    """The state of one gate."""

    __slots__ = ("cancelled_ids", "drained", "has_written", "is_stopping", "refusal", "writers")

    def __init__(self) -> None:
        self.refusal: BaseException | None = None
        self.is_stopping = False
        """Whether nothing new may start, though what is running may still be stored."""
        self.cancelled_ids: Sequence[str] = ()
        """At a dispatcher's gate, the operations that its tasks have cancelled for good."""
        self.writers = 0
        """How many writes are passing through the gate now."""
        self.has_written = False
        self.drained: threading.Event | None = None
        """If `shut` is waiting, the event that the last of those writes sets."""


class Gate:
    """A view of a shared journal, through which one branch or task writes until it is shut.

    Gates nest, as batches do. An inner gate does not call the outer one. It checks the latches of
    both under one lock, so a write cannot pass one of them while the other is being shut.
    """

    def __init__(self, journal: SharedJournal, is_sealed: bool = False) -> None:
        """With `is_sealed`, any new operation suspends, as when a history is only checked."""
        self.latch = Latch()
        if isinstance(journal, Gate):
            self.shared: SharedJournal = journal.shared
            self.lock: threading.Lock = journal.lock
            self.latches: tuple[Latch, ...] = (self.latch, *journal.latches)
            self.is_sealed: bool = is_sealed or journal.is_sealed
        else:
            self.shared = journal
            self.lock = threading.Lock()
            self.latches = (self.latch,)
            self.is_sealed = is_sealed

    def shut(self, signal: BaseException, waits: bool = True) -> None:
        """Raise `signal` at every later write. With `waits`, wait for the writes under way."""
        latch = self.latch
        with self.lock:
            latch.refusal = latch.refusal or signal
            if not (waits and latch.writers):
                return
            latch.drained = latch.drained or threading.Event()
        latch.drained.wait()

    @property
    def refusal(self) -> BaseException | None:
        """The signal with which this gate or an outer one was shut, or None."""
        for latch in self.latches:
            if latch.refusal is not None:
                return latch.refusal
        return None

    @property
    def is_stopping(self) -> bool:
        for latch in self.latches:  # noqa: SIM110 (any() takes three times as long)
            if latch.is_stopping:
                return True
        return False

    @property
    def failure(self) -> BaseException | None:
        return self.refusal or self.shared.failure

    @property
    def is_in_worker(self) -> bool:
        return self.shared.is_in_worker

    @property
    def may_block_posts(self) -> bool:
        return self.shared.may_block_posts

    def get(self, id: str) -> Record | None:
        return self.shared.get(id)

    def children(self, id: str) -> list[Record]:
        return self.shared.children(id)

    def count(self) -> int:
        return self.shared.count()

    def check(self) -> None:
        if refusal := self.refusal:
            raise refusal
        if self.is_stopping:
            raise Abandoned
        if self.is_sealed:
            raise Suspend({})
        self.shared.check()

    def post(self, *updates: Update) -> None:
        self._write(bool(updates), self.shared.post, *updates)

    def commit(self, *updates: Update) -> None:
        self._name_cancelled(updates)
        self._write(bool(updates), self.shared.commit, *updates)

    def commit_then(self, updates: tuple[Update, ...], done: Callable[[], None]) -> None:
        self._name_cancelled(updates)
        try:
            self._write(bool(updates), self.shared.commit_then, updates, done)
        except BaseException as signal:
            if signal is not self.refusal:
                raise
            done()

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        self._write(False, self.shared.watch, awaits, wake)

    def poison(self, signal: BaseException) -> None:
        # Whatever a cancelled branch meets is nobody else's concern.
        if not (self.refusal or self.is_stopping):
            self.shared.poison(signal)

    def _name_cancelled(self, updates: tuple[Update, ...]) -> None:
        """Tell an update that takes messages over which operations have been cancelled."""
        taker = find_taker(updates)
        if taker is not None:
            facts = taker.facts
            for latch in self.latches:
                facts["Cancelled"] = [*facts["Cancelled"], *latch.cancelled_ids]

    def _write(self, has_updates: bool, method: Callable[..., None], *arguments: Any) -> None:
        """Call a method of the shared journal unless a gate is shut, and count it as a writer."""
        with self.lock:
            if refusal := self.refusal:
                raise refusal
            for latch in self.latches:
                latch.writers += 1
                latch.has_written |= has_updates
        try:
            method(*arguments)
        finally:
            with self.lock:
                for latch in self.latches:
                    latch.writers -= 1
                    if latch.drained and not latch.writers:
                        latch.drained.set()
