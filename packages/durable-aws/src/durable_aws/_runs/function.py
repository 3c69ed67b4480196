"""Starts, finds and lists the runs of a deployed function."""

import threading
import time
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from datetime import datetime
from itertools import takewhile
from typing import Any, NamedTuple

from durable_aws._runs import chains
from durable_aws._runs.execution import RUNNING_STATUSES, AwsExecution, Summary, until_visible
from durable_aws._runs.lambda_api import MAX_PAGE_SIZE, Denied, Function, LambdaApi, NameTaken
from durable_aws._runs.listing import find_execution, list_executions, one_for_each_run
from durable_aws._runs.run import AwsRun
from durable_core import RunExistsError, RunnerError, RunNotFoundError
from durable_core.extend.clients import ClientBackend, RunStatus, is_same_input, is_valid_run_name


class ListedRun(NamedTuple):
    """A run in a listing."""

    run: AwsRun
    summary: Summary
    """The summary of its newest listed execution, with the name and the status of the whole run."""


class AwsFunction(ClientBackend):
    """A function on AWS, as the place where runs are kept."""

    def __init__(self, function: str, lambda_client: Any = None) -> None:
        self.function = Function.parse(function)
        self.api = LambdaApi(lambda_client)
        self._new_executions: OrderedDict[str, AwsExecution] = OrderedDict()
        """The executions that we have just started and AWS may not list yet, oldest first."""
        self._lock = threading.Lock()

    def start(self, name: str, payload: str) -> AwsRun:
        """Start a run, or return the one that has this name and this input already."""
        try:
            return AwsRun(self.invoke(name, payload))
        except NameTaken as refusal:
            # Lambda compares the inputs' bytes, so it refuses a repeat whose keys are in another
            # order. It may also refuse one if the alias has moved since the first start.
            try:
                existing, first_payload = self.find_namesake(name)
            except Denied:
                raise name_is_taken(name) from refusal
            if not is_same_input(first_payload, payload):
                raise name_is_taken(name) from refusal
            return AwsRun(existing)

    def find_namesake(self, name: str) -> tuple[AwsExecution, str]:
        """Return the execution because of which Lambda has refused a name, and its input."""
        existing = until_visible(lambda: self.find_execution(name))
        if existing is None:
            raise name_is_taken(name)
        return existing, existing.read_input()

    def invoke(self, name: str, payload: str, tenant_id: str | None = None) -> AwsExecution:
        """Start an execution with one call. Raise `NameTaken` if Lambda refuses its name."""
        function = self.function
        if function.qualifier is None:
            raise RunnerError(
                f"A durable function is started by a version or an alias, as in {function}:live."
            )
        tenant = {}
        if tenant_id is not None:
            tenant["TenantId"] = tenant_id
        reply = self.api.call(
            "invoke",
            FunctionName=function.name,
            Qualifier=function.qualifier,
            InvocationType="Event",  # Only this kind may last over 15 minutes.
            DurableExecutionName=name,
            Payload=payload.encode(),
            **tenant,
        )
        arn = reply.get("DurableExecutionArn")
        if not arn:
            raise RunnerError(
                f"{function} was invoked, but is not durable. Give it a DurableConfig."
            )
        execution = AwsExecution(self.api, function.name, name, arn, is_new=True)
        execution.note_input(payload)
        with self._lock:
            self._forget_listed_executions()
            self._new_executions.setdefault(name, execution)
        return execution

    def _forget_listed_executions(self) -> None:
        """Drop the new executions that AWS must be listing by now. The caller holds the lock."""
        while self._new_executions:
            oldest = next(iter(self._new_executions.values()))
            if oldest.visible_by > time.monotonic():
                return
            del self._new_executions[oldest.name]

    def find(self, name: str) -> AwsRun:
        """Return the newest run with this name, on any version."""
        execution = self.find_execution(name)
        if execution is None and is_valid_run_name(name):
            # AWS may have deleted the first execution of a chain that still goes on.
            execution = chains.search(self.api, self.function.name, name)
        if execution is None:
            raise RunNotFoundError(f"There is no run named {name!r} of {self.function.name}.")
        return AwsRun(execution)

    def find_execution(self, name: str) -> AwsExecution | None:
        """Return the newest execution with this very name, on any version."""
        with self._lock:
            self._forget_listed_executions()
            if name in self._new_executions:
                return self._new_executions[name]
        return find_execution(self.api, self.function.name, name)

    def list(
        self, status: RunStatus | None, since: datetime | None, limit: int
    ) -> Iterator[AwsRun]:
        """Yield up to `limit` runs, newest first, that have this status and began since then."""
        wanted_statuses: tuple[str, ...] = ()
        if status == RunStatus.RUNNING:
            wanted_statuses = RUNNING_STATUSES
        elif status is not None:
            wanted_statuses = (status.value,)

        filters: dict[str, Any] = {"page_size": min(limit, MAX_PAGE_SIZE)}
        if status == RunStatus.SUCCEEDED:
            # An execution with a successor has succeeded too. To leave it out, we must see that
            # successor, whatever its status. So AWS is not asked to filter.
            filters["page_size"] = MAX_PAGE_SIZE
        elif wanted_statuses:
            filters["Statuses"] = wanted_statuses
        summaries = self.summaries(**filters)
        if since is not None:
            summaries = takewhile(lambda summary: summary["StartTimestamp"] >= since, summaries)

        count = 0
        for run, summary in self.runs_in(summaries):
            if wanted_statuses and summary["Status"] not in wanted_statuses:
                continue
            yield run
            count += 1
            if count == limit:
                return

    def summaries(self, **filters: Any) -> Iterator[Summary]:
        """Yield the function's executions, newest first. A version limits them to its own."""
        # AWS refuses an alias here. Its runs may be on any version that it has pointed to.
        qualifier = self.function.qualifier or ""
        if qualifier.isdecimal() or qualifier.startswith("$"):
            filters["Qualifier"] = qualifier
        return list_executions(self.api, self.function.name, **filters)

    def runs_in(self, summaries: Iterable[Summary]) -> Iterator[ListedRun]:
        """Yield each run once, given the summaries of executions with the newest first."""
        is_one_version = (self.function.qualifier or "").isdecimal()
        for execution, summary in one_for_each_run(self.api, self.function.name, summaries):
            run = AwsRun(execution)
            status = summary["Status"]
            # Its successor may be on a version or in a function that this listing leaves out.
            if status == RunStatus.SUCCEEDED and (is_one_version or execution.number > 0):
                status = run.status().value
            yield ListedRun(run, summary | {"DurableExecutionName": run.name, "Status": status})


def name_is_taken(name: str) -> RunExistsError:
    """Return the error for a name that another run has."""
    return RunExistsError(f"The run {name!r} exists, and has another input. Choose another name.")
