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
    """Faults for `LocalRunner` to inject, to test how a handler recovers from them.

    Calls are numbered from 1, across all the invocations of a run and of its successors.
    Checkpoints count, and so do the calls by which `spawn` and `continue_as_new` start a run.

    Args:
        fail_before_write: The number of a call that gets an HTTP 500, and stores nothing.
        fail_after_write: The number of a call that is stored, but whose reply is lost.
        page_size: Deliver the history in pages of this many operations. An invocation's first page
            then holds none.
        replay_always: End the invocation whenever an operation ends, which exposes a handler that
            is not deterministic.

    Raises:
        ValueError: One of the numbers is not a whole number of at least 1.
    """

    fail_before_write: int | None = None
    fail_after_write: int | None = None
    page_size: int | None = None
    replay_always: bool = False

    def __post_init__(self) -> None:
        for name in ("fail_before_write", "fail_after_write", "page_size"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")


_MIN_SHARED_AFTER_LENGTH = 8
_PAGE_SIZE = 1000
_PAGE_BYTES = 4 * MIB


class Connection:
    """The `ServiceClient` that one invocation is given.

    It is also an observer of progress, since no update says how large a map is.

    Args:
        service: The run's service.
        execution: The execution that is being invoked.
        functions: The names of the functions that it may invoke.
        faults: The faults to inject.
        number_call: Counts a call, and returns its number.
        seconds: How long the invocation may last.
        should_pause: Returns whether to end the invocation as soon as that is safe.
        start_run: Starts a spawned run or a successor.
    """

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
        """Whether the service has ended the invocation early, by giving it no new token."""
        self._service = service
        self._execution = execution
        self._functions = functions
        self._faults = faults
        self._number_call = number_call
        self._should_pause = should_pause
        self._start_run = start_run
        self._token = _new_token()
        self._listing: list[Operation] = []
        """The operations of the last reply, from which its further pages are taken."""
        self._progress: dict[str, Progress] = {}
        self._facts: list[Facts] = []
        self._last_with_long_after: Update | None = None

    @property
    def has_timed_out(self) -> bool:
        """Whether the invocation is out of time. With lifted limits only its maps heed that."""
        return self._service.limits != "lifted" and time.monotonic() >= self.deadline

    def event(self) -> Event:
        """Return the event with which Lambda would invoke the handler."""
        execution = self._execution
        self._listing = execution.visible_operations()
        first_page: Page = {"NextMarker": "0"} if self._faults.page_size else self._page(0)
        return {
            "DurableExecutionArn": execution.arn,
            "CheckpointToken": self._token,
            "UpdatedOperationIds": list(execution.unseen),
            "InitialExecutionState": first_page,
        }

    def close(self) -> None:
        """Refuse all further calls, such as those of a thread that outlives the invocation."""
        self._token = ""

    def take_facts(self, updates: list[Update]) -> None:
        """Keep the facts of the next checkpoint's updates, since the call has no place for them."""
        self._facts = [update.facts for update in updates]

    def checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        return self._service.transact(lambda: self._checkpoint(arn, token, updates))

    def _checkpoint(self, arn: str, token: str, updates: list[OperationUpdate]) -> CheckpointReply:
        service = self._service
        execution = self._execution
        faults = self._faults
        service.fire_timers()
        self._check_token(arn, token)
        number = self._number_call()
        if number == faults.fail_before_write:
            raise ServiceError(f"Injected fault: checkpoint call {number} got HTTP 500.")

        facts = self._facts or [Facts()] * len(updates)
        self._facts = []
        batch = list(map(Update, updates, facts))
        check_batch(execution, batch, has_quotas=service.limits != "lifted")
        for update in batch:
            record_update(service, execution, self._share_long_after(update), self._functions)
        self._record_progress()
        service.deliver_messages(checkpointing=execution)
        if updates:
            self.has_stored = True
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
        self._check_token(arn, self._token)
        number = self._number_call()
        if number == self._faults.fail_before_write:
            raise ServiceError(f"Injected fault: call {number}, to start a run, got HTTP 500.")
        self._start_run(self._execution, new_run)
        if number == self._faults.fail_after_write:
            raise ServiceError(
                f"Injected fault: the reply to call {number}, which started a run, was lost."
            )

    def get_state(self, arn: str, token: str, marker: str) -> Page:
        self._check_token(arn, token)
        return self._page(int(marker))

    def progressed(self, progress: Progress) -> None:
        self._progress[progress.id] = progress

    def _share_long_after(self, update: Update) -> Update:
        """Return the update, with a long `After` replaced by a reference to an equal one.

        The fact `After` lists what an operation has seen. After a gather of thousands, thousands
        more operations may have seen the same, and that would take quadratic space.
        """
        seen = update.facts.get("After", ())
        if len(seen) < _MIN_SHARED_AFTER_LENGTH:
            return update
        last = self._last_with_long_after
        if last and last.wire["Id"] != update.wire["Id"]:
            last_seen = last.facts["After"]
            if seen is last_seen or seen == last_seen:  # The first test saves a long comparison.
                return update._replace(facts=update.facts | {"After": {last.wire["Id"]: 0}})
        self._last_with_long_after = update
        return update

    def _check_token(self, arn: str, token: str) -> None:
        """Raise unless the call has the current token of an invocation that is still live."""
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
        """Return the page of the listing that begins at `start`, limited in count and in bytes."""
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
        """Return whether the call has ended an operation, and left no step under way.

        To end the invocation during a step would spend an at-most-once attempt.
        """
        if all(update["Action"] == "START" for update in updates):
            return False
        return not any(
            operation["Type"] == "STEP" and operation["Status"] == "STARTED"
            for operation in self._execution.operations.values()
        )


def _new_token() -> str:
    return base64.b64encode(os.urandom(12)).decode()
