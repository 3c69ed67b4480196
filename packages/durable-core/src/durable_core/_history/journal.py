"""The journal: how operations read the history and add to it.

    the handler's operations ---------------------------.
                                                        v
    branches on threads, tasks -> Gate -> Combining -> DirectJournal -> ServiceClient
    a branch in a worker -> Gate -> Pipe ----^          (the history, a queue, the token)

What must stay true:

- Updates are stored in order, and those given together are never split across calls.
- `get` shows only what the service has confirmed.
- After a call has failed, nobody knows what was stored. So every later `check`, `post` and
  `commit` raises that same `Abort`.
- Once `send` returns, every inbox whose context is open has an open callback.
- Unread messages are passed on in the very call that ends their context (see handover.py).
- Facts travel beside the updates, and never reach a `ServiceClient`.
"""

import json
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from itertools import count, islice
from typing import TYPE_CHECKING, Protocol

from durable_core._basics.errors import Abort, ServiceError, Suspend
from durable_core._history.ids import Kinds, deadline_id
from durable_core._history.message_copies import InputMessages, dated_by_arrival
from durable_core._history.messages import openings_after
from durable_core._history.notifier import Notifier
from durable_core._history.quota import count_unlisted
from durable_core._history.records import Record, Update, find_taker
from durable_core.limits import CALL_BYTES, CALL_UPDATES, ID_STEM
from durable_core.service import FINISHED, Event, Operation, Page, ServiceClient

if TYPE_CHECKING:
    from durable_core._history.handover import Handover
    from durable_core._history.inboxes import InboxIndex

_UPDATE_OVERHEAD = 1536  # An update's keys, ids, name and options take fewer bytes than this.
_MESSAGE = Kinds.MESSAGE.subtype
_LATENESS = Kinds.LATENESS.subtype
_INBOX_SUBTYPES = frozenset((_MESSAGE, Kinds.RECEIVE.subtype, *Kinds.HANDOVERS))
_as_json = json.JSONEncoder().encode


def hidden_in(context_id: str) -> str:
    """Return the id under which `Journal.children` lists a context's markers and timers."""
    return f"hidden:{context_id}"


class Journal(Protocol):
    """The interface through which operations read the history and add to it."""

    def get(self, id: str) -> Record | None:
        """Return the stored record, if any. A map's is also found by its id without the digest."""

    def children(self, id: str) -> list[Record]:
        """Return the records that the program has made in a context. The handler's id is "".

        Given `hidden_in(id)`, it returns the SDK's own records in that context instead.
        """

    def count(self) -> int:
        """Return how many operations the execution is known to have used of its quota."""

    def check(self) -> None:
        """Raise a signal if no new work may begin, because its result could never be stored."""

    def post(self, *updates: Update) -> None:
        """Queue the updates, without waiting."""

    def commit(self, *updates: Update) -> None:
        """Return once the updates, and all that were posted before them, are stored."""


class DirectJournal:
    """The journal of sequential code: it calls the service on the caller's thread.

    It is not thread-safe. A journal for many threads can wrap `post`, `take` and `send`.
    """

    only_replays = False
    """Whether it only checks code against a saved history, and so can store nothing."""

    def __init__(
        self,
        event: Event,
        client: ServiceClient,
        notifier: Notifier | None = None,
        before_call: Callable[[list[Update]], None] | None = None,
    ) -> None:
        self.notifier = notifier or Notifier()
        self.history: dict[str, Operation] = {}
        self.queued_bytes = 0
        self.failure: BaseException | None = None
        self._queue: deque[tuple[tuple[Update, ...], int]] = deque()
        self._arn = event["DurableExecutionArn"]
        self._token = event["CheckpointToken"]
        self._client = client
        self._before_call = before_call
        self._children: dict[str, list[str]] = {}
        self._indexed = 0
        """How many operations of the history have been sorted into `_children`."""
        self._unlisted_count: int | None = None
        """How many operations count towards the quota, but are not in the history."""
        self._batch_ids: dict[str, str] = {}
        """The id of each batch, by its stem, since the whole id ends in a digest."""
        self._answered: dict[tuple[str | None, str], Operation] = {}
        """By context and name, each inbox's last callback, if no next one has been opened yet."""
        self.has_late_starts = False
        self._unindexed: list[Operation] = []
        """The records of inboxes that the index has yet to see."""
        self.inboxes: InboxIndex | None = None
        """The index of messages, or None while the execution has no record of any inbox."""

    def load(self, first: Page, operations_used: int | None = None) -> None:
        """Read the history, starting from its `first` page.

        `operations_used` is the service's own count towards the quota. AWS does not tell it.
        """
        try:
            self.history.update(self._read(first))
            if self._unindexed:
                self._index_inboxes()
        except Exception as error:
            raise _abort(error) from error
        if operations_used is not None:
            self._unlisted_count = operations_used - len(self.history)

    def open_inboxes(self, input_messages: InputMessages) -> None:
        """Store the messages that came with the input, and open each inbox's next callback.

        Call this after `load`, since messages may have arrived between two invocations.
        """
        try:
            if input_messages:
                from durable_core._history.handover import plan_input_messages

                inboxes = self._index_inboxes()
                self._store_handover(lambda: plan_input_messages(inboxes, input_messages))
            self._open_next_callbacks()
        except Exception as error:
            raise self.poison(_abort(error)) from error

    def get(self, id: str) -> Record | None:
        operation = self.history.get(id)
        if operation is None and self._batch_ids:
            operation = self.history.get(self._batch_ids.get(id[:ID_STEM], ""))
        if operation is None:
            return None
        return tuple.__new__(Record, (operation,))  # This is faster than the constructor.

    def children(self, id: str) -> list[Record]:
        self._index_children()
        child_ids = self._children.get(id, [])
        if not id:
            deadline_ids = self._deadline_ids()
            child_ids = [child_id for child_id in child_ids if child_id not in deadline_ids]
        return [Record(self.history[child_id]) for child_id in child_ids]

    def _index_children(self) -> None:
        """Sort the operations that are new since the last call by their parents."""
        for operation in list(islice(self.history.values(), self._indexed, None)):
            self._indexed += 1
            parent = operation.get("ParentId") or ""
            if operation.get("SubType") in Kinds.HIDDEN:
                parent = hidden_in(parent)
            if operation["Type"] != "EXECUTION":
                self._children.setdefault(parent, []).append(operation["Id"])

    def _deadline_ids(self) -> set[str]:
        """Return the ids of the waits that the SDK has started only to get a new invocation."""
        ids = set()
        for number in count(1):
            id = deadline_id(number)
            if id not in self.history:
                break
            ids.add(id)
        return ids

    def count(self) -> int:
        if self._unlisted_count is None:
            self._unlisted_count = count_unlisted(list(self.history.values()))
        return len(self.history) + self._unlisted_count

    def has_changed(self, awaits: Mapping[str, str]) -> bool:
        """Return whether any of these operations has left the status in which it was seen."""
        for id, seen_status in awaits.items():
            record = self.get(id)
            if record is not None and record.status != seen_status:
                return True
        return False

    @property
    def queued(self) -> int:
        """How many groups of updates wait to be sent."""
        return len(self._queue)

    def check(self) -> None:
        if self.failure:
            raise self.failure

    def poison(self, signal: BaseException) -> BaseException:
        """Refuse all further writes, and return the signal that they raise. The first one stays."""
        self.failure = self.failure or signal
        return self.failure

    def post(self, *updates: Update) -> None:
        if self.failure:
            raise self.failure
        if updates:
            size = _size(updates)
            self._queue.append((updates, size))
            self.queued_bytes += size

    def commit(self, *updates: Update) -> None:
        self.post(*updates)
        while self._queue:
            self.send(self.take())

    def take(self) -> list[Update]:
        """Remove as many whole groups from the queue as one call may carry, and at least one."""
        if len(self._queue) == 1:  # This is the case for every step of sequential code.
            only_group, _ = self._queue.popleft()
            self.queued_bytes = 0
            return list(only_group)

        taken: list[Update] = []
        size = 0
        while self._queue:
            group, group_size = self._queue[0]
            size += group_size
            if taken and (size > CALL_BYTES or len(taken) + len(group) > CALL_UPDATES):
                break
            # A handover is planned from what is stored, so it cannot share its call with others.
            goes_alone = find_taker(group) is not None
            if not goes_alone and self.inboxes is not None:
                goes_alone = self._passes_messages_on(group)
            if taken and goes_alone:
                break
            self._queue.popleft()
            self.queued_bytes -= group_size
            taken += group
            if goes_alone:
                break
        return taken

    def send(self, updates: list[Update]) -> Mapping[str, Operation]:
        """Make one call, which with no updates is a refresh, and return what changed."""
        if self.failure:
            raise self.failure
        try:
            if self.inboxes is not None and updates:
                changed = self._store_handover(lambda: self._plan_handover(updates))
            else:
                changed = self._call(updates)
            if self._answered:
                changed = changed | self._open_next_callbacks()
            return changed
        except BaseException as error:
            # Whether the updates were stored is unknown, so nothing may follow them.
            signal = _abort(error) if isinstance(error, Exception) else error
        raise self.poison(signal)

    def _index_inboxes(self) -> "InboxIndex":
        """Bring the index of messages up to date, and return it."""
        if self.inboxes is None:
            from durable_core._history.inboxes import InboxIndex

            self.inboxes = InboxIndex(self.history)
        self.inboxes.note(self._unindexed)
        self._unindexed.clear()
        return self.inboxes

    def _plan_handover(self, updates: Sequence[Update]) -> "Handover":
        from durable_core._history.handover import plan_handover

        return plan_handover(self._index_inboxes(), updates)

    def _passes_messages_on(self, group: tuple[Update, ...]) -> bool:
        return len(self._plan_handover(group).updates) > len(group)

    def _store_handover(self, plan: Callable[[], "Handover"]) -> dict[str, Operation]:
        """Store what `plan` returns. If that needs several calls, its copies go first."""
        changed: dict[str, Operation] = {}
        while True:
            handover = plan()
            if handover.refusal is not None:
                raise Abort(handover.refusal)
            copies: list[Update] = []
            for copy in handover.copies:
                copies += copy
            all_updates = copies + handover.updates
            if not all_updates:
                return changed
            if not copies or _fits_one_call(all_updates):
                changed |= self._call(all_updates)
                if not handover.is_preliminary:
                    return changed
                changed |= self._open_next_callbacks()
                continue

            first_copies: list[Update] = []
            for copy in handover.copies:
                if first_copies and not _fits_one_call(first_copies + copy):
                    break
                first_copies += copy
            changed |= self._call(first_copies)
            # That reply may show another message, so the handover is planned again.
            changed |= self._open_next_callbacks()

    def _open_next_callbacks(self) -> dict[str, Operation]:
        """Open a new callback for each inbox that has been answered, and return what changed."""
        changed: dict[str, Operation] = {}
        while self._answered:
            updates = self._take_openings()
            if not updates:
                break
            changed |= self._call(updates)
        return changed

    def _take_openings(self) -> list[Update]:
        """Return the STARTs of the inboxes' next callbacks, as many as one call may carry."""
        updates = openings_after(self._answered.values(), self.history)
        if len(updates) <= CALL_UPDATES:
            self._answered.clear()
        return updates[:CALL_UPDATES]

    def _call(self, updates: list[Update]) -> dict[str, Operation]:
        """Make one checkpoint call, add its reply to the history, and return what changed."""
        for update in updates:
            if "NewRun" in update.facts:
                from durable_core._history.new_runs import start_new_runs

                updates = start_new_runs(self._client, self._arn, updates)
                break
        if self._before_call:
            self._before_call(updates)
        wires = [update.wire for update in updates]
        reply = self._client.checkpoint(self._arn, self._token, wires)
        if not reply.get("CheckpointToken"):
            # Either we have just ended the execution, or the service has revoked this invocation.
            if wires and wires[-1]["Type"] == "EXECUTION":
                return {}
            unpaged = (reply.get("NewExecutionState") or {}).get("Operations") or ()
            changed = {operation["Id"]: operation for operation in unpaged}
            self.notifier.stored(updates, self.history, changed)
            raise Abort(None)
        self._token = reply["CheckpointToken"]
        changed = self._read(reply.get("NewExecutionState") or {})
        self.notifier.stored(updates, self.history, changed)
        self.history.update(changed)
        if self._unindexed:
            self._index_inboxes()
        return changed

    def _read(self, page: Page) -> dict[str, Operation]:
        """Return the operations of this page and all later ones, and note the special kinds."""
        operations: dict[str, Operation] = {}
        while True:
            for operation in page.get("Operations") or ():
                operations[operation["Id"]] = operation
                subtype = operation.get("SubType")
                if subtype in Kinds.BATCHES:
                    self._batch_ids[operation["Id"][:ID_STEM]] = operation["Id"]
                elif subtype in _INBOX_SUBTYPES:
                    self._unindexed.append(operation)
                    if subtype == Kinds.MESSAGE_COPY.subtype:
                        operations[operation["Id"]] = dated_by_arrival(operation)
                    elif subtype == _MESSAGE and operation["Status"] in FINISHED:
                        self._answered[operation.get("ParentId"), operation["Name"]] = operation
                elif subtype == _LATENESS:
                    self.has_late_starts = True
            marker = page.get("NextMarker")
            if not marker:
                return operations
            page = self._client.get_state(self._arn, self._token, marker)


class ReplayOnlyJournal(DirectJournal):
    """A journal for checking code against a saved history.

    It adds the id of each record that the code reaches to `visited`, and suspends the code where
    it would do anything new.
    """

    only_replays = True

    def __init__(self, event: Event, client: ServiceClient, visited: set[str]) -> None:
        super().__init__(event, client)
        self._visited = visited

    def get(self, id: str) -> Record | None:
        record = super().get(id)
        if record is not None:
            self._visited.add(record.operation["Id"])
        return record

    def open_inboxes(self, input_messages: InputMessages) -> None:
        """Open none, since no message will come."""

    def check(self) -> None:
        raise Suspend({})


def _abort(error: Exception) -> Abort:
    if isinstance(error, ServiceError):
        return Abort(error)
    unexpected = ServiceError(f"The checkpoint client raised {error!r}.")
    unexpected.__cause__ = error
    return Abort(unexpected)


def _fits_one_call(updates: list[Update]) -> bool:
    return len(updates) <= CALL_UPDATES and _size(updates) <= CALL_BYTES


def _size(updates: Sequence[Update]) -> int:
    """Return an upper bound on the size of these updates as JSON, with payloads escaped."""
    size = _UPDATE_OVERHEAD * len(updates)
    for update in updates:
        wire = update.wire
        payload = wire.get("Payload")
        if payload:
            # No character takes more than 12 bytes, and a short text is not worth measuring.
            size += 12 * len(payload) if len(payload) < 32 else len(_as_json(payload))
        elif "Error" in wire:
            size += len(_as_json(wire["Error"]))
    return size
