"""Decides which records a retry takes out of an execution's history, and which it opens again."""

from collections import defaultdict
from collections.abc import Callable, Collection, Container

from durable_core.extend.hosts import Failure, Part
from durable_local._errors import RunnerError
from durable_local._retry.history import BATCHES, SurveyedHistory

# These end an execution or a branch without unwinding it, so no failed operation is their cause.
_ABRUPT = (":FatalError", ":ServiceError", ":WorkerDiedError")


Reach = Callable[[Collection[str]], Container[str]]
"""Gives the operations that the code reaches if the given ones never end."""


class Plan:
    def __init__(
        self, history: SurveyedHistory, todays_error: Exception | None, reach: Reach
    ) -> None:
        self.history = history
        self.removed: set[str] = set()
        self.reopened: set[str] = set()
        self.dropped_parts: defaultdict[str, set[str]] = defaultdict(set)
        """By the id of the record that holds them with others."""
        self.invokes: dict[str, str | None] = {}
        """Those whose callees might be retried in their turn, each with a path to start from."""
        self.unexplained: list[tuple[str | None, list[str]]] = []
        """Contexts whose own code raised, with their operations."""
        self._todays_error = todays_error
        self._reach = reach

    def from_failure(self) -> None:
        execution = self.history.execution
        error = Failure.from_wire(execution.error or {}) if execution.status != "STOPPED" else None
        top = self.history.children[None]
        if execution.is_part:  # it succeeds even if its items fail
            for id in top:
                if self.history.record(id).status == "STARTED":
                    self._look_inside(id)
                else:
                    self._retry(id)
            return
        self._retry_sequence(None, top, error, still_fails=self._todays_error is not None)

    def from_path(self, path: str) -> None:
        history = self.history
        if (id := self._find(path)) is None:
            id, part = self._find_part(path)
            if part.record_id in history.survey.inputs:
                self.invokes[part.record_id] = path
            else:
                self._remove_part(id, part)
            self.reopened.add(id)
        else:
            if (parent := history.parent(id)) and history.subtype(parent) == "WaitForCallback":
                id = parent
            self._remove(id)
        while True:
            parent = history.parent(id)
            if parent is None or history.subtype(parent) not in BATCHES:
                self._remove_followers(history.children[parent], id)
            else:
                for part in self._parts_of(parent):
                    if id in (members := history.members(parent, part)):
                        self._remove_followers(members, id)
                        self._remove_dependents(parent, part)
            if parent is None:
                return
            self.reopened.add(id := parent)

    def _find(self, path: str) -> str | None:
        history = self.history
        operations = [id for ids in history.children.values() for id in ids]
        found = [id for id in operations if path in (id, history.path(id))]
        if len(found) > 1 and history.subtype(found[0]) != "Map":  # a stream's windows share one
            raise RunnerError(
                f"{len(found)} operations have the path {path!r}. Pass one of their ids, which "
                f"durable show --json lists. The last is {found[-1]}."
            )
        return found[0] if found else None

    def _find_part(self, path: str) -> tuple[str, Part]:
        for batch, parts in self.history.survey.parts.items():
            for part in parts:
                is_elsewhere = part.record_id in self.history.survey.inputs
                if part.path == path or (is_elsewhere and path.startswith(f"{part.path}/")):
                    return batch, part
        raise RunnerError(f"There is no operation {path!r} to start from.")

    def _parts_of(self, batch: str) -> list[Part]:
        if batch not in self.history.survey.positions:
            reason = f": {self._todays_error}" if self._todays_error else "."
            raise RunnerError(f"Today's code does not reach {self.history.path(batch)}{reason}")
        return self.history.survey.parts.get(batch, [])

    def _retry_sequence(
        self, context: str | None, ids: list[str], error: Failure | None, still_fails: bool = True
    ) -> None:
        """`ids` are the operations that one strand made, and `error` is what it ended with."""
        history = self.history
        if error and error.lineage and not _is_abrupt(error):
            if culprit := self._find_culprit(ids, error, still_fails):
                culprits = [culprit, *self._find_fellows(ids, culprit)]
                for each in culprits:
                    self._retry(each)
                self._remove_followers(ids, *culprits)
                return
            self.unexplained.append((context, ids))
        for id in ids:
            if history.record(id).status == "STARTED":
                self._look_inside(id)

    def _find_culprit(self, ids: list[str], error: Failure, still_fails: bool) -> str | None:
        history = self.history
        for id in reversed(ids):
            if history.has_caused(id, error):
                return id
            if history.subtype(id) in BATCHES and f"{history.path(id)}[" in error.message:
                self._parts_of(id)  # refuses if the survey could not look into it
            if still_fails and history.path(id) == error.path:  # an answer that its serde refused
                return id
        if still_fails and ids and history.failures(ids[-1]):  # as after `if batch.errors(): raise`
            return ids[-1]
        return None

    def _find_fellows(self, ids: list[str], culprit: str) -> list[str]:
        """The failures of other tasks beside it. `gather` raises only one of them."""
        history, escaped = self.history, self.history.survey.escaped
        failed = [id for id in ids if escaped and id != culprit and history.failures(id)]
        fellows = [id for id in failed if any(history.has_caused(id, each) for each in escaped)]
        if not fellows:
            return []
        beside = self._reach({culprit})
        fellows = [id for id in fellows if id in beside]
        if fellows and culprit not in self._reach(fellows):  # some came first, and were handled
            first = history.survey.positions.get(culprit, 0)
            return [id for id in fellows if history.survey.positions[id] > first]
        return fellows

    def _look_inside(self, id: str) -> None:
        """It was still running when the execution ended, but some of its items may have failed."""
        for part in self.history.failed_parts(id):
            if not part.is_handled:
                self._retry_part(id, part)
        self._retry_sequence(id, self.history.children[id], None)

    def _retry(self, id: str) -> None:
        history = self.history
        record = history.record(id)
        kind = record.operation["Type"]
        if history.subtype(id) in BATCHES:
            self.reopened.add(id)
            for part in history.failed_parts(id):
                self._retry_part(id, part)
        elif (
            kind == "CONTEXT"
            and record.status == "FAILED"
            and history.subtype(id) != "WaitForCallback"
        ):
            self.reopened.add(id)
            self._retry_sequence(id, history.children[id], Failure.from_wire(record.error))
        elif kind == "CHAINED_INVOKE" and record.status != "SUCCEEDED":
            self.invokes[id] = None
        else:
            self._remove(id)

    def _retry_part(self, batch: str, part: Part) -> None:
        history = self.history
        if part.record_id in history.survey.inputs:
            self.invokes[part.record_id] = None
        elif part.record_id != part.id:
            self.dropped_parts[part.record_id].add(part.id)
        elif part.id in history.execution.operations:
            self._retry(part.id)
        else:
            members = history.members(batch, part)
            deaths = [id for id in members if history.subtype(id) == "WorkerDied"]
            self.removed.update(deaths)
            own = [id for id in members if id not in deaths]
            self._retry_sequence(batch, own, Failure.from_wire(part.error or {}))
        if history.subtype(batch) != "Flow":  # a node keeps the choice that let it run
            self._remove_notes(part)
        self._remove_dependents(batch, part)

    def _remove_part(self, batch: str, part: Part) -> None:
        if part.record_id != part.id:
            self.dropped_parts[part.record_id].add(part.id)
        else:
            for id in self.history.members(batch, part):
                self._remove(id)
        self._remove_notes(part)

    def _remove_notes(self, part: Part) -> None:
        self.removed.update(id for id in part.notes if id in self.history.execution.operations)

    def _remove_dependents(self, batch: str, part: Part) -> None:
        if self.history.subtype(batch) != "Flow":
            return
        changed, waiting = {part.id}, [part.id]
        while waiting:
            id = waiting.pop()
            for other in self.history.survey.parts[batch]:
                if id in other.follows and other.id not in changed:
                    changed.add(other.id)
                    waiting.append(other.id)
                    self._remove_part(batch, other)

    def _remove_followers(self, ids: list[str], *culprits: str) -> None:
        survey, id = self.history.survey, culprits[0]
        later = [each for each in ids[min(map(ids.index, culprits)) :] if each not in culprits]
        if later and survey.is_concurrent:
            independent = self._reach(culprits)
            followers = [each for each in later if each not in independent]
        else:
            followers = later
        # A stream raises late, and what the loop did before then does not follow from it.
        raised_at = survey.raised_at.get(id, 0) if id not in self.removed else 0
        for follower in followers:
            if survey.positions.get(follower, raised_at) >= raised_at:
                self._remove(follower)

    def _remove(self, id: str) -> None:
        self.removed.update(self.history.with_descendants(id))


def _is_abrupt(error: Failure) -> bool:
    """An error that only reports an abrupt end elsewhere, as a `BatchError` may, is not."""
    names = [error.raised_as] if error.raised_as else error.lineage
    return any(name.endswith(_ABRUPT) for name in names)
