"""The service as one invocation sees it: tokens, pages, the deadline and injected faults."""

import base64
import os
import time
from collections.abc import Callable, Container
from dataclasses import dataclass

from durable_core import Progress, ServiceError
from durable_core.extend.hosts import Facts, Kinds, Record, Update
from durable_core.limits import MIB
from durable_core.service import CheckpointReply, Event, NewRun, Operation, OperationUpdate, Page
from durable_local._service.execution import Execution, RunStatus, event
from durable_local._service.service import LocalService
from durable_local._service.updates import Refused, check_batch, record_update


@dataclass(frozen=True, kw_only=True)
class Faults:
    """Calls are numbered from 1, across all the invocations of a run and of its successors.

    Checkpoints count, and so do the calls by which `spawn` and `continue_as_new` start a run.
    """

    fail_before_write: int | None = None
    """This call gets an HTTP 500, and stores nothing."""
    fail_after_write: int | None = None
    """This call is stored, but its reply is lost."""
    page_size: int | None = None
    """Pages hold this many operations, and an invocation's first page holds none."""
    replay_always: bool = False
    """End the invocation whenever an operation ends, which exposes a nondeterministic handler."""

    def __post_init__(self) -> None:
        for name in ("fail_before_write", "fail_after_write", "page_size"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


_LONG_AFTER = 8
_PAGE_SIZE = 1000
_PAGE_BYTES = 4 * MIB


class Connection:
    """A `ServiceClient`. It is also an observer, since no update says how large a map is."""

    def __init__(
        self,
        service: LocalService,
        execution: Execution,
        functions: Container[str],
        faults: Faults,
        number_call: Callable[[], int],
        seconds: float,
        should_pause: Callable[[], bool],
        start_run: Callable[[Execution, NewRun], None],
    ) -> None:
        self.deadline = time.monotonic() + seconds
        self.has_stored = False
        self.is_revoked = False
        self._service = service
        self._execution = execution
        self._functions = functions
        self._faults = faults
        self._number_call = number_call
        self._should_pause = should_pause
        self._start_run = start_run
        self._token = _new_token()
        self._listing: list[Operation] = []
        self._progress: dict[str, Progress] = {}
        self._facts: list[Facts] = []
        self._last_long: Update | None = None

    @property
    def has_timed_out(self) -> bool:
        """With the limits lifted, maps still pause at the deadline, but nothing is cut off."""
        return self._service.limits != "lifted" and time.monotonic() >= self.deadline

    def event(self) -> Event:
        execution = self._execution
        self._listing = execution.visible_operations()
        return {
            "DurableExecutionArn": execution.arn,
            "CheckpointToken": self._token,
            "UpdatedOperationIds": list(execution.unseen),
            "InitialExecutionState": {"NextMarker": "0"}
            if self._faults.page_size
            else self._page(0),
        }

    def close(self) -> None:
        self._token = ""

    def take_facts(self, updates: list[Update]) -> None:
        """Those of the next call."""
        self._facts = [each.facts for each in updates]

    def checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        return self._service.transact(lambda: self._checkpoint(arn, token, updates))

    def _checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        service, execution, faults = self._service, self._execution, self._faults
        service.fire_timers()
        self._admit(arn, token)
        number = self._number_call()
        if number == faults.fail_before_write:
            raise ServiceError(f"Injected fault: checkpoint call {number} got HTTP 500.")
        facts, self._facts = self._facts or [Facts()] * len(updates), []
        given = list(map(Update, updates, facts))
        check_batch(execution, given, has_quotas=service.limits != "lifted")
        for update in given:
            record_update(service, execution, self._shortened(update), self._functions)
        self._record_progress()
        service.deliver_messages(checkpointing=execution)
        self.has_stored |= bool(updates)
        self._token = _new_token()
        if number == faults.fail_after_write:
            raise ServiceError(f"Injected fault: the reply to checkpoint {number} was lost.")
        self._listing = [execution.operations[id] for id in execution.unseen]
        should_end = faults.replay_always or (self._should_pause() and not self._is_in_batch())
        self.is_revoked = should_end and self._is_safe_to_replay(updates)
        if self.is_revoked or execution.status != RunStatus.RUNNING:
            self.close()
            return {"NewExecutionState": {"Operations": self._listing}}
        execution.unseen = {}
        return {"CheckpointToken": self._token, "NewExecutionState": self._page(0)}

    def start_run(self, arn: str, new_run: NewRun) -> None:
        self._service.transact(self._service.fire_timers)  # It may have been stopped or timed out.
        self._admit(arn, self._token)
        number = self._number_call()
        if number == self._faults.fail_before_write:
            raise ServiceError(f"Injected fault: call {number}, to start a run, got HTTP 500.")
        self._start_run(self._execution, new_run)
        if number == self._faults.fail_after_write:
            raise ServiceError(
                f"Injected fault: the reply to call {number}, which started a run, was lost."
            )

    def get_state(self, arn: str, token: str, marker: str) -> Page:
        self._admit(arn, token)
        return self._page(int(marker))

    def progressed(self, progress: Progress) -> None:
        self._progress[progress.id] = progress

    def _shortened(self, update: Update) -> Update:
        """After a gather of thousands, thousands more may have seen the same. It is stored once."""
        if len(seen := update.facts.get("After", ())) < _LONG_AFTER:
            return update
        last = self._last_long
        if last and last.wire["Id"] != update.wire["Id"] and seen in (last.facts["After"],):
            return update._replace(facts=update.facts | {"After": {last.wire["Id"]: 0}})
        self._last_long = update
        return update

    def _admit(self, arn: str, token: str) -> None:
        if arn != self._execution.arn:
            raise Refused(f"there is no execution {arn}.")
        is_live = self._execution.status == RunStatus.RUNNING and not self.has_timed_out
        # After an interrupt, the service reads its log again and makes new executions.
        is_live = is_live and self._service.executions[self._execution.index] is self._execution
        if not (is_live and token and token == self._token):
            raise ServiceError(
                "Invalid checkpoint token: it is used up, or its invocation is over."
            )

    def _page(self, start: int) -> Page:
        operations = self._listing[start : start + (self._faults.page_size or _PAGE_SIZE)]
        if self._execution.stored_bytes > _PAGE_BYTES:
            size = 0
            for count, operation in enumerate(operations, start=1):
                size += len(Record(operation).result)
                if size > _PAGE_BYTES:
                    operations = operations[:count]
                    break
        end = start + len(operations)
        return {
            "Operations": operations,
            "NextMarker": str(end) if end < len(self._listing) else "",
        }

    def _record_progress(self) -> None:
        while self._progress:
            id, progress = self._progress.popitem()
            local = {
                "Counts": [progress.total_count, progress.success_count, progress.failure_count]
            }
            self._service.record(self._execution, event("Progress", {"Id": id}, 0, local))

    def _is_in_batch(self) -> bool:
        """Return whether a map is open. Its items may be running before their START is stored."""
        return any(
            operation.get("SubType") in Kinds.BATCHES and operation["Status"] == "STARTED"
            for operation in self._execution.operations.values()
        )

    def _is_safe_to_replay(self, updates: list[OperationUpdate]) -> bool:
        """Not while a step is under way: that would spend an at-most-once attempt."""
        return any(update["Action"] != "START" for update in updates) and not any(
            each["Type"] == "STEP" and each["Status"] == "STARTED"
            for each in self._execution.operations.values()
        )


def _new_token() -> str:
    return base64.b64encode(os.urandom(12)).decode()
