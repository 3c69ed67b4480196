"""A slot is one operation's place in the history, and its means of writing there."""

import json
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self, TypeVar, cast

from durable_core._basics.errors import (
    DiskError,
    DurableError,
    NonDeterminismError,
    SerializationError,
    ServiceError,
    Suspend,
    with_origins,
)
from durable_core._basics.failure import Failure, describe, mark_as_failed_undo
from durable_core._engine.cancelling import (
    interrupt,
    is_wait_cancelled,
    or_cancel_request,
    raise_if_cancelled_before,
)
from durable_core._engine.routine import Routine
from durable_core._engine.scope import Scope, first_record
from durable_core._history.ids import (
    Identity,
    Kind,
    Kinds,
    inner_path,
    operation_id,
    typed_name,
    wire_name,
)
from durable_core._history.late_starts import LateStart, late_start_id
from durable_core._history.records import Facts, Outcome, Record, Role, Update
from durable_core._serde import TEXT, Serde
from durable_core._serde.default import DEFAULT, scalar_text
from durable_core._serde.storage import DEFAULT_STORAGE, checked, needs_fetching
from durable_core._serde.text import size_in_bytes
from durable_core.limits import ALL_SEEN, KIB, PAYLOAD_BYTES
from durable_core.service import FINISHED, Action, ErrorObject, Status

T = TypeVar("T")
E = TypeVar("E", bound=BaseException)

USE_BLOBS = (
    "give the handler a store for large values: "
    "@durable(blobs=S3Blobs(bucket)), or DirectoryBlobs(path) on one machine."
)
_MOST_AT_ONCE = 1024 * KIB
_SAME_ORDER = "A handler must make the same operations, in the same order, in every invocation."


class Slot:
    __slots__ = ("identity", "record", "routine")

    def __init__(self, routine: Routine, identity: Identity, record: Record | None = None) -> None:
        self.routine = routine
        self.identity = identity
        self.record = record

    @classmethod
    def reserve(cls, scope: Scope, kind: Kind, name: str | None) -> Self:
        """Take the scope's next position, or raise `Cancelled` if that belongs there."""
        identity = scope.next_identity(kind, name)
        if scope.routine.is_cancellable:
            raise_if_cancelled_before(scope, identity)
        return cls.claim(scope.routine, identity)

    @classmethod
    def claim(cls, routine: Routine, identity: Identity) -> Self:
        """Look the operation up, and check that the history holds this operation or none."""
        record = routine.journal.get(identity.id)
        slot = cls(routine, identity, record)
        kind = identity.kind
        if kind is not Kinds.RACE and kind is not Kinds.RECEIVE:
            routine.last_operation_id = identity.id
        if record is not None:
            recorded = record.operation
            if (
                recorded["Type"] != kind.type
                or recorded.get("SubType") != kind.subtype
                or (recorded.get("ParentId") or None) != identity.parent_id
                or (recorded.get("Name") or None) != wire_name(identity.name)
            ):
                raise slot.mismatch(_describe(record, identity))
            if "Facts" in recorded and "Undoes" in record.facts and not routine.provenance.undoes:
                raise slot.mismatch("an undo step")
        elif kind.type:
            if identity.closed:
                raise slot.mismatch("nothing here, in a context that has finished")
            if not routine.is_live and first_record(routine.journal, operation_id(identity.id, 1)):
                raise slot.mismatch("a virtual context or flat branch")
        return slot

    @property
    def has_ended(self) -> bool:
        return self.record is not None and self.record.status in FINISHED

    def update(self, action: Action, facts: Facts | None = None, **fields: Any) -> Update:
        return self._update(action, {**facts} if facts else {}, fields)

    def starting(self, role: Role | None = None, **fields: Any) -> Update:
        """Its START, with the facts of this moment."""
        facts = self.routine.provenance.starting()
        if role:
            facts["Role"] = role
        if items := self.identity.items:
            facts["Items"] = items
        return self._update("START", facts, fields)

    def failing(self, error: ErrorObject, facts: Facts | None = None) -> Update:
        """Return the update that ends this step or context with an error."""
        if self.identity.id == self.routine.undo_id:
            error = mark_as_failed_undo(error)
        return self.update("FAIL", facts, Error=error)

    def _update(self, action: Action, facts: Facts, wire: Any) -> Update:
        kind, wire["Id"], parent_id, name, facts["Path"], _, _, _, _ = self.identity
        wire["Type"], wire["SubType"], _ = kind
        wire["Action"], facts["Name"] = action, name
        if name:
            wire["Name"] = wire_name(name)
        if parent_id:
            wire["ParentId"] = parent_id
        return tuple.__new__(Update, (wire, facts))

    def hand_over(self, count: int = ALL_SEEN) -> None:
        """The code that began it goes on now, and has seen `count` of its outcome."""
        self.routine.provenance.seen = {self.identity.id: count}
        if (error := sys.exception()) is not None:
            self.routine.provenance.note_handling(error)

    def blame(self, error: E, first_item: int = 0) -> E:
        """Note on `error` that it came from this operation."""
        return with_origins(error, [(self.identity.id, first_item)])

    def start(self, opening: Update) -> Record:
        """Hand the operation to the service, which may already have ended it in its reply."""
        self.routine.go_live()
        if self.identity.kind.type == "CALLBACK":  # Its answer does not follow from its start.
            self.routine.commit(opening)
        else:
            self.routine.commit(opening, *self.noting_late_start(self.routine.late_start()))
        return self.reread()

    def noting_late_start(self, start: LateStart | None, attempt: int = 0) -> list[Update]:
        """Return the updates that store how late it, or the delay after `attempt`, has started."""
        if start is None:
            return []
        identity = self.identity._replace(
            kind=Kinds.LATENESS,
            id=late_start_id(self.identity.id, attempt),
            name=None,
            path=inner_path(self.identity.path, Kinds.LATENESS.label),
            items=None,
        )
        if self.routine.journal.get(identity.id) is not None:
            return []  # A retry has kept it.
        note = Slot(self.routine, identity)
        return [note.starting("internal"), note.update("SUCCEED", Payload=start.to_text())]

    def reread(self) -> Record:
        self.record = self.routine.journal.get(self.identity.id)
        if self.record is None:
            raise self.routine.abort(
                ServiceError(f"The service did not return {self.identity.path}.")
            )
        return self.record

    def outcome_in(self, record: Record) -> Outcome | None:
        """How a step or a context ended, or None if its code has yet to run."""
        match record.status:
            case Status.SUCCEEDED:
                return Outcome(record.result)
            case Status.FAILED:
                return Outcome(error=record.error)
            case Status.STARTED | Status.READY:
                return None
            case _:
                raise self.unexpected(record)

    def suspend(self, status: str) -> BaseException:
        """The signal that waits for the record to leave `status`."""
        return self.routine.halt(Suspend({self.identity.id: str(status)}))

    def await_change(self, status: str) -> Record:
        """Suspend, or in a job sleep, until the record has left `status`."""
        routine = self.routine
        awaits = or_cancel_request(routine, {self.identity.id: str(status)})
        while True:
            self.stop_waiting_if_cancelled(None)
            if not routine.wait_in_place(awaits):
                raise routine.halt(Suspend(awaits))
            record = self.reread()
            if record.status != status:
                return record

    def stop_waiting_if_cancelled(self, ends_at: float | None) -> None:
        """Raise `Cancelled` if the request came before the answer that arrived at `ends_at`."""
        routine = self.routine
        if routine.is_cancellable and is_wait_cancelled(routine, self.identity.id, ends_at):
            raise interrupt(routine, self.identity.id)

    def await_end(self, record: Record) -> Record:
        """Go on only once the service has ended this wait, callback or invoke."""
        if record.status == Status.STARTED:
            record = self.await_change(Status.STARTED)
        if record.status not in FINISHED:
            raise self.unexpected(record)
        self.stop_waiting_if_cancelled(record.ended_at)
        self.routine.has_run_before = False
        self.routine.note_end_of(record, record.ended_at)
        return record

    def encode(self, serde: Serde[T] | None, value: T, is_used: bool = True) -> tuple[str, T]:
        """The text to store, and the value as replay will give it. No serde means the handler's.

        It is decoded before anything is stored, so that an unreadable result never is. Unless the
        decoded value `is_used`, it may share its memory with `value`.
        """
        storage = self.routine.invocation.storage
        if (serde or storage.serde) is DEFAULT and (text := scalar_text(value)):  # the hottest case
            return text, value
        return self._encode(serde, value, serde is None and storage is DEFAULT_STORAGE, is_used)

    def _encode(
        self, serde: Serde[T] | None, value: T, is_default: bool, is_used: bool
    ) -> tuple[str, T]:
        storage, block = self.routine.invocation.storage, self.routine.invocation.bridge.block
        doing = "store its result"
        try:
            if is_default:
                text = DEFAULT.dumps(value)
                doing = "read its result"
                return text, DEFAULT.loads(text)

            def store() -> tuple[str, T]:
                nonlocal doing
                draft = storage.draft(serde or storage.serde, value, self.routine.left_blobs)
                doing = "read its result"
                decoded = draft.read(is_used)
                doing = "store its result"
                return draft.save(), decoded

            return block(store)
        except Exception as error:
            raise self._serde_failed(doing, error) from error

    def decode(self, serde: Serde[T] | None, text: str, is_fresh: bool = False) -> T:
        """It `is_fresh` if this invocation has written it."""
        invocation = self.routine.invocation
        storage, bridge = invocation.storage, invocation.bridge
        serde = serde or storage.serde
        try:
            if serde is DEFAULT and not needs_fetching(text):
                return DEFAULT.load_with(text, None)  # type: ignore[no-any-return]
            return bridge.block(partial(storage.read, serde, text, is_fresh))  # type: ignore[no-any-return]
        except Exception as error:
            raise self._serde_failed("read its result", error) from error

    def decode_at_once(self, serde: Serde[T] | None, texts: Sequence[str]) -> list[T] | None:
        """Many times as fast as one by one. None unless they are all small and plain JSON."""
        if (serde or self.routine.invocation.storage.serde) is not DEFAULT:
            return None
        if sum(map(len, texts)) > _MOST_AT_ONCE or '"$t"' in (joined := ",".join(texts)):
            return None
        with suppress(ValueError):  # a reference to a blob, or a failed item's empty text
            values: list[T] = json.loads(f"[{joined}]")
            return values if len(values) == len(texts) else None
        return None

    def put_text(self, text: str) -> str:
        """What to store for text of the SDK's own: itself, or a reference to a blob."""
        invocation = self.routine.invocation
        if invocation.storage.blobs is None:
            return text
        try:
            return invocation.bridge.block(partial(invocation.storage.put_text, text))
        except Exception as error:
            raise self._serde_failed("store its result", error) from error

    def get_text(self, stored: str) -> str:
        return self.decode(TEXT, stored) if needs_fetching(stored) else stored

    def encode_outside(self, serde: Serde[T], value: T) -> str:
        """For another program, which knows nothing of our blobs."""
        try:
            return checked(self.routine.invocation.bridge.block(partial(serde.dumps, value)))
        except Exception as error:
            raise self._serde_failed("store its payload", error) from error

    def decode_outside(self, serde: Serde[T], text: str, kind: type[DurableError]) -> T:
        """What another program sent may be anything, so the handler gets an error it can catch."""
        if serde is TEXT:
            return cast(T, text)
        try:
            return self.routine.invocation.bridge.block(partial(serde.loads, text))
        except ServiceError as error:
            raise self._serde_failed("read its result", error) from error
        except Exception as error:
            raise kind(
                Failure.capture(error, self.identity.path)._replace(stack_trace="")
            ) from None

    def fit(
        self,
        text: str,
        remedy: str = f"Return less, pass serde=Offload(...), or {USE_BLOBS}",
        limit: int = PAYLOAD_BYTES,
    ) -> str:
        """Return `text` if a checkpoint can hold it."""
        if 4 * len(text) > limit and (size := size_in_bytes(text)) > limit:
            message = (
                f"{self.identity.path} needs to store {-(-size // KIB):,} KiB ({size:,} bytes); "
                f"the limit is {limit // KIB:,} KiB. {remedy}"
            )
            raise self.routine.abort(SerializationError(message))
        return text

    def mismatch(self, recorded: str, found: str = "") -> BaseException:
        identity = self.identity
        what = identity.kind.subtype or "virtual context or flat branch"
        found = found or _title(what, identity.name)
        message = f"{identity.path}: the history has {recorded}, but the code has {found}. "
        return self.routine.abort(self.blame(NonDeterminismError(message + _SAME_ORDER)))

    def unexpected(self, record: Record) -> BaseException:
        message = (
            f"{self.identity.path} has the status {record.status}, which this version of the SDK "
            "cannot safely go on from."
        )
        return self.routine.abort(NonDeterminismError(message))

    def _serde_failed(self, doing: str, error: Exception) -> BaseException:
        path = self.identity.path
        if isinstance(error, ServiceError):
            message = f"{path} cannot {doing}: {error}"
            kind = DiskError if isinstance(error, DiskError) else ServiceError
            return self.routine.abort(kind(message, error.retryable))
        if isinstance(error, SerializationError):
            return self.routine.abort(SerializationError(f"{path} cannot {doing}: {error}"))
        failure = SerializationError(f"{path} cannot {doing}: {describe(error)}")
        failure.__cause__ = error
        return self.routine.abort(failure)


def _title(what: str, name: str | None) -> str:
    return f"a {what} named {name!r}" if name else f"an unnamed {what}"


def _describe(record: Record, identity: Identity) -> str:
    operation = record.operation
    kind = f"{operation.get('SubType') or 'operation'} ({operation['Type']})"
    moved = (operation.get("ParentId") or None) != identity.parent_id
    where = " under another parent, as when `virtual` or `flat` changes" if moved else ""
    return _title(kind, typed_name(operation.get("Name"))) + where
