"""The `durable_runner` fixture. When a test fails, its report shows the trees of its runs."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from durable_local._runner.driver import Driver
from durable_local._runner.runner import LocalRunner
from durable_local._runs.run import Run

_RUNS = pytest.StashKey[dict[str, Run]]()
_MOST_TREES = 5


@pytest.fixture
def durable_runner(request: pytest.FixtureRequest) -> Callable[..., LocalRunner]:
    """Makes a `LocalRunner`, from the same arguments."""
    runs = request.node.stash.setdefault(_RUNS, {})

    class ReportingRunner(LocalRunner):
        def _open(self, event: Any, given_name: str | None) -> tuple[Run, Driver]:
            run, driver = super()._open(event, given_name)
            runs[run.name] = run
            return run, driver

    return ReportingRunner


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed:
        for run in list(item.stash.get(_RUNS, {}).values())[-_MOST_TREES:]:
            trace = f"\n\n{run.error.stack_trace}" if run.error else ""
            report.sections.append((f"durable run {run.name}", run.tree() + trace))
    if call.when == "teardown":
        item.stash[_RUNS] = {}  # pytest keeps its items to the end of the session
    return report
