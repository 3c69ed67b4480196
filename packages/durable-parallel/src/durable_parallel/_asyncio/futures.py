"""What async code holds while an operation is under way."""

from collections.abc import Awaitable, Coroutine, Generator
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from durable_core import Callback, Future
from durable_core.extend.operations import Scope
from durable_parallel._asyncio.calls import OperationCall

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

if TYPE_CHECKING:
    import asyncio

    from durable_parallel._asyncio.dispatcher import Dispatcher
    from durable_parallel._asyncio.nursery import Nursery

    class Started(asyncio.Future[T], Coroutine[Any, Any, T]):
        """An operation that is under way. It is a future, and `create_task` takes it too."""

else:
    Started = Awaitable  # The real class is `OperationFuture`, which would import asyncio.


class FutureParts(NamedTuple):
    """The SDK's own side of an `AsyncFuture`."""

    id: str
    """The id of the callback or the invoke."""
    dispatcher: "Dispatcher"


class AsyncFuture(Awaitable[T_co | None], Generic[T_co]):
    """A callback or an invoke that is under way. Await its `result()`, or pass it to `wait_any`."""

    def __init__(self, future: Future[T_co], dispatcher: "Dispatcher") -> None:
        self.__durable__ = FutureParts(future.__durable__.slot.identity.id, dispatcher)
        self._future = future

    def result(self) -> Started[T_co | None]:
        """Wait for the callback or the invoke to end, and return its result.

        Raises:
            CallbackError: If the callback failed or timed out.
            InvokeError: If the invoked function failed.
        """
        title = "The result() of a future"
        # A task in a child context may await it too, and the wait then belongs to that context.
        task = self.__durable__.dispatcher.current_task(title)
        nursery = cast("Nursery", task.owner)

        def wait_for_result(scope: Scope) -> object:
            return self._future.__durable__.result_on(scope.routine)

        call = OperationCall(
            wait_for_result,
            title,
            has_own_record=False,
            awaited_id=self.__durable__.id,
            is_ended_by_service=True,
        )
        return cast("Started[T_co | None]", nursery.start(call))

    def __await__(self) -> Generator[Any, None, T_co | None]:
        return self.result().__await__()

    def __reduce__(self) -> Any:
        return self._future.__reduce__()


class AsyncCallback(AsyncFuture[T_co]):
    """A callback that is waiting for its answer. Await its `result()` to get the answer.

    Attributes:
        id: The callback's id. Give it to whoever is to answer.
    """

    def __init__(self, callback: Callback[T_co], dispatcher: "Dispatcher") -> None:
        super().__init__(callback, dispatcher)
        self.id = callback.id
