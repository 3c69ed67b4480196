"""Durations as users give them, and as the service takes them."""

import math
from datetime import timedelta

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
