"""A journal for steps that run where there is no history."""

from collections.abc import Callable, Mapping

from durable_core.extend.operations import Record, Update


class Detached:
    """A journal with no records, which never waits. It collects what is posted in `posted`."""

    failure = None
    is_stopping = False
    may_block_posts = False
    is_in_worker = False

    def __init__(self) -> None:
        self.posted: list[Update] = []

    def get(self, id: str) -> None:
        return None

    def children(self, id: str) -> list[Record]:
        return []

    def count(self) -> int:
        return 0

    def check(self) -> None:
        pass

    def post(self, *updates: Update) -> None:
        self.posted += updates

    commit = post

    def commit_then(self, updates: tuple[Update, ...], done: Callable[[], None]) -> None:
        self.post(*updates)
        done()

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        raise AssertionError("Only a batch with a history parks a branch.")

    def poison(self, signal: BaseException) -> None:
        pass
