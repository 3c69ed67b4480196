"""The client and its handle on a run, which behave the same over every backend."""

import json
import os
import time
from abc import ABC
from datetime import UTC, datetime, timedelta
from typing import Any, Self

from durable_core._basics.delays import Duration, in_seconds
from durable_core._basics.errors import DurableError
from durable_core._basics.run_names import NAME_RULE, is_valid_run_name
from durable_core._client.backend import ClientBackend, RunBackend, RunStatus, check_not_ended
from durable_core._client.callbacks import AnswerableCallback
from durable_core._client.errors import RunnerError
from durable_core._client.sealing import seal_message
from durable_core._history.chains import Succession
from durable_core._serde.plain import PLAIN
from durable_core._serde.text import size_in_bytes
from durable_core.limits import INVOKE_BYTES

_EMPTY_EVENT: Any = {}

# The pauses between two looks at a run's status grow like this, in seconds.
_FIRST_PAUSE = 0.005
_PAUSE_GROWTH = 1.5


class RunHandle:
    """A run, as an application holds it. Each attribute is read anew, and so is always current."""

    def __init__(self, backend: RunBackend) -> None:
        self.name = backend.name
        self._backend = backend

    @property
    def status(self) -> RunStatus:
        """`RUNNING`, also while the run waits, or else how it has ended."""
        return self._backend.status()

    @property
    def result(self) -> Any:
        """The handler's result, decoded from plain JSON. It is None until the run has succeeded."""
        return json.loads(self._backend.outcome().result or "null")

    @property
    def error(self) -> DurableError | None:
        """The error that ended the run, or None."""
        error = self._backend.outcome().error
        if not error:
            return None
        return DurableError.as_raised(error)

    @property
    def state(self) -> Any:
        """The value that the run last gave to `ctx.set_state`, or None."""
        return self._backend.custom_state()

    def wait(self, timeout: Duration | None = None) -> Self:
        """Return this run once it has ended, whether or not it has succeeded.

        Args:
            timeout: How long to wait, as a number of seconds or a timedelta. None has no limit.

        Raises:
            TimeoutError: The run is still running after `timeout`. The run itself goes on.
        """
        seconds = float("inf") if timeout is None else in_seconds(timeout)
        deadline = time.monotonic() + seconds
        longest_pause = self._backend.max_poll_seconds
        pause = max(_FIRST_PAUSE, longest_pause / 20)
        while self.status == RunStatus.RUNNING:
            remaining = deadline - time.monotonic()
            if remaining <= 0:
                raise TimeoutError(f"The run {self.name!r} has not ended in {seconds:g} seconds.")
            time.sleep(min(pause, remaining))
            pause = min(_PAUSE_GROWTH * pause, longest_pause)
        return self

    def send(self, inbox: str, text: str, *, id: str | None = None) -> None:
        """Send a message to one of the run's inboxes, and return once it is accepted.

        Args:
            inbox: The inbox's name.
            text: The message. Pass `json.dumps(value)` for a structure.
            id: Makes the call safe to repeat. If this inbox has already been sent a message with
                the same id, this one is dropped, even if the run has ended since.

        Raises:
            RunEndedError: The run has ended.
            TypeError: The inbox's name or the message is not text.
            ValueError: The message is too large.
        """
        message = seal_message(inbox, text, id)
        self._backend.send(message.inbox, message.text)

    def callback(self, name: str) -> AnswerableCallback:
        """Return one of the run's open callbacks, so that it can be answered.

        Args:
            name: The callback's name, path or id.

        Raises:
            RunEndedError: The run has ended.
            LookupError: No such callback is open.
        """
        if not isinstance(name, str):
            raise TypeError(f"A callback's name must be text, not {name!r}.")
        try:
            return self._backend.find_callback(name)
        except LookupError:
            check_not_ended(self.name, self.status)
            raise

    def cancel(self) -> None:
        """Ask the run to wind up, without waiting for it to end. Asking again does nothing.

        A running step is stored. Then `Cancelled` is raised in the handler, and its undo steps run.

        Raises:
            RunEndedError: The run has ended.
            RunnerError: Its handler is not `@durable(cancellable=True)`, or AWS has not begun to
                execute it within two minutes.
        """
        self._backend.cancel()

    def stop(self) -> None:
        """End the run as STOPPED, without running any undo step.

        Raises:
            RunEndedError: The run has ended.
        """
        self._backend.stop()

    def __repr__(self) -> str:
        return f"<RunHandle {self.name!r}>"


class BaseClient(ABC):  # noqa: B024
    """Starts and finds the runs of one function. It may be shared between threads.

    Other packages subclass it. A subclass only makes its backend, and passes that to `__init__`.
    """

    def __init__(self, backend: ClientBackend) -> None:
        self._backend = backend

    def start(self, event: Any = _EMPTY_EVENT, name: str | None = None) -> RunHandle:
        """Start a run, and return at once. None of it executes in this process.

        Args:
            event: The handler's input, which is sent as plain JSON.
            name: 1 to 64 letters, digits, `_` and `-`. By default one is made up. If a run has
                this name and the same input, it is returned, so the call is safe to repeat.

        Raises:
            RunExistsError: A run has this name and another input.
            RunnerError: The name is not valid, or the input is too large.
        """
        name, payload = prepare_start(event, name)
        return RunHandle(self._backend.start(name, payload))

    def get(self, name: str) -> RunHandle:
        """Return an existing run. This never creates one.

        Args:
            name: The run's name.

        Raises:
            RunNotFoundError: There is no run with this name.
        """
        if not isinstance(name, str):
            raise TypeError(f"A run's name must be text, not {name!r}.")
        return RunHandle(self._backend.find(name))

    def list(
        self,
        status: str | None = None,
        since: datetime | timedelta | None = None,
        limit: int = 100,
    ) -> list[RunHandle]:
        """Return the function's runs, the newest first.

        Args:
            status: Only runs with this status, such as "RUNNING" or "FAILED".
            since: Only runs that started after this aware datetime, or within this timedelta.
            limit: The most runs to return.
        """
        if isinstance(limit, bool) or not isinstance(limit, int) or limit < 1:
            raise ValueError(f"limit must be a whole number, at least 1, not {limit!r}.")
        runs = self._backend.list(_parse_status(status), _parse_since(since), limit)
        return [RunHandle(run) for run in runs]


def prepare_start(event: Any, name: str | None) -> tuple[str, str]:
    """Return a new run's name and its input as JSON text, or raise if Lambda would refuse them."""
    if name is None:
        # Two runs that got the same name would be taken for one, so the name is long.
        name = f"run-{os.urandom(12).hex()}"
    if not isinstance(name, str):
        raise TypeError(f"A run's name must be text, not {name!r}.")
    if not is_valid_run_name(name):
        raise RunnerError(f"On AWS a run's name is {NAME_RULE}: {name!r}.")
    payload = PLAIN.dumps(event)
    size = size_in_bytes(payload)
    if size > INVOKE_BYTES:
        raise RunnerError(f"The input has {size:,} bytes, and may have {INVOKE_BYTES:,}.")
    if Succession.read(payload, name) is not None:
        raise RunnerError("The input is that of a successor, which only continue_as_new may start.")
    return name, payload


def is_same_input(text: str, other_text: str) -> bool:
    """Return whether two JSON texts differ at most in their spacing and the order of keys."""
    return text == other_text or _canonical(text) == _canonical(other_text)


def _canonical(text: str) -> str:
    return json.dumps(json.loads(text), sort_keys=True)


def _parse_status(status: str | None) -> RunStatus | None:
    if status is None:
        return None
    if not isinstance(status, str) or status.upper() not in RunStatus.__members__:
        raise ValueError(f"status must be one of {', '.join(RunStatus)}, not {status!r}.")
    return RunStatus(status.upper())


def _parse_since(since: datetime | timedelta | None) -> datetime | None:
    if since is None:
        return None
    if isinstance(since, timedelta):
        return datetime.now(UTC) - since
    if not isinstance(since, datetime):
        raise TypeError(f"since must be a datetime or a timedelta, not {since!r}.")
    if since.utcoffset() is None:
        raise ValueError("since needs a time zone, as in datetime.now(UTC).")
    return since
