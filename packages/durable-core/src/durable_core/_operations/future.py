"""A future is an operation that has been started, and whose result is asked for later."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

from durable_core._basics.errors import UsageError
from durable_core._engine.routine import Routine
from durable_core._engine.slot import Slot
from durable_core._history.records import Record

T = TypeVar("T")


class Pending(NamedTuple, Generic[T]):
    """The SDK's own side of a future."""

    slot: Slot
    read: Callable[[Slot, Record], T | None]

    def check_owner(self, routine: Routine) -> None:
        """What has ended differs between invocations, so only its own routine may ask."""
        if routine is not self.slot.routine or routine.active is None or not routine.is_current:
            raise UsageError(
                f"The result of {self.slot.identity.path} cannot be awaited inside a step, or in "
                "another branch than the one that started it."
            )
        if routine.signal is not None:
            raise routine.signal

    def result_on(self, routine: Routine) -> T | None:
        slot = Slot(routine, self.slot.identity)
        record = slot.await_end(slot.reread())
        routine.trail.add(slot.identity.id)
        return self.read(slot, record)


class Future(ABC, Generic[T]):
    """A callback or an invoke that is under way. Call `result`, or race it with `wait_any`."""

    def __init__(self, slot: Slot) -> None:
        self.__durable__ = Pending(slot, self._read)

    def result(self) -> T | None:
        """Suspend until it ends, and raise if it has failed. No payload gives None."""
        pending = self.__durable__
        pending.check_owner(pending.slot.routine)
        return pending.result_on(pending.slot.routine)

    @abstractmethod
    def _read(self, slot: Slot, record: Record) -> T | None: ...

    def __reduce__(self) -> Any:
        path = self.__durable__.slot.identity.path
        raise UsageError(f"{path} cannot leave its process; pass its id instead")
