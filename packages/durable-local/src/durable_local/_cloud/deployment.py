"""Starts and finds the executions of a deployed function."""

from typing import Any

from durable_aws.extend.runs import AwsExecution, AwsFunction, AwsRun, NotFound
from durable_core import RunNotFoundError
from durable_core.extend.clients import prepare_start
from durable_local._cloud.source import CloudSource


class Deployment:
    """A function on AWS, as the place where runs are kept."""

    def __init__(self, function: str, client: Any = None) -> None:
        self._backend = AwsFunction(function, client)
        self.function = self._backend.function

    @property
    def command_options(self) -> tuple[str, ...]:
        """The options that point a `durable` command at this function."""
        return "--aws", str(self.function)

    def start(self, event: Any, name: str | None) -> tuple[str, CloudSource]:
        """Start an execution, and return its name and its source. A name is made up if need be."""
        name, payload = prepare_start(event, name)
        return name, CloudSource(self._backend.start(name, payload))

    def find(self, name: str) -> CloudSource:
        """Return the newest run with this name, on any version.

        An ARN, or a successor's own name, shows that one execution of a chain.
        """
        if name.startswith("arn:"):
            execution = AwsExecution.from_arn(self._backend.api, self.function.name, name)
            return CloudSource(AwsRun(execution), shows_only=execution)
        try:
            run = self._backend.find(name)
        except NotFound as error:  # The function itself is missing.
            raise RunNotFoundError(str(error)) from error
        if run.name != name:
            return CloudSource(run, shows_only=run.execution)
        return CloudSource(run)

    def runs(self) -> list[dict[str, Any]]:
        """Return the function's runs as the service describes executions, oldest first."""
        # `runs_in` needs the newest first.
        summaries = sorted(
            self._backend.summaries(), key=lambda summary: summary["StartTimestamp"], reverse=True
        )
        newest_first = [listed.summary for listed in self._backend.runs_in(summaries)]
        return list(reversed(newest_first))
