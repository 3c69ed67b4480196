"""An inbox takes messages from outside. A `receive` races its next message against a timeout."""

import json
from collections.abc import Callable
from typing import TypeVar

from durable_core._basics.delays import Duration, whole_seconds
from durable_core._basics.errors import CallbackError, CallbackTimeoutError, UsageError
from durable_core._basics.failure import Failure
from durable_core._engine.cancelling import raise_if_cancelled_before
from durable_core._engine.routine import Routine
from durable_core._engine.scope import Scope
from durable_core._engine.slot import Slot
from durable_core._history.ids import HANDLER, Identity, Kinds, hidden_identity, short_id, wire_name
from durable_core._history.journal import DirectJournal
from durable_core._history.message_copies import CopyKey, copies_listed_in, inherited_id
from durable_core._history.messages import next_message_id, unseal
from durable_core._history.records import Facts, Record, finished_step
from durable_core._operations.callback import callback_error
from durable_core._operations.child import ContextSlot, reading_facts
from durable_core._operations.future import Future, Pending, run_race
from durable_core._serde import Serde

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Cursor:
    """How far the code of one context has read the inbox of one name."""

    def __init__(self, owner: Scope, name: str) -> None:
        self.owner = owner
        self.name = name
        self.read_count = 0
        self.unseen_ids: set[str] = set()
        """The messages that an async `receive` has taken, and that no code has seen."""
        self._first = owner.identity.child(Kinds.MESSAGE, f"inbox-{name}", name)
        self._next_callback = self._first
        self._inherited: list[CopyKey] = []
        """The messages that earlier inboxes of this name left unread. They are received first."""
        self._is_posted = False

    @property
    def next(self) -> Identity:
        """The identity of the record that holds the next message, or will once that is sent."""
        if self.read_count < len(self._inherited):
            return self._first.with_id(self._inherited[self.read_count].copy_id)
        return self._next_callback

    @classmethod
    def of(cls, owner: Scope, name: str) -> "Cursor":
        """Return a context's cursor for this name, which is made at the first call."""
        if not isinstance(name, str) or not name:
            raise TypeError(f"An inbox's name must be text, and not empty, but it is {name!r}.")
        if not owner.identity.kind.type and owner.identity.id != HANDLER.id:
            raise UsageError(
                f"The inbox {name!r} would never close, since {owner} has no record that could "
                "end. Open it in a context that is not virtual or flat."
            )
        name = str.__str__(name)
        cursor: Cursor = owner.inboxes.setdefault(name, cls(owner, name))
        return cursor

    def open(self, routine: Routine) -> None:
        """Open the inbox's first callback if it has none, and find the messages it inherits."""
        slot = Slot.claim(routine, self._first)
        if slot.record is None:
            routine.go_live()
            # Messages follow from nothing that the handler has done, so a retry keeps them.
            facts: Facts = {"After": {}, "Role": "internal", "Cancelled": ()}
            if short_id(self._first.id) in routine.invocation.runner.reopened:
                facts["MayNest"] = True
            start = slot.update("START", facts, CallbackOptions={})
            if self._is_posted:
                routine.commit()  # Another task is opening it, so we only wait for that.
            else:
                self._is_posted = True
                routine.commit(start)

        record_id = inherited_id(self._first.parent_id or "", wire_name(self.name) or "")
        inherited = routine.journal.get(record_id)
        if inherited is not None:
            routine.provenance.add(record_id)
            if not self._inherited:
                self._inherited = copies_listed_in(inherited)

    def arrival(self, timeout: Duration | None) -> Callable[[Scope], Record]:
        """Return the operation that waits for what is now the next message, without taking it."""
        message = self.next
        seconds = None
        if timeout is not None:
            seconds = whole_seconds(timeout, "The timeout of receive")

        def wait(scope: Scope) -> Record:
            identity = scope.next_identity(Kinds.RECEIVE, self.name, is_name_in_path=False)
            if scope.routine.is_cancellable:
                raise_if_cancelled_before(scope, identity)
            slot = ContextSlot.claim(scope.routine, identity)
            if run_race(slot, [message.id], seconds, self._timeout_error) is None:
                raise slot.blame(self._timeout_error(identity.path))
            return Slot(scope.routine, message).reread()

        return wait

    def _timeout_error(self, path: str) -> CallbackTimeoutError:
        text = f"No message came to the inbox {self.name!r} in time."
        return CallbackTimeoutError(Failure("Callback.Timeout", text, path=path))

    def take(self, routine: Routine, record: Record, serde: Serde[T]) -> T:
        """Move past the next message, whose record is `record`, and return its value."""
        slot = Slot(routine, self.next)
        if self.read_count >= len(self._inherited):
            self._next_callback = slot.identity.with_id(next_message_id(slot.identity.id))
        self.read_count += 1
        if record.operation["Status"] != "SUCCEEDED":
            raise callback_error(record, slot.identity.path)
        return slot.decode_outside(serde, unseal(record.result), CallbackError)


class Inbox(Future[T_co]):
    """The messages that `run.send` has sent to one name, in order. `ctx.inbox` returns one.

    `ctx.wait_any` treats an inbox as ready for as long as a message is waiting in it.
    """

    def __init__(self, cursor: Cursor, serde: Serde[T_co]) -> None:
        self._cursor = cursor
        self._serde = serde

    @property
    def __durable__(self) -> Pending[T_co]:  # type: ignore[override]
        return Pending(Slot(self._cursor.owner.routine, self._cursor.next), self._read)

    def receive(self, *, timeout: Duration | None = None) -> T_co:
        """Suspend until there is a message, and take it.

        Args:
            timeout: How long to wait. By default there is no limit.

        Returns:
            The message, as text or as the inbox's serde reads it.

        Raises:
            CallbackTimeoutError: No message came in time. A later one goes to the next `receive`.
            CallbackError: The serde cannot read the message, which still counts as taken.
            UsageError: The caller is not the code of the context that opened the inbox.
        """
        owner = self._cursor.owner
        if owner.routine.active is not owner:
            raise misplaced(self._cursor)
        wait_for_message = self._cursor.arrival(timeout)
        record = wait_for_message(owner)
        return self._cursor.take(owner.routine, record, self._serde)

    def result(self) -> T_co:
        """Take the next message, as `receive` does with no timeout."""
        return self.receive()

    def _read(self, slot: Slot, record: Record) -> T_co:
        return self._cursor.take(slot.routine, record, self._serde)


def store_unseen(scope: Scope, journal: DirectJournal) -> None:
    """As the handler ends, store which messages were taken and never seen, for the report."""
    from durable_core._history.inboxes import last_unseen

    record_id, stored_ids = last_unseen(journal.history)
    unseen_ids = list(reading_facts(scope)["Unseen"])
    if unseen_ids != stored_ids and not journal.only_replays and not scope.identity.closed:
        identity = hidden_identity(Kinds.MESSAGES_UNSEEN, record_id)
        journal.post(*finished_step(identity, json.dumps(unseen_ids), {"After": {}}))


def misplaced(cursor: Cursor) -> UsageError:
    """Return the error for code that receives from an inbox which another context has opened."""
    return UsageError(
        f"Only the code of {cursor.owner} can receive from its inbox {cursor.name!r}. Replay skips "
        "a step, a child or a branch that has ended, and would hand that message out again. "
        "Receive it outside and pass it in, or open the inbox in the child."
    )
