"""What a worker tells its supervisor."""

import math
from typing import NamedTuple

from durable_local._server.sources import Sources


class Loaded(NamedTuple):
    """The worker is ready for its first run."""

    plain_functions: frozenset[str]
    """The names of the functions that are not durable."""
    sources: Sources


class NotLoaded(NamedTuple):
    """The worker could not load the handlers, and exits."""

    reason: str


class Invoking(NamedTuple):
    """An invocation of one of the run's handlers is about to begin."""

    is_root: bool
    """Whether it is the run's own handler, and not that of a function which the run invoked."""


class Released(NamedTuple):
    """The worker has ended its run's turn, and is ready for another run."""

    status: str | None
    """The run's status as the log shows it, or None if the worker found nothing to do."""
    reason: str = ""
    deadline: float = math.inf
    """When a blocked run must be taken up again to time it out, in epoch milliseconds."""


BLOCKED = "blocked"
"""The status of a run that this server's code cannot continue."""
RETRY_REFUSED = "retry refused"
"""What the log shows for a run that stays as it had ended."""
INTERRUPTED = "interrupted"
"""The status of a run that was cut short, and will be taken up again."""

Report = Loaded | NotLoaded | Invoking | Released
