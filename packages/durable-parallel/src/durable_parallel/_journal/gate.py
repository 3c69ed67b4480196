"""One task's way to the shared journal, which can be shut while the others stay open."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

from durable_core.extend.operations import Record, Update, is_interruption
from durable_parallel._journal.shared import SharedJournal


class Cancelled(BaseException):
    """Not an `Exception`, so it is never recorded, and runs no undo step."""

    def __str__(self) -> str:
        return "The batch has ended without this branch. Let this pass: catch Exception only."


def is_urgent(signal: BaseException) -> bool:
    """Whether it ends work at once, without waiting for what is still running."""
    return isinstance(signal, Cancelled) or is_interruption(signal)


class GatedJournal:
    def __init__(self, shared: SharedJournal) -> None:
        self.has_written = False
        self._shared = shared
        self._cancelled: Cancelled | None = None
        self._writers = 0
        self._lock = threading.Lock()
        self._writes_ended: threading.Event | None = None

    def cancel(self) -> None:
        """Once this returns, nothing more of the task, or of a batch inside it, is queued."""
        with self._lock:
            self._cancelled = Cancelled()
            if not self._writers:
                return
            self._writes_ended = threading.Event()
        self._writes_ended.wait()

    @property
    def failure(self) -> BaseException | None:
        return self._cancelled or self._shared.failure

    @property
    def is_in_worker(self) -> bool:
        return self._shared.is_in_worker

    @property
    def may_block_posts(self) -> bool:
        return self._shared.may_block_posts

    def get(self, id: str) -> Record | None:
        return self._shared.get(id)

    def count(self) -> int:
        return self._shared.count()

    def check(self) -> None:
        if self._cancelled:
            raise self._cancelled
        self._shared.check()

    def post(self, *updates: Update) -> None:
        self._write(bool(updates), self._shared.post, *updates)

    def commit(self, *updates: Update) -> None:
        self._write(bool(updates), self._shared.commit, *updates)

    def commit_then(self, updates: tuple[Update, ...], done: Callable[[], None]) -> None:
        try:
            self._write(bool(updates), self._shared.commit_then, updates, done)
        except Cancelled:
            done()

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        self._write(False, self._shared.watch, awaits, wake)

    def poison(self, signal: BaseException) -> None:
        if not self._cancelled:  # whatever a cancelled branch meets is nobody else's concern
            self._shared.poison(signal)

    def _write(self, has_updates: bool, method: Callable[..., None], *arguments: Any) -> None:
        with self._lock:
            if self._cancelled:
                raise self._cancelled
            self._writers += 1
            self.has_written |= has_updates
        try:
            method(*arguments)
        finally:
            with self._lock:
                self._writers -= 1
                if self._writes_ended and not self._writers:
                    self._writes_ended.set()
