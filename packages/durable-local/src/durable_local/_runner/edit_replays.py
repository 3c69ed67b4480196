"""Replays today's handler against a history, to learn which step it has at each position.

Nothing is allowed to run or to be stored. There are up to four replays:

1. An ordinary one, which skips the contexts that have finished.
2. One that goes inside those contexts, if they hold something to compare.
3. Both of them again, if edits.py asks whether a value is the same each time.
"""

from collections.abc import Iterable
from typing import NamedTuple

from durable_core import Blobs
from durable_core.extend.hosts import Identity, Kinds, RunnerSettings, StepDigest, StoredStep
from durable_core.service import Operation
from durable_local._runner.replay import replay_only, with_children_replayed
from durable_local._runner.settings import Handler
from durable_local._service.execution import Execution


class ReachedStep(NamedTuple):
    """An operation that today's code makes."""

    identity: Identity
    digest: StepDigest


class _Replay(NamedTuple):
    """What one replay has shown."""

    steps: dict[str, ReachedStep]
    visited: set[str]
    faults: list[str]
    """The ids at which replay found another kind of operation, or another name."""
    has_ended: bool = False
    """Whether the handler returned or failed, and did not stop at something new."""


class TodaysSteps:
    """The operations that today's handler makes, as far as the replays so far have shown."""

    def __init__(
        self,
        execution: Execution,
        facts: dict[str, StoredStep],
        handler: Handler,
        folder: Blobs | None,
    ) -> None:
        """`facts` has the stored `Step` facts by id. Each step is read as its fact was made."""
        self._execution = execution
        self._facts = facts
        self._handler = handler
        self._folder = folder
        self._entered: set[str] = set()
        self._reached_again: dict[str, ReachedStep] | None = None
        self.reached: dict[str, ReachedStep] = {}
        """By id, the operations that replay has come to."""
        self.mismatches: list[str] = []
        """The ids in finished contexts at which today's code has another operation, or none."""
        self.has_ended = False
        """Whether the handler returned or failed, and did not stop at something new."""

    def replay_handler(self) -> None:
        """Replay as an invocation would, without entering the contexts that have finished."""
        replay = self._replay(self._execution.operations)
        self.reached.update(replay.steps)
        self.has_ended = replay.has_ended

    def replay_finished_contexts(self, step_ids: list[str]) -> None:
        """Go inside the finished contexts that hold these steps, and inside the unnamed ones."""
        self._entered = self._contexts_to_enter(step_ids)
        if not self._entered:
            return
        operations = self._with_contexts_entered()
        replay = self._replay(operations)

        # Outside those contexts the first replay counts, since it had their stored results.
        for id, step in replay.steps.items():
            if step.identity.parent_id in self._entered:
                self.reached.setdefault(id, step)
        for id in replay.faults:
            if id in operations and operations[id].get("ParentId") in self._entered:
                self.mismatches.append(id)
        if not replay.faults:
            self.mismatches.extend(self._replaced_contexts(replay.visited))

    def values_in_another_replay(self, id: str) -> dict[str, str] | None:
        """Return the digests of a step's values in one more replay, if that reaches the step."""
        if self._reached_again is None:
            self._reached_again = self._replay(self._execution.operations).steps
            if self._entered:
                inside = self._replay(self._with_contexts_entered()).steps
                self._reached_again = inside | self._reached_again
        again = self._reached_again.get(id)
        return None if again is None else again.digest.values

    def _contexts_to_enter(self, step_ids: list[str]) -> set[str]:
        """Return the ids of the finished contexts that hold something to compare."""
        execution = self._execution
        inside = list(step_ids)
        for id, operation in execution.operations.items():
            parent = execution.operations.get(operation.get("ParentId", ""))
            if parent is not None and _is_unnamed_child(parent):
                inside.append(id)
        context_ids = set()
        for id in inside:
            for context in execution.ancestors(id):
                if context["Status"] == "SUCCEEDED":
                    context_ids.add(context["Id"])
        return context_ids

    def _with_contexts_entered(self) -> dict[str, Operation]:
        operations = dict(self._execution.operations)
        for id in self._entered:
            operations[id] = with_children_replayed(operations[id])
        return operations

    def _replaced_contexts(self, visited: set[str]) -> Iterable[str]:
        """Yield the unnamed child contexts whose code now makes none of their operations."""
        operations = self._execution.operations
        with_visited_child = {operations[id].get("ParentId") for id in visited}
        for id in (self._entered & visited) - with_visited_child:
            if _is_unnamed_child(operations[id]):
                yield id

    def _replay(self, operations: dict[str, Operation]) -> _Replay:
        execution = self._execution
        replay = _Replay({}, set(), [])

        def note_step(identity: Identity, fn: object) -> None:
            digest = StepDigest(fn, self._facts.get(identity.id), identity.name)
            replay.steps[identity.id] = ReachedStep(identity, digest)

        runner = RunnerSettings(
            is_local=True,
            is_part=execution.is_part,
            has_input_messages=execution.has_input_messages,
            has_quota=False,
            reopened=execution.reopened_keys(),
            note_step=note_step,
        )
        try:
            response, failure = replay_only(
                execution, operations, self._handler, self._folder, runner, replay.visited
            )
        except (Exception, SystemExit):
            return replay  # The invocation that follows will meet this too, and report it.
        finally:
            StepDigest.forget_large_values()
        replay.faults.extend(origin[0] for origin in failure.get("Fault", ()))
        return replay._replace(has_ended=response["Status"] != "PENDING")


def _is_unnamed_child(operation: Operation) -> bool:
    return operation.get("SubType") == Kinds.CHILD.subtype and not operation.get("Name")
