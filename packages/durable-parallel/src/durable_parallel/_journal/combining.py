"""The flat-combining journal, which lets many branches share the service's one call at a time.

Everyone queues updates under one lock. A committer that finds no call in flight makes one, with
all that anyone has queued, and those who arrive meanwhile wait for the next. So the busier the
branches are, the fuller the calls. A thread of the journal's own calls for those who cannot
block: posts, workers, async tasks, and the polls for parked branches.

What must stay true:

- At most one call is in flight, since each uses up the checkpoint token.
- Updates are stored in the order in which they were queued, and a group is never split.
- After a call fails, nobody knows what was stored, so every waiter and every later write fails.
- The queue is bounded: a poster that outruns the service waits.
"""

import heapq
import math
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import cast

from durable_core.extend.operations import DirectJournal, Record, Routine, Update, real_monotonic
from durable_core.limits import CALL_BYTES, ID_STEM
from durable_core.service import Operation
from durable_parallel._journal.gate import NEXT_REPLY, SharedJournal, Unawaited

_FIRST_BACKOFF = 0.25
_LONGEST_BACKOFF = 30.0
_FIRST_POLL_DELAY = (
    1.0  # A callback or an invoke has no due time, so it is first polled after this.
)


@dataclass(eq=False, repr=False)
class _Watch:
    """A request to be woken once any of the awaited records has changed."""

    awaits: Mapping[str, str]
    wake: Callable[[], None]
    is_live: bool = True


class Watches:
    """Parked branches, and when to ask the service about them. Used under the journal's lock."""

    def __init__(self, journal: DirectJournal, clock: Callable[[], float]) -> None:
        self._journal = journal
        self._clock = clock
        self._by_id: dict[str, list[_Watch]] = {}
        self._polls: list[tuple[float, float, str]] = []
        """A heap with one entry for each watched record: when to poll, the back-off, and its id."""
        self._awaiting_reply: deque[tuple[float, Callable[[], None]]] = deque()

    def add(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        """Call `wake` once any record in `awaits` has another status than the one given there."""
        if awaits == NEXT_REPLY:
            self._awaiting_reply.append((real_monotonic(), wake))
            return
        if self._journal.has_changed(awaits):
            wake()
            return
        # We go by the start of each id, since a race may await a map whose full id it lacks.
        watch = _Watch({stem[:ID_STEM]: status for stem, status in awaits.items()}, wake)
        for full_id in awaits:
            stem = full_id[:ID_STEM]
            if stem not in self._by_id:
                record = self._journal.get(full_id)
                delay = record.due - self._clock() if record and record.due else _FIRST_POLL_DELAY
                heapq.heappush(self._polls, (real_monotonic() + delay, _FIRST_BACKOFF, stem))
            live = [other for other in self._by_id.get(stem, ()) if other.is_live]
            self._by_id[stem] = [*live, watch]

    def notice(self, changed: Mapping[str, Operation], asked_at: float) -> None:
        """Wake the watchers of the records that a reply has changed.

        Any call counts as a poll, so the polls that were due when it began are put off.
        """
        operations = []
        if self._by_id:  # Watchers are woken in the order in which their answers arrived.
            operations = sorted(changed.values(), key=lambda operation: Record(operation).ended_at)
        for operation in operations:
            id = operation["Id"][:ID_STEM]
            status = operation["Status"]
            if all(watch.awaits[id] == status for watch in self._by_id.get(id, ())):
                continue
            for watch in self._by_id.pop(id):
                if watch.is_live:
                    watch.is_live = False
                    watch.wake()
        self.release_awaiting_reply(asked_at)
        while self.next_poll() <= asked_at:
            _, backoff, id = self._polls[0]
            later = real_monotonic() + backoff, min(2 * backoff, _LONGEST_BACKOFF), id
            heapq.heapreplace(self._polls, later)

    def release_awaiting_reply(self, asked_at: float) -> None:
        """Wake the watchers of `NEXT_REPLY` that were added by `asked_at`, when a call began."""
        while self._awaiting_reply and self._awaiting_reply[0][0] <= asked_at:
            _, wake = self._awaiting_reply.popleft()
            wake()

    def next_poll(self) -> float:
        """Return when the next poll is due, on the monotonic clock."""
        if self._awaiting_reply:
            return self._awaiting_reply[0][0]
        while self._polls and self._polls[0][2] not in self._by_id:
            heapq.heappop(self._polls)
        return self._polls[0][0] if self._polls else math.inf


_POST_DELAY = 0.05  # A post that nobody waits for is held this long, so that others can join it.
_POLL_GAP = 0.1
_MAX_QUEUED_BYTES = 4 * CALL_BYTES


class CombiningJournal:
    """A `SharedJournal` that combines the updates of many threads into few calls to the service."""

    is_in_worker = False
    is_stopping = False

    def __init__(self, direct: DirectJournal, clock: Callable[[], float]) -> None:
        self._direct = direct
        self._watches = Watches(direct, clock)
        self._lock = threading.Lock()
        self._call_ended = threading.Condition(self._lock)
        self._gathered = threading.Condition(self._lock)
        self._work_arrived = threading.Condition(self._lock)
        # Groups of updates are numbered in order, and a waiter holds the number that it awaits.
        self._posted = direct.queued
        self._stored = 0
        self._waiters: deque[tuple[int, Callable[[], None] | None, bool]] = deque()
        """Each waiter's number, its callback, and whether it is likely to commit again soon."""
        self._send_by = real_monotonic() + _POST_DELAY if direct.queued else math.inf
        self._is_calling = False
        self._is_closed = False
        self._returning = 0
        """How many of the committers that the last call released have not committed again yet."""
        self._latency = 0.0
        self._last_call = 0.0
        self._thread = threading.Thread(target=self._serve, name="durable-journal", daemon=True)
        self._thread.start()

    def get(self, id: str) -> Record | None:
        return self._direct.get(id)

    def children(self, id: str) -> list[Record]:
        with self._lock:
            return self._direct.children(id)

    def count(self) -> int:
        return self._direct.count()

    @property
    def failure(self) -> BaseException | None:
        return self._direct.failure

    @property
    def may_block_posts(self) -> bool:
        return self._direct.queued_bytes > _MAX_QUEUED_BYTES // 2

    def check(self) -> None:
        self._direct.check()

    def post(self, *updates: Update) -> None:
        with self._lock:
            self._enqueue(updates)
            is_full = self._direct.queued_bytes >= CALL_BYTES
            self._send_within(0 if is_full else _POST_DELAY)
            # Work that outruns the service is held back here, which bounds what a crash loses.
            while self._direct.queued_bytes > _MAX_QUEUED_BYTES:
                self._await_call()

    def commit(self, *updates: Update) -> None:
        with self._lock:
            self._enqueue(updates)
            number = self._posted
            if number > self._stored:
                self._add_waiter(None)
            while number > self._stored:
                self._await_call()

    def commit_then(self, updates: tuple[Update, ...], done: Callable[[], None]) -> None:
        """Commit without blocking. `done` is called under the lock, also if storing fails."""
        with self._lock:
            if not self.failure:
                self._enqueue(updates)
            if self.failure or self._posted == self._stored:
                done()
            else:
                self._add_waiter(done)
                self._send_within(0)

    def watch(self, awaits: Mapping[str, str], wake: Callable[[], None]) -> None:
        def begin() -> None:
            self._watches.add(awaits, wake)
            if self.failure:
                self._watches.release_awaiting_reply(math.inf)
            self._work_arrived.notify()

        self.commit_then((), begin)

    def poison(self, signal: BaseException) -> None:
        with self._lock:
            self._direct.poison(signal)
            self._release_waiters()

    def close(self) -> None:
        """Stop the thread. What is still queued goes with the direct journal's next call."""
        with self._lock:
            self._is_closed = True
            self._work_arrived.notify()
        self._thread.join()

    def _enqueue(self, updates: tuple[Update, ...]) -> None:
        self._direct.post(*updates)
        if updates:
            self._posted += 1

    def _add_waiter(self, done: Callable[[], None] | None) -> None:
        # A worker process has work to do first, and others keep the cores busy meanwhile.
        self._waiters.append((self._posted, done, not isinstance(done, Unawaited)))
        self._returning -= 1
        if self._returning == 0:
            self._gathered.notify()

    def _send_within(self, seconds: float) -> None:
        """Have the journal's thread send what is queued no later than `seconds` from now."""
        if not self._direct.queued:
            return
        when = real_monotonic() + seconds
        if when < self._send_by:
            self._send_by = when
            self._work_arrived.notify()

    def _await_call(self) -> None:
        """Wait for the call that is in flight, or make one if there is none."""
        if self.failure:
            raise self.failure
        if self._is_calling:
            self._call_ended.wait()
        else:
            self._call()

    def _serve(self) -> None:
        """Make a call whenever a post or a poll is due. This runs on the journal's thread."""
        with self._lock:
            while not (self._is_closed or self.failure):
                poll = max(self._watches.next_poll(), self._last_call + _POLL_GAP)
                delay = min(self._send_by, poll) - real_monotonic()
                if self._is_calling or delay > 0:
                    self._work_arrived.wait(None if self._is_calling else min(delay, 3600))
                else:
                    self._call()

    def _call(self) -> None:
        """Make one call. The lock is held on entry and on return, but not during the call."""
        self._is_calling = True
        try:
            self._linger()
            groups = self._direct.queued
            updates = self._direct.take()
            groups -= self._direct.queued
            self._send_by = 0 if self._direct.queued else math.inf
            began = real_monotonic()
            self._lock.release()
            try:
                changed = self._direct.send(updates)
            finally:
                self._lock.acquire()
            self._last_call = real_monotonic()
            self._latency = self._last_call - began
            self._stored += groups
            self._watches.notice(changed, began)
        except BaseException as signal:
            self._direct.poison(signal)
        self._is_calling = False
        self._release_waiters()

    def _linger(self) -> None:
        """Give those whom the last call released a moment to come back, while they keep coming.

        Otherwise committers split into two alternating groups, and the calls double.
        """
        give_up = real_monotonic() + self._latency
        seen = -1
        while self._returning > 0 and seen != self._posted and real_monotonic() < give_up:
            if self._direct.queued_bytes >= CALL_BYTES:
                return
            seen = self._posted
            self._gathered.wait(self._latency / 8)

    def _release_waiters(self) -> None:
        self._returning = 0
        if self.failure:  # No reply will come.
            self._watches.release_awaiting_reply(math.inf)
        while self._waiters and (self.failure or self._waiters[0][0] <= self._stored):
            _, done, comes_back = self._waiters.popleft()
            if comes_back:
                self._returning += 1
            if done:
                done()
        self._call_ended.notify_all()
        self._work_arrived.notify()


@contextmanager
def shared_journal(routine: Routine) -> Iterator[SharedJournal]:
    """Yield the routine's journal in a form that many threads may use.

    Only the journal of a plain handler needs wrapping. Any other is shared already.
    """
    if not isinstance(routine.journal, DirectJournal):
        yield cast(SharedJournal, routine.journal)
        return
    with closing(CombiningJournal(routine.journal, routine.invocation.now)) as combining:
        yield combining
