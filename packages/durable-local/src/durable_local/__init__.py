"""Run, test and inspect durable functions: on this machine, or on AWS."""

from typing import TYPE_CHECKING

from durable_core.extend.operations import lazily as _lazily

if TYPE_CHECKING:
    from durable_local._cache.decorator.public import cached
    from durable_local._cache.mapping import cached_imap, cached_map, explain, register_joblib
    from durable_local._cloud.runner import CloudRunner
    from durable_local._errors import RunnerError, StoreError
    from durable_local._runner.entry import run
    from durable_local._runner.runner import LocalRunner
    from durable_local._runner.script import load
    from durable_local._runs.client import Client
    from durable_local._runs.run import OpenCallback, Run
    from durable_local._service.connection import Faults
    from durable_local._service.execution import RunStatus
    from durable_local._views.operations import Operation
else:
    __getattr__ = _lazily(
        globals(),
        {
            "_errors": "RunnerError StoreError",
            "_runner.runner": "LocalRunner",
            "_runner.entry": "run",
            "_runner.script": "load",
            "_cache.decorator.public": "cached",
            "_cache.mapping": "cached_imap cached_map explain register_joblib",
            "_cloud.runner": "CloudRunner",
            "_runs.client": "Client",
            "_runs.run": "OpenCallback Run",
            "_service.connection": "Faults",
            "_service.execution": "RunStatus",
            "_views.operations": "Operation",
        },
    )

__all__ = [
    "Client",
    "CloudRunner",
    "Faults",
    "LocalRunner",
    "OpenCallback",
    "Operation",
    "Run",
    "RunStatus",
    "RunnerError",
    "StoreError",
    "cached",
    "cached_imap",
    "cached_map",
    "explain",
    "load",
    "register_joblib",
    "run",
]
