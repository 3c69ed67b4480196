"""A shared journal as fibers use it: where a thread would block, a fiber yields."""

from collections.abc import Callable, Mapping
from functools import partial

from durable_core.extend.operations import Record, Suspend, Update
from durable_parallel._asyncio import fibers
from durable_parallel._journal.shared import SharedJournal


class YieldingJournal:
    def __init__(self, shared: SharedJournal, is_sealed: bool = False) -> None:
        """If it `is_sealed`, anything new suspends, as when a history is only checked."""
        self._shared = shared
        self._is_sealed = is_sealed
        self._refusal: BaseException | None = None

    def refuse(self, signal: BaseException) -> None:
        """Raise `signal` at every later write. The shared journal stays open for others."""
        self._refusal = self._refusal or signal

    @property
    def failure(self) -> BaseException | None:
        return self._refusal or self._shared.failure

    @property
    def is_in_worker(self) -> bool:
        return self._shared.is_in_worker

    @property
    def may_block_posts(self) -> bool:
        return self._shared.may_block_posts

    def get(self, id: str) -> Record | None:
        if self._shared.is_in_worker and (fiber := fibers.current()):
            return fiber.wait_on_thread(partial(self._shared.get, id))
        return self._shared.get(id)

    def count(self) -> int:
        if self._shared.is_in_worker and (fiber := fibers.current()):
            return fiber.wait_on_thread(self._shared.count)
        return self._shared.count()

    def check(self) -> None:
        self._check_open()
        if self._is_sealed:
            raise Suspend({})
        self._shared.check()

    def post(self, *updates: Update) -> None:
        self._check_open()
        if self._shared.may_block_posts and (fiber := fibers.current()):
            fiber.wait_on_thread(partial(self._shared.post, *updates))
        else:
            self._shared.post(*updates)

    def commit(self, *updates: Update) -> None:
        self._check_open()
        if (fiber := fibers.current()) is None:
            self._shared.commit(*updates)
            return
        stored = fiber.home.loop.create_future()
        self._shared.commit_then(
            updates, partial(fiber.home.soon, partial(stored.set_result, None))
        )
        fiber.wait(stored)
        if failure := self.failure:
            raise failure

    def commit_then(self, updates: tuple[Update, ...], done: Callable[[], None]) -> None:
        if self._refusal:
            done()
        else:
            self._shared.commit_then(updates, done)

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        self._check_open()
        self._shared.watch(awaits, wake)

    def poison(self, signal: BaseException) -> None:
        if not self._refusal:
            self._shared.poison(signal)

    def _check_open(self) -> None:
        if self._refusal:
            raise self._refusal
