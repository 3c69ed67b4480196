"""The `durable_runner` fixture. When a test fails, its report shows the trees of its runs."""

from collections.abc import Callable, Generator
from typing import Any

import pytest

from durable_local._runner.driver import Driver
from durable_local._runner.runner import LocalRunner
from durable_local._runs.run import Run

_RUNS = pytest.StashKey[dict[str, Run]]()
_MAX_TREES = 5


@pytest.fixture
def durable_runner(request: pytest.FixtureRequest) -> Callable[..., LocalRunner]:
    """Return a function that makes a `LocalRunner`, and takes the same arguments.

    If the test fails, its report shows the trees of the last five runs that those runners opened.
    """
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
    """Add the trees of a test's latest runs to its report, if it has failed."""
    report = yield
    if report.failed:
        runs = list(item.stash.get(_RUNS, {}).values())
        for run in runs[-_MAX_TREES:]:
            text = run.tree()
            if run.error:
                text += f"\n\n{run.error.stack_trace}"
            report.sections.append((f"durable run {run.name}", text))
    if call.when == "teardown":
        # pytest keeps its items until all tests have run, and they would keep the runs in memory.
        item.stash[_RUNS] = {}
    return report
