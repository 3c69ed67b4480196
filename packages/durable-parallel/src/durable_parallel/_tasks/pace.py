"""Judges whether the invocation has time for another item."""

import time
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from durable_core.extend.operations import Invocation

_MARGIN_SECONDS = 1.5  # for the last checkpoints
_MARGIN_FACTOR = 1.25  # for an item that is slower than any so far


@dataclass
class Pace:
    deadline: float
    longest: float = 0
    has_progressed: bool = False

    def note_progress(self, seconds: float = 0) -> None:
        """Something was achieved that the next invocation need not repeat, and it took so long."""
        self.has_progressed = True
        self.longest = max(self.longest, seconds)

    def is_late(self) -> bool:
        # Stopping before anything is stored would repeat in every invocation.
        needed = self.longest * _MARGIN_FACTOR + _MARGIN_SECONDS
        return self.has_progressed and time.monotonic() + needed > self.deadline


_paces: WeakKeyDictionary[Invocation, Pace] = WeakKeyDictionary()


def pace_of(invocation: Invocation) -> Pace:
    """All the batches of an invocation share one."""
    return _paces.get(invocation) or _paces.setdefault(invocation, Pace(invocation.deadline))
