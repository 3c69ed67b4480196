"""A child context groups operations, and stores their result as one."""

from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any, TypeVar

from durable_core._basics.errors import (
    ChildContextError,
    DurableError,
    LimitError,
    NonDeterminismError,
    UsageError,
)
from durable_core._basics.failure import Failure, describe
from durable_core._basics.signals import Abort, Suspend
from durable_core._engine.scope import Scope, first_record
from durable_core._engine.slot import Slot
from durable_core._engine.strand import Strand
from durable_core._history.ids import Kind, operation_id
from durable_core._history.journal import Journal
from durable_core._history.records import Outcome, Update
from durable_core._serde import Serde
from durable_core._serde.text import size_in_bytes
from durable_core.limits import CONTEXT_DEPTH, PAYLOAD_BYTES
from durable_core.service import FINISHED, ErrorObject, Status

T = TypeVar("T")

CHILD = Kind("CONTEXT", "RunInChildContext", "context")


class ContextSlot(Slot):
    """The acts of a context: recall it, or open it, run its body and close it."""

    __slots__ = ()

    @staticmethod
    def error(stored: ErrorObject, path: str = "") -> DurableError:
        """What a context that failed raises."""
        return ChildContextError(Failure.from_wire(stored, path))

    @property
    def only_rebuilds(self) -> bool:
        """Whether it has ended, so its body runs only to rebuild a result, or for a survey."""
        return self.record is not None and self.record.status in FINISHED

    def _is_open_and_empty(self) -> bool:
        return bool(self.record) and not self.only_rebuilds and not self._has_operations()

    def _has_operations(self) -> bool:
        return first_record(self.strand.journal, operation_id(self.identity.id, 1)) is not None

    def has_history(self) -> bool:
        """Whether it has begun. A virtual context shows that only by the operations in it."""
        return first_record(self.strand.journal, self.identity.id) is not None

    def still_awaits(self) -> dict[str, str] | None:
        """The record at which its body would suspend again, if that is certain without running it.

        It is certain for operations that hold their strand until they end. An open callback or
        invoke proves nothing by itself, since the body may not be waiting for it yet.
        """
        if self.strand.invocation.bridge.is_async:  # there, no operation holds up the others
            return None
        try:
            self.strand.journal.check()
        except Suspend:  # a history is being checked, and that has to enter every body
            return None
        return _awaited_in(self.strand.journal, self.identity.id)

    def recall(self) -> Outcome | None:
        """How the context ended, or None if its body has to run."""
        if (record := self.record) is None:
            return None
        match record.status:
            case Status.SUCCEEDED:
                return None if record.details.get("ReplayChildren") else Outcome(record.result)
            case Status.FAILED:
                is_surveyed = self.strand.invocation.survey and self._has_operations()
                return None if is_surveyed else Outcome(error=record.error)
            case Status.STARTED:
                return None
            case _:
                raise self.unexpected(record)

    def opening(self) -> list[Update]:
        if self.record is None and self.identity.kind.type:
            return [self.update("START")]
        return []

    def open(self, digests: str | None = None) -> None:
        for start in self.opening():
            self.strand.go_live()
            self.strand.journal.post(start._replace(digests=digests) if digests else start)

    def enter(self) -> Scope:
        identity = self.identity
        if identity.depth > CONTEXT_DEPTH:
            message = f"Contexts may nest {CONTEXT_DEPTH} deep, and {identity.path} is deeper."
            raise self.strand.abort(LimitError(f"{message} Use a loop, or ctx.recurse."))
        if self.record is not None and self.record.status in FINISHED:
            identity = identity._replace(closed=True)
        return Scope(self.strand, identity)

    def run_body(self, body: Callable[[Scope], T], serde: Serde[T] | None) -> tuple[Outcome, Any]:
        """Run the context's function, and return its outcome with the decoded result."""
        if self.record and self.record.status == Status.FAILED:
            self._survey_failure(body)
            return Outcome(error=self.record.error), None
        if self.strand.invocation.survey and self._is_open_and_empty():
            raise self.strand.halt(Suspend({}))  # it has nothing to show, and may be hours of work
        scope, path = self.enter(), self.identity.path
        try:
            value = self.strand.call(scope, lambda: body(scope))
        except Exception as error:
            if self.only_rebuilds:
                message = f"{path} once succeeded, but on replay it raised {describe(error)}."
                raise self.strand.abort(NonDeterminismError(message)) from error
            return Outcome(error=Failure.capture(error, path).to_wire()), None
        text, result = self.encode(serde, value)
        return Outcome(text), result

    def _survey_failure(self, body: Callable[[Scope], object]) -> None:
        """Today's code may go another way, so nothing that it does may reach our strand."""
        strand = Strand(
            self.strand.invocation, self.strand.journal, is_branch=self.strand.is_branch
        )
        scope = ContextSlot(strand, self.identity, self.record).enter()
        with suppress(Exception, Abort, Suspend):
            strand.call(scope, lambda: body(scope))

    def closing(self, outcome: Outcome, summary: Callable[[], str] | None = None) -> list[Update]:
        if not self.identity.kind.type or self.only_rebuilds:
            return []
        if outcome.error is not None:
            return [self.update("FAIL", Error=outcome.error)]
        if size_in_bytes(outcome.text) <= PAYLOAD_BYTES:
            return [self.update("SUCCEED", Payload=outcome.text)]
        stored = {"Payload": self._summarize(summary)} if summary else {}
        return [self.update("SUCCEED", ContextOptions={"ReplayChildren": True}, **stored)]

    def close(self, outcome: Outcome, summary: Callable[[], str] | None = None) -> None:
        if updates := self.closing(outcome, summary):
            self.strand.commit(*updates)

    def _summarize(self, summary: Callable[[], str]) -> str:
        try:
            text = self.strand.call(None, summary)
            if not isinstance(text, str):
                raise TypeError(f"it must return str, not {type(text).__name__}")
        except Exception as error:
            message = f"The summary of {self.identity.path} failed: {error!r}"
            raise self.strand.abort(UsageError(message)) from error
        return self.fit(text, "Return a shorter summary.")


def _awaited_in(journal: Journal, context_id: str) -> dict[str, str] | None:
    for position in count(1):
        record = journal.get(id := operation_id(context_id, position))
        if record is None:
            break
        match record.operation.get("SubType"), record.status:
            case ("Wait", Status.STARTED) | (_, Status.PENDING):
                return {id: record.status}
            case "RunInChildContext", Status.STARTED:
                return _awaited_in(journal, id)
            case "WaitForCallback", Status.STARTED:
                callback, submitter = (journal.get(operation_id(id, n)) for n in (1, 2))
                if callback and submitter and submitter.status == Status.SUCCEEDED:
                    is_open = callback.status == Status.STARTED
                    return {operation_id(id, 1): callback.status} if is_open else None
                break
    return None


def run_child(
    slot: ContextSlot,
    body: Callable[[Scope], T],
    serde: Serde[T] | None,
    summary: Callable[[T], str] | None = None,
    rebuild: Callable[[ErrorObject, str], DurableError] = ContextSlot.error,
) -> T:
    outcome = slot.recall()
    if outcome is None:
        slot.open()
        outcome, result = slot.run_body(body, serde)
        slot.close(outcome, summary and (lambda: summary(result)))
        if outcome.error is None:
            return result  # type: ignore[no-any-return]
    if outcome.error is not None:
        raise rebuild(outcome.error, slot.identity.path)
    return slot.decode(serde, outcome.text)
