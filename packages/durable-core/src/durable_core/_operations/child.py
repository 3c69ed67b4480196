"""A child context groups operations, and stores their result as one."""

from collections.abc import Callable
from typing import Any, TypeVar

from durable_core._errors import ChildContextError, DurableError, NonDeterminismError, UsageError
from durable_core._failure import Failure
from durable_core._record import Outcome, Update
from durable_core._scope import Scope
from durable_core._serde import Serde
from durable_core._slot import Kind, Slot, size_in_bytes
from durable_core.limits import PAYLOAD_BYTES
from durable_core.service import ErrorObject, Status

T = TypeVar("T")

CHILD = Kind("CONTEXT", "RunInChildContext", "context")


def child_error(error: ErrorObject, path: str) -> DurableError:
    return ChildContextError(Failure.from_wire(error, path))


def run_child(
    slot: Slot,
    body: Callable[[Scope], T],
    serde: Serde[T],
    summary: Callable[[T], str] | None = None,
    rebuild: Callable[[ErrorObject, str], DurableError] = child_error,
) -> T:
    outcome = recall_context(slot)
    if outcome is None:
        open_context(slot)
        outcome, result = run_body(slot, body, serde)
        if updates := closing_updates(slot, outcome, summary and (lambda: summary(result))):
            slot.strand.journal.commit(*updates)
        if outcome.error is None:
            return result  # type: ignore[no-any-return]
    if outcome.error is not None:
        raise rebuild(outcome.error, slot.place.path)
    return slot.decode(serde, outcome.text)


def recall_context(slot: Slot) -> Outcome | None:
    """How the context ended, or None if its body has to run."""
    if (record := slot.record) is None:
        return None
    match record.status:
        case Status.SUCCEEDED:
            return None if record.details.get("ReplayChildren") else Outcome(record.result)
        case Status.FAILED:
            return Outcome(error=record.error)
        case Status.STARTED:
            return None
        case _:
            raise slot.unexpected(record)


def open_context(slot: Slot) -> None:
    if slot.record is None and slot.place.kind.type:
        slot.strand.go_live()
        slot.strand.journal.post(slot.update("START"))


def is_replay_of_children(slot: Slot) -> bool:
    """Whether the body runs only to rebuild a result that was too large to store."""
    return slot.record is not None and slot.record.status == Status.SUCCEEDED


def run_body(slot: Slot, body: Callable[[Scope], T], serde: Serde[T]) -> tuple[Outcome, Any]:
    """Run a context's function, and return its outcome with the decoded result."""
    scope = Scope.inside(slot)
    try:
        value = slot.strand.call(scope, lambda: body(scope))
    except Exception as error:
        if is_replay_of_children(slot):
            message = f"{slot.place.path} once succeeded, but on replay it raised {error!r}."
            raise slot.strand.abort(NonDeterminismError(message)) from error
        return Outcome(error=Failure.capture(error, slot.place.path).to_wire()), None
    text = slot.encode(serde, value)
    return Outcome(text), slot.decode(serde, text)


def closing_updates(
    slot: Slot, outcome: Outcome, summary: Callable[[], str] | None = None
) -> list[Update]:
    if not slot.place.kind.type or is_replay_of_children(slot):
        return []
    if outcome.error is not None:
        return [slot.update("FAIL", Error=outcome.error)]
    if size_in_bytes(outcome.text) <= PAYLOAD_BYTES:
        return [slot.update("SUCCEED", Payload=outcome.text)]
    stored = {"Payload": _summarize(slot, summary)} if summary else {}
    return [slot.update("SUCCEED", ContextOptions={"ReplayChildren": True}, **stored)]


def _summarize(slot: Slot, summary: Callable[[], str]) -> str:
    try:
        text = slot.strand.call(None, summary)
        if not isinstance(text, str):
            raise TypeError(f"it must return str, not {type(text).__name__}")
    except Exception as error:
        message = f"The summary of {slot.place.path} failed: {error!r}"
        raise slot.strand.abort(UsageError(message)) from error
    return slot.fit(text, "Return a shorter summary.")
