"""The future that `inbox.receive()` returns in async code.

How it is waited for decides where its operations lie, and those ids are stored in histories:

    await inbox.receive()                 they are the awaiting task's own
    gather, wait, shield, create_task     they belong to a new task, called `AsyncInbox.receive`

So, unlike an operation, it begins only once something waits for it, or asks whether it is done.

Its message counts as *seen* once the program awaits it, asks for its result, or is told that it is
done, as by `asyncio.wait`. The last must be enough, because the program may go on to read the
result only inside a step, which replay skips. The message would then be passed on, and used twice.
"""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from durable_core import Cancelled
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.tasks import AnyCoroutine, DurableTask


def _with_stored_name(coroutine: AnyCoroutine) -> AnyCoroutine:
    """Give a coroutine the name under which histories know a task that receives."""
    coroutine.__qualname__ = "AsyncInbox.receive"  # type: ignore[attr-defined]
    return coroutine


class ReceiveFuture(asyncio.Future[Any]):
    """The next message of an inbox, which a coroutine takes once this future is waited for."""

    def __init__(
        self, receive: "Callable[[ReceiveFuture], AnyCoroutine]", stable_hash: int
    ) -> None:
        super().__init__()
        self._stable_hash = stable_hash
        self.arrival: asyncio.Future[Any] | None = None
        """The operation for which the coroutine is waiting."""
        self.mark_seen: Callable[[], None] | None = None
        """Once a message is taken, tells the inbox that the program has seen it."""
        self._task: asyncio.Task[Any] | None = None
        self._unstarted: AnyCoroutine | None = _with_stored_name(receive(self))

    def __hash__(self) -> int:
        # asyncio.wait keeps a set of futures, and must go through it in one order.
        return self._stable_hash

    def __await__(self) -> Generator[Any, None, Any]:
        message = yield from self._wait_for_message()
        self.note_seen()
        return message

    def note_seen(self) -> None:
        """Note that the program knows of the message, if one has been taken."""
        if self.mark_seen is not None:
            self.mark_seen()

    @types.coroutine
    def _wait_for_message(self) -> Generator[Any, None, Any]:
        coroutine = self._unstarted
        if coroutine is None:
            return (yield from super().__await__())
        self._unstarted = None
        try:
            message = yield from coroutine.__await__()
        except (Exception, Cancelled) as error:
            self._fail(error)
            raise
        except asyncio.CancelledError:
            super().cancel()
            raise
        self.set_result(message)
        return message

    def as_coroutine(self) -> AnyCoroutine:
        """Return what a `ReceivingTask` runs if it is given this future."""

        async def await_message() -> Any:
            return await self._wait_for_message()

        return _with_stored_name(await_message())

    def add_done_callback(self, fn: Callable[[Any], object], /, **options: Any) -> None:
        self._start_task()
        if self._task is not None:
            # This also tells the task who waits for it, which a retry must know.
            self._task.add_done_callback(self._copy_outcome)
        super().add_done_callback(fn, **options)

    def done(self) -> bool:
        self._start_task()
        if self._task is not None and self._task.done():
            self._copy_outcome(self._task)
        is_done = super().done()
        if is_done:
            self.note_seen()
        return is_done

    def result(self) -> Any:
        self.note_seen()
        if self._task is not None and self._task.done():
            return self._task.result()
        return super().result()

    def cancel(self, msg: Any = None) -> bool:
        """Stop waiting, and return True, unless a message has been taken already."""
        if self._task is not None:
            return self._task.cancel(msg)
        if self._unstarted is not None:
            self._unstarted.close()
            self._unstarted = None
            return super().cancel(msg)
        return self.arrival is not None and self.arrival.cancel(msg)

    def close(self) -> None:
        """Cancel it. A task group calls this on a coroutine that it refuses."""
        self.cancel()

    def _start_task(self) -> None:
        coroutine = self._unstarted
        if coroutine is not None:
            self._unstarted = None
            self._task = self.get_loop().create_task(coroutine)
            self._task.add_done_callback(self._copy_outcome)

    def _copy_outcome(self, task: asyncio.Future[Any]) -> None:
        if super().done():
            return
        if task.cancelled():
            super().cancel()
        elif (error := task.exception()) is not None:
            self.set_exception(error)
        else:
            self.set_result(task.result())

    def _fail(self, error: BaseException) -> None:
        self.set_exception(error)
        self.exception()  # The awaiting task gets the error, so asyncio need not log it.

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # anyio starts only coroutines, while `asyncio.wait` refuses them. So only anyio sees one.
        if internals.is_instance_check_by_anyio():
            return Coroutine
        return type(self)


class ReceivingTask(DurableTask):
    """The task that `create_task` makes of a `ReceiveFuture`. The program sees only the task."""

    receiving: ReceiveFuture

    def __await__(self) -> Generator[Any, None, Any]:
        message = yield from super().__await__()
        self.receiving.note_seen()
        return message

    def done(self) -> bool:
        is_done = super().done()
        if is_done:
            self.receiving.note_seen()
        return is_done

    def result(self) -> Any:
        self.receiving.note_seen()
        return super().result()
