"""A run in the local service. Without its handler it can be looked at, answered and stopped."""

from functools import partial
from typing import Any

from durable_core import RunEndedError
from durable_core.extend.clients import (
    CANCEL_REQUEST_ID,
    STOPPED,
    id_envelope,
    not_cancellable,
    pick_callbacks,
)
from durable_local._runs.run import OpenCallback, RunSource, check_running, open_in
from durable_local._service.execution import Execution, RunStatus, event
from durable_local._service.log import state_of
from durable_local._service.service import LocalService


class LocalSource(RunSource):
    """A run in the local service. `Driver` adds what needs the run's handler."""

    def __init__(self, service: LocalService) -> None:
        self.service = service

    def read(self, path: str | None = None) -> Execution:
        self.service.refresh()
        return self.service.root

    def state(self) -> str:
        self.service.refresh()
        return state_of(self.service.state, self.service.log)

    def callbacks(self) -> list[OpenCallback]:
        """Return the open callbacks, including those of the executions that the run has invoked."""
        return [self._callback(execution, id) for execution, id in self._open_callbacks()]

    def find_callback(self, name: str) -> OpenCallback:
        """Return the open callback that matches, and prefer one that the run still waits for."""

        def rank(place: tuple[Execution, str]) -> tuple[bool, bool]:
            execution, id = place
            return self.service.is_abandoned(execution, id), id not in execution.awaited

        awaited_first = sorted(self._open_callbacks(), key=rank)
        callbacks = [self._callback(execution, id) for execution, id in awaited_first]
        return pick_callbacks(callbacks, name)[0]

    def stop(self) -> None:
        def end() -> None:
            check_running(self.service.root)
            self.service.finish(self.service.root, "Stopped", error=STOPPED)

        self.service.transact(end)

    def stop_survivors(self) -> list[str]:
        """Stop the invoked functions that have outlived the run, and return their names."""

        def end() -> list[str]:
            survivors = self.service.survivors()
            for execution in survivors:
                self.service.finish(execution, "Stopped", error=STOPPED)
            return sorted({execution.function for execution in survivors})

        return self.service.transact(end)

    def cancel(self) -> None:
        service = self.service

        def request() -> None:
            service.fire_timers()
            check_running(service.root)
            if not self._may_be_cancellable():
                raise not_cancellable(service.run_name)
            if service.cancel_requested_at is None:
                entry = {"EventType": "CancelRequested", "SentAt": service.next_moment()}
                service.record(None, entry)
                service.deliver_messages()

        service.transact(request)

    def _may_be_cancellable(self) -> bool:
        """Return False if the run's handler is known not to allow a cancellation."""
        root = self.service.root
        chain = self.service.chain
        if CANCEL_REQUEST_ID in root.operations:
            return True
        if root.is_cancellable is not None:
            return root.is_cancellable
        return chain is None or chain.is_cancellable is not False

    def send(self, inbox: str, sealed: str) -> None:
        service = self.service
        envelope = id_envelope(sealed)

        def queue() -> None:
            if envelope and service.mail.has_been_sent(envelope):
                return
            service.fire_timers()
            check_running(service.root)
            sent = {"EventType": "MessageSent", "Inbox": inbox, "Text": sealed}
            service.record(None, {**sent, "SentAt": service.next_moment()})
            service.deliver_messages()

        service.transact(queue)

    def _open_callbacks(self) -> list[tuple[Execution, str]]:
        self.service.refresh()
        if not self.service.has_work_left:
            return []
        return open_in(self.service.executions)

    def _callback(self, execution: Execution, id: str) -> OpenCallback:
        return OpenCallback(execution, id, partial(self._send, execution.arn, id))

    def _send(self, arn: str, id: str, callback: OpenCallback, name: str, **details: Any) -> None:
        """Record an answer or a heartbeat, as the event `name`, if the callback is still open."""
        service = self.service

        def answer() -> None:
            service.fire_timers()
            # A successor may have a callback with the same operation id.
            execution = next(
                (candidate for candidate in service.executions if candidate.arn == arn), None
            )
            closed = f"The callback {callback.path!r} is closed"
            if execution is None or execution.status != RunStatus.RUNNING:
                raise RunEndedError(f"{closed}: its execution has ended.")
            operation = execution.operations.get(id)
            if operation is None:
                raise RunEndedError(f"{closed}: a retry has taken it out.")
            if operation["Status"] != "STARTED":
                raise RunEndedError(f"{closed}: {operation['Status']}.")
            service.record(execution, event(name, operation, service.next_moment(), **details))

        service.transact(answer)
