"""Durations, and the delays after which to try again or to look again."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from datetime import timedelta
from typing import Any, Generic, Literal, Self, TypeVar

from durable_core._basics.errors import ConditionError, DurableError
from durable_core._basics.failure import members
from durable_core.limits import DELAY_SECONDS

Duration = timedelta | float


def in_seconds(duration: Duration, what: str = "A duration") -> float:
    seconds = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if isinstance(seconds, bool) or not isinstance(seconds, int | float):
        raise TypeError(f"{what} must be a timedelta or a number of seconds, not {duration!r}.")
    if not seconds >= 0:  # written so that NaN is refused too
        raise ValueError(f"{what} must not be negative, but is {seconds} seconds.")
    return seconds


def whole_seconds(duration: Duration, what: str = "A duration", most: int = DELAY_SECONDS) -> int:
    """Round up to the service's unit. Its shortest delay is one second."""
    seconds = in_seconds(duration, what)
    if seconds > most:
        raise ValueError(f"{what} may be at most {most:,} seconds, but is {seconds:,}.")
    return max(1, math.ceil(seconds))


S = TypeVar("S")

RetryStrategy = Callable[[Exception, int], Duration | None]
PollStrategy = Callable[[S, int], Duration | None]

_LEAST_SHARE = {"full": 0.0, "half": 0.5, "none": 1.0}


def random_fraction() -> float:
    """Drawing from the global generator would disturb a seeded one."""
    from random import SystemRandom  # it would slow every worker's start

    return SystemRandom().random()


@dataclass(frozen=True)
class Retry:
    """Exponential back-off. `on` is an exception class, several of them, or a predicate."""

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
        return cls(max_attempts=1)

    def __call__(self, error: Exception, attempt: int) -> int | None:
        """The seconds to wait after the failed `attempt`, counted from 1, or None to give up."""
        if attempt >= self.max_attempts or not self._covers(error):
            return None
        delay = _backed_off(self.initial_delay, self.backoff, attempt, self.max_delay)
        least = _LEAST_SHARE[self.jitter]
        return whole_seconds(delay * (least + (1 - least) * random_fraction()))

    def _covers(self, error: Exception) -> bool:
        if not isinstance(self.on, type | tuple | list):
            return self.on(error)
        kinds = (self.on,) if isinstance(self.on, type) else tuple(self.on)
        return any(
            each.caused_by(*kinds) if isinstance(each, DurableError) else isinstance(each, kinds)
            for each in members(error)
        )


@dataclass(frozen=True)
class Poll(Generic[S]):
    """Check again and again until `until(state)` holds."""

    until: Callable[[S], object]
    _: KW_ONLY
    delay: Duration = 5
    backoff: float = 1.0
    max_delay: Duration = 300
    max_attempts: int = 60

    def __post_init__(self) -> None:
        _check_schedule(self.max_attempts, self.delay, self.max_delay, self.backoff)

    def __call__(self, state: S, attempt: int) -> int | None:
        """The seconds to wait before the next check, or None if the condition holds."""
        if self.until(state):
            return None
        if attempt >= self.max_attempts:
            raise ConditionError(
                f"The condition still did not hold after {attempt} checks. "
                "Raise Poll's max_attempts or delay to wait longer."
            )
        return whole_seconds(_backed_off(self.delay, self.backoff, attempt, self.max_delay))


def _check_schedule(attempts: Any, first: Duration, longest: Duration, backoff: float) -> None:
    if not attempts >= 1:
        raise ValueError(f"max_attempts must be at least 1, not {attempts}.")
    if not backoff > 0:
        raise ValueError(f"backoff must be above 0, not {backoff}.")
    whole_seconds(first, "The first delay")
    whole_seconds(longest, "max_delay")


def _backed_off(first: Duration, backoff: float, attempt: int, longest: Duration) -> float:
    try:
        return min(in_seconds(first) * float(backoff) ** (attempt - 1), in_seconds(longest))
    except OverflowError:
        return in_seconds(longest)


DEFAULT_RETRY = Retry()
