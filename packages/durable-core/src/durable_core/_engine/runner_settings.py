"""What the local runner tells an invocation, and Lambda never does."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self


@dataclass(eq=False, repr=False)
class RunnerSettings:
    """The settings that only the local runner gives. The defaults describe Lambda.

    Several invocations may share one of these, so make a copy instead of changing it.
    """

    is_local: bool = False
    """Whether the local runner is the host. It keeps facts, and shows failures itself."""

    is_part: bool = False
    """Whether the runner knows that a map started this execution."""

    has_input_messages: bool = False
    """Whether the runner knows that a `recurse` put messages into this execution's input."""

    has_quota: bool = True
    """Whether the execution may have only so many operations. A job on this machine has none."""

    operations_used: int | None = None
    """How many operations the service had counted towards that quota as this invocation began."""

    clock_skew: float = 0
    """How many seconds the service's clock is ahead of this machine's."""

    raced_from: float | None = None
    """The `Routine.raced_from` of the handler, if its end may be in a race of its caller's."""

    reruns: Mapping[str, int] = field(default_factory=dict)
    """By id, how often a retry has run a step again that had succeeded."""

    reopened: frozenset[str] = frozenset()
    """The `short_id` of each operation that a retry has taken out, or opened again."""

    reopened_after: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """For each of those, which others of them it had seen, and when those had first ended."""

    stand_ins: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    """By name or path, the functions that a test runs in place of the steps' own."""

    time_to_sleep: Callable[[Mapping[str, str]], float | None] | None = None
    """Given what is awaited, returns how long to sleep before asking again, or None to suspend."""

    note_map: Callable[[str, str, Any], None] | None = None
    """Called with each map's id, path and function, so that a job can notice other data."""

    last_attempt_of_other_parts: Callable[[], float] | None = None
    """Returns when another part of the same map last made an attempt, in epoch seconds."""

    note_step: Callable[[Any, Any], None] | None = None
    """Called with the `Identity` and function of each operation that the handler reaches.

    It is given only for a replay that looks for edited steps, in which nothing new may run.
    """

    uncompared_steps: frozenset[str] = frozenset()
    """The ids of the stored steps that still have to be checked for edits as they are replayed."""

    @property
    def is_seeking_edits(self) -> bool:
        """Whether this replay only looks for edited steps, and so may run nothing new."""
        return self.note_step is not None

    def without_functions(self) -> Self:
        """Return a copy that holds only plain data, and so can be sent to another process."""
        return replace(
            self,
            stand_ins={},
            time_to_sleep=None,
            note_map=None,
            note_step=None,
            last_attempt_of_other_parts=None,
        )

    def with_stand_ins(self, stand_ins: Mapping[str, Callable[..., Any]]) -> Self:
        """Return a copy with these stand-ins, which reach a worker apart from the rest."""
        return replace(self, stand_ins=stand_ins)


NO_RUNNER = RunnerSettings()
"""The settings of an invocation on Lambda."""
