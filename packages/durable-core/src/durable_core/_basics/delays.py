"""Durations, and the strategies that say when to retry a step or to poll again."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Generic, Literal, Self, TypeVar

from durable_core._basics.errors import ConditionError, DurableError
from durable_core._basics.failure import members
from durable_core.limits import DELAY_SECONDS

Duration = timedelta | float
"""A length of time, as a `timedelta` or a number of seconds."""


def in_seconds(duration: Duration, what: str = "A duration") -> float:
    """Return a duration in seconds. `what` names it in the error for an invalid one."""
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be a timedelta or a number of seconds, not {duration!r}.")
    if not seconds >= 0:  # Unlike `seconds < 0`, this refuses NaN too.
        raise ValueError(f"{what} must not be negative, but is {seconds} seconds.")
    return seconds


def whole_seconds(duration: Duration, what: str = "A duration", most: int = DELAY_SECONDS) -> int:
    """Return a duration as the service takes it: rounded up to whole seconds, and at least one."""
    seconds = in_seconds(duration, what)
    if seconds > most:
        raise ValueError(f"{what} may be at most {most:,} seconds, but is {seconds:,}.")
    return max(1, math.ceil(seconds))


S = TypeVar("S")

RetryStrategy = Callable[[Exception, int], Duration | None]
"""A function `(error, attempt)` that returns the delay before the next attempt, or None to give up.

Attempts are counted from 1. A `Retry` is such a function.
"""

PollStrategy = Callable[[S, int], Duration | None]
"""A function `(state, attempt)` that returns the delay before the next check, or None to stop."""

# For each kind of jitter, this is the smallest share of a delay that is really waited.
_LEAST_SHARE = {"full": 0.0, "half": 0.5, "none": 1.0}


def random_fraction() -> float:
    """Return a random number from 0 up to 1, without disturbing the user's seeded generator."""
    from random import SystemRandom  # At the top, this would slow every worker's start.

    return SystemRandom().random()


@dataclass(frozen=True)
class Retry:
    """A retry strategy with exponential back-off.

    Args:
        max_attempts: The number of attempts, including the first.
        initial_delay: The delay after the first attempt.
        max_delay: The longest delay.
        backoff: Each delay is this many times the one before.
        jitter: "full" waits for a random share of the delay, "half" for at least half of it, and
            "none" for all of it.
        on: The exception class or classes to retry, which also match inside an `ExceptionGroup`.
            Or a predicate, which gets the error just as it was raised.

    Raises:
        ValueError: `max_attempts` is below 1, `backoff` is not above 0, a delay is negative or over
            366 days, or `jitter` is unknown.
        TypeError: A delay is not a duration, or `on` is neither classes nor a predicate.
    """

    max_attempts: int = 6
    initial_delay: Duration = 5
    max_delay: Duration = 60
    backoff: float = 2.0
    jitter: Literal["full", "half", "none"] = "full"
    on: (
        type[Exception]
        | tuple[type[Exception], ...]
        | list[type[Exception]]
        | Callable[[Exception], bool]
    ) = Exception

    def __post_init__(self) -> None:
        _check_schedule(self.max_attempts, self.initial_delay, self.max_delay, self.backoff)
        if self.jitter not in _LEAST_SHARE:
            raise ValueError(f'jitter must be "full", "half" or "none", not {self.jitter!r}.')
        if not (callable(self.on) or isinstance(self.on, tuple | list)):
            raise TypeError(f"on takes exception classes or a predicate, not {self.on!r}.")

    @classmethod
    def never(cls) -> Self:
        """Return a strategy that makes one attempt, and no retry."""
        return cls(max_attempts=1)

    def __call__(self, error: Exception, attempt: int) -> int | None:
        """Return the seconds to wait after a failed attempt, or None to give up.

        Args:
            error: What the attempt raised.
            attempt: The number of that attempt, counted from 1.
        """
        if attempt >= self.max_attempts or not self._covers(error):
            return None
        delay = _backed_off(self.initial_delay, self.backoff, attempt, self.max_delay)
        least_share = _LEAST_SHARE[self.jitter]
        share = least_share + (1 - least_share) * random_fraction()
        return whole_seconds(delay * share)

    def _covers(self, error: Exception) -> bool:
        """Return whether `on` says that this error should be retried."""
        if not isinstance(self.on, type | tuple | list):
            return self.on(error)
        kinds = (self.on,) if isinstance(self.on, type) else tuple(self.on)
        for member in members(error):
            if isinstance(member, DurableError):
                if member.caused_by(*kinds):
                    return True
            elif isinstance(member, kinds):
                return True
        return False


@dataclass(frozen=True)
class Poll(Generic[S]):
    """A strategy for `ctx.wait_for_condition`, which checks again until a condition holds.

    Args:
        until: Gets the state that a check has returned, and says whether polling is done.
        delay: The delay after the first check.
        backoff: Each delay is this many times the one before.
        max_delay: The longest delay.
        max_attempts: The number of checks after which polling fails with `ConditionError`.

    Raises:
        ValueError: `max_attempts` is below 1, `backoff` is not above 0, or a delay is negative or
            over 366 days.
        TypeError: A delay is not a duration.
    """

    until: Callable[[S], object]
    _: KW_ONLY
    delay: Duration = 5
    backoff: float = 1.0
    max_delay: Duration = 300
    max_attempts: int = 60

    def __post_init__(self) -> None:
        _check_schedule(self.max_attempts, self.delay, self.max_delay, self.backoff)

    def __call__(self, state: S, attempt: int) -> int | None:
        """Return the seconds to wait before the next check, or None if the condition holds.

        Args:
            state: What the last check returned.
            attempt: The number of that check, counted from 1.

        Raises:
            ConditionError: The condition does not hold, and no attempts are left.
        """
        if self.until(state):
            return None
        if attempt >= self.max_attempts:
            raise ConditionError(
                f"The condition still did not hold after {attempt} checks. "
                "Raise Poll's max_attempts or delay to wait longer."
            )
        return whole_seconds(_backed_off(self.delay, self.backoff, attempt, self.max_delay))


def _check_schedule(attempts: int, first: Duration, longest: Duration, backoff: float) -> None:
    if not attempts >= 1:
        raise ValueError(f"max_attempts must be at least 1, not {attempts}.")
    if not backoff > 0:
        raise ValueError(f"backoff must be above 0, not {backoff}.")
    whole_seconds(first, "The first delay")
    whole_seconds(longest, "max_delay")


def _backed_off(first: Duration, backoff: float, attempt: int, longest: Duration) -> float:
    """Return the seconds to wait after an attempt, before any jitter."""
    try:
        return min(in_seconds(first) * float(backoff) ** (attempt - 1), in_seconds(longest))
    except OverflowError:
        return in_seconds(longest)


DEFAULT_RETRY = Retry()
