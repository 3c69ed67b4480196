"""Where branches run. These are settings, not pools. Threads and processes differ only in speed."""

from dataclasses import KW_ONLY, dataclass, field


@dataclass(frozen=True)
class Threads:
    """Run up to `count` branches at once on threads: by default 32, or 8 inside a branch."""

    count: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Threads", self.count)


@dataclass(frozen=True)
class Processes:
    """Run up to `count` branches at once in worker processes: by default, one for each core.

    With no `count`, spare workers are added while the others wait for storage.
    A worker is replaced after `max_items` items, which helps with code that leaks.
    """

    count: int | None = None
    _: KW_ONLY
    max_items: int | None = None

    def __post_init__(self) -> None:
        check_count("The count of Processes", self.count)
        check_count("max_items", self.max_items)


@dataclass(frozen=True)
class Lambdas:
    """Cut a map's items into parts, and run each as an execution of this same function.

    At most `count` parts are open at once. A part has `part_size` items, by default so many that
    there is one part for each of `count`, and it runs them on `inside`. The map's function must be
    marked with `@remote`.
    """

    count: int = 100
    _: KW_ONLY
    part_size: int | None = None
    inside: Threads | Processes = field(default_factory=Processes)

    def __post_init__(self) -> None:
        check_count("The count of Lambdas", self.count or 0)
        check_count("part_size", self.part_size)
        if not isinstance(self.inside, Threads | Processes):
            raise TypeError(f"inside must be Threads(...) or Processes(...), not {self.inside!r}.")


def check_count(what: str, count: object, least: int = 1) -> None:
    if count is not None and (type(count) is not int or count < least):
        raise ValueError(f"{what} must be a whole number of at least {least}, not {count!r}.")


def check_settings(workers: object, max_concurrency: object) -> None:
    if isinstance(workers, Lambdas):
        raise TypeError("Only map and map_steps run on Lambdas. Use Threads() or Processes() here.")
    if not isinstance(workers, Threads | Processes):
        raise TypeError(f"workers must be Threads(...) or Processes(...), not {workers!r}.")
    check_count("max_concurrency", max_concurrency)


DEFAULT_WORKERS = Threads()
