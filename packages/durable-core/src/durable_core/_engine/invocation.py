"""What all the operations of one invocation share, and how they reach users' functions.

Operations are written once, as blocking code. In an async handler they run beside an event loop,
which they must not block, and durable_parallel gives them a `Bridge` that yields to it.
"""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import AbstractContextManager, ExitStack, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

from durable_core._basics.errors import UsageError
from durable_core._engine.runner_settings import NO_RUNNER, RunnerSettings
from durable_core._history.chains import Succession
from durable_core._history.ids import operation_id
from durable_core._history.notifier import Notifier
from durable_core._history.tracing import Trace
from durable_core._serde.storage import DEFAULT_STORAGE, Storage

T = TypeVar("T")


class Bridge(ABC):
    """The contract through which operations call code that may take long.

    An operation calls these methods as blocking functions. Each implementation decides what the
    thread does meanwhile. A bridge is pickled for worker processes, so it must hold no state.
    """

    is_async: bool
    """Whether child contexts and branches may be async functions."""

    @abstractmethod
    def block(self, fn: Callable[[], T]) -> T:
        """Do slow work of the SDK's own."""

    @abstractmethod
    def call(self, fn: Callable[[], T]) -> T:
        """Call a step's function."""

    @abstractmethod
    def wait_for(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        """Await what a step's function has returned, and cancel it after `timeout` seconds."""

    @abstractmethod
    def run_body(self, scope: Any, body: Coroutine[Any, Any, T]) -> T:
        """Run the async function of a handler, a child context or a branch, in its `Scope`."""


class SequentialBridge(Bridge):
    """The bridge of a plain handler, which simply blocks."""

    is_async = False

    def block(self, fn: Callable[[], T]) -> T:
        return fn()

    def call(self, fn: Callable[[], T]) -> T:
        return fn()

    def wait_for(self, awaitable: Awaitable[T], timeout: float | None = None) -> T:
        from durable_core._basics.loops import run_to_end

        return run_to_end(awaitable, timeout)  # type: ignore[no-any-return]

    def run_body(self, scope: Any, body: Coroutine[Any, Any, T]) -> T:
        body.close()
        name = getattr(body, "__qualname__", body)
        raise UsageError(
            f"{name} is async, but in a plain handler only a step's function may be. "
            "Make it a plain def, or make the handler async."
        )


SEQUENTIAL = SequentialBridge()


class Extensions:
    """The hooks through which another package takes over, without core importing it."""

    claim_input: "Callable[[Invocation], Callable[[str, Any], Any] | None] | None" = None
    """A function that may return a handler to run in place of the user's, given the input."""

    head_start: Callable[[Callable[..., Any]], AbstractContextManager[object]] = nullcontext
    """A local job that is new runs its handler inside this, which may start workers for it."""

    async_bridge: Bridge | None = None
    """The bridge for async handlers, which durable_parallel sets when it is imported."""

    is_serving: ContextVar[bool] = ContextVar("is_serving", default=False)
    """Whether the caller runs inside a handler, and not while its module is imported."""


LEVEL_KEY = "__recursive_level"
CONTEXT_FIELDS = (
    "aws_request_id",
    "function_name",
    "function_version",
    "invoked_function_arn",
    "log_group_name",
    "log_stream_name",
    "memory_limit_in_mb",
    "tenant_id",
)


class LambdaContextCopy:
    """The Lambda context as another process sees it."""

    def __init__(self, context: object, deadline: float) -> None:
        vars(self).update({name: getattr(context, name, None) for name in CONTEXT_FIELDS})
        self._deadline = deadline

    def get_remaining_time_in_millis(self) -> int:
        """Return the time until the invocation's deadline, which is capped if there is none."""
        seconds_left = max(0, self._deadline - time.monotonic())
        return int(min(seconds_left * 1000, 2**31))


@dataclass(eq=False, repr=False)
class Invocation:
    """What all the code that runs in one invocation of a handler has in common."""

    execution_arn: str
    input_text: str
    lambda_context: Any
    execution_name: str = ""
    succession: Succession | None = None
    """What the execution was told by its predecessor, if `continue_as_new` has started it."""
    announce_steps: bool = False
    runner: RunnerSettings = NO_RUNNER
    deadline: float = math.inf
    """When the invocation must end, on the monotonic clock that a machine's processes share."""
    notifier: Notifier = field(default_factory=Notifier)
    storage: Storage = DEFAULT_STORAGE
    started: float = 0
    """When the execution started, in epoch seconds."""
    has_run_step: bool = False
    """Whether the handler itself, outside any branch, has run a step."""
    only_replays: bool = False
    """Whether it only checks code against a saved history, and so has to reach every record."""
    has_late_starts: bool = True
    """Whether the history may say of anything that it has started late. See late_starts.py."""
    purpose: str = ""
    """A label for the kind of work. Only work with the same label shares warm worker processes."""
    key_prefix: str | None = None
    """What idempotency keys are derived from, if that is not the execution's ARN."""
    trace: Trace | None = None
    bridge: Bridge = SEQUENTIAL
    at_end: ExitStack = field(default_factory=ExitStack)
    """The clean-up that runs when the invocation ends."""

    def now(self) -> float:
        """Return the service's time, in epoch seconds."""
        return time.time() + self.runner.clock_skew

    @cached_property
    def input(self) -> Any:
        """A copy of the input that the handler cannot have changed."""
        return json.loads(self.input_text)

    @property
    def recursive_level(self) -> int:
        """How many `recurse(with_level=True)` calls lie above this execution."""
        if not isinstance(self.input, dict):
            return 0
        level = self.input.get(LEVEL_KEY)
        return level if type(level) is int else 0

    def idempotency_key(self, id: str) -> str:
        """Return an operation's key. It changes only if a retry runs a succeeded step again."""
        rerun_count = self.runner.reruns.get(id)
        if rerun_count:
            id = f"{id}-{rerun_count}"
        return operation_id(self.key_prefix or self.execution_arn, id)

    def derive_keys_from(self, prefix: str) -> None:
        """Derive idempotency keys from `prefix`, and not from this execution's ARN.

        An execution that does another's work calls this, so that its steps keep their keys if the
        work is started again in a new execution.
        """
        self.key_prefix = prefix

    def allow_async(self) -> None:
        """Switch to the async bridge, so that child contexts and branches may be async too."""
        if Extensions.async_bridge is None:
            raise UsageError("An async handler needs durable-parallel. Install it, and import it.")
        self.bridge = Extensions.async_bridge

    def portable(self) -> Self:
        """Return a copy for another process, without any of the user's objects.

        The storage and a test's stand-ins have to be sent separately.
        """
        return replace(
            self,
            lambda_context=LambdaContextCopy(self.lambda_context, self.deadline),
            runner=self.runner.without_functions(),
            succession=None,
            notifier=Notifier(),
            storage=DEFAULT_STORAGE,
            at_end=ExitStack(),
        )
