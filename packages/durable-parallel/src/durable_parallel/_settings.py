"""Where branches run. These are settings, not pools: changing them changes only speed."""

import math
import os
from dataclasses import dataclass

_MEGABYTES_PER_CORE = 1769


@dataclass(frozen=True)
class Threads:
    """Run up to `count` branches at once on threads: by default 32, or 8 inside a branch."""

    count: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Threads", self.count)


@dataclass(frozen=True)
class Processes:
    """Run up to `count` branches at once in worker processes: by default, one for each core."""

    count: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Processes", self.count)


def check_count(what: str, count: object, least: int = 1) -> None:
    if count is not None and (type(count) is not int or count < least):
        raise ValueError(f"{what} must be a whole number of at least {least}, not {count!r}.")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Lambda shows a small function more cores than it gives it time on.
    if megabytes := os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE"):
        return min(cores or 1, math.ceil(int(megabytes) / _MEGABYTES_PER_CORE))
    return cores or 1


DEFAULT_WORKERS = Threads()
