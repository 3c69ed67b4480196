"""Makes a run that is resumed late see its answers as if it had been resumed after each one.

An *answer* is an end that the service brings about: that of a callback, a message, an invoke, a
wait or a retry delay. An operation that is built on one inherits its time. Take this race:

    await asyncio.wait_for(ctx.wait_for_callback(ask), 3600)

    10:20   The callback is answered.
    11:00   The timer's WAIT ends.
    15:00   The run is resumed. The timer is ready at once, but `wait_for_callback` has yet to store
            its own end. It stands at 10:20, so it *holds back* the timer until it has done so.

So each operation that is under way stands at a moment, its `as_of`. That is the time of the last
answer that it has seen, or else the moment at which the tasks stood when they called it. The SDK's
own work takes no time. A user's step does: had the one above gone on to a step at 10:20, the timer
would be held back until that step ended, or had run for 40 minutes.

A timeout that is set after that answer counts from 10:20 too, as long as the tasks only wait. Once
they *act*, by starting a step, a sleep or any other operation, they are in the present. A request
that goes out at 15:00 must get its full time. late_starts.py says how a sleep, a wait or an invoke
that starts at 15:00 can still beat the timer of 11:00.

All times here are the service's, in epoch milliseconds.
"""

import math
from collections.abc import Callable, Sequence
from itertools import chain

from durable_core.extend.operations import Routine
from durable_parallel._asyncio.late_starts import LateStarts
from durable_parallel._asyncio.states import OperationsByState, State, Stop, WaitingOperation


class Arrivals:
    """Knows the moment at which a dispatcher's tasks stand, and what has to come before what."""

    def __init__(
        self,
        routine: Routine,
        operations: OperationsByState,
        late_starts: LateStarts,
        wake_in: Callable[[float], None],
    ) -> None:
        self.as_of = routine.invocation.started * 1000
        """The moment at which the tasks stand. It is behind the clock while they catch up."""
        self.last_answer = 0.0
        """When the latest answer arrived that the tasks have seen."""
        self.last_act = 0.0
        """When the tasks last started something, or saw the end of their own work."""
        self.recorded_acts: list[str] = []
        """Operations whose times have yet to move `last_act`. Most replays never need them."""
        self.is_holding_back = False
        """Whether something waits for an earlier operation."""
        self.closing_contexts: dict[object, Sequence[WaitingOperation]] = {}
        """The child contexts whose function is over, each with the operations that it awaits."""
        self._routine = routine
        self._operations = operations
        self._late_starts = late_starts
        self._wake_in = wake_in

    def now(self) -> float:
        return self._routine.invocation.now() * 1000

    def note_answer(self, arrived_at: float, moment: float) -> None:
        """Note that the tasks have seen an answer or a timer, which counts as of `moment`."""
        self.as_of = max(self.as_of, moment)
        self.last_answer = max(self.last_answer, arrived_at)

    def note_act(self, acted_at: float) -> None:
        self.last_act = max(self.last_act, acted_at)

    def note_unknown_time(self) -> None:
        """Note an event whose time was not stored. No timeout may count from before it."""
        self.note_act(self.last_answer + 1)

    @property
    def idle_since(self) -> float:
        """When the latest answer arrived, or 0 if the tasks have acted since."""
        if not self.last_answer:
            return 0
        for id in self.recorded_acts:
            self.note_act(self._routine.acted_at(id))
        self.recorded_acts.clear()
        if self.last_answer >= self.last_act:
            return self.last_answer
        return 0

    def note_work_done(self, as_of: float, work_began: float, is_catching_up: bool) -> None:
        """Note that the tasks have seen the end of a step or a batch that has run just now."""
        self.last_act = self.now()
        if is_catching_up or self._late_starts.is_late_for_timer(as_of, work_began):
            duration = self.last_act - work_began
            self.as_of = max(self.as_of, as_of + duration)
        else:
            self.as_of = self.last_act

    def is_held_back(self, moment: float) -> bool:
        """Return whether an operation that is under way may yet end before `moment`.

        If time alone can change that, the dispatcher is woken when it does.
        """
        if self._is_behind_line(moment) or self._is_context_about_to_end(moment):
            return True
        for operation in chain(self._operations.held, self._operations.running):
            delay = self._delay_by(operation, moment)
            if delay > 0:
                self.is_holding_back = True
                if delay < math.inf:
                    self._wake_in(delay / 1000)
                return True
        return False

    def is_storing_answer_before(self, moment: float) -> bool:
        """Return whether an operation is only storing an answer that came before `moment`."""
        if self._is_behind_line(moment):
            return True
        for operation in chain(self._operations.held, self._operations.running):
            is_storing = operation.stop is Stop.NONE and not operation.work_began
            has_answer = operation.was_woken or operation.answered_at > 0
            if is_storing and has_answer and operation.as_of < moment:
                self.is_holding_back = True
                return True
        return False

    def next_to_release(self, first_ready_at: float) -> list[WaitingOperation]:
        """Return the held operations whose turn it is, given the time of the first ready answer."""
        free = list(self._operations.held)
        in_line = self._operations.in_line
        if in_line:
            earliest = in_line.first_moment()
            if earliest <= first_ready_at and not self.is_held_back(earliest):
                free.extend(in_line.standing_at(earliest))
        return free

    def moments_in_line(self) -> list[float]:
        """Return when the answers arrived that operations wait their turn to act on."""
        return [operation.as_of for operation in self._operations.in_line]

    def _is_behind_line(self, moment: float) -> bool:
        """Return whether an answer that came before `moment` still waits for its turn."""
        if self._operations.in_line.first_moment() < moment:
            self.is_holding_back = True
            return True
        return False

    def _is_context_about_to_end(self, moment: float) -> bool:
        """Return whether a child context ends before `moment`, once stopped operations unwind."""
        if not self.closing_contexts or self.as_of >= moment or self._has_abandoned_work():
            return False
        for awaited in self.closing_contexts.values():
            if all(operation.state in (State.RUNNING, State.ENDED) for operation in awaited):
                self.is_holding_back = True
                return True
        return False

    def _delay_by(self, operation: WaitingOperation, moment: float) -> float:
        """Return for how much longer `operation` holds back what arrived at `moment`."""
        if operation.stop is not Stop.NONE or operation.as_of >= moment:
            return 0
        if not operation.work_began:
            if operation.is_closing_body and self._has_abandoned_work():
                return 0  # It may be waiting for that step, which can take any time.
            return math.inf
        if not self._late_starts.is_old(moment, operation.as_of, operation.work_began):
            return 0  # That arrived while the work was under way, and so has really come first.
        allowed = moment - operation.as_of
        return operation.work_began + allowed - self.now()

    def _has_abandoned_work(self) -> bool:
        running = self._operations.running
        return any(other.stop is not Stop.NONE and other.work_began for other in running)
