"""Records that a worker died while it drove a run, as Lambda records the death of a sandbox."""

import uuid
from collections.abc import Container
from itertools import takewhile

from durable_core.service import ErrorObject
from durable_local._runner.invoker import record_crash
from durable_local._service.execution import Execution, event
from durable_local._service.service import LocalService


def record_death(service: LocalService, error: ErrorObject, plain_functions: Container[str]) -> int:
    """Count a crash against the run, and return how many it has now had in a row.

    The caller holds the run's lock.
    """

    def record() -> int:
        if not service.has_work_left:
            return 0
        execution = next(
            (candidate for candidate in service.executions if candidate.invocation), None
        )
        if execution is None:
            # It died in the replay that checks the code. That must count too, or it would never
            # stop happening.
            execution = next(iter(service.survivors()), service.root)
            local = {"RequestId": str(uuid.uuid4())}
            service.record(execution, event("InvocationStarted", {}, service.now(), local))
        is_plain = execution.function in plain_functions
        record_crash(service, execution, error, is_plain, _has_progressed(execution))
        service.deliver_messages()
        service.record(None, {"EventType": "RunnerDetached"})
        return execution.crashes

    return service.transact(record)


def _has_progressed(execution: Execution) -> bool:
    """Return whether an operation has ended since the invocation before the open one."""
    names = (entry["EventType"] for entry in reversed(execution.events))
    latest = takewhile(lambda name: name != "InvocationCompleted", names)
    return any(not name.endswith("Started") for name in latest)
