"""A slot is one operation's place in the history, and its means of writing there."""

from typing import Any, NamedTuple, Self, TypeVar

from durable_core._errors import NonDeterminismError, SerializationError, ServiceError
from durable_core._ids import operation_id
from durable_core._journal import Journal
from durable_core._names import typed_name, wire_name
from durable_core._record import Record, Update
from durable_core._serde import Serde
from durable_core._signals import Suspend
from durable_core._strand import Strand
from durable_core.limits import KIB, PAYLOAD_BYTES
from durable_core.service import FINISHED, Action, Status

T = TypeVar("T")

_VIRTUAL_DEPTH = 4  # how many virtual contexts, one at the start of another, are looked through
_SAME_ORDER = "A handler must make the same operations, in the same order, in every invocation."


class Kind(NamedTuple):
    type: str
    subtype: str
    label: str
    """What stands for the operation in a path if it has no name."""


VIRTUAL = Kind("", "", "context")


class Place(NamedTuple):
    """An operation's identity. It is plain data, so it can be sent to a worker."""

    kind: Kind
    id: str
    parent_id: str | None
    name: str | None
    path: str
    depth: int = 0
    closed: bool = False
    """Whether it lies in a finished context, where nothing new may happen."""


def first_record(journal: Journal, id: str) -> Record | None:
    """The record at `id` or, if that is a virtual context, of the first operation in it."""
    for _ in range(_VIRTUAL_DEPTH):
        if record := journal.get(id):
            return record
        id = operation_id(id, 1)
    return None


def size_in_bytes(text: str) -> int:
    return len(text) if text.isascii() else len(text.encode())


class Slot:
    __slots__ = ("place", "record", "strand")

    def __init__(self, strand: Strand, place: Place, record: Record | None = None) -> None:
        self.strand = strand
        self.place = place
        self.record = record

    @classmethod
    def claim(cls, strand: Strand, place: Place) -> Self:
        """Look the place up, and check that the history holds this operation or none."""
        record = strand.journal.get(place.id)
        slot = cls(strand, place, record)
        kind = place.kind
        if record is not None:
            recorded = record.operation
            if (
                recorded["Type"] != kind.type
                or recorded.get("SubType") != kind.subtype
                or (recorded.get("ParentId") or None) != place.parent_id
                or (recorded.get("Name") or None) != wire_name(place.name)
            ):
                raise slot.mismatch(_describe(record, place))
        elif kind.type:
            if place.closed:
                raise slot.mismatch("nothing here, in a context that has finished")
            if not strand.is_live and first_record(strand.journal, operation_id(place.id, 1)):
                raise slot.mismatch("a virtual context or flat branch")
        return slot

    def update(self, action: Action, **fields: Any) -> Update:
        place = self.place
        wire: Any = {
            "Id": place.id,
            "Type": place.kind.type,
            "SubType": place.kind.subtype,
            "Action": action,
            **fields,
        }
        if place.name:
            wire["Name"] = wire_name(place.name)
        if place.parent_id:
            wire["ParentId"] = place.parent_id
        self.strand.has_written = True
        return Update(wire, place.path, place.name)

    def start(self, **fields: Any) -> Record:
        """Hand the operation to the service, which may already have ended it in its reply."""
        self.strand.go_live()
        self.strand.journal.commit(self.update("START", **fields))
        return self.reread()

    def reread(self) -> Record:
        self.record = self.strand.journal.get(self.place.id)
        if self.record is None:
            raise self.strand.abort(ServiceError(f"The service did not return {self.place.path}."))
        return self.record

    def suspend(self, status: str) -> BaseException:
        """The signal that waits for the record to leave `status`."""
        return self.strand.halt(Suspend({self.place.id: str(status)}))

    def await_end(self, record: Record) -> None:
        """Suspend unless the service has ended this wait, callback or invoke."""
        if record.status == Status.STARTED:
            raise self.suspend(Status.STARTED)
        if record.status not in FINISHED:
            raise self.unexpected(record)
        self.strand.has_run_before = False

    def encode(self, serde: Serde[T], value: T, what: str = "result") -> str:
        try:
            text = serde.dumps(value)
            if not isinstance(text, str):
                raise TypeError(f"dumps must return str, not {type(text).__name__}")
            size_in_bytes(text)  # raises on a lone surrogate, which no call could carry
        except Exception as error:
            raise self._serde_failed(f"store its {what}", error) from error
        return text

    def decode(self, serde: Serde[T], text: str) -> T:
        try:
            return serde.loads(text)
        except Exception as error:
            raise self._serde_failed("read its result", error) from error

    def fit(
        self,
        text: str,
        remedy: str = "Return less, or pass serde=Offload(...).",
        limit: int = PAYLOAD_BYTES,
    ) -> str:
        """Return `text` if a checkpoint can hold it."""
        if (size := size_in_bytes(text)) > limit:
            message = (
                f"{self.place.path} needs to store {-(-size // KIB):,} KiB ({size:,} bytes); "
                f"the limit is {limit // KIB:,} KiB. {remedy}"
            )
            raise self.strand.abort(SerializationError(message))
        return text

    def mismatch(self, recorded: str, found: str = "") -> BaseException:
        place = self.place
        found = found or _title(place.kind.subtype or "virtual context or flat branch", place.name)
        message = f"{place.path}: the history has {recorded}, but the code has {found}. "
        return self.strand.abort(NonDeterminismError(message + _SAME_ORDER))

    def unexpected(self, record: Record) -> BaseException:
        message = (
            f"{self.place.path} has the status {record.status}, which this version of the SDK "
            "cannot safely go on from."
        )
        return self.strand.abort(NonDeterminismError(message))

    def _serde_failed(self, doing: str, error: Exception) -> BaseException:
        path = self.place.path
        if isinstance(error, ServiceError):
            message = f"{path} cannot {doing}: {error}"
            return self.strand.abort(ServiceError(message, error.retryable))
        if isinstance(error, SerializationError):
            return self.strand.abort(SerializationError(f"{path} cannot {doing}: {error}"))
        failure = SerializationError(f"{path} cannot {doing}: {error!r}")
        failure.__cause__ = error
        return self.strand.abort(failure)


def _title(what: str, name: str | None) -> str:
    return f"a {what} named {name!r}" if name else f"an unnamed {what}"


def _describe(record: Record, place: Place) -> str:
    operation = record.operation
    kind = f"{operation.get('SubType') or 'operation'} ({operation['Type']})"
    moved = (operation.get("ParentId") or None) != place.parent_id
    where = " under another parent, as when `virtual` or `flat` changes" if moved else ""
    return _title(kind, typed_name(operation.get("Name"))) + where
