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
    """Kept in the run's log: the handler before and after it ran, each map's function, and the
    code that ran although those did not lead to it.
    """

    def __init__(self, service: LocalService, handler: Handler, others: Iterable[Handler]) -> None:
        self._service, self._handler, self._others = service, handler, list(others)
        self._buffers: Buffers = {}
        self._noted: set[tuple[int, str]] = set()
        """The maps that have been stored, by the number of their link and their id."""
        self._kind = RunDescription
        self._own = self._describe()
        self._unpredicted: UnpredictedCode | None = None
        self._lock = threading.RLock()
        self.has_started = False

    def check(self, name: str, ways_on: str) -> None:
        """Raise `RunnerError`, and change nothing, if the run began with other code or data."""
        stored, root = self._service.fingerprints, self._service.root
        if "before" not in stored:  # it is new, of format 1, or a test's
            return
        if kind_of(stored["before"]) is not self._kind:  # A run keeps the kind that it began with.
            self._kind = kind_of(stored["before"])
            self._own = self._describe()
        after = stored.get("after", {})
        changed = self._changed_parts(self._own)
        changed += changed_since(stored.get(_UNPREDICTED, {}))
        own_doing = {e for e, text in after.items() if stored["before"].get(e) != text}
        what = f"{self._own.shorten(changed)} changed"

        def compare(id: str, path: str, fn: Any) -> None:
            nonlocal what
            if id in stored and not changed:
                now = self._kind(fn, self._buffers)
                names = [e for e in now.names_changed(stored[id]) if e not in own_doing]
                changed.extend(e for e in names if now.parts.get(e) not in {*after.values()})
                what = f"in {path}, {now.shorten(changed)} changed"

        has_succeeded = root.status == RunStatus.SUCCEEDED
        has_maps = bool(stored.keys() - {"before", "after", _UNPREDICTED})
        is_own_history = root.function == self._service.first_function
        if not changed and is_own_history and (has_succeeded or has_maps):
            # This import is late, since a new run has nothing to replay.
            from durable_local._runner.replay import find_difference

            difference = find_difference(root, self._handler, self._service.log.blobs, compare)
            if difference and has_succeeded and not changed:
                changed, what = [difference], difference.rstrip(".")
        if changed:
            raise RunnerError(f"The run {name!r} began with other code or data: {what}. {ways_on}")
        self.has_started = True  # what it began with stays

    def find_changes(self) -> Changes:
        """Return what has changed since a job last drove the run."""
        stored = self._service.fingerprints
        if self.has_started:  # `check` has passed, or this job has driven it.
            return Changes(anything=False)
        if "before" not in stored:
            return Changes(anything=True)
        own = self._own
        if kind_of(stored["before"]) is not self._kind:
            own = self._describe(kind_of(stored["before"]))
        changed = self._changed_parts(own)
        has_code_changed = any(map(own.is_code, changed))
        if changed_since(stored.get(_UNPREDICTED, {})):
            has_code_changed = True
        return Changes(anything=has_code_changed or bool(changed), code=has_code_changed)

    def _changed_parts(self, own: RunDescription) -> list[str]:
        before = self._service.fingerprints["before"]
        # What the run itself has changed, such as a list that it appends to, is no edit.
        after = self._service.fingerprints.get("after", {})
        return [
            name
            for name in own.names_changed(before)
            if own.parts.get(name) != after.get(name, "")
            and _ANYWHERE not in (own.parts.get(name), before.get(name))
        ]

    def note_start(self) -> None:
        if not self.has_started:
            self.has_started = True
            self._store("before", self._own.parts, replaces_all=True)

    def begin_watching(self) -> None:
        """Watch which code runs, until `stop_watching`."""
        if self._unpredicted is None:
            self._unpredicted = UnpredictedCode(self._own.codes)

    def stop_watching(self) -> None:
        if self._unpredicted is not None:
            self._unpredicted.stop()

    def note_progress(self) -> None:
        """Store what has run so far, since the process may be killed before the run ends."""
        if self._unpredicted is not None and self._unpredicted.may_have_news():
            self._store_unpredicted()

    def note_end(self) -> None:
        self._store_unpredicted()
        self._store("after", self._describe().parts)

    def note_map(self, id: str, path: str, fn: Any) -> None:
        key = self._service.link_number, id
        if key not in self._noted:
            self._noted.add(key)
            description = self._kind(fn, self._buffers)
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

    def _describe(self, kind: type[RunDescription] | None = None) -> RunDescription:
        kind = kind or self._kind
        handler = self._handler
        workflow = handler.__wrapped__ if isinstance(handler, DurableHandler) else handler  # type: ignore[attr-defined]
        own = kind(workflow, self._buffers)
        own.parts |= dict.fromkeys(own.placements, _ANYWHERE)  # a run may move between workers
        for number, other in enumerate(self._others):
            invoked = kind(other, self._buffers)
            own.parts[f"the function {number + 1} that it invokes"] = invoked.digest
            own.codes += invoked.codes
        return own

    def _store(self, key: str, parts: Parts, replaces_all: bool = False) -> None:
        service = self._service
        if replaces_all or service.fingerprints.get(key) != parts:
            entry = {"EventType": "Fingerprinted", "Key": key, "Parts": parts, "Anew": replaces_all}
            service.transact(lambda: service.record(None, entry))
