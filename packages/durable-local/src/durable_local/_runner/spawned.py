"""Keeps the runs that a run has spawned, directly or not, in step with its clock.

Each run has a log, a lock and a clock of its own. The driver of the *ancestor* skips only as far as
the next timer of any of them, and a spawned run's clock is moved by as much before it is invoked.
So things happen in the order in which they would in real time.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol

from durable_local._errors import RunInUse, RunnerError, StoreError
from durable_local._service.service import LocalService


class SpawnedDriver(Protocol):
    """What this module needs from the `Driver` of a spawned run."""

    service: LocalService

    def take_turn_as_spawned(self, invocations: Counter[int]) -> list[str]:
        """Invoke what is due, skip no time, and return the names of the runs that this spawned."""


@dataclass
class _Member:
    """One spawned run that is being driven."""

    driver: SpawnedDriver
    offset: int
    """How many more milliseconds its clock has skipped than the ancestor's."""
    depth: int
    invocations: Counter[int] = field(default_factory=Counter)


class SpawnedRuns:
    """The unfinished descendants of a run, while a runner drives it."""

    def __init__(
        self, ancestor: LocalService, open_driver: Callable[[str], SpawnedDriver], max_depth: int
    ) -> None:
        self.refusal: RunnerError | None = None
        """Why the first run that was set aside could not go on. The others have gone on."""
        self._ancestor = ancestor
        self._open_driver = open_driver
        self._max_depth = max_depth
        self._members: dict[str, _Member] = {}

    @property
    def services(self) -> list[LocalService]:
        return [member.driver.service for member in self._members.values()]

    def __bool__(self) -> bool:
        return bool(self._members)

    def add(self, names: Iterable[str], depth: int = 1) -> None:
        """Begin to drive these runs, which lie `depth` spawns below the ancestor."""
        for name in names:
            if name in self._members or name == self._ancestor.run_name:
                continue
            if depth >= self._max_depth:
                raise RunnerError(
                    f"This run may never end: {depth:,} runs have each spawned the next. Look for "
                    "a loop with no way out, or raise max_invocations."
                )
            try:
                driver = self._open_driver(name)
            except RunnerError as error:
                self._note_refusal(name, error)
                continue
            offset = driver.service.skipped - self._ancestor.skipped
            self._members[name] = _Member(driver, offset, depth)

    def invoke_due(self) -> bool:
        """Give a turn to each run that is due by the ancestor's clock. Return whether any was."""
        was_any_due = False
        for name, member in list(self._members.items()):
            service = member.driver.service
            service.refresh()
            if service.has_work_left and self._is_due(member):
                was_any_due = True
                self._give_turn(name, member)
            if not service.has_work_left:
                self._members.pop(name, None)
        return was_any_due

    def next_change(self) -> int | None:
        """Return when a timer of any of the runs next fires, by the ancestor's clock."""
        times = map(self._next_change_of, self._members.values())
        return min((moment for moment in times if moment is not None), default=None)

    def catch_up(self) -> None:
        """Move every clock as far as the ancestor's has moved."""
        for member in self._members.values():
            self._move_clock(member)

    def _give_turn(self, name: str, member: _Member) -> None:
        try:
            self._move_clock(member)
            spawned = member.driver.take_turn_as_spawned(member.invocations)
        except RunInUse:  # Another runner is driving it.
            del self._members[name]
        except StoreError:
            raise
        except RunnerError as error:
            del self._members[name]
            self._note_refusal(name, error)
        else:
            self.add(spawned, member.depth + 1)

    def _note_refusal(self, name: str, error: RunnerError) -> None:
        if self.refusal is None:
            self.refusal = RunnerError(f"The spawned run {name!r} cannot go on. {error}")
            self.refusal.__cause__ = error

    def _is_due(self, member: _Member) -> bool:
        service = member.driver.service
        if any(map(service.may_invoke, service.executions)):
            return True
        moment = self._next_change_of(member)
        return moment is not None and moment <= self._ancestor.now()

    def _next_change_of(self, member: _Member) -> int | None:
        moment = member.driver.service.next_change()
        if moment is None:
            return None
        return moment - member.offset

    def _move_clock(self, member: _Member) -> None:
        service = member.driver.service
        behind = self._ancestor.skipped + member.offset - service.skipped
        if behind > 0:
            service.transact(partial(service.skip, behind))
