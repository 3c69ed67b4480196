"""A worker's side of its socket, and the journal and supervisor that a task reaches through it."""

import itertools
import select
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from durable_core import ServiceError
from durable_core.extend.operations import (
    CANCEL_REQUEST_ID,
    Abort,
    Kinds,
    LeftBlobs,
    Record,
    Update,
    Verdict,
)
from durable_core.limits import ID_STEM
from durable_parallel._tasks import Turn
from durable_parallel._wire import framing, internals, messages
from durable_parallel._wire.messages import Follow, Question, Release, Setup, Start

Order = Setup | Follow | Start | Release

_MOST_DESCRIPTORS = 253  # Linux passes no more than this in one message.


class Parent:
    """A worker's connection to its parent.

    Usually no thread listens on it. Whichever thread waits for a message reads, for the others too.
    So a task finds its process as a plain loop would: with one thread, and safe to fork.
    """

    def __init__(self, connection: internals.BareSocket) -> None:
        self._connection = connection
        self._received = bytearray()
        self._sending = threading.RLock()  # A signal handler or a finalizer may log mid-send.
        self._unsent: deque[bytes] = deque()
        self._changed = threading.Condition()
        self._is_reading = False
        self._has_listener = False
        self._is_gone = False
        self._numbers = itertools.count()
        self._awaited: dict[int, Callable[[Any], None]] = {}
        self._unattended: set[int] = set()
        """The numbers of the questions for whose answers no thread is waiting."""
        self._orders: deque[Order] = deque()
        self._descriptors: deque[int] = deque()

    def tell(self, message: messages.ToParent) -> bool:
        """Send a message, and return whether the parent is still there."""
        data = framing.frame(message)
        with self._sending:
            self._unsent.append(data)
            if len(self._unsent) > 1:  # We have interrupted a send, which will send this too.
                return True
            try:
                while self._unsent:
                    self._connection.sendall(self._unsent[0])
                    self._unsent.popleft()
            except ConnectionError:
                return False
            finally:
                self._unsent.clear()
        return True

    def ask(self, question: Question) -> Any:
        """Send a question, and wait for its answer. Raise `Abort` if the parent has gone."""
        answers: list[Any] = []
        self._send_question(question, answers.append)
        self._read_until(lambda: bool(answers))
        if not answers:
            raise Abort(None)
        return answers[0]

    def ask_then(self, question: Question, then: Callable[[Any], None]) -> None:
        """Send a question without waiting. `then` gets the answer, on any thread."""
        with self._changed:
            self._unattended.add(self._send_question(question, then))
            if not self._has_listener:
                threading.Thread(target=self._listen, name="durable-pipe", daemon=True).start()
                self._has_listener = True

    def next_order(self, idle_seconds: float | None) -> Order | None:
        """Wait for the next order. Return None if the parent has gone, or after `idle_seconds`."""
        with self._changed:  # The last task's watches will never be answered.
            self._awaited.clear()
            self._unattended.clear()
        self._read_until(lambda: bool(self._orders), idle_seconds)
        return self._orders.popleft() if self._orders else None

    def take_descriptors(self, count: int) -> list[int]:
        """Return the descriptors that came with an order. They arrive in the orders' sequence."""
        return [self._descriptors.popleft() for _ in range(count)]

    def disown(self) -> None:
        """Close the socket in a forked child, which must neither use it nor keep it open."""
        self._connection.close()

    def _send_question(self, question: Question, then: Callable[[Any], None]) -> int:
        number = next(self._numbers)
        self._awaited[number] = then
        self.tell(messages.Ask(number, question))
        return number

    def _listen(self) -> None:
        def is_done() -> bool:
            self._has_listener = bool(self._unattended)
            return not self._has_listener

        self._read_until(is_done)

    def _read_until(self, is_done: Callable[[], bool], seconds: float | None = None) -> None:
        with self._changed:
            while not (is_done() or self._is_gone):
                if self._is_reading:
                    is_in_time = self._changed.wait(seconds)
                else:
                    is_in_time = self._read(seconds)
                if not is_in_time:
                    return

    def _read(self, seconds: float | None) -> bool:
        """Read once, without the lock, and deliver what came. Return False on a timeout."""
        self._is_reading = True
        self._changed.release()
        try:
            if seconds is not None and not select.select([self._connection], [], [], seconds)[0]:
                return False
            data = b""
            with suppress(ConnectionError):
                data, descriptors = internals.receive_with_descriptors(
                    self._connection, framing.READ_SIZE, _MOST_DESCRIPTORS
                )
                self._descriptors += descriptors
        finally:
            self._changed.acquire()
            self._is_reading = False
            self._changed.notify_all()
        self._is_gone = not data
        for message in framing.read_frames(self._received, data):
            if not isinstance(message, messages.Answer):
                self._orders.append(message)
            elif then := self._awaited.pop(message.number, None):
                self._unattended.discard(message.number)
                then(message.value)
        return True


class PipeJournal:
    """The journal of one task. It holds no history, and asks for records by id."""

    is_in_worker = True
    is_stopping = False
    may_block_posts = True  # The socket may be full.

    def __init__(self, parent: Parent, start: Start) -> None:
        self.failure: BaseException | None = None
        self.seconds_storing = 0.0
        self._parent = parent
        self._start = start
        self._written: set[str] = set()
        self._has_inbox = False  # The parent writes an inbox's later callbacks.

    def get(self, id: str) -> Record | None:
        may_exist = id[:ID_STEM] in self._written or self._has_inbox or id == CANCEL_REQUEST_ID
        if self._start.task.is_fresh and not may_exist:
            return None
        record: Record | None = self._parent.ask(messages.Get(id))
        return record

    def children(self, id: str) -> list[Record]:
        if self._start.task.is_fresh and not self._written:
            return []
        return list(self._parent.ask(messages.Children(id)))

    def count(self) -> int:
        return int(self._parent.ask(messages.Count()))

    def check(self) -> None:
        signal = self.failure or self._start.refusal
        if signal:
            raise signal

    def post(self, *updates: Update) -> None:
        self._note(updates)
        if updates:
            self._parent.tell(messages.Post(updates))

    def commit(self, *updates: Update) -> None:
        self._note(updates)
        began = time.monotonic()
        self._committed(self._parent.ask(messages.Commit(updates)))
        if threading.current_thread() is threading.main_thread():
            self.seconds_storing += time.monotonic() - began
        if self.failure:
            raise self.failure

    def commit_then(self, updates: tuple[Update, ...], done: Callable[[], None]) -> None:
        def answered(is_stored: bool) -> None:
            self._committed(is_stored)
            done()

        if self.failure:
            done()
        else:
            self._note(updates)
            self._parent.ask_then(messages.Commit(updates), answered)

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        self._parent.ask_then(messages.Watch(awaits), lambda _: wake())

    def poison(self, signal: BaseException) -> None:
        self.failure = self.failure or signal

    def _committed(self, is_stored: bool) -> None:
        if not is_stored:
            self.poison(Abort(ServiceError("The invocation is ending.")))

    def _note(self, updates: tuple[Update, ...]) -> None:
        if self.failure:
            raise self.failure
        for wire, _ in updates:
            self._written.add(wire["Id"][:ID_STEM])
            self._has_inbox |= wire.get("SubType") == Kinds.MESSAGE.subtype


class PipeSupervisor:
    """A task's `Supervisor` and `Watchdog` in a worker process. The parent does the work."""

    can_kill = True

    def __init__(
        self, parent: Parent, killed_attempts: frozenset[str], left_blobs: LeftBlobs | None
    ) -> None:
        self.left_blobs = left_blobs
        self._parent = parent
        self._killed_attempts = killed_attempts

    def start(self, key: str, seconds: float) -> None:
        self._parent.tell(messages.ClockSet(key, time.monotonic() + seconds))

    def stop(self) -> None:
        self._parent.tell(messages.ClockStopped())

    def has_killed(self, key: str) -> bool:
        return key in self._killed_attempts

    def keep(self, index: int, verdict: Verdict) -> None:
        self._parent.tell(messages.ItemEnded(index, verdict))

    def ask_turn(self, limiter: str, key: int, attempts: int) -> Turn:
        turn: Turn = self._parent.ask(messages.AskTurn(limiter, key, attempts))
        return turn
