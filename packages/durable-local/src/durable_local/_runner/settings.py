"""What a runner is given: its settings and its handlers, and what those declare."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from durable_core import Observer
from durable_core.extend.hosts import Storage
from durable_local._runner.registry import Runs
from durable_local._runner.stand_ins import StandIns
from durable_local._runner.waiting import ShowWait
from durable_local._service.connection import Faults
from durable_runtime import DurableHandler

Handler = Callable[[Any, Any], Any]


class Changes(NamedTuple):
    """What is known to have changed since a run was last driven."""

    anything: bool
    """Whether any code or data may have changed."""
    code: bool = False
    """Whether a function or a class is known to have changed."""


@dataclass(frozen=True)
class Settings:
    """How a runner drives its runs. `LocalRunner` explains the fields that it takes as options."""

    handler: Handler
    function_name: str
    functions: Mapping[str, Handler]
    invocation_timeout: float
    max_invocations: int
    faults: Faults
    announce_steps: bool
    observers: Sequence[Observer]
    steps: StandIns
    runs: Runs
    """Where spawned runs are added and found."""
    limits: str | None = None
    """Whether a job has Lambda's limits "lifted" or keeps them "strict". A test has None."""
    show_wait: ShowWait | None = None
    """If this is given, the runner sleeps through short waits, and skips none."""
    note_map: Callable[[str, str, Any], None] | None = None
    """Is called with the id, the path and the function of each map that the handler reaches."""
    find_changes: Callable[[], Changes] | None = None
    """Tells what has changed since the run was last driven. Only a job can know that."""
    should_pause: Callable[[], bool] = lambda: False
    """If it returns True, an invocation ends as soon as its running steps are stored."""
    refuses_mismatch: bool = False
    """Whether code that does not match the history raises `RunnerError`, and fails no run."""


def storage_of(handler: Handler) -> Storage | None:
    """Return the storage that a durable handler has asked for, or None for any other function."""
    inner = _durable_handler_in(handler)
    return None if inner is None else inner.__durable__


def is_cancellable(handler: Handler) -> bool | None:
    """Return whether a handler allows `run.cancel()`, or None if a decorator hides that."""
    inner = _durable_handler_in(handler)
    return None if inner is None else inner.cancellable


def _durable_handler_in(handler: Handler) -> DurableHandler | None:
    inner = inspect.unwrap(handler, stop=lambda wrapper: isinstance(wrapper, DurableHandler))
    return inner if isinstance(inner, DurableHandler) else None


def is_durable(handler: Handler) -> bool:
    """Return whether a handler has `@durable`, perhaps below decorators that use `wraps`."""
    return storage_of(handler) is not None
