"""Faults that the local service can be asked to inject."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Faults:
    """Checkpoint calls are numbered from 1, across all the invocations of a run."""

    fail_before_write: int | None = None
    """This call gets an HTTP 500, and stores nothing."""
    fail_after_write: int | None = None
    """This call is stored, but its reply is lost."""
    page_size: int | None = None
    """Pages hold this many operations, and an invocation's first page holds none."""
    replay_always: bool = False
    """End the invocation whenever an operation ends, which exposes a nondeterministic handler."""

    def __post_init__(self) -> None:
        for name in ("fail_before_write", "fail_after_write", "page_size"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
