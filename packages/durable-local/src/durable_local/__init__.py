"""Run, test and inspect durable functions: on this machine, or on AWS."""

from durable_local._callbacks import OpenCallback
from durable_local._cloud.runner import CloudRunner
from durable_local._errors import RunnerError, StoreError
from durable_local._operations import Operation
from durable_local._run import Run
from durable_local._runner import LocalRunner
from durable_local._script import run
from durable_local._service.execution import RunStatus
from durable_local._service.faults import Faults

__all__ = [
    "CloudRunner",
    "Faults",
    "LocalRunner",
    "OpenCallback",
    "Operation",
    "Run",
    "RunStatus",
    "RunnerError",
    "StoreError",
    "run",
]
