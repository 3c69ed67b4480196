"""`continue_as_new` in async code, where other tasks may be in the middle of a step.

From the call on, no operation is admitted, and the tasks see no event but a timeout, which may be
that of a running step. Once nothing is running, the dispatcher halts as it does to suspend. So no
undo step runs.
"""

from typing import Any, NoReturn, cast

from durable_core.extend.chains import ask_to_continue
from durable_core.extend.operations import Scope, Suspend
from durable_parallel._asyncio.nursery import Nursery
from durable_parallel._asyncio.operation_gate import OperationGate
from durable_parallel._journal.gate import Abandoned


def continue_as_new(nursery: Nursery, payload: Any, function: str | None, scope: Scope) -> NoReturn:
    """Run the operation in its fiber, for a task of `nursery`."""
    # A request to cancel carries over until the handler itself has had it, whichever task calls.
    scope.routine.is_cancellable = nursery.is_cancellable
    signal = ask_to_continue(nursery.scope, scope.routine, payload, function)
    dispatcher = nursery.dispatcher
    if dispatcher.continuation is None:
        dispatcher.continuation = signal
    cast(OperationGate, scope.routine.journal).park(Suspend({}))
    raise Abandoned
