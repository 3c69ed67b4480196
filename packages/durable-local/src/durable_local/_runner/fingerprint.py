"""A job's fingerprint, so that a known name never mixes the results of other code or data."""

import threading
from collections.abc import Iterable
from typing import Any

from durable_local._changes.description import Parts
from durable_local._changes.named_runs import RunDescription, kind_of
from durable_local._changes.on_disk import Buffers
from durable_local._errors import RunnerError
from durable_local._runner.settings import Changes, Handler
from durable_local._runner.unpredicted import UnpredictedCode, changed_since
from durable_local._service.execution import RunStatus
from durable_local._service.service import LocalService
from durable_runtime import DurableHandler

_ANYWHERE = "where its maps run"
_UNPREDICTED = "unpredicted"


class Fingerprint:
    """Describes the code and the data of a job, and compares them with what its run began with.

    A description is a set of named *parts*, such as a function or a global variable. The run's log
    keeps several descriptions, under these keys:

        "before"        the handler, as it was when the job began to drive the run
        "after"         the handler, as it was when the job stopped
        a map's id      the function of that map
        "unpredicted"   the code that ran although none of the others led to it

    Say that the handler appends to a global list. Then "before" has `[]` and "after" has `[1]`. A
    later job may find either value and go on. If it finds `[2]`, it reports a change.

    Args:
        service: The run's service.
        handler: The job's handler.
        others: The other handlers that the job was given.
    """

    def __init__(self, service: LocalService, handler: Handler, others: Iterable[Handler]) -> None:
        self._service = service
        self._handler = handler
        self._other_handlers = list(others)
        self._buffers: Buffers = {}
        self._noted_maps: set[tuple[int, str]] = set()
        """The maps that have been stored, by the number of their link and their id."""
        self._description_class = RunDescription
        self._description = self._describe()
        self._unpredicted: UnpredictedCode | None = None
        self._lock = threading.RLock()
        self.has_started = False
        """Whether the stored "before" stands, because this job has checked it or stored it."""

    def check(self, name: str, remedies: str) -> None:
        """Raise `RunnerError`, and change nothing, if the run began with other code or data."""
        stored = self._service.fingerprints
        if "before" not in stored:  # The run is new, of format 1, or a test's.
            return
        # A run keeps the kind of description that it began with.
        if kind_of(stored["before"]) is not self._description_class:
            self._description_class = kind_of(stored["before"])
            self._description = self._describe()

        changed = self._changed_parts(self._description)
        changed += changed_since(stored.get(_UNPREDICTED, {}))
        change: str | None
        if changed:
            change = f"{self._description.shorten(changed)} changed"
        else:
            change = self._find_change_by_replay()
        if change is not None:
            raise RunnerError(
                f"The run {name!r} began with other code or data: {change}. {remedies}"
            )
        self.has_started = True

    def _find_change_by_replay(self) -> str | None:
        """Replay the handler, and describe the first map whose function has changed, if any.

        For a run that has succeeded, any difference from its history counts too.
        """
        service = self._service
        stored = service.fingerprints
        has_succeeded = service.root.status == RunStatus.SUCCEEDED
        has_maps = bool(stored.keys() - {"before", "after", _UNPREDICTED})
        is_handlers_history = service.root.function == service.first_function
        if not is_handlers_history or not (has_succeeded or has_maps):
            return None

        # This import is late, since a new run has nothing to replay.
        from durable_local._runner.replay import find_difference

        after = stored.get("after", {})
        changed_by_run = {
            name for name, text in after.items() if stored["before"].get(name) != text
        }
        texts_after = set(after.values())
        changes: list[str] = []

        def compare_map(id: str, path: str, fn: Any) -> None:
            if id not in stored or changes:
                return
            description = self._description_class(fn, self._buffers)
            names = [
                name
                for name in description.names_changed(stored[id])
                if name not in changed_by_run and description.parts.get(name) not in texts_after
            ]
            if names:
                changes.append(f"in {path}, {description.shorten(names)} changed")

        difference = find_difference(service.root, self._handler, service.log.blobs, compare_map)
        if changes:
            return changes[0]
        if difference and has_succeeded:
            return difference.rstrip(".")
        return None

    def find_changes(self) -> Changes:
        """Return what has changed since a job last drove the run."""
        stored = self._service.fingerprints
        if self.has_started:  # `check` has passed, or this job has driven it.
            return Changes(anything=False)
        if "before" not in stored:
            return Changes(anything=True)
        description = self._description
        if kind_of(stored["before"]) is not self._description_class:
            description = self._describe(kind_of(stored["before"]))
        changed = self._changed_parts(description)
        has_code_changed = any(map(description.is_code, changed))
        if changed_since(stored.get(_UNPREDICTED, {})):
            has_code_changed = True
        return Changes(anything=has_code_changed or bool(changed), code=has_code_changed)

    def _changed_parts(self, description: RunDescription) -> list[str]:
        """Return the names of the handler's parts that differ from what the run began with."""
        before = self._service.fingerprints["before"]
        # What the run itself has changed, such as a list that it appends to, is no edit.
        after = self._service.fingerprints.get("after", {})
        return [
            name
            for name in description.names_changed(before)
            if description.parts.get(name) != after.get(name, "")
            and _ANYWHERE not in (description.parts.get(name), before.get(name))
        ]

    def note_start(self) -> None:
        """Store the handler's description in place of all earlier ones, unless that is settled."""
        if not self.has_started:
            self.has_started = True
            self._store("before", self._description.parts, replaces_all=True)

    def begin_watching(self) -> None:
        """Watch which code runs, until `stop_watching`."""
        if self._unpredicted is None:
            self._unpredicted = UnpredictedCode(self._description.codes)

    def stop_watching(self) -> None:
        if self._unpredicted is not None:
            self._unpredicted.stop()

    def note_progress(self) -> None:
        """Store what has run so far, since the process may be killed before the run ends."""
        if self._unpredicted is not None and self._unpredicted.may_have_news():
            self._store_unpredicted()

    def note_end(self) -> None:
        """Store the handler's description as the run has left it."""
        self._store_unpredicted()
        self._store("after", self._describe().parts)

    def note_map(self, id: str, path: str, fn: Any) -> None:
        """Store the description of a map's function, the first time that this job reaches it."""
        key = self._service.link_number, id
        if key not in self._noted_maps:
            self._noted_maps.add(key)
            description = self._description_class(fn, self._buffers)
            if self._unpredicted is not None:
                self._unpredicted.prediction.add(description.codes)
            self._store(id, description.parts)

    def _store_unpredicted(self) -> None:
        if self._unpredicted is None:
            return
        parts = self._unpredicted.take_parts()
        if parts:
            with self._lock:
                self._store(_UNPREDICTED, parts | self._service.fingerprints.get(_UNPREDICTED, {}))

    def _describe(self, description_class: type[RunDescription] | None = None) -> RunDescription:
        """Describe the handler as it is now, with one part for each of the other handlers."""
        description_class = description_class or self._description_class
        function = self._handler
        if isinstance(function, DurableHandler):
            function = function.__wrapped__  # type: ignore[attr-defined]
        description = description_class(function, self._buffers)
        # A run may move from one kind of workers to another.
        description.parts |= dict.fromkeys(description.placements, _ANYWHERE)
        for number, handler in enumerate(self._other_handlers, start=1):
            invoked = description_class(handler, self._buffers)
            description.parts[f"the function {number} that it invokes"] = invoked.digest
            description.codes += invoked.codes
        return description

    def _store(self, key: str, parts: Parts, replaces_all: bool = False) -> None:
        service = self._service
        if replaces_all or service.fingerprints.get(key) != parts:
            entry = {"EventType": "Fingerprinted", "Key": key, "Parts": parts, "Anew": replaces_all}
            service.transact(lambda: service.record(None, entry))
