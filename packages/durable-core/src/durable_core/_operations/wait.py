"""A wait suspends the invocation until a timer in the service ends."""

from durable_core._basics.durations import Duration, whole_seconds
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.ids import Kind
from durable_core._history.records import Update
from durable_core.service import Status

WAIT = Kind("WAIT", "Wait", "wait")


def wait(scope: Scope, duration: Duration, name: str | None) -> None:
    seconds = whole_seconds(duration, f"The wait {name!r}" if name else "A wait")
    slot = Slot.reserve(scope, WAIT, name)
    record = slot.record or slot.start(wait_opening(slot, seconds))
    slot.await_end(record)
    if record.status != Status.SUCCEEDED:
        raise slot.unexpected(record)


def wait_opening(slot: Slot, seconds: int) -> Update:
    return slot.update("START", WaitOptions={"WaitSeconds": seconds})
