"""An execution's records together with what a survey of them has found."""

import re
from collections import defaultdict
from collections.abc import Iterator

from durable_core.extend.hosts import DEADLINE_WAIT, Failure, Part, Record, Survey
from durable_local._service.execution import Execution

BATCHES = ("Map", "Parallel", "Flow")


class SurveyedHistory:
    def __init__(self, execution: Execution, survey: Survey) -> None:
        self.execution = execution
        self.survey = survey
        self.children: defaultdict[str | None, list[str]] = defaultdict(list)
        """In the order in which they started."""
        for id, operation in execution.operations.items():
            if id != execution.id and operation.get("Name") != DEADLINE_WAIT:
                self.children[operation.get("ParentId")].append(id)

    def record(self, id: str) -> Record:
        return Record(self.execution.operations[id])

    def subtype(self, id: str) -> str | None:
        return self.execution.operations[id].get("SubType")

    def parent(self, id: str) -> str | None:
        return self.execution.operations[id].get("ParentId")

    def path(self, id: str) -> str:
        return self.execution.label(id).path

    def with_descendants(self, id: str) -> Iterator[str]:
        yield id
        for child in self.children[id]:
            yield from self.with_descendants(child)

    def members(self, batch: str, part: Part) -> list[str]:
        """The records directly in a batch that belong to one part. A flat branch has several."""
        if part.record_id in self.execution.operations:
            return [part.record_id]
        prefix = f"{part.path}/"
        return [id for id in self.children[batch] if f"{self.path(id)}/".startswith(prefix)]

    def failed_parts(self, id: str) -> list[Part]:
        failed = [part for part in self.survey.parts.get(id, ()) if part.error is not None]
        return [part for part in failed if not part.is_handled] or failed

    def failures(self, id: str) -> list[Failure]:
        """Its own failure, or those of its parts."""
        record = self.record(id)
        if record.status not in ("SUCCEEDED", "STARTED", "PENDING", "READY"):
            return [Failure.from_wire(record.error, self.path(id))]
        return [Failure.from_wire(part.error or {}, part.path) for part in self.failed_parts(id)]

    def has_caused(self, id: str, error: Failure) -> bool:
        """Whether `error` is its failure, or tells of it in its message or among its causes."""
        failures, text = self.failures(id), f"{error.message}\n{error.stack_trace}"
        paths = {each.path for each in failures} | ({self.path(id)} if failures else set())
        # A message that begins with its own path is shown without the usual prefix.
        if any(f.message.startswith(f.path) and f.message[:80] in text for f in failures):
            return True
        return any(
            path == error.path
            or (path in text and re.search(rf"(^|\s){re.escape(path)} failed\b", text))
            for path in paths
        )

    def name_for_from(self, id: str) -> str:
        """Its path, unless that is ambiguous."""
        path = self.path(id)
        is_unique = sum(self.path(each) == path for each in self.execution.operations) == 1
        return path if is_unique and path.isprintable() else id
