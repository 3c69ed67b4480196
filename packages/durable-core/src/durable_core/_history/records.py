"""What the history holds about one operation, and the updates that change it.

Facts are what is known as an operation is written, and what the service has no field for. They
travel beside each update. The local service stores them, saved histories carry them, and a retry
is planned from them alone. AWS is never sent them. They are a stored format.
"""

from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple, TypedDict

from durable_core._basics.errors import ORIGINS, Origin, origins_of, with_origins
from durable_core._history.ids import Identity, wire_name
from durable_core.limits import ALL_SEEN
from durable_core.service import DETAILS, ErrorObject, NewRun, Operation, OperationUpdate

Seen = Mapping[str, int]
"""By id, how much of an operation's outcome some code has been handed.

That is `ALL_SEEN`; 0 for an invoke that has only been started; 1 for a callback's id; or how many
results a stream has yielded. It includes all that the operation had seen as it began.
"""

Role = Literal["pure", "at_most_once", "item", "chunk", "window", "backoff", "internal"]
"""A "chunk" is a step or a part that holds several items. The SDK's own records are "internal".

A "backoff" is the wait between two attempts of a `with_retry`.
"""


class Facts(TypedDict, total=False):
    """The facts of one operation, grouped by the moment at which they become known."""

    Path: str
    Name: str | None

    # As it starts.
    After: Seen
    Role: Role
    Items: Sequence[int]
    """The first item of its batch that it belongs to, and the number of such items."""
    Blocks: Sequence[str]
    """The keys of the compensating blocks that it lies in."""
    DueAt: int
    """When `start_invoke` would have been reached, if the run was resumed later than that."""
    Undoes: str
    """The key of the block that it undoes."""
    Given: str
    """A digest of the values that one of several asyncio tasks gave it."""

    # As a step or a child context succeeds, or an invoke or an unnamed map or callback starts.
    Step: str
    """Digests of its code and of the values bound to it. step_digests.py gives the format."""

    # As a map starts.
    Seed: str
    FirstIndex: int
    Digest: str
    Digests: str
    """The digests of the items, joined end to end."""
    IsCutShort: bool
    """Whether it is a window that lacks items because its stream's source raised."""

    # As an invoke starts.
    Recurses: bool
    """Whether the invoke runs this same handler, and so takes the unread messages along."""
    HasMessages: bool
    """Whether there were any, so that its payload is an envelope (see input_messages.py)."""

    # As an invoke ends.
    ActedAt: int
    """When the invoked function last acted, if its end counts as of an earlier time."""

    # As an inbox opens, or a `recurse` starts. These are for the journal, and are not stored.
    Cancelled: Sequence[str]
    """The ids of cancelled operations, whose inboxes must first be closed. Gates add to it."""
    MayNest: bool
    """Whether a retry opens the inbox again, so that later inboxes of its name may be there."""

    # As a step that starts another run succeeds. This is for the journal, and is not stored.
    NewRun: NewRun

    # As a context ends, or an execution closes for its successor.
    Read: Mapping[str, int]
    """How many messages the context took from each of its inboxes, by the inbox's `wire_name`."""
    Unseen: Collection[str]
    """The ids of those messages that an async `receive` took, and that no code has seen."""

    # As a context or an execution fails.
    Causes: Sequence[Origin]
    Escaped: Sequence["Facts"]
    """The `Causes` of each asyncio task in it that raised, with what that had seen in `After`."""
    Fault: Sequence[Origin]
    """Where replay found that the code and the history differ."""

    # As a batch ends.
    Statuses: str
    """The statuses of its items, as runs such as `S17F1C2`."""
    Branches: Sequence["Facts"]
    """The `Path`, `Items`, `Causes` and `Escaped` of each flat branch that failed."""


# Up to this many outcomes are simply added one by one. For more, it pays to avoid repeated work.
_FEW_OUTCOMES = 16


class Provenance:
    """The outcomes that one routine or asyncio task has seen, and the blocks that it is in.

    Each operation stores these as it starts, so that a retry can tell what depends on what. `seen`
    is copied only on write: forks and stored facts share the mapping until somebody adds to it.
    """

    __slots__ = (
        "_absorbed",
        "_large_seen",
        "_merged",
        "_owned",
        "blocks",
        "escaped",
        "seen",
        "undoes",
    )

    def __init__(self) -> None:
        self.seen: Seen = {}
        self.blocks: tuple[str, ...] = ()
        self.undoes = ""
        self.escaped: list[Facts] = []
        """The facts of the tasks that have raised. All the forks in one context share this list."""
        self._owned: dict[str, int] | None = None
        """The same object as `seen`, for as long as nobody else holds that."""
        self._absorbed: Seen | None = None
        self._large_seen: tuple[Seen, int] | None = None
        """The last large mapping that `absorb` was given, and its size at that time."""
        self._merged: dict[str, int] | None = None
        """The entries that `merge` has added one by one, or None before its first large merge."""

    def fork(self) -> "Provenance":
        """Return the provenance of a routine or a task that starts from here."""
        self._owned = None
        other = Provenance()
        other.seen = self.seen
        other.escaped = self.escaped
        other.blocks = self.blocks
        other.undoes = self.undoes
        return other

    def add(self, id: str, count: int = ALL_SEEN) -> None:
        """Note that the code has seen `count` of the outcome of an operation."""
        if self.seen.get(id, -1) >= count:
            return
        seen = self._owned
        if seen is not self.seen:
            seen = self._own()
        seen[id] = count

    def absorb(self, seen: Seen, base: Seen) -> None:
        """Note that the code has seen the outcome of a fork, which went from `base` to `seen`."""
        if seen is base:
            return
        if len(seen) > _FEW_OUTCOMES:
            # All the tasks that one event has woken may end with the same large mapping.
            last = self._large_seen
            if last is not None and last[0] is seen and last[1] == len(seen):
                return
            self._large_seen = (seen, len(seen))
        if base is not self._absorbed:  # `seen` implies it, so dropping it keeps facts short.
            self._absorbed = base
            self._drop(base)
        for id, count in seen.items():
            self.add(id, count)

    def merge(self, other: "Provenance") -> None:
        """Add all that another task has seen so far, because that task has woken this one."""
        theirs = other.seen
        if theirs is self.seen:
            return
        if len(theirs) <= _FEW_OUTCOMES:
            for id, count in theirs.items():
                self.add(id, count)
            return

        if self._merged is None:
            self._merged = {}
            if all(count <= theirs.get(id, -1) for id, count in self.seen.items()):
                # An event may wake thousands of tasks, which then share one mapping.
                self.seen = other.fork().seen
                return
        # A producer wakes its consumer again and again, and has seen a little more each time.
        for id, count in sorted(theirs.items() - self._merged.items()):
            self._merged[id] = count
            self.add(id, count)

    def starting(self) -> Facts:
        """Return the facts of an operation that starts now."""
        self._owned = None
        facts: Facts = {"After": self.seen}
        if self.blocks:
            facts["Blocks"] = self.blocks
        if self.undoes:
            facts["Undoes"] = self.undoes
        return facts

    def failing(self, error: BaseException) -> Facts:
        """Return the facts of a context that `error` ends now."""
        return {"Causes": origins_of(error), "Escaped": list(self.escaped)}

    def note_handling(self, error: BaseException) -> None:
        """Note on `error` that the last operation ran while it was being handled.

        Only the first such operation is noted, since all later ones follow from it.
        """
        origins = vars(error).get(ORIGINS)
        is_noted = origins and origins[-1][1] is None
        if not is_noted:
            with_origins(error, [(id, None) for id in self.seen])

    def note_escape(self, error: BaseException) -> None:
        """Note that this provenance's task has ended with `error`."""
        self.escaped.append({"Causes": origins_of(error), "After": self.seen})

    def _drop(self, implied: Seen) -> None:
        """Remove from `seen` all that `implied` holds too.

        After a gather, thousands of new tasks share one large `seen`. If each copied it and then
        emptied the copy, time and memory would be quadratic, since a dict never shrinks.
        """
        if self.seen is implied:
            self.seen = self._owned = {}
        elif len(self.seen) <= len(implied):
            kept = {id: count for id, count in self.seen.items() if count > implied.get(id, -1)}
            self.seen = self._owned = kept
        else:
            seen = self._own()
            for id, count in implied.items():
                if id in seen and seen[id] <= count:
                    del seen[id]

    def _own(self) -> dict[str, int]:
        """Return `seen` as a dictionary that may be changed, and copy it first if it is shared."""
        if self._owned is None or self._owned is not self.seen:
            self.seen = self._owned = dict(self.seen)
        return self._owned


class Record(NamedTuple):
    """A view of an operation. A change replaces the operation, so a view never changes."""

    operation: Operation

    @property
    def status(self) -> str:
        """The operation's status, which is one of `Status`."""
        return self.operation["Status"]

    @property
    def details(self) -> dict[str, Any]:
        """The details that belong to the operation's type, such as its `StepDetails`."""
        operation: Any = self.operation
        return operation.get(DETAILS.get(operation["Type"])) or {}

    @property
    def result(self) -> str:
        """The stored payload. The service does not tell an empty one from none."""
        return self.details.get("Result") or ""

    @property
    def error(self) -> ErrorObject:
        """The stored error, which is empty if there is none."""
        error: ErrorObject = self.details.get("Error") or ErrorObject()
        return error

    @property
    def attempts(self) -> int:
        """How many attempts have finished."""
        return self.details.get("Attempt") or 0

    @property
    def facts(self) -> Facts:
        """The operation's facts. Only the local service keeps any."""
        operation: Any = self.operation
        return operation.get("Facts", {})  # type: ignore[no-any-return]

    @property
    def ended_at(self) -> float:
        """When it ended, in epoch milliseconds, or 0 if it has not."""
        return self.operation.get("EndTimestamp") or 0

    @property
    def due(self) -> float | None:
        """When its timer ends, in epoch seconds."""
        details = self.details
        stamp = details.get("NextAttemptTimestamp") or details.get("ScheduledEndTimestamp")
        return stamp / 1000 if stamp else None


class Update(NamedTuple):
    """A change to one operation: what the service is sent, and the facts that go beside it."""

    wire: OperationUpdate
    facts: Facts = {}  # noqa: RUF012 (nothing changes facts)


class Outcome(NamedTuple):
    """How an operation ended: with a result's text, or with an error."""

    text: str = ""
    error: ErrorObject | None = None
    facts: Facts | None = None
    """The facts of its end, if it has ended in this invocation."""


class Request(NamedTuple):
    """Stands for the function of an operation that has none, such as an invoke, in its digest."""

    target: str
    """What is asked for. This is compared as a function's name is."""
    values: Mapping[str, object]


def winner_in(race: Record) -> str | None:
    """Return the id that a finished race or `receive` has stored, or None if it has timed out."""
    text = race.result
    if not text.startswith('"'):
        return None
    return text[1:-1]  # An id needs no escaping, and parsing the JSON would slow every replay.


def hidden_start(identity: Identity, facts: Facts) -> Update:
    """Return the START of a record of the SDK's own. `facts` tell a retry what it follows from."""
    wire: OperationUpdate = {
        "Id": identity.id,
        "Type": identity.kind.type,
        "SubType": identity.kind.subtype,
        "Action": "START",
    }
    name = wire_name(identity.name)
    if name:
        wire["Name"] = name
    if identity.parent_id:
        wire["ParentId"] = identity.parent_id
    all_facts: Facts = {**facts, "Path": identity.path, "Name": identity.name, "Role": "internal"}
    if identity.items:
        all_facts["Items"] = identity.items
    return Update(wire, all_facts)


def finished_step(identity: Identity, text: str, facts: Facts) -> list[Update]:
    """Return the updates of a step of the SDK's own, which begins and succeeds at once."""
    start = hidden_start(identity, facts)
    return [start, Update({**start.wire, "Action": "SUCCEED", "Payload": text})]


def moment(milliseconds: float | None) -> datetime | None:
    """Return one of the service's timestamps as a datetime in UTC, or None for None."""
    return None if milliseconds is None else datetime.fromtimestamp(milliseconds / 1000, UTC)


def find_taker(updates: Sequence[Update]) -> Update | None:
    """Return the update that may take messages over: it opens an inbox, or starts a `recurse`."""
    for update in updates:
        if "Cancelled" in update.facts:
            return update
    return None
