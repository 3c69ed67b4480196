"""The queue of callbacks through which a dispatcher runs its tasks."""

import asyncio
from collections import deque
from contextvars import Context

from durable_core import Cancelled
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.routing import LoopCallback
from durable_parallel._asyncio.shared_variables import SharedVariables
from durable_parallel._asyncio.tasks import DurableTask

_Entry = tuple[asyncio.Handle, LoopCallback, tuple[object, ...], Context]


class CallbackQueue(deque[_Entry]):
    """Stands in for the loop's own queue, for the tasks of one handler or branch.

    A task that can run always has a callback here. So when this is empty, every task is blocked.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__()
        self._loop = loop
        self.running_arguments: tuple[object, ...] = ()
        """The arguments of the callback that is running, if one is."""
        self.variables: SharedVariables | None = None
        """Where each task that runs is noted, if the run can be retried."""
        self.postponed: dict[DurableTask, _Entry] = {}
        """The callbacks of the tasks that would read a shared variable too early in a retry."""

    def add(
        self, callback: LoopCallback, arguments: tuple[object, ...], context: Context
    ) -> asyncio.Handle:
        """Queue a callback, and return the handle by which it can be cancelled."""
        handle = internals.make_handle(callback, arguments, self._loop, context)
        self.append((handle, callback, arguments, context))
        return handle

    def resume_postponed(self, resumes_all: bool) -> bool:
        """Queue the postponed tasks whose time has come, or all. Return whether there were any."""
        assert self.variables is not None
        count_before = len(self.postponed)
        for task in list(self.postponed):
            if resumes_all or not self.variables.is_too_early_for(task):
                self.append(self.postponed.pop(task))
        return len(self.postponed) < count_before

    # `internals.name_of_timer_setter` knows this method by its name, on which stored keys rest.
    def run_round(self) -> None:
        """Run the callbacks that are queued now. Any that they add wait for the next round."""
        for _ in range(len(self)):
            handle, callback, arguments, context = self.popleft()
            if handle.cancelled():
                continue
            self.running_arguments = arguments
            task = internals.owner_of_callback(callback)
            if self.variables is not None and type(task) is DurableTask and not task.done():
                may_run = self.variables.before_running(task)
                if not may_run:
                    self.postponed[task] = (handle, callback, arguments, context)
                    continue
            try:
                context.run(callback, *arguments)
            except (Exception, asyncio.CancelledError, Cancelled) as error:
                message = f"Exception in callback {callback!r}"
                self._loop.call_exception_handler({"message": message, "exception": error})
        self.running_arguments = ()
