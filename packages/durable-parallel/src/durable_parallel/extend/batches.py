"""The names needed to run items on our workers without an execution."""

from durable_parallel._batch.running import most_running
from durable_parallel._batch.unrecorded import End, Unrecorded, warm_up
from durable_parallel._batch.unrecorded_batches import BatchRunner
from durable_parallel._journal.gate import Abandoned
from durable_parallel._rates import check_rate, limiter_for
from durable_parallel._values.launcher import Launcher
from durable_parallel._values.settings import check_count, check_settings
from durable_parallel._workers.notebook import notebook_shell
from durable_parallel._workers.processes.process import THREAD_VARIABLES
from durable_parallel._workers.waiting import take_next, wait_until_set

__all__ = [
    "THREAD_VARIABLES",
    "Abandoned",
    "BatchRunner",
    "End",
    "Launcher",
    "Unrecorded",
    "check_count",
    "check_rate",
    "check_settings",
    "limiter_for",
    "most_running",
    "notebook_shell",
    "take_next",
    "wait_until_set",
    "warm_up",
]
