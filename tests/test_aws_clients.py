"""What the client commands ask of AWS, and what a map does when Lambda cannot start a part."""

import json
from datetime import UTC, datetime
from functools import partial

import boto3
import pytest
from botocore.stub import ANY, Stubber
from click.testing import CliRunner

import durable_parallel as dp
from benchmarks.service import LAMBDA_CONTEXT, Service, as_operation
from durable_aws import LambdaClient
from durable_core import Retry
from durable_local import CloudRunner
from durable_local._cli import main
from durable_runtime import durable
from support import NEVER, runner_for
from support.remote_functions import lambdas, noted

ARN = "arn:aws:lambda:us-east-1:123456789012:function:"


@pytest.fixture
def stubber(monkeypatch):
    """It holds each request and reply to the service's model."""
    client = boto3.client("lambda")
    monkeypatch.setattr(boto3, "client", lambda *_, **__: client)
    with Stubber(client) as stubber:
        yield stubber
        stubber.assert_no_pending_responses()


@pytest.mark.parametrize("name", ["my-function", "function", f"{ARN}function", "1:function:f"])
def test_a_name_may_end_in_function(stubber, name):
    asked = dict.fromkeys(["InvocationType", "DurableExecutionName", "Payload"], ANY)
    asked |= {"FunctionName": name, "Qualifier": "live"}
    stubber.add_response("invoke", {"DurableExecutionArn": "arn"}, asked)
    assert CloudRunner(f"{name}:live").start().arn == "arn"


@pytest.mark.parametrize(("given", "asked"), [("live", {}), ("7", {"Qualifier": "7"})])
def test_list_filters_by_a_version_and_never_by_an_alias(stubber, given, asked):
    found = {"DurableExecutionArn": "a", "DurableExecutionName": "o1", "Status": "RUNNING"}
    found |= {"FunctionArn": f"{ARN}my-function:7", "StartTimestamp": datetime.now(UTC)}
    stubber.add_response(
        "list_durable_executions_by_function",
        {"DurableExecutions": [found]},
        {"FunctionName": "my-function", "MaxItems": 1000} | asked,
    )
    listed = CliRunner().invoke(main, ["list", "--json", "--aws", f"my-function:{given}"])
    assert json.loads(listed.stdout)[0]["handler"] == "my-function:7"


def history(*events):
    numbered = enumerate([{"EventType": "ExecutionStarted", "Id": "e"}, *events], 1)
    return {"Events": [{"EventId": n, "EventTimestamp": 1, **each} for n, each in numbered]}


@pytest.mark.parametrize(("retry", "reads"), [(None, 10), ({}, 0)], ids=["map", "map_steps"])
def test_show_reads_few_of_many_parts(stubber, retry, reads):
    details = {"FunctionName": "f", "Input": {"Payload": json.dumps({"retry": retry})}}
    parts = [
        {"EventType": "ChainedInvokeStarted", "Id": f"p{n}", "SubType": "MapPart", "ParentId": "m"}
        | {"Name": f"map-items-{n}-{n}"}
        | {"ChainedInvokeStartedDetails": details | {"DurableExecutionArn": f"arn:{n}"}}
        for n in range(900)
    ]
    batch = {"EventType": "ContextStarted", "Id": "m", "SubType": "Map"}
    for reply in (history(batch, *parts), *[history()] * reads):
        stubber.add_response("get_durable_execution_history", reply)
    shown = CliRunner().invoke(main, ["show", "arn:parent", "--aws", "f"])
    assert ("in 900 parts" in shown.stdout, "890 open" in shown.stderr) == (True, bool(reads))


def test_a_run_that_was_paused_and_resumed_is_waiting(stubber):
    times = {"StartTimestamp": 1, "EndTimestamp": 1, "RequestId": "r"}
    events = [{"EventType": "InvocationCompleted", "InvocationCompletedDetails": times}]
    events += [{"EventType": "ExecutionPaused"}, {"EventType": "ExecutionResumed"}]
    stubber.add_response("get_durable_execution_history", history(*events))
    shown = CliRunner().invoke(main, ["show", "arn:a", "--json", "--aws", "f"])
    assert json.loads(shown.stdout)["state"] == "waiting"


class Refusing(Service):
    """Its first invokes fail with these errors. A later one, and every wait, ends at once."""

    def __init__(self, *errors):
        super().__init__()
        self.errors, self.events, self.waits = list(errors), [], []

    def checkpoint_durable_execution(self, Updates=(), **ignored):
        changed = {update["Id"]: as_operation(update) | self.end(update) for update in Updates}
        self.operations.update(changed)
        return {"CheckpointToken": "dA==", "NewExecutionState": {"Operations": [*changed.values()]}}

    def end(self, update):
        if update["Type"] == "WAIT":
            self.waits.append(update["WaitOptions"]["WaitSeconds"])
            return {"Status": "SUCCEEDED"}
        if update["Type"] != "CHAINED_INVOKE":
            return {}
        self.events.append(update["Payload"])
        if self.errors:
            error = {"ErrorType": self.errors.pop(0), "ErrorMessage": "Not now."}
            return {"Status": "FAILED", "ChainedInvokeDetails": {"Error": error}}
        result = json.dumps(run_part(json.loads(update["Payload"])))
        return {"Status": "SUCCEEDED", "ChainedInvokeDetails": {"Result": result}}


def run_part(event):
    return runner_for(pytest.fail).run(event).result


def spread_on(service, tally, retry):
    @durable(client=LambdaClient(service))
    def handler(event, ctx):
        fn = partial(noted, tally.path)
        return dp.map_steps(ctx, fn, [2, 3], workers=lambdas(1), retry=retry).results()

    while (response := handler(service.event(), LAMBDA_CONTEXT))["Status"] == "PENDING":
        pass
    return response.get("Result") or response["Error"]["ErrorMessage"]


THROTTLED = "TooManyRequestsException"


def test_a_part_that_was_not_started_is_tried_again_with_the_same_event(tally, monkeypatch):
    monkeypatch.setenv("DURABLE_PART_KEY", "key")
    service = Refusing(THROTTLED, f"Lambda.{THROTTLED}")
    assert spread_on(service, tally, Retry(3, 4, jitter="none", on=KeyError)) == "[3,2]"
    assert (service.waits, len(service.events), len({*service.events})) == ([4, 8], 3, 1)
    assert len(tally.marks) == 2
    for errors, retry in [([THROTTLED], NEVER), ([THROTTLED] * 2, Retry(2)), (["Other"], Retry())]:
        assert "Not now" in spread_on(service := Refusing(*errors), tally, retry)
        assert len(service.events) == len(errors)


def test_without_a_key_lambdas_is_refused_before_any_checkpoint(tally):
    assert "DURABLE_PART_KEY" in spread_on(service := Refusing(), tally, NEVER)
    assert list(service.operations) == ["id"]
