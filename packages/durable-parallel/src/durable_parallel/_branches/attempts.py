"""Runs attempts at a map's items: waits for their turns, and runs those inside a chunk."""

import sys
import time
from contextvars import copy_context
from functools import partial
from typing import Any

from durable_core import LimitError
from durable_core.extend.operations import (
    DEFAULT_STORAGE,
    Identity,
    Kinds,
    Routine,
    StepPlan,
    StepSlot,
    Suspend,
    Verdict,
    classes,
    scalar_text,
)
from durable_parallel._rates import ask_turn
from durable_parallel._tasks import Cell, Supervisor, Task


def await_turn(
    limiter: str, routine: Routine, task: Task, attempts: int, supervisor: Supervisor | None
) -> None:
    """Return when the map's `rate` lets the first of the task's remaining `attempts` start."""
    ask = supervisor.ask_turn if supervisor else ask_turn
    while True:
        verdict, seconds = ask(limiter, task.key, attempts)
        if verdict == "pause":
            raise routine.halt(Suspend({}, out_of_time=max(1, seconds)))
        if verdict == "never":
            message = (
                f"At its rate, {task.identity.path} needs {seconds:,.0f} s, which no invocation "
                'has. Pass a smaller batch_size, or "auto".'
            )
            raise routine.abort(LimitError(message))
        if seconds:
            routine.block(partial(time.sleep, seconds))
            routine.go_live()
        if verdict == "go":
            return


class Attempts:
    """Runs the attempts at the items of one chunk or span, which have no records of their own."""

    def __init__(
        self,
        plan: StepPlan,
        batch: Identity,
        first_index: int,
        routine: Routine,
        task: Task,
        supervisor: Supervisor | None,
    ) -> None:
        self._plan = plan
        self._batch = batch
        self._first_index = first_index
        self._routine = routine
        self._task = task
        self._is_on_thread = routine.watchdog is None
        # If this process may be lost before the chunk ends, the parent is told of each item's end.
        may_be_killed = plan.timeout is not None and not self._is_on_thread
        may_be_cancelled = task.finished_items is not None
        self._parent = None
        if may_be_killed or may_be_cancelled or task.has_run_before:
            self._parent = supervisor
        invocation = routine.invocation
        needs_slot = (
            plan.takes_info(1) or plan.timeout or invocation.trace or invocation.runner.stand_ins
        )
        self._is_quick = not (needs_slot or self._parent or task.verdicts)
        self._has_default_serde = (plan.serde or invocation.storage.serde) is DEFAULT_STORAGE.serde

    def run(self, index: int, item: Any) -> Cell:
        """Make one attempt at an item, in a copy of the context variables."""
        routine = self._routine
        variables = copy_context()
        if self._is_on_thread:  # A cancelled thread stops between items. A process is killed.
            routine.go_live()
        if not self._is_quick:
            return self._task.verdicts.get(index) or variables.run(self._in_slot, index, item)
        # An id and a slot cost more than a small item, so only an unusual end gets them.
        module_count = len(sys.modules)
        value = None
        error = None
        try:
            value = variables.run(self._plan.fn, item)
        except BaseException as raised:
            error = raised
        if len(sys.modules) > module_count:
            classes.note_imports(module_count)
        is_usual = error is None and self._has_default_serde and routine.is_current
        if is_usual and routine.signal is None and (text := scalar_text(value)):
            if self._task.finished_items is not None:
                self._task.finished_items[index] = text
            return text

        # The function must not run twice, so the slot gets a stand-in that repeats its end.

        def end_the_same_way(_: Any) -> Any:
            if error is not None:
                raise error
            return value

        return variables.run(self._in_slot, index, item, self._plan.with_function(end_the_same_way))

    def _in_slot(self, index: int, item: Any, plan: StepPlan | None = None) -> Verdict:
        # The item gets the identity of a step of its own, so that batch_size changes no key.
        identity = self._batch.item(Kinds.STEP, index, None, self._first_index + index)
        slot = StepSlot(self._routine, identity, self._task.record)
        chunk_id = self._task.identity.id
        verdict = slot.run_attempt(plan or self._plan, item, chunk_id=chunk_id, is_item=True)
        if self._task.finished_items is not None:
            self._task.finished_items[index] = verdict
        if self._parent:
            self._parent.keep(index, verdict)
        return verdict
