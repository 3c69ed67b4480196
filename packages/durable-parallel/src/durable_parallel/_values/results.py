"""The results and errors of `map`, `map_steps` and `parallel`."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Generic, TypeVar, cast

from durable_core import DurableError
from durable_core.extend.operations import sum_up

D = TypeVar("D", bound="Deferred")


class Deferred:
    """A base for a frozen dataclass, one of whose fields is fetched when it is first read."""

    __slots__ = ("_deferred",)

    if not TYPE_CHECKING:  # A type checker that saw this would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name != "_deferred" and (deferred := getattr(self, "_deferred", None)):
                field, load = deferred
                if name == field:
                    object.__setattr__(self, name, load())
                    with suppress(AttributeError):  # Another thread may have read it too.
                        object.__delattr__(self, "_deferred")
            return object.__getattribute__(self, name)

    def __getstate__(self) -> object:
        load_now([self])
        return super().__getstate__()


def defer(holder: D, field: str, load: Callable[[], Any]) -> D:
    """Make `holder` call `load` for the value of `field` when that is first read, and return it."""
    object.__delattr__(holder, field)
    object.__setattr__(holder, "_deferred", (field, load))
    return holder


def load_now(holders: Iterable[Deferred]) -> None:
    """Fetch the deferred field of each holder, if it still has one."""
    for holder in holders:
        deferred = getattr(holder, "_deferred", None)
        if deferred:
            field, _ = deferred
            getattr(holder, field)


T = TypeVar("T")


class ItemStatus(StrEnum):
    """The state of one item or branch when its batch ended."""

    SUCCEEDED = "SUCCEEDED"
    """The item returned a result."""
    FAILED = "FAILED"
    """The item ended with an error."""
    STARTED = "STARTED"
    """The item had begun, but was suspended or stopped when the batch ended."""
    CANCELLED = "CANCELLED"
    """The item never began."""


class BatchStatus(StrEnum):
    """The overall status of a batch: `FAILED` if any item failed, and otherwise `SUCCEEDED`."""

    SUCCEEDED = "SUCCEEDED"
    FAILED = "FAILED"


class CompletionReason(StrEnum):
    """The rule of its `Completion` that ended a batch."""

    ALL_COMPLETED = "ALL_COMPLETED"
    """Every item ended, and no more of them failed than were tolerated."""
    MIN_SUCCESSFUL_REACHED = "MIN_SUCCESSFUL_REACHED"
    """`min_successful` items succeeded before all had ended."""
    FAILURE_TOLERANCE_EXCEEDED = "FAILURE_TOLERANCE_EXCEEDED"
    """More items failed than `tolerated_failures` or `tolerated_failure_percent` allows."""
    CUSTOM_COMPLETION = "CUSTOM_COMPLETION"
    """The `decide` function returned true."""


class BatchError(DurableError):
    """One or more items of a batch failed.

    `BatchResult.results` and `BatchResult.raise_for_failures` raise it. Its message quotes the
    first failure, and its `caused_by` method checks the errors of all the failed items.
    """


class WorkerDiedError(DurableError):
    """An item killed its worker process every time it was tried."""


@dataclass(frozen=True, slots=True)
class BatchItem(Deferred, Generic[T]):
    """How one item or branch of a batch ended.

    Attributes:
        index: The position of the item in the input, counted from 0.
        status: Whether the item succeeded, failed, was left unfinished or never began.
        result: What the item returned, or None if it did not succeed. A result that is stored
            as a blob may be fetched only when you first read it.
        error: The item's error, or None if it did not fail.
    """

    index: int
    status: ItemStatus
    result: T | None = None
    error: DurableError | None = None


@dataclass(frozen=True)
class BatchResult(Generic[T]):
    """What `map`, `map_steps` and `parallel` return: the outcome of every item.

    Attributes:
        items: One `BatchItem` for each item or branch, in the order of the input.
        completion_reason: Why the batch ended.
    """

    items: Sequence[BatchItem[T]]
    completion_reason: CompletionReason

    def __post_init__(self) -> None:
        object.__setattr__(self, "items", tuple(self.items))

    def results(self, skip_failed: bool = False) -> list[T]:
        """Return the results of the items that succeeded, in the order of the input.

        If the batch ended early, the list is shorter than the input. Use `items` to see which
        result belongs to which item.

        Args:
            skip_failed: Whether to leave out the items that failed, instead of raising.

        Raises:
            BatchError: If an item failed and `skip_failed` is false.
        """
        if not skip_failed:
            self.raise_for_failures()
        return [cast(T, item.result) for item in self._items_with_status(ItemStatus.SUCCEEDED)]

    def errors(self) -> list[DurableError]:
        """Return the errors of the items that failed, in the order of the input."""
        return [item.error for item in self.items if item.error is not None]

    def raise_for_failures(self) -> None:
        """Check that no item failed.

        Raises:
            BatchError: If any item failed, even if the batch's `Completion` tolerated that.
        """
        failure_count = self.failure_count
        if not failure_count:
            return
        errors = self.errors()
        message = f"{failure_count} of {len(self.items)} items failed."
        if errors:
            message += f" The first: {errors[0]}"
        raise sum_up(BatchError, message, errors)

    @property
    def status(self) -> BatchStatus:
        """`FAILED` if any item failed, and otherwise `SUCCEEDED`."""
        return BatchStatus.FAILED if self.failure_count else BatchStatus.SUCCEEDED

    @property
    def success_count(self) -> int:
        """The number of items that succeeded."""
        return len(self._items_with_status(ItemStatus.SUCCEEDED))

    @property
    def failure_count(self) -> int:
        """The number of items that failed."""
        return len(self._items_with_status(ItemStatus.FAILED))

    @property
    def cancelled_count(self) -> int:
        """The number of items that never began, because the batch ended early."""
        return len(self._items_with_status(ItemStatus.CANCELLED))

    @property
    def total_count(self) -> int:
        """The number of items that began. For the number of all items, use `len(items)`."""
        return len(self.items) - self.cancelled_count

    def _items_with_status(self, status: ItemStatus) -> list[BatchItem[T]]:
        return [item for item in self.items if item.status == status]
