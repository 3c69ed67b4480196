"""When a batch ends."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Self

from durable_core import Progress
from durable_parallel._values.results import CompletionReason
from durable_parallel._values.settings import check_count


@dataclass(frozen=True)
class Completion:
    """What is not set sets no limit, so `Completion()` runs every item."""

    min_successful: int | None = None
    tolerated_failures: int | None = None
    tolerated_failure_percent: float | None = None
    """Of all the items, started or not."""
    decide: Callable[[Progress], bool] | None = None
    """Asked whenever an item ends. True ends the batch."""
    _: KW_ONLY
    cancel_running: bool = False
    """Whether an early end stops the branches that are running, instead of waiting for them."""

    def __post_init__(self) -> None:
        check_count("min_successful", self.min_successful)
        check_count("tolerated_failures", self.tolerated_failures, least=0)
        percent = self.tolerated_failure_percent
        if percent is not None and not 0 <= percent <= 100:
            raise ValueError(f"tolerated_failure_percent must be 0 to 100, not {percent}.")

    @classmethod
    def all_successful(cls, *, cancel_running: bool = False) -> Self:
        """Stop at the first failure. This is the default."""
        return cls(tolerated_failures=0, cancel_running=cancel_running)

    @classmethod
    def all_completed(cls) -> Self:
        return cls()

    @classmethod
    def first_successful(cls, *, cancel_running: bool = False) -> Self:
        """Stop at the first success."""
        return cls(min_successful=1, cancel_running=cancel_running)


def reason_to_end(policy: Completion, progress: Progress) -> CompletionReason | None:
    failures, total = progress.failure_count, progress.total_count
    count, percent = policy.tolerated_failures, policy.tolerated_failure_percent
    if (count is not None and failures > count) or (
        percent is not None and failures * 100 > percent * total
    ):
        return CompletionReason.FAILURE_TOLERANCE_EXCEEDED
    if policy.decide and policy.decide(progress):
        return CompletionReason.CUSTOM_COMPLETION
    if progress.finished_count == total:
        return CompletionReason.ALL_COMPLETED
    if policy.min_successful and progress.success_count >= policy.min_successful:
        return CompletionReason.MIN_SUCCESSFUL_REACHED
    return None


DEFAULT_COMPLETION = Completion.all_successful()
