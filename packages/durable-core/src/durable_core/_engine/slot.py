"""A slot is one operation's place in the history, and its means of writing there."""

import json
import sys
from collections.abc import Sequence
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
    check_wait,
    interrupt,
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
_MAX_DECODED_AT_ONCE = 1024 * KIB
_SAME_ORDER = "A handler must make the same operations, in the same order, in every invocation."


class Slot:
    """One operation's identity and record, with the methods that every kind of operation needs.

    An operation reserves a slot. If the slot has a record, the operation is being replayed.
    Otherwise it builds its updates with the slot, and has the routine store them.
    """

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
        """Whether the record shows that the operation has finished."""
        return self.record is not None and self.record.status in FINISHED

    def update(self, action: Action, facts: Facts | None = None, **fields: Any) -> Update:
        """Return an update of this operation. `fields` are more keys of the service's JSON."""
        return self._update(action, {**facts} if facts else {}, fields)

    def starting(self, role: Role | None = None, **fields: Any) -> Update:
        """Return the operation's START, with the facts of this moment."""
        facts = self.routine.provenance.starting()
        if role:
            facts["Role"] = role
        items = self.identity.items
        if items:
            facts["Items"] = items
        return self._update("START", facts, fields)

    def failing(self, error: ErrorObject, facts: Facts | None = None) -> Update:
        """Return the update that ends this step or context with an error."""
        if self.identity.id == self.routine.undo_id:
            error = mark_as_failed_undo(error)
        return self.update("FAIL", facts, Error=error)

    def _update(self, action: Action, facts: Facts, wire: Any) -> Update:
        # Every update is made here. Unpacking is faster than reading the fields by name, and
        # `tuple.__new__` is faster than the constructor of a named tuple.
        kind, id, parent_id, name, path, _, _, _, _ = self.identity
        service_type, subtype, _ = kind
        wire["Id"] = id
        wire["Type"] = service_type
        wire["SubType"] = subtype
        wire["Action"] = action
        facts["Path"] = path
        facts["Name"] = name
        if name:
            wire["Name"] = wire_name(name)
        if parent_id:
            wire["ParentId"] = parent_id
        return tuple.__new__(Update, (wire, facts))

    def hand_over(self, count: int = ALL_SEEN) -> None:
        """Note that the calling code gets this operation's outcome, or `count` items of it.

        Whatever that code starts next follows from this operation, which a retry has to know.
        """
        self.routine.provenance.seen = {self.identity.id: count}
        error = sys.exception()
        if error is not None:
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
        """Update `record` from the journal, and return it. Abort if there is none."""
        self.record = self.routine.journal.get(self.identity.id)
        if self.record is None:
            raise self.routine.abort(
                ServiceError(f"The service did not return {self.identity.path}.")
            )
        return self.record

    def outcome_in(self, record: Record) -> Outcome | None:
        """Return how a step or a context ended, or None if its code has yet to run."""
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
        """Latch and return the signal that suspends until the record has left `status`."""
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
        if routine.is_cancellable and check_wait(routine, self.identity.id, ends_at):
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
        """Return the text to store, and the value as replay will give it.

        No `serde` means the handler's. The text is decoded before anything is stored, so that an
        unreadable result never is. Unless the decoded value `is_used`, it may share its memory with
        `value`.
        """
        storage = self.routine.invocation.storage
        if (serde or storage.serde) is DEFAULT:
            text = scalar_text(value)  # Most results are scalars, which need no trial decoding.
            if text:
                return text, value
        return self._encode(serde, value, serde is None and storage is DEFAULT_STORAGE, is_used)

    def _encode(
        self, serde: Serde[T] | None, value: T, is_default: bool, is_used: bool
    ) -> tuple[str, T]:
        invocation = self.routine.invocation
        storage = invocation.storage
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

            return invocation.bridge.block(store)
        except Exception as error:
            raise self._serde_failed(doing, error) from error

    def decode(self, serde: Serde[T] | None, text: str, is_fresh: bool = False) -> T:
        """Return the value of a stored text, which `is_fresh` if this invocation wrote it."""
        invocation = self.routine.invocation
        storage = invocation.storage
        serde = serde or storage.serde
        try:
            if serde is DEFAULT and not needs_fetching(text):
                return DEFAULT.load_with(text, None)  # type: ignore[no-any-return]
            value: T = invocation.bridge.block(partial(storage.read, serde, text, is_fresh))
            return value
        except Exception as error:
            raise self._serde_failed("read its result", error) from error

    def decode_at_once(self, serde: Serde[T] | None, texts: Sequence[str]) -> list[T] | None:
        """Decode many texts in one go, or return None unless all are small and plain JSON.

        This is many times as fast as decoding them one by one.
        """
        if (serde or self.routine.invocation.storage.serde) is not DEFAULT:
            return None
        if sum(map(len, texts)) > _MAX_DECODED_AT_ONCE:
            return None
        joined = ",".join(texts)
        if '"$t"' in joined:
            return None
        try:
            values: list[T] = json.loads(f"[{joined}]")
        except ValueError:  # One is a reference to a blob, or a failed item's empty text.
            return None
        if len(values) != len(texts):
            return None
        return values

    def put_text(self, text: str) -> str:
        """Return what to store for text of the SDK's own: itself, or a reference to a blob."""
        invocation = self.routine.invocation
        if invocation.storage.blobs is None:
            return text
        try:
            return invocation.bridge.block(partial(invocation.storage.put_text, text))
        except Exception as error:
            raise self._serde_failed("store its result", error) from error

    def get_text(self, stored: str) -> str:
        """Return the text for which `put_text` returned `stored`."""
        return self.decode(TEXT, stored) if needs_fetching(stored) else stored

    def encode_outside(self, serde: Serde[T], value: T) -> str:
        """Return a value's text for another program, which knows nothing of our blobs."""
        try:
            return checked(self.routine.invocation.bridge.block(partial(serde.dumps, value)))
        except Exception as error:
            raise self._serde_failed("store its payload", error) from error

    def decode_outside(self, serde: Serde[T], text: str, kind: type[DurableError]) -> T:
        """Decode what another program has sent.

        That may be anything, so a failure raises `kind`, which the handler can catch.
        """
        if serde is TEXT:
            return cast(T, text)
        try:
            return self.routine.invocation.bridge.block(partial(serde.loads, text))
        except ServiceError as error:
            raise self._serde_failed("read its result", error) from error
        except Exception as error:
            failure = Failure.capture(error, self.identity.path)._replace(stack_trace="")
            raise kind(failure) from None

    def fit(
        self,
        text: str,
        remedy: str = f"Return less, pass serde=Offload(...), or {USE_BLOBS}",
        limit: int = PAYLOAD_BYTES,
    ) -> str:
        """Return `text` if it fits in `limit` bytes. Otherwise abort, and suggest `remedy`."""
        if 4 * len(text) <= limit:  # No character takes more than four bytes.
            return text
        size = size_in_bytes(text)
        if size > limit:
            size_in_kib = (size + KIB - 1) // KIB
            message = (
                f"{self.identity.path} needs to store {size_in_kib:,} KiB ({size:,} bytes); "
                f"the limit is {limit // KIB:,} KiB. {remedy}"
            )
            raise self.routine.abort(SerializationError(message))
        return text

    def mismatch(self, recorded: str, found: str = "") -> BaseException:
        """Return the signal for a history that has `recorded` where the code has `found`.

        By default, `found` describes this operation.
        """
        identity = self.identity
        what = identity.kind.subtype or "virtual context or flat branch"
        found = found or _title(what, identity.name)
        message = f"{identity.path}: the history has {recorded}, but the code has {found}. "
        return self.routine.abort(self.blame(NonDeterminismError(message + _SAME_ORDER)))

    def unexpected(self, record: Record) -> BaseException:
        """Return the signal for a record whose status this operation cannot handle."""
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
    description = _title(kind, typed_name(operation.get("Name")))
    if (operation.get("ParentId") or None) != identity.parent_id:
        description += " under another parent, as when `virtual` or `flat` changes"
    return description
