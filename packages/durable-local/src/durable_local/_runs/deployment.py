"""Starts and finds the executions of a deployed function."""

import os
import re
from collections.abc import Iterator
from typing import Any

from durable_core.extend.hosts import PLAIN_JSON, size_in_bytes
from durable_core.limits import INVOKE_BYTES
from durable_local._errors import RunnerError
from durable_local._runs.aws import CloudSource
from durable_local._runs.lambda_api import Function, LambdaApi, NotFound
from durable_local._runs.run import Run

_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_EMPTY: Any = {}


class CloudRunner:
    """Runs a deployed function, such as `"primes:live"`, as `LocalRunner` runs a handler.

    `client` is a boto3 Lambda client. By default it follows boto3's usual profile and Region.
    """

    def __init__(self, function: str, client: Any = None) -> None:
        self._deployment = Deployment(function, client)

    def run(self, event: Any = _EMPTY, name: str | None = None) -> Run:
        """Start an execution, or find the one with that name and input, and resume it."""
        return self.start(event, name).resume()

    def start(self, event: Any = _EMPTY, name: str | None = None) -> Run:
        """Start an execution, and do not wait for it."""
        return Run(*self._deployment.start(event, name))


class Deployment:
    def __init__(self, function: str, client: Any = None) -> None:
        self.function = Function.parse(function)
        self._api = LambdaApi(client)

    def start(self, event: Any, given_name: str | None) -> tuple[str, CloudSource]:
        function = self.function
        if function.qualifier is None:
            raise RunnerError(
                f"A durable function is started by a version or an alias, as in {function}:live."
            )
        name = f"run-{os.urandom(4).hex()}" if given_name is None else given_name
        if not _NAME.fullmatch(name):
            raise RunnerError(
                f"On AWS a run's name is 1 to 64 of a-z, A-Z, 0-9, _ and -: {name!r}."
            )
        text = PLAIN_JSON.dumps(event)
        if (size := size_in_bytes(text)) > INVOKE_BYTES:
            raise RunnerError(f"The input has {size:,} bytes, and may have {INVOKE_BYTES:,}.")
        reply = self._api.call(
            "invoke",
            FunctionName=function.name,
            Qualifier=function.qualifier,
            InvocationType="Event",  # the only kind that may last over 15 minutes
            DurableExecutionName=name,
            Payload=text.encode(),
        )
        if not (arn := reply.get("DurableExecutionArn")):
            raise RunnerError(
                f"{function} was invoked, but is not durable. Give it a DurableConfig."
            )
        return name, CloudSource(arn, self._api, is_new=True)

    def find(self, name: str) -> CloudSource:
        """The newest execution with that name, on any version. Its ARN serves too."""
        if name.startswith("arn:"):
            return CloudSource(name, self._api)
        found = self._list(DurableExecutionName=name) if _NAME.fullmatch(name) else ()
        for each in found:
            if each["DurableExecutionName"] == name:
                return CloudSource(each["DurableExecutionArn"], self._api)
        raise NotFound(f"There is no run named {name!r} of {self.function.name}.")

    def runs(self) -> list[dict[str, Any]]:
        """Oldest first, as the service describes them."""
        version = self.function.qualifier or ""
        # AWS refuses an alias here. Its runs may be on any version that it has pointed to.
        is_version = version.isdecimal() or version.startswith("$")
        found = self._list(**{"Qualifier": version} if is_version else {})
        return sorted(found, key=lambda each: each["StartTimestamp"])

    def _list(self, **filters: str) -> Iterator[dict[str, Any]]:
        method, name = "list_durable_executions_by_function", self.function.name
        return self._api.pages(method, "DurableExecutions", FunctionName=name, **filters)
