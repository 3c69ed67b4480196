"""Starts the runs that `spawn` and `continue_as_new` ask the local service for."""

import json
from collections.abc import Callable, Container
from contextlib import suppress

from durable_core import Blobs, RunExistsError, SerializationError, ServiceError
from durable_core.extend.hosts import Storage
from durable_core.service import NewRun
from durable_local._runner.registry import Runs
from durable_local._service.execution import Execution
from durable_local._service.log import Log
from durable_local._service.service import LocalService, execution_started
from durable_local._service.updates import function_not_found, resolve_function


class NewRuns:
    """Starts runs for the executions of one run."""

    def __init__(
        self,
        service: LocalService,
        runs: Runs,
        functions: Container[str],
        is_durable: Callable[[str], bool],
    ) -> None:
        """`is_durable` is asked about the names in `functions`."""
        self.spawned: list[str] = []
        """The names of the runs that have been started, until a driver takes them."""
        self._service = service
        self._runs = runs
        self._functions = functions
        self._is_durable = is_durable

    def start(self, execution: Execution, new_run: NewRun) -> None:
        """Start a run, unless an earlier call has. A refusal is a `ServiceError`."""
        function = resolve_function(new_run.function, self._functions)
        if function is None:
            message = function_not_found(new_run.function, self._service)
            raise ServiceError(message, retryable=False)
        if not self._is_durable(function):
            raise ServiceError(
                f"{function} is not durable, so it has no runs. Decorate it with @durable.",
                retryable=False,
            )
        try:
            # The successor of an invoked function is no part of its caller's run.
            if new_run.is_successor and execution.caller is None:
                self._request_successor(new_run._replace(function=function))
            else:
                self._spawn(new_run._replace(function=function))
        except RunExistsError as error:
            raise ServiceError(str(error), retryable=False) from error

    def _request_successor(self, new_run: NewRun) -> None:
        service = self._service
        if self._runs.find(new_run.name) is not None:
            raise RunExistsError(
                f"The next execution would be named {new_run.name!r}, but another run has that "
                "name. Remove that run, and retry this one."
            )
        self._copy_input_blob(new_run, service.log.blobs_of_link(service.link_number + 1))
        request = {
            "EventType": "SuccessorRequested",
            "Name": new_run.name,
            "Function": new_run.function,
            "Input": new_run.payload,
        }
        if service.successor != request:
            service.transact(lambda: service.record(None, request))

    def _spawn(self, new_run: NewRun) -> None:
        service = self._service
        first = execution_started(
            new_run.name,
            new_run.function,
            new_run.payload,
            service.execution_timeout,
            service.now(),
            TenantId=new_run.tenant_id,
        )

        def prepare(log: Log) -> None:
            self._copy_input_blob(new_run, log.blobs)

        entries = [first, *service.clock_entries()]
        run = self._runs.spawn(service, new_run.name, entries, prepare)
        # A name that only this operation can have asked for is its own, whatever the input was.
        if not new_run.is_name_unique:
            _check_is_same(run, new_run)
        self.spawned.append(new_run.name)

    def _copy_input_blob(self, new_run: NewRun, folder: Blobs | None) -> None:
        """Give a successor its own copy of its input, since its predecessor may be pruned."""
        if not new_run.is_successor or folder is None:
            return
        reference = json.loads(new_run.payload).get("blob")
        if reference is not None:
            with suppress(SerializationError):  # It lies in the handler's own store.
                text = self._service.reader.get_text(reference)
                Storage(blobs=folder, threshold=0).put_text(text)


def _check_is_same(run: LocalService, new_run: NewRun) -> None:
    if run.first_function != new_run.function:
        raise RunExistsError(
            f"The run {new_run.name!r} is one of {run.first_function!r}. Choose another name."
        )
    if not run.was_started_with(new_run.payload):
        raise RunExistsError(
            f"The run {new_run.name!r} was started with a different input. "
            "Give it the same input, or choose another name."
        )
