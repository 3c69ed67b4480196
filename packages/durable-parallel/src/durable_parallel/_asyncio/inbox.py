"""The inbox of async code.

Receiving has two parts. An operation waits until the next message has arrived, and then the task
takes it, with no `await` in between. So a `receive` that is cancelled loses no message. Nor
does one that is forgotten: until the program sees it end, its message counts as unread.
"""

from collections.abc import Awaitable, Generator
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from durable_core import Duration, Serde, UsageError
from durable_core.extend.operations import Cursor, misplaced
from durable_parallel._asyncio.calls import OperationCall
from durable_parallel._asyncio.futures import Started
from durable_parallel._asyncio.numbering import short_key
from durable_parallel._asyncio.receiving import ReceiveFuture

if TYPE_CHECKING:
    from durable_parallel._asyncio.nursery import Nursery

T_co = TypeVar("T_co", covariant=True)


class InboxParts(NamedTuple):
    """The SDK's own side of an `AsyncInbox`."""

    cursor: Cursor
    nursery: "Nursery"


class AsyncInbox(Awaitable[T_co], Generic[T_co]):
    """An inbox in async code. Await its `receive()`, or pass it to `wait_any`."""

    def __init__(self, cursor: Cursor, serde: Serde[T_co], nursery: "Nursery") -> None:
        self.__durable__ = InboxParts(cursor, nursery)
        self._serde = serde
        self._receive_count = 0

    def receive(self, *, timeout: Duration | None = None) -> Started[T_co]:
        """Return a future of the next message. If several wait, each message goes to one of them.

        It begins to wait when it is awaited, or is given to a function such as `asyncio.wait`.
        If it is cancelled, it takes no message.

        Args:
            timeout: How long to wait, in seconds or as a `timedelta`. By default there is no limit.

        Raises:
            CallbackTimeoutError: If no message has come within `timeout`.
        """
        self._receive_count += 1
        key = short_key(self.__durable__.cursor.name, self._receive_count)
        future = ReceiveFuture(partial(self._receive, timeout), int(key, 16))
        return cast("Started[T_co]", future)

    async def _receive(self, timeout: Duration | None, future: ReceiveFuture) -> T_co:
        cursor = self.__durable__.cursor
        nursery = self.__durable__.nursery
        title = f"The inbox {cursor.name!r}"
        if nursery.dispatcher.current_task(title).owner is not nursery:
            raise misplaced(cursor)

        while True:
            arrival = cursor.arrival(timeout)
            call = OperationCall(arrival, title, is_ended_by_service=True, is_race=True)
            future.arrival = nursery.start(call)
            record = await future.arrival
            was_taken_by_another_task = record.operation["Id"] != cursor.next.id
            if not was_taken_by_another_task:
                message_id = cursor.next.id
                message = cursor.take(cursor.owner.routine, record, self._serde)
                cursor.unseen_ids.add(message_id)
                future.mark_seen = partial(cursor.unseen_ids.discard, message_id)
                return message

    result = receive

    def __await__(self) -> Generator[Any, None, T_co]:
        return self.receive().__await__()

    def __reduce__(self) -> Any:
        raise UsageError(f"the inbox {self.__durable__.cursor.name!r} cannot leave its process")
