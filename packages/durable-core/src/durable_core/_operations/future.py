"""A future is an operation that has been started, and whose result is asked for later."""

from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from durable_core._basics.errors import UsageError
from durable_core._engine.slot import Slot
from durable_core._engine.strand import Strand
from durable_core._history.records import Record

T = TypeVar("T")


class Future(ABC, Generic[T]):
    """A callback or an invoke that is under way. Call `result`, or race it with `wait_any`."""

    def __init__(self, slot: Slot) -> None:
        self._slot = slot

    def result(self) -> T | None:
        """Suspend until it ends, and raise if it has failed. No payload gives None."""
        check_owner(self, self._slot.strand)
        return result_on(self._slot.strand, self)

    @abstractmethod
    def _read(self, slot: Slot, record: Record) -> T | None: ...

    def __reduce__(self) -> Any:
        path = self._slot.identity.path
        raise UsageError(f"{path} cannot leave its process; pass its id instead")


def id_of(future: Future[Any]) -> str:
    return future._slot.identity.id


def check_owner(future: Future[Any], strand: Strand) -> None:
    """What has ended differs between invocations, so only its own strand may ask."""
    slot = future._slot
    if strand is not slot.strand or strand.active is None or not strand.is_current:
        raise UsageError(
            f"The result of {slot.identity.path} cannot be awaited inside a step, or in "
            "another branch than the one that started it."
        )
    if strand.signal is not None:
        raise strand.signal


def result_on(strand: Strand, future: Future[T]) -> T | None:
    slot = Slot(strand, future._slot.identity)
    record = slot.reread()
    slot.await_end(record)
    return future._read(slot, record)
