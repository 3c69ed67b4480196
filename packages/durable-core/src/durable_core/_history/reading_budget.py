"""Limits the time that is spent on reading the large values that steps hold.

Only a full reading shows that a large value is unchanged, and a loop may bind one to each of its
steps. Reading it every time would make that loop quadratic. So full readings get a fixed allowance,
which grows back as time passes. A step that finds it used up records that its value was not read.
"""

from time import monotonic

ALLOWANCE_SECONDS = 1.0
SHARE_OF_TIME = 0.05


class ReadingBudget:
    """The processor time that full readings may still take.

    Threads share one without a lock. A lost update only allows a reading more, or one fewer.
    """

    def __init__(self) -> None:
        self._spent = 0.0
        self._updated_at = monotonic()

    def allows_reading(self) -> bool:
        """Return whether a reading may begin. Its cost is not known yet, so it may overdraw."""
        self._recover()
        return self._spent <= ALLOWANCE_SECONDS

    def spend(self, seconds: float) -> None:
        """Count the time that a reading has taken."""
        self._recover()
        self._spent += seconds

    def reset(self) -> None:
        """Give back the whole allowance, for a new invocation."""
        self._spent = 0.0

    def _recover(self) -> None:
        now = monotonic()
        earned = (now - self._updated_at) * SHARE_OF_TIME
        self._spent = max(0.0, self._spent - earned)
        self._updated_at = now
