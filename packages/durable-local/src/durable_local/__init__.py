"""Run, test and inspect durable functions: on this machine, or on AWS."""

from durable_local._errors import RunnerError, StoreError
from durable_local._runner.runner import LocalRunner
from durable_local._runner.script import run
from durable_local._runs.deployment import CloudRunner
from durable_local._runs.run import OpenCallback, Run
from durable_local._service.connection import Faults
from durable_local._service.execution import RunStatus
from durable_local._views.operations import Operation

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
