"""Enforces a map's `rate`. Each attempt asks the parent for its turn just before it starts.

Pacing the tasks instead would let through a burst whenever workers start late, or hold chunks.

What must stay true:

- Turns are at least a gap of `1 / rate` seconds apart, also across invocations.
- A task gets its first turn only if all its items, and those of the tasks before it, can have
  theirs in this invocation. After that it is never refused, since a chunk is stored as a whole.
"""

import math
import os
import threading
from collections.abc import Callable
from typing import NamedTuple
from weakref import WeakValueDictionary

from durable_core.extend.operations import ContextSlot, Record, real_monotonic
from durable_parallel._tasks import Pace, Turn

_AHEAD_SECONDS = 0.25  # Turns are handed out this far in advance.
_MAX_SLEEP_SECONDS = 1.0  # A waiting task wakes this often, to see if it is still wanted.


class Rate(NamedTuple):
    """How quickly the attempts of one map, or of one of its parts, may start."""

    per_second: float
    first_delay: float = 0
    """The seconds before a part's first attempt, so that a map's parts do not begin together."""


def limiter_for(rate: object, first_delay: float = 0) -> "Limiter | None":
    """Return a limiter for a user's `rate` option, or None if that is None."""
    if rate is None:
        return None
    return Limiter(Rate(check_rate(rate), first_delay))


def check_rate(rate: object) -> float:
    """Return the rate as a float, or raise `ValueError` unless it is a positive number."""
    if isinstance(rate, bool) or not isinstance(rate, int | float) or not 0 < rate < math.inf:
        raise ValueError(f"rate must be a number of attempts a second, above 0, not {rate!r}.")
    return float(rate)


class _Turns:
    """When the next attempt may start. Several limiters may share one."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.next_at = -math.inf


_shared_turns: dict[tuple[str, float], _Turns] = {}
os.register_at_fork(after_in_child=_shared_turns.clear)


class Limiter:
    """Hands out the turns of one map or stream, in one invocation."""

    def __init__(self, rate: Rate) -> None:
        self.id = os.urandom(8).hex()
        self.rate = rate
        self._gap = 1 / rate.per_second
        self._turns = _Turns()
        self._awaiting_first_turn: set[int] = set()
        self._turns_owed: dict[int, int] = {}
        """By task, how many more turns it may ask for."""
        self._is_stopped = False
        _limiters[self.id] = self

    def share_turns(self, name: str) -> None:
        """Take turns with this process's other limiters that have this name and the same rate."""
        self._turns = _shared_turns.setdefault((name, self.rate.per_second), self._turns)

    def recall(self, batch: ContextSlot) -> None:
        """Delay the next turn as far as the attempts in the batch's history require."""
        invocation = batch.routine.invocation
        record = batch.record
        now = invocation.now()
        earliest = [self._after_other_parts(batch, now)]
        if record:
            journal = batch.routine.journal
            records = [record] if batch.has_ended else journal.children(batch.identity.id)
            earliest += [min(_last_active(attempt), now) + self._gap for attempt in records]
            # A crash may have hidden later ones, and a test skips the service's clock ahead.
            earliest.append(now + min(self._gap, _MAX_SLEEP_SECONDS))
        if record or self.rate.first_delay:
            self._turns.next_at = max(self._turns.next_at, real_monotonic() + max(earliest) - now)

    def _after_other_parts(self, batch: ContextSlot, now: float) -> float:
        """Return when this part may make its first attempt, in the service's epoch seconds.

        The delay counts from the last attempt of another part, where that is known, and otherwise
        from when this part's batch began. It cannot count from the execution's start: parts that
        queued or started cold for longer than their delay would then all begin together.
        """
        if not self.rate.first_delay:
            return -math.inf
        last_attempt_of_others = batch.routine.invocation.runner.last_attempt_of_other_parts
        if last_attempt_of_others is not None:
            return last_attempt_of_others() + self.rate.first_delay
        began = now
        if batch.record:
            began = batch.record.operation["StartTimestamp"] / 1000
        return began + self.rate.first_delay

    def begin_batch(self, pace: Pace, wake: Callable[[], None]) -> None:
        """Prepare for a batch. `wake` is called whenever a task gets its first turn."""
        self._pace = pace
        self._wake = wake
        self._awaiting_first_turn.clear()
        self._turns_owed.clear()

    @property
    def has_room(self) -> bool:
        """Whether another task may start.

        Only a few may wait for a first turn, so that items start in order and workers stay free.
        """
        return len(self._awaiting_first_turn) <= self.rate.per_second * _AHEAD_SECONDS

    def note_start(self, key: int) -> None:
        with self._turns.lock:
            self._awaiting_first_turn.add(key)

    def note_end(self, key: int) -> None:
        with self._turns.lock:
            self._awaiting_first_turn.discard(key)
            self._turns_owed.pop(key, None)

    def stop(self) -> None:
        """Refuse every task that has not had a turn yet."""
        self._is_stopped = True

    def ask(self, key: int, attempts: int) -> Turn:
        """Return the next turn of the task `key`, which has `attempts` left to make."""
        with self._turns.lock:
            wait = max(0, self._turns.next_at - real_monotonic())
            is_first = key not in self._turns_owed
            if is_first:
                refusal = self._refusal(wait, attempts)
                if refusal:
                    return refusal
            if wait > _AHEAD_SECONDS:
                return Turn("later", min(wait - _AHEAD_SECONDS / 2, _MAX_SLEEP_SECONDS))
            self._turns.next_at = real_monotonic() + wait + self._gap
            self._turns_owed[key] = attempts - 1
            self._awaiting_first_turn.discard(key)
        if is_first:
            self._wake()
        return Turn("go", wait)

    def _refusal(self, wait: float, attempts: int) -> Turn | None:
        """Return the answer that refuses a task its first turn, or None if it may have it."""
        if self._is_stopped:
            return Turn("pause", 0)
        duration = (sum(self._turns_owed.values()) + attempts - 1) * self._gap
        if wait + duration <= self._pace.seconds_left():
            return None
        if self._pace.has_progressed or self._turns_owed or wait > _MAX_SLEEP_SECONDS:
            return Turn("pause", wait)
        # Nothing has been achieved yet, so a new invocation would have no more time than this.
        if duration > max(0, self._pace.seconds_left()):
            return Turn("never", duration)
        return None


_limiters: WeakValueDictionary[str, Limiter] = WeakValueDictionary()


def ask_turn(limiter_id: str, key: int, attempts: int, /) -> Turn:
    """Ask the limiter with this id for a turn. Only the parent process has the limiters."""
    limiter = _limiters.get(limiter_id)
    if limiter is None:
        return Turn("pause", 0)
    return limiter.ask(key, attempts)


def _last_active(record: Record) -> float:
    """Return a time, in epoch seconds, by which the record's last attempt had begun."""
    operation = record.operation
    stamp = operation.get("EndTimestamp") or operation.get("StartTimestamp") or 0
    return record.due or stamp / 1000  # A retry is due after its last attempt began.
