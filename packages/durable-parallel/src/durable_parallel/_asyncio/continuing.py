"""`continue_as_new` in async code, where other tasks may be in the middle of their work.

The call raises `ContinueAsNew` in the task that awaits it, whose `finally` blocks may then use
operations. When that task has ended, the tasks that wait for it are unwound in turn, up to the
handler's own. They are cancelled unless they await it directly, since `asyncio.wait` and the like
would hide the signal. The nursery then closes as it does after a `return`, and core hands over.

From the call on, two things differ from ordinary cancelling:

- The steps of the other tasks are spared, also when it is a task group that cancels them.
- A compensating block that is cancelled is not undone, unless it was failing already.

In a compensating block, a request to cancel the run goes first. See `TaskWindUp.set_aside_if_late`.
"""

import asyncio
from collections.abc import Iterable
from typing import Any

from durable_core.extend.operations import ContinueAsNew, Scope
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.tasks import DurableTask, TrackedFuture


def raise_signal(owner: Scope, payload: Any, function: str | None, scope: Scope) -> None:
    """Check a call on the context of `owner`, in its operation's fiber, and raise the signal."""
    from durable_core.extend.chains import ask_to_continue  # Few handlers need that module.

    raise ask_to_continue(owner, scope.routine, payload, function)


def other_errors_in(error: BaseException) -> BaseException | None:
    """Return what is left of `error` without the signal and the cancelling that it has caused."""
    unwinding = (ContinueAsNew, asyncio.CancelledError)
    if isinstance(error, BaseExceptionGroup):
        _, others = error.split(unwinding)
        return others
    if isinstance(error, unwinding):
        return None
    return error


class Continuation:
    """The unwinding of a handler in which a task has called `continue_as_new`."""

    def __init__(self, main_task: DurableTask, tasks: Iterable[DurableTask]) -> None:
        self._main_task = main_task
        self.unwinding: dict[DurableTask, None] = {}
        """The tasks that have been told so far, in that order."""
        self.failing = {task for task in tasks if task.is_cancelling or task.is_undoing}
        """The tasks that are leaving their blocks for another reason, and so still undo them."""
        self.error: BaseException | None = None
        """The first error that a task has raised as it unwound. Cancelling must not hide it."""

    def pass_on_from(self, ended: TrackedFuture) -> None:
        """Unwind the tasks that wait for the call, or for a task that has unwound."""
        main_task = self._main_task
        waiters = [
            task for task in ended.waiters if task.owner is main_task.owner and not task.done()
        ]
        for task in waiters or [main_task]:
            if task in self.unwinding:
                continue
            self.unwinding[task] = None
            if internals.awaited_future(task) is not ended:
                task.cancel()
                self._keep_error_of(ended)

    def _keep_error_of(self, ended: TrackedFuture) -> None:
        error = internals.exception_of(ended)
        if error is not None and self.error is None:
            self.error = other_errors_in(error)

    def on_task_done(self, task: DurableTask) -> None:
        if task not in self.unwinding or task is self._main_task:
            return
        if not task.cancelled():
            asyncio.Future.exception(task)  # Otherwise asyncio may log it as never retrieved.
        self.pass_on_from(task)
