"""Gives each task, and each of its operations and timers, an id that timing cannot change.

If all tasks took positions from one counter, whichever ran first would get the lower id. So each
task counts for itself, in a virtual context inside that of the task which started it:

    async def handler(event, ctx):                     path
        await ctx.step(load)                           load
        await asyncio.gather(
            review(ctx),    # it calls ctx.step(ask)   review#1/ask
            notify(ctx),    # it calls ctx.step(send)  notify#1/send
            review(ctx),                               review#2/ask
        )

Tasks are counted by their coroutine's qualified name. So a task that a library starts only on a
cold start shifts the ids of no other.

Every position and key made here is stored in histories, and must never change.
"""

from hashlib import blake2b
from typing import Protocol

from durable_core import UsageError
from durable_core.extend.operations import Kinds, Scope
from durable_parallel._asyncio import internals
from durable_parallel._asyncio.fibers import FiberGate


def short_key(*parts: object) -> str:
    """Return a key of twelve hex digits, for something that has no id to take one from."""
    return blake2b(repr(parts).encode(), digest_size=6).hexdigest()


class NumberedContext(Protocol):
    """What a numbering needs of the nursery in which its task runs."""

    scope: Scope
    journal: FiberGate
    first_count: int


class TaskNumbering:
    """The counters of one task: of its operations, its timers and the tasks that it starts."""

    __slots__ = (
        "_context",
        "_name",
        "_number",
        "_scope",
        "_task_counts",
        "_timer_counts",
        "creator",
        "cut_short_count",
        "errors_seen",
        "has_cancelled_work",
        "has_stable_number",
        "key",
        "operation_count",
        "was_cancelled",
    )

    def __init__(
        self,
        context: NumberedContext,
        creator: "TaskNumbering | None" = None,
        name: str = "",
        number: int = 0,
    ) -> None:
        """Number the `number`th task called `name` that `creator` starts, or else the main task."""
        self.creator = creator
        self.operation_count = 0
        self.errors_seen = 0
        """How many failed operations the task has awaited."""
        self.cut_short_count = 0
        """How many of its operations and tasks have had `Cancelled`, and have not caught it."""
        self.has_cancelled_work = False
        """Whether `Cancelled` has reached an operation or a task below it, caught or not."""
        self.was_cancelled = False
        self._context = context
        self._name = name
        self._number = number
        self._scope: Scope | None = None
        # Most tasks leave these empty. The garbage collector skips an empty dict, but no Counter.
        self._task_counts: dict[str, int] = {}
        self._timer_counts: dict[tuple[object, ...], int] = {}

        self.key: str
        """Names the task. The keys of its timers and of its own tasks derive from this."""
        self.has_stable_number: bool
        """Whether the task gets the same number in every invocation."""
        if creator is None:
            self.key = short_key((context.scope.identity.id, context.first_count), name, number)
            self.has_stable_number = True
        else:
            self.key = short_key(creator.key, name, number)
            # as_completed puts its coroutines in a set, and so starts them in no fixed order.
            self.has_stable_number = (
                creator.has_stable_number and not internals.is_called_by_as_completed()
            )

    def for_new_task(self, coroutine: object) -> "TaskNumbering":
        """Return the numbering of a task that this one starts now."""
        name = getattr(coroutine, "__qualname__", type(coroutine).__qualname__)
        self._task_counts[name] = self._task_counts.get(name, 0) + 1
        return TaskNumbering(self._context, self, name, self._task_counts[name])

    def note_cut_short(self) -> None:
        """Note that `Cancelled` has reached one of the task's operations, or a task it started."""
        self.cut_short_count += 1
        numbering: TaskNumbering | None = self
        while numbering is not None and not numbering.has_cancelled_work:
            numbering.has_cancelled_work = True
            numbering = numbering.creator

    @property
    def title(self) -> str:
        """What an error calls the task."""
        if self.creator is None:
            return "the main task"
        return f"the task {self._name}"

    def next_timer_key(self, setter: str, is_sleep: bool) -> str:
        """Return the key of a timer that the task sets now, in the function named `setter`."""
        return self._next_timer_key_at((self.operation_count, setter, is_sleep))

    def next_timer_alias(self, delay: float) -> str:
        """Return the alias of a timer that the task sets now. In format 2, that was its key."""
        return self._next_timer_key_at((self.operation_count, float(delay)))

    def _next_timer_key_at(self, place: tuple[object, ...]) -> str:
        self._timer_counts[place] = self._timer_counts.get(place, 0) + 1
        return short_key(self.key, place, self._timer_counts[place])

    def note_task_done(self) -> None:
        """Break the cycle between the scope and its routine, so that both are freed at once."""
        if self._scope is not None:
            self._scope.routine.active = None

    @property
    def scope(self) -> Scope:
        """The scope in which the task's operations take their positions. Many tasks need none."""
        if self._scope is None:
            self._scope = self._make_scope()
        return self._scope

    def _make_scope(self) -> Scope:
        outer = self._context.scope
        first_count = self._context.first_count
        routine = outer.routine.fork(self._context.journal, outer.routine.provenance)
        if self.creator is None:
            return outer.fork(routine, outer.identity, first_count)
        if not self.has_stable_number:
            raise UsageError(
                f"asyncio.as_completed started {self._name}, and starts its coroutines in an order "
                "that differs between invocations. Start them with create_task, and pass the tasks."
            )

        # with_retry runs several functions in one scope. Their `first_count` tells them apart.
        position = f"task-{first_count}-{self._name}-{self._number}"
        short_name = self._name.rpartition(".")[2]
        parent = self.creator.scope.identity
        identity = parent.child(Kinds.VIRTUAL, position, label=f"{short_name}#{self._number}")
        identity = identity._replace(depth=parent.depth)
        return outer.fork(routine, identity, 0)
