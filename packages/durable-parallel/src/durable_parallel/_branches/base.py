"""What the parent keeps about any branch: how it is recalled, begun and given up."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from durable_core.extend.operations import (
    Failure,
    Identity,
    Kinds,
    Outcome,
    Record,
    Scope,
    StepSlot,
    Update,
    Verdict,
)
from durable_core.service import ErrorObject
from durable_parallel._tasks import Cell, Closing, Task


class Piece(NamedTuple):
    """One of the steps that a span is cut into once it has run. See spans.py."""

    branch: "Branch"
    updates: Sequence[Update]
    outcome: Outcome | None
    """The step's outcome, or None if it waits for a retry."""


class Results(NamedTuple):
    """How some items have ended. These are columns, since a map may have millions of items."""

    texts: Sequence[str]
    """The text of each result. It is empty for an item that has none."""
    errors: Mapping[int, ErrorObject]
    """The error of each item that has failed, by its place in `texts`."""

    @classmethod
    def of(cls, outcomes: Sequence[Outcome | None]) -> "Results":
        texts = []
        errors = {}
        for place, outcome in enumerate(outcomes):
            texts.append("" if outcome is None else outcome.text)
            if outcome is not None and outcome.error is not None:
                errors[place] = outcome.error
        return cls(texts, errors)


class Branch(ABC):
    """One unit of a batch's work, as the scheduler sees it: an item, a chunk, a part or a node.

    Args:
        scope: The scope of the batch or the flow.
        identity: The identity of the branch's own operation.
        index: The index of its first item.
        item: What its task is given to work on.
    """

    size = 1
    """How many items the branch holds, from `index` on."""
    is_chunk = False
    """Whether its `item` is a list of items."""
    only_rebuilds = False
    """Whether it has ended, and runs only because its result was too large to store."""
    is_fresh = False
    """Whether all of its results were made, and their blobs written, in this invocation."""
    only_undoes = False
    """Whether its batch has ended without it, and it runs only to finish its undo steps."""
    runs_elsewhere = False
    """Whether it goes on while it is parked, so that an early end of its batch has to join it."""

    def __init__(self, scope: Scope, identity: Identity, index: int, item: Any) -> None:
        self.scope = scope
        self.identity = identity
        self.index = index
        self.item = item
        self.has_begun = False
        self.deaths = 0
        self._outcome: Outcome | None = None
        self._results: Results | None = None
        self._stored_deaths: int | None = None
        self._killed_attempts: frozenset[str] = frozenset()
        self._verdicts: Mapping[int, Verdict] = {}

    @abstractmethod
    def recall(self) -> Outcome | None:
        """Return the branch's stored outcome, or None if it has to run."""

    @abstractmethod
    def begin(self) -> tuple[Sequence[Update], Task]:
        """Return the updates to post first, and the task that runs the branch or resumes it."""

    @abstractmethod
    def fail(self, error: ErrorObject) -> Closing:
        """Return the updates and the outcome that end the branch with `error`, unrun."""

    @property
    def indexes(self) -> range:
        return range(self.index, self.index + self.size)

    def plan(self, workers: int) -> Iterable["Branch"]:
        """Decide how many items to take, just before starting. Return branches for the rest.

        `workers` is how many tasks have run at once. Only a span leaves any items.
        """
        return ()

    def cut(self, cells: Sequence[Cell], seconds: float) -> tuple[list[Piece], Iterable["Branch"]]:
        """Return the steps that record what a span has run, and the spans that are left."""
        raise NotImplementedError

    def save_finished_items(self, finished: Mapping[int, Cell]) -> Sequence[Sequence[Update]]:
        """Return the updates that store the items which a chunk finished before it was stopped."""
        return ()

    def holds_operations(self) -> bool:
        """Return whether replaying it would reach stored operations of this execution."""
        return False

    def must_wind_up(self) -> bool:
        """Return whether it has to go on to its end, although the run is cancelled."""
        return self.has_begun

    def still_awaits(self) -> Mapping[str, str] | None:
        """Return what the branch would suspend on at once, if the history alone proves that."""
        return None

    def last_delay(self) -> Record | None:
        """Return the record that a step or a part has last waited on, if there is one."""
        return None

    def ended_as_of(self) -> float:
        """Return when a branch that ran elsewhere has ended, as a race counts that."""
        raise NotImplementedError

    def end(self, outcome: Outcome) -> None:
        self._outcome = outcome

    @property
    def has_ended(self) -> bool:
        return self._outcome is not None

    @property
    def results(self) -> Results:
        """How each of the branch's items has ended. Read it only once the branch has ended."""
        if self._results is None:
            assert self._outcome
            self._results = Results.of(self._split(self._outcome))
        return self._results

    def count_failures(self) -> int:
        return len(self.results.errors)

    def note_kill(self, attempt: str, verdicts: Mapping[int, Verdict]) -> None:
        """Note that the worker was killed, because `attempt` ran past its timeout."""
        self._killed_attempts |= {attempt}
        self._verdicts = {**self._verdicts, **verdicts}

    def note_death(self, verdicts: Mapping[int, Verdict]) -> None:
        """Count a death of the branch's worker, and keep the verdicts that it had sent."""
        self._verdicts = {**self._verdicts, **verdicts}
        if self._stored_deaths is None:  # Few branches have any, so we look only now.
            self._stored_deaths = 0
            while self.scope.routine.journal.get(self._death(self._stored_deaths + 1).identity.id):
                self._stored_deaths += 1
        self.deaths = max(self.deaths, self._stored_deaths) + 1

    def note_suspension(self) -> None:
        """Forget the deaths, since the branch has reached a wait or a retry and stored its work."""
        self.deaths = 0
        self._verdicts = {}

    def record_deaths(self) -> list[Sequence[Update]]:
        """Return the updates that store new deaths, so that a later invocation counts on."""
        error = Failure("WorkerDiedError", "Its worker died.", path=self.identity.path)
        first = (self._stored_deaths or 0) + 1
        groups: list[Sequence[Update]] = []
        for number in range(first, self.deaths + 1):
            slot = self._death(number)
            groups.append([*slot.opening("internal"), slot.ending(Outcome(error=error.to_wire()))])
        return groups

    def give_up(self, cause: str, stack: str) -> Closing | None:
        """Fail the branch, whose workers keep dying, and return what closes it.

        Return None if only one of its items has failed, and it goes on with the others.
        """
        return self.fail(self._death_error(self.identity.path, cause, stack))

    def _death_error(self, path: str, cause: str, stack: str) -> ErrorObject:
        # This import is late, since no worker process needs the module.
        from durable_parallel._values.results import WorkerDiedError

        message = (
            f"{path} was tried {self.deaths} times, and each time its worker died ({cause}). "
            "Look for a crash in native code, a call to exit, or a lack of memory."
        )
        failure = Failure.capture(WorkerDiedError(message), path)
        if stack:
            failure = failure._replace(stack_trace=f"{stack}\n{failure.stack_trace}")
        return failure.to_wire()

    def _split(self, outcome: Outcome) -> Sequence[Outcome]:
        """Return the outcome of each item, given that of the whole branch."""
        return (outcome,)

    def _task(
        self, record: Record | None, is_fresh: bool, inputs: Any, has_run_before: bool = False
    ) -> Task:
        self.has_begun = True
        return Task(
            self.index,
            self.size,
            self.identity,
            record,
            is_fresh,
            has_run_before,
            self._killed_attempts,
            self._verdicts,
            inputs,
            only_undoes=self.only_undoes,
        )

    def _death(self, number: int) -> StepSlot:
        """Return the slot of the step that records one death of this branch's worker."""
        position = f"{self.index}-death-{number}"
        name = f"death {number} of branch {self.index}"
        # It lies in the batch, since a step has no inside, but is shown below its branch.
        path = self.identity.child(Kinds.WORKER_DIED, number, label=f"death#{number}").path
        identity = self.scope.identity.child(Kinds.WORKER_DIED, position, name)
        return StepSlot(self.scope.routine, identity._replace(path=path, items=self.identity.items))
