"""What workers tell the scheduler. `key` is the task's."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from durable_core.extend.operations import Outcome, Update, Verdict


class Ended(NamedTuple):
    key: int
    updates: Sequence[Update]
    """They close the branch. The scheduler posts them, so that the worker need not wait."""
    outcome: Outcome
    has_written: bool
    has_unstored: bool
    """Whether the outcome may rest on a pure step that is not stored yet."""


class Suspended(NamedTuple):
    key: int
    awaits: Mapping[str, str]
    out_of_time: bool
    has_written: bool


class Halted(NamedTuple):
    key: int
    signal: BaseException


class Died(NamedTuple):
    """The task's worker process died."""

    key: int
    cause: str
    stack: str
    verdicts: Mapping[int, Verdict]


class Killed(NamedTuple):
    """The task's worker process was killed, because an attempt ran past its timeout."""

    key: int
    attempt: str
    verdicts: Mapping[int, Verdict]


class Declined(NamedTuple):
    """The worker process was exiting, and never began the task."""

    key: int


class Woken(NamedTuple):
    """A record that the suspended branch awaits has changed."""

    key: int


Report = Ended | Suspended | Halted | Died | Killed | Declined | Woken
