"""AWS's emulator of the durable service, in a process of its own."""

import json
import queue
import re
import socket
import sys
import time
import urllib.request
import uuid
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace
from urllib.parse import unquote

import boto3
import pytest

from support import PATIENCE
from support.http_servers import serving
from support.processes import started

MAIN = "main"


class Emulator:
    """Runs executions of `functions[MAIN]`. A function is any `(event, context)` callable."""

    def __init__(self, functions):
        self.functions = functions
        self.url = None
        self._invoked = queue.Queue()

    def execute(self, event):
        """Answer each callback with "yes", and return the final state and the history."""
        client = boto3.client("lambda", endpoint_url=self.url)
        arn = {"DurableExecutionArn": self.start(uuid.uuid4().hex, json.dumps(event))}
        answered, has_ended, give_up = set(), False, time.monotonic() + PATIENCE
        while (state := client.get_durable_execution(**arn))["Status"] == "RUNNING":
            assert time.monotonic() < give_up
            if has_ended:  # the emulator is about to take in the last response
                continue
            request, response = self._invoked.get(timeout=PATIENCE)
            is_ours = isinstance(request, dict) and arn.items() <= request.items()
            has_ended = is_ours and response.get("Status") in ("SUCCEEDED", "FAILED")
            for entry in _history(client, arn):
                id = entry.get("CallbackStartedDetails", {}).get("CallbackId")
                if id and id not in answered:
                    answered.add(id)
                    client.send_durable_execution_callback_success(CallbackId=id, Result=b"yes")
        return state, _history(client, arn)

    def start(self, name, text, function=MAIN):
        start = {
            "AccountId": "123456789012",
            "FunctionName": function,
            "FunctionQualifier": "$LATEST",
            "ExecutionName": name,
            "ExecutionTimeoutSeconds": PATIENCE,
            "ExecutionRetentionPeriodDays": 1,
            "Input": text,
        }
        url = f"{self.url}/start-durable-execution"
        with urllib.request.urlopen(url, json.dumps(start).encode()) as reply:
            return json.load(reply)["ExecutionArn"]

    def front(self, request):
        """The emulator does not serve Invoke, so this does. All else is passed on."""
        if reply := self.intercept(request):
            return reply
        if "/invocations" in request.path:
            assert request.headers["X-Amz-Invocation-Type"] == "Event"
            arn = self.start(request.headers["X-Amz-Durable-Execution-Name"], request.data.decode())
            return 202, b"", {"X-Amz-Durable-Execution-Arn": arn}
        return self.pass_on(request)

    def pass_on(self, request):
        """Return the emulator's own reply."""
        # Pages of three, so that whoever reads has to page.
        path = re.sub(r"MaxItems=\d+", "MaxItems=3", request.path)
        with closing(HTTPConnection(self.url.removeprefix("http://"))) as connection:
            connection.request(request.command, path, request.data, dict(request.headers))
            reply = connection.getresponse()
            kept = {k: v for k, v in reply.getheaders() if k.lower().startswith("x-amz")}
            return reply.status, reply.read(), kept

    def intercept(self, request):
        """A test may replace this, to answer for the service."""

    def invoke(self, request):
        name = unquote(request.path.split("/")[3]).rpartition("function:")[2].partition(":")[0]
        context = SimpleNamespace(
            aws_request_id=str(uuid.uuid4()),
            function_name=name,
            function_version="$LATEST",
            get_remaining_time_in_millis=lambda: 900_000,
        )
        try:
            response, headers = self.functions[name](request.json, context), {}
        except Exception as error:
            response, headers = {"errorMessage": repr(error)}, {"X-Amz-Function-Error": "Unhandled"}
        self._invoked.put((request.json, response))
        return 200, response, headers


def _history(client, arn):
    pages = client.get_paginator("get_durable_execution_history")
    return pages.paginate(IncludeExecutionData=True, **arn).build_full_result()["Events"]


@contextmanager
def emulating(functions, monkeypatch, page_bytes=None):
    """Any boto3 client that is made inside the block talks to the emulator."""
    emulator = Emulator(functions)
    with serving(emulator.invoke) as invoke_url:
        settings = json.dumps([invoke_url, page_bytes, list(functions)])
        with started("-m", __name__, settings, stderr=None) as process:
            emulator.url = process.stdout.readline().strip()
            monkeypatch.setenv("AWS_ENDPOINT_URL", emulator.url)
            monkeypatch.setenv("DURABLE_PART_KEY", "for the functions that run in this process")
            yield emulator


def _serve(invoke_url, page_bytes, names):
    from aws_durable_execution_sdk_python_testing import child_dispatcher, runner
    from aws_durable_execution_sdk_python_testing.web.server import WebServiceConfig

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    kinds = {name: {"DurableConfig": {}} if name == MAIN else {} for name in names}
    server = runner.WebRunner(
        runner.WebRunnerConfig(
            WebServiceConfig(host="127.0.0.1", port=port, log_level="WARNING"),
            lambda_endpoint=invoke_url,
            local_runner_endpoint=url,
            local_runner_region="us-east-1",
            # With skipped time, a timer fires just as its invocation ends, and the emulator then
            # sometimes never invokes again. That happens to a bare boto3 handler too.
            skip_time=False,
            max_invocation_page_bytes=page_bytes,
            function_configs=child_dispatcher.FunctionConfigs.from_dict(kinds),
        )
    )
    server.start()
    print(url, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    _serve(*json.loads(sys.argv[1]))


def emulator_fixture(handler):
    """Return a module's `emulator` fixture, which runs `handler` and is where boto3 connects."""

    @pytest.fixture(scope="module", name="emulator")
    def fixture():
        with (
            pytest.MonkeyPatch.context() as patch,
            emulating({MAIN: handler}, patch) as emulator,
            serving(emulator.front) as url,
        ):
            patch.setenv("AWS_ENDPOINT_URL", url)
            yield emulator

    return fixture
