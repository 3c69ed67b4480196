"""A child context groups operations, and stores their result as one."""

from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, TypeVar

from durable_core._basics.errors import (
    ChildContextError,
    DurableError,
    LimitError,
    NonDeterminismError,
    Suspend,
    UsageError,
    with_origins,
)
from durable_core._basics.failure import Failure, describe
from durable_core._engine.cancelling import (
    cancel_requested_at,
    is_cancelled_failure,
    or_cancel_request,
    pass_on_cancellation,
)
from durable_core._engine.scope import Scope, first_record
from durable_core._engine.slot import Slot
from durable_core._history.ids import operation_id, wire_name
from durable_core._history.journal import Journal
from durable_core._history.records import Facts, Outcome, Role, Update
from durable_core._operations import raising
from durable_core._operations.edit_facts import watch_for_edits
from durable_core._serde import Serde
from durable_core._serde.text import size_in_bytes
from durable_core.limits import CONTEXT_BYTES, CONTEXT_DEPTH
from durable_core.service import FINISHED, ErrorObject, Status

T = TypeVar("T")


class ContextSlot(Slot):
    """The slot of a context. A caller recalls it, or else opens it, runs its body and closes it.

    `opening` and `closing` only return updates. `open` and `close` also give them to the journal.
    """

    __slots__ = ()

    @staticmethod
    def error(stored: ErrorObject, path: str = "") -> DurableError:
        """Return the error that a failed context raises."""
        return ChildContextError(Failure.from_wire(stored, path))

    @property
    def only_rebuilds(self) -> bool:
        """Whether it has ended, so its body runs only to rebuild a result that was too large."""
        return self.record is not None and self.record.status in FINISHED

    def has_history(self) -> bool:
        """Return whether the context has begun. A virtual one shows that by its operations."""
        journal = self.routine.journal
        if first_record(journal, self.identity.id) is not None:
            return True
        if not self.routine.invocation.bridge.is_async:
            return False
        # Async code that has only slept has no operation, but it has stored the order of events.
        first_marker = self.identity.marker(first_count=0, number=1)
        return journal.get(first_marker.id) is not None

    def still_awaits(self) -> Mapping[str, str] | None:
        """Return what the body would suspend for again, if that is certain without running it.

        It is certain for operations that hold their routine until they end. An open callback or
        invoke proves nothing by itself, since the body may not be waiting for it yet.
        """
        if self.routine.invocation.bridge.is_async:
            return None  # In async code, no operation holds up the others.
        try:
            self.routine.journal.check()
        except Suspend:  # A history is being checked, and the check has to enter every body.
            return None
        if cancel_requested_at(self.routine.journal) is not None:
            return None  # Its wait may be interrupted.
        awaits = awaited_in(self.routine.journal, self.identity.id)
        if awaits is None:
            return None
        return or_cancel_request(self.routine, awaits)

    def recall(self) -> Outcome | None:
        """Return how the context ended, or None if its body has to run."""
        record = self.record
        if record is None:
            return None
        if record.status == Status.SUCCEEDED and record.details.get("ReplayChildren"):
            return None
        return self.outcome_in(record)

    def opening(self, role: Role | None = None, facts: Facts | None = None) -> list[Update]:
        """Return the context's START, or no update if it is virtual or has started already."""
        if not self.identity.kind.type:
            return []
        # A map that a retry has opened again is READY, and starts anew with today's items.
        if self.record and self.record.status != Status.READY:
            return []
        start = self.starting(role)
        if facts:
            start = start._replace(facts=start.facts | facts)
        return [start]

    def open(self, role: Role | None = None, facts: Facts | None = None) -> None:
        """Post the context's START, if it needs one."""
        for start in self.opening(role, facts):
            # Going live would end a search for edits, which has to look inside a reopened map.
            if self.record is None or not self.routine.invocation.runner.is_seeking_edits:
                self.routine.go_live()
            self.routine.journal.post(start)
        if self.identity.kind.type:
            # The operations inside follow from all that the context does, and need not repeat it.
            self.routine.provenance.seen = {}

    def enter(self) -> Scope:
        """Return the scope for the context's body. Abort if contexts are nested too deeply."""
        identity = self.identity
        if identity.depth > CONTEXT_DEPTH:
            message = f"Contexts may nest {CONTEXT_DEPTH} deep, and {identity.path} is deeper."
            raise self.routine.abort(LimitError(f"{message} Use a loop, or ctx.recurse."))
        if self.record is not None and self.record.status in FINISHED:
            identity = identity._replace(closed=True)
        return Scope(self.routine, identity)

    def run_body(
        self, body: Callable[[Scope], T], serde: Serde[T] | None, raises: raising.Classes = ()
    ) -> tuple[Outcome, Any]:
        """Run the context's function, and return its outcome with the decoded result."""
        scope = self.enter()
        path = self.identity.path
        provenance = self.routine.provenance
        escaped = provenance.escaped
        was_cancellable = self.routine.is_cancellable
        if self.identity.kind.type:
            provenance.escaped = []
        try:
            value = self.routine.call(scope, lambda: body(scope))
        except Exception as error:
            if self.only_rebuilds:
                message = f"{path} once succeeded, but on replay it raised {describe(error)}."
                raise self.routine.abort(self.blame(NonDeterminismError(message))) from error
            failure = raising.keep(Failure.capture(error, path), error, raises)
            facts = provenance.failing(error)
            if scope.inboxes:
                facts |= reading_facts(scope)
            return Outcome("", failure.to_wire(), facts), None
        finally:
            provenance.escaped = escaped
            self.routine.is_cancellable = was_cancellable  # The code around it has its own turn.
        text, result = self.encode(serde, value)
        if scope.inboxes:
            return Outcome(text, facts=reading_facts(scope)), result
        return Outcome(text), result

    def closing(
        self, outcome: Outcome, summary: Callable[[], str] | None = None, is_large: bool = False
    ) -> list[Update]:
        """Return the update that ends the context, or none if it is virtual or has ended.

        If the result `is_large`, or turns out to be, its `summary` is stored in its place.
        """
        if not self.identity.kind.type or self.only_rebuilds:
            return []
        if outcome.error is not None:
            return [self.failing(outcome.error, outcome.facts)]
        if not is_large and size_in_bytes(outcome.text) <= CONTEXT_BYTES:
            return [self.update("SUCCEED", outcome.facts, Payload=outcome.text)]
        stored = {"Payload": self._summarize(summary)} if summary else {}
        options = {"ReplayChildren": True}
        return [self.update("SUCCEED", outcome.facts, ContextOptions=options, **stored)]

    def close(
        self, outcome: Outcome, summary: Callable[[], str] | None = None, is_large: bool = False
    ) -> None:
        """Store the updates that `closing` returns."""
        updates = self.closing(outcome, summary, is_large)
        if updates:
            self.routine.commit(*updates)

    def _summarize(self, summary: Callable[[], str]) -> str:
        try:
            text = self.routine.call(None, summary)
            if not isinstance(text, str):
                raise TypeError(f"it must return str, not {type(text).__name__}")
        except Exception as error:
            message = f"The summary of {self.identity.path} failed: {error!r}"
            raise self.routine.abort(UsageError(message)) from error
        return self.fit(text, "Return a shorter summary.")


def reading_facts(scope: Scope) -> Facts:
    """Return the facts that tell which messages a context has received from its inboxes.

    The history cannot tell, since a `receive` that was cancelled may still have its record.
    """
    read_counts = {}
    unseen_ids: list[str] = []
    for name, cursor in scope.inboxes.items():
        read_counts[wire_name(name) or ""] = cursor.read_count
        unseen_ids += sorted(cursor.unseen_ids)
    return {"Read": read_counts, "Unseen": unseen_ids}


def awaited_in(journal: Journal, context_id: str) -> dict[str, str] | None:
    """Return the record at which a context's plain function would suspend, if that is certain."""
    for position in count(1):
        id = operation_id(context_id, position)
        record = journal.get(id)
        if record is None:
            break
        status = record.operation["Status"]
        match record.operation.get("SubType"), status:
            case ("Wait", "STARTED") | (_, "PENDING"):
                return {id: status}
            case "RunInChildContext", "STARTED":
                return awaited_in(journal, id)
            case "WaitForCallback", "STARTED":
                callback_id = operation_id(id, 1)
                callback = journal.get(callback_id)
                submitter = journal.get(operation_id(id, 2))
                is_submitted = submitter is not None and submitter.status == Status.SUCCEEDED
                if is_submitted and callback is not None and callback.status == Status.STARTED:
                    return {callback_id: callback.status}
                break
    return None


def run_child(
    slot: ContextSlot,
    body: Callable[[Scope], T],
    serde: Serde[T] | None,
    summary: Callable[[T], str] | None = None,
    rebuild: Callable[[ErrorObject, str], DurableError] = ContextSlot.error,
    raises: raising.Classes = (),
    known_by: object = None,
) -> T:
    """Run or recall a context. `known_by` is the user's function, which `body` wraps."""
    is_virtual = not slot.identity.kind.type
    digest = None
    if known_by is not None and not is_virtual:
        digest = watch_for_edits(slot, known_by)
    outcome = slot.recall()
    has_run = outcome is None
    if outcome is None:
        slot.open()
        outcome, result = slot.run_body(body, serde, raises)
        if digest is not None and outcome.error is None:
            facts: Facts = {**(outcome.facts or {}), "Step": digest.fact(has_run=True)}
            outcome = outcome._replace(facts=facts)
        if summary:
            slot.close(outcome, lambda: summary(result))
        else:
            slot.close(outcome)
    if not is_virtual:
        slot.hand_over()
    if outcome.error is None:
        return result if has_run else slot.decode(serde, outcome.text)
    if is_cancelled_failure(outcome.error):
        raise slot.blame(pass_on_cancellation(slot.routine, outcome.error))
    error = rebuild(outcome.error, slot.identity.path)
    if is_virtual and outcome.facts:  # It has no record that could pass its causes on.
        with_origins(error, outcome.facts["Causes"])
    else:
        slot.blame(error)
    raise raising.rebuild(slot, error, raises)
