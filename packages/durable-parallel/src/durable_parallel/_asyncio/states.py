"""The states of an operation in async code, and the moves between them.

An operation has two independent parts to its state. `State` says where its fiber is. `Stop` says
whether anybody still wants its outcome. They are independent because stopping takes time: a
cancelled step on a thread stays RUNNING until its function returns.

                  HELD      PARKED     IN_BODY
                   ^ |       ^ |        ^ |
                   | v       | v        | v
    NEW -------> [          RUNNING          ] -------> ENDED
                                |                         ^
                                +------> UNWOUND ---------+

ENDED is not the same as the future being done. That happens when the dispatcher delivers the
outcome, which is later, or when the operation is stopped, which may be earlier.
"""

import heapq
import math
from collections.abc import Iterator
from enum import StrEnum, auto
from typing import Protocol

from durable_core.extend.operations import Suspend


class State(StrEnum):
    """Where an operation's fiber is."""

    NEW = auto()
    RUNNING = auto()
    """It will continue by itself. It may be waiting for a step's function, or for a checkpoint."""
    HELD = auto()
    """It is about to act, and waits until replay is over and the order so far is stored."""
    PARKED = auto()
    """It waits for the service to change a record, as at the end of a wait."""
    IN_BODY = auto()
    """It is a child context whose async function is running, as tasks of the same dispatcher."""
    UNWOUND = auto()
    """Its fiber has ended with `Suspend`, so only a new invocation can continue it."""
    ENDED = auto()


TRANSITIONS: dict[tuple[State, State], str] = {
    (State.NEW, State.RUNNING): "a task calls it",
    (State.RUNNING, State.HELD): "it wants to act, but may not yet",
    (State.HELD, State.RUNNING): "the dispatcher releases it, or it is stopped",
    (State.RUNNING, State.PARKED): "it has to wait for the service",
    (State.PARKED, State.RUNNING): "a record has changed, or it is stopped",
    (State.RUNNING, State.IN_BODY): "its function has returned a coroutine",
    (State.IN_BODY, State.RUNNING): "that coroutine is over",
    (State.RUNNING, State.UNWOUND): "it has to wait, and cannot park",
    (State.UNWOUND, State.ENDED): "it is stopped",
    (State.RUNNING, State.ENDED): "it returns or raises",
}
"""Every move that an operation may make, and when it makes it."""


class Stop(StrEnum):
    """Whether an operation has been told to stop, and how. It only ever moves down this list."""

    NONE = auto()
    CANCELLED = auto()
    """A task cancelled it. An async step is interrupted, and a child context may clean up."""
    DROPPED = auto()
    """Its context is closing. A running step goes on to its end, and nothing else does."""


class WaitingOperation(Protocol):
    """What a dispatcher needs of an operation that is under way."""

    title: str
    suspension: Suspend | None
    follows_retry: bool
    is_awaited: bool
    is_cancellable: bool
    state: State
    stop: Stop

    # arrivals.py explains these times.
    as_of: float
    """The moment at which it stands."""
    answered_at: float
    """When its latest answer arrived, or 0 if it has seen none."""
    work_began: float
    """When it first ran a user's code since that answer, or 0 if it has not."""
    was_woken: bool
    """Whether the service has ever woken it in this invocation."""
    awaits_turn: bool
    """Whether it may act on its answer only once all earlier ones have been handled."""

    @property
    def is_closing_body(self) -> bool: ...
    def list_answer_if_raced(self) -> None: ...
    def release(self) -> None: ...
    def refusal_if_context_finished(self) -> BaseException | None: ...


class WaitingLine:
    """Operations by the moment at which they stand. Thousands may wait, so none is searched for."""

    def __init__(self) -> None:
        self._moments: dict[WaitingOperation, float] = {}
        self._by_moment: dict[float, dict[WaitingOperation, None]] = {}
        self._heap: list[float] = []

    def __contains__(self, operation: WaitingOperation) -> bool:
        return operation in self._moments

    def __iter__(self) -> Iterator[WaitingOperation]:
        return iter(self._moments)

    def __len__(self) -> int:
        return len(self._moments)

    def add(self, operation: WaitingOperation) -> None:
        moment = operation.as_of
        self._moments[operation] = moment
        if moment not in self._by_moment:
            self._by_moment[moment] = {}
            heapq.heappush(self._heap, moment)
        self._by_moment[moment][operation] = None

    def remove(self, operation: WaitingOperation) -> None:
        moment = self._moments.pop(operation)
        del self._by_moment[moment][operation]

    def first_moment(self) -> float:
        """Return the earliest moment at which any of them stands, or infinity if there is none."""
        while self._heap:
            moment = self._heap[0]
            if self._by_moment[moment]:
                return moment
            del self._by_moment[heapq.heappop(self._heap)]
        return math.inf

    def standing_at(self, moment: float) -> list[WaitingOperation]:
        return list(self._by_moment[moment])


class OperationsByState:
    """The operations of one dispatcher, sorted by what they wait for. Dicts keep their order."""

    def __init__(self) -> None:
        self.running: dict[WaitingOperation, None] = {}
        self.held: dict[WaitingOperation, None] = {}
        """The held operations that wait only for the order to be stored."""
        self.in_line = WaitingLine()
        """The held operations that also wait for the turn of their answer."""
        self.waiting_for_service: dict[WaitingOperation, None] = {}
        """The operations that are parked or unwound."""
        self._groups = {
            State.RUNNING: self.running,
            State.HELD: self.held,
            State.PARKED: self.waiting_for_service,
            State.UNWOUND: self.waiting_for_service,
        }

    def move(self, operation: WaitingOperation, old: State, new: State) -> None:
        """Note that `operation` changes its state, which `TRANSITIONS` must allow."""
        assert (old, new) in TRANSITIONS, f"{operation.title} cannot go from {old} to {new}."
        if old is State.HELD and operation in self.in_line:
            self.in_line.remove(operation)
        elif old in self._groups:
            del self._groups[old][operation]
        if new is State.HELD and operation.awaits_turn:
            self.in_line.add(operation)
        elif new in self._groups:
            self._groups[new][operation] = None
