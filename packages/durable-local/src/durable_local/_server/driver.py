"""Drives one run for a server: in real time, and only with code that matches its history."""

import time
from collections import Counter
from collections.abc import Callable
from functools import partial

from durable_local._errors import OutageError, RunnerError, StoreError
from durable_local._retry.changes import Plan
from durable_local._runner.driver import Driver
from durable_local._runner.edit_check import refuse_edited_steps
from durable_local._runner.replay import find_difference, find_mismatch
from durable_local._runner.settings import Changes, Settings, is_durable
from durable_local._service.execution import Execution, RunStatus
from durable_local._service.service import LocalService

_CODE_KEY = "served"
# A run that is always due, such as one with a busy inbox, then lets the others have a turn.
_INVOCATIONS_PER_TURN = 100


class NotDue(RunnerError):
    """The run needs no server now, since another has dealt with it."""


class RetryRefused(RunnerError):
    """The retry that was requested has been dropped, and the run is as it had ended."""


class ServerDriver(Driver):
    """Drives a served run for one turn. It skips no time, and leaves spawned runs to the server.

    Args:
        service: The run's service.
        settings: The server's handlers and options.
        code: A digest of the current code of each function that is served, by its name.
        block: Marks the run as blocked, with a reason.
    """

    def __init__(
        self,
        service: LocalService,
        settings: Settings,
        code: dict[str, str],
        block: Callable[[str], None],
    ) -> None:
        super().__init__(service, settings)
        self._code = code
        self._block = block
        self._has_attached = False
        self._due_execution: int | None = None
        """The index of the execution to invoke next."""

    def take_turn(self, note_invocation: Callable[[Execution], None]) -> None:
        """Invoke what is due, until the run has no work left or has to wait."""
        self._attached(partial(self._invoke_what_is_due, note_invocation))

    def _invoke_what_is_due(self, note_invocation: Callable[[Execution], None]) -> None:
        # Writers take turns, so each transaction counts. The one that ends an invocation also
        # chooses the next, or else records that the runner has detached.
        service = self.service
        invocations: Counter[int] = Counter()
        while self._due_execution is not None and not self._settings.should_pause():
            execution = service.executions[self._due_execution]
            if invocations[execution.index] >= _INVOCATIONS_PER_TURN:
                return
            self._check_can_end(execution, invocations=0)
            invocations[execution.index] += 1
            note_invocation(execution)
            self.invoker.invoke(execution, self._choose_next)

    def _choose_next(self) -> None:
        execution = self._next_due(allowance=lambda: 0)
        if execution is None:
            self._due_execution = None
            self._detach()
        else:
            self._due_execution = execution.index

    def _note_attached(self) -> None:
        self._has_attached = True
        self._record_code(self._code)
        self._choose_next()

    def _note_refusal(self, error: RunnerError) -> None:
        """Block the run, or drop its request for a retry, if this code cannot go on with it."""
        if isinstance(error, NotDue | OutageError | StoreError):
            return
        if self._has_attached:
            # The mismatch lay beyond a new step. The next server must check as strictly again.
            self.service.transact(partial(self._record_code, {}))
        elif self.service.retry_request:
            refusal = {"EventType": "RetryRefused", "Reason": str(error)}
            self.service.transact(partial(self.service.record, None, refusal))
            raise RetryRefused(str(error)) from error
        self._block(str(error))

    def _record_code(self, code: dict[str, str]) -> None:
        if self.service.fingerprints.get(_CODE_KEY) != code:
            entry = {"EventType": "Fingerprinted", "Key": _CODE_KEY, "Parts": code, "Anew": False}
            self.service.record(None, entry)

    def _check_for_edits(self, plan: Plan | None) -> None:
        """Raise `RunnerError`, before anything is stored, if the run must not go on here."""
        service = self.service
        if plan is None and not self._needs_server():
            raise NotDue
        if plan is None and self._has_passed_deadline():
            service.transact(service.fire_timers)  # A timeout needs no code that matches.
            if not service.has_work_left:
                return
        if not is_durable(self._settings.handler):
            raise RunnerError(f"{service.root.function} is not durable. Decorate it with @durable.")
        if plan is None and not service.root.invocations:
            return  # No history will be replayed.
        stored = service.fingerprints.get(_CODE_KEY, {})
        functions = {execution.function for execution in service.executions}
        is_edited = any(stored.get(name) != self._code.get(name) for name in functions)
        if plan is None:
            self._refuse_mismatch(is_edited)
        changes = Changes(anything=is_edited, code=is_edited)
        reader = self._blob_reader()
        refuse_edited_steps(service, self.invoker, plan, changes, reader, can_resume=False)

    def _refuse_mismatch(self, is_edited: bool) -> None:
        """Replay each running execution, and raise `RunnerError` if the code does not match."""
        blobs = self.service.log.blobs
        for execution in self.service.executions:
            has_history = len(execution.operations) > 1
            if execution.status != RunStatus.RUNNING or not has_history:
                continue
            handler = self.invoker.handler_of(execution)
            if is_edited:
                difference = find_difference(execution, handler, blobs, may_fail=True)
            else:
                difference = find_mismatch(execution, handler, blobs)
            if difference:
                raise RunnerError(difference)

    def _needs_server(self) -> bool:
        due = self.service.due
        return due is not None and due <= 1000 * time.time()

    def _has_passed_deadline(self) -> bool:
        deadline = self.service.next_deadline()
        return deadline is not None and deadline <= 1000 * time.time()
