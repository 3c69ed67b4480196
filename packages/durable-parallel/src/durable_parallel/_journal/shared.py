"""The contract of a journal that many threads may use at once."""

from collections.abc import Callable, Mapping
from typing import Protocol

from durable_core.extend.operations import Record, Update


class SharedJournal(Protocol):
    """It extends core's `Journal`, whose five methods come first, and posts send themselves."""

    def get(self, id: str) -> Record | None: ...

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
        """What a write would raise."""

    @property
    def may_block_posts(self) -> bool:
        """Whether a `post` might have to wait now."""

    @property
    def is_in_worker(self) -> bool:
        """Whether it writes through a parent process."""
