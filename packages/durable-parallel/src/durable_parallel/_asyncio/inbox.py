"""The inbox of async code. A task takes a message only as it goes on, so cancelling loses none."""

from collections.abc import Awaitable, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from durable_core import Duration, Serde, UsageError
from durable_core.extend.operations import Cursor, misplaced

if TYPE_CHECKING:
    from durable_parallel._asyncio.nursery import Nursery

T = TypeVar("T")


class AsyncInbox(Awaitable[T], Generic[T]):
    """Await its `receive()`, or pass it to `wait_any`."""

    def __init__(self, cursor: Cursor, serde: Serde[T], nursery: "Nursery") -> None:
        self.__durable__ = cursor, nursery.dispatcher
        self._serde, self._nursery = serde, nursery

    async def receive(self, *, timeout: Duration | None = None) -> T:
        """As `Inbox.receive`. If several tasks wait, each message goes to one of them."""
        (cursor, dispatcher), nursery = self.__durable__, self._nursery
        title = f"The inbox {cursor.name!r}"
        if dispatcher.current_task(title).numbering.owner is not nursery:
            raise misplaced(cursor)
        while True:
            record = await nursery.start(cursor.arrival(timeout), title, ends_outside=True)
            if record.operation["Id"] == cursor.next.id:
                return cursor.take(cursor.owner.routine, record, self._serde)

    result = receive

    def __await__(self) -> Generator[Any, None, T]:
        return self.receive().__await__()

    def __reduce__(self) -> Any:
        raise UsageError(f"the inbox {self.__durable__[0].name!r} cannot leave its process")
