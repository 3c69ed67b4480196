"""A worker's side of its socket, and the journal that its branches write through."""

import itertools
import socket
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import Any

from durable_core.extend import Record, Update
from durable_parallel._processes.frames import frame
from durable_parallel._tasks import Task


class Parent:
    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sending = threading.Lock()
        self._numbers = itertools.count()
        self._awaited: dict[int, Callable[[Any], None]] = {}

    def tell(self, verb: str, *arguments: Any) -> None:
        data = frame(verb, *arguments)
        with self._sending:
            self.connection.sendall(data)

    def ask_then(self, then: Callable[[Any], None], verb: str, *arguments: Any) -> None:
        number = next(self._numbers)
        self._awaited[number] = then
        self.tell(verb, number, *arguments)

    def ask(self, verb: str, *arguments: Any) -> Any:
        answer: SimpleQueue[Any] = SimpleQueue()
        self.ask_then(answer.put, verb, *arguments)
        return answer.get()

    def answered(self, number: int, value: Any) -> None:
        if then := self._awaited.pop(number, None):
            then(value)

    def forget_questions(self) -> None:
        """Drop the watches of a finished scope, which will never be answered."""
        self._awaited.clear()


class PipeJournal:
    """The journal of one task. It holds no history, and asks for records by id."""

    def __init__(self, parent: Parent, task: Task, turn: threading.Lock) -> None:
        self._parent = parent
        self._task = task
        self._turn = turn
        self._thread = threading.get_ident()
        self._written: set[str] = set()
        self._failure: BaseException | None = None

    def get(self, id: str) -> Record | None:
        if self._task.is_fresh and id not in self._written:
            return None
        return self._parent.ask("get", id)  # type: ignore[no-any-return]

    def count(self) -> int:
        return int(self._parent.ask("count"))

    def post(self, *updates: Update) -> None:
        self._note(updates)
        if updates:
            self._parent.tell("post", updates)

    def commit(self, *updates: Update) -> None:
        self._note(updates)
        # While a result is being stored, another branch may use this core. After a START this
        # one is about to run, and an at-most-once attempt must not wait behind a stranger.
        gives_way = (
            threading.get_ident() == self._thread
            and bool(updates)
            and updates[-1].wire["Action"] == "SUCCEED"
        )
        if gives_way:
            self._turn.release()
        try:
            failure = self._parent.ask("commit", updates, gives_way)
        finally:
            if gives_way:
                self._turn.acquire()
        if failure:
            self.poison(failure)
            raise failure

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        self._parent.ask_then(lambda _: wake(), "watch", awaits)

    def poison(self, signal: BaseException) -> None:
        self._failure = self._failure or signal

    def _note(self, updates: tuple[Update, ...]) -> None:
        if self._failure:
            raise self._failure
        self._written.update(update.wire["Id"] for update in updates)
