"""A wait suspends the invocation until a timer in the service ends."""

from durable_core._basics.durations import Duration, whole_seconds
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.facts import Role
from durable_core._history.ids import Kinds
from durable_core._history.records import Update
from durable_core.service import Status


def wait(scope: Scope, duration: Duration, name: str | None) -> None:
    seconds = whole_seconds(duration, f"The wait {name!r}" if name else "A wait")
    slot = Slot.reserve(scope, Kinds.WAIT, name)
    record = slot.await_end(slot.record or slot.start(wait_opening(slot, seconds)))
    if record.status != Status.SUCCEEDED:
        raise slot.unexpected(record)
    slot.hand_over()


def wait_opening(slot: Slot, seconds: int, role: Role | None = None) -> Update:
    return slot.starting(role, WaitOptions={"WaitSeconds": seconds})
