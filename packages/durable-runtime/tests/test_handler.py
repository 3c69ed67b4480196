import json
import subprocess
import sys
from dataclasses import dataclass
from datetime import date

import pydantic
import pytest

from benchmarks.service import LAMBDA_CONTEXT, Service
from durable_aws import LambdaClient
from durable_core import ServiceError, UsageError
from durable_local import LocalRunner
from durable_runtime import durable


@dataclass
class Trip:
    leaves: date
    seats: int = 1


class Order(pydantic.BaseModel):
    trips: list[Trip]


class Scripted:
    """A service that gives the replies that it is handed, in order."""

    def __init__(self, *replies):
        self.replies, self.calls = list(replies), []

    def checkpoint(self, arn, token, updates):
        self.calls.append([update["Action"] for update in updates])
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        return reply


def invoke(workflow, *operations, client=None, payload="{}"):
    execution = {"Id": "e", "Type": "EXECUTION", "Status": "STARTED"}
    execution["ExecutionDetails"] = {"InputPayload": payload}
    event = {"DurableExecutionArn": "arn/e", "CheckpointToken": "t", "Novelty": 1}
    event["InitialExecutionState"] = {"Operations": [execution, *operations], "NextMarker": None}
    return durable(client=client or Scripted())(workflow)(event, None)


def first_operation(kind, subtype, status):
    id = "1ced8f5be2db23a6513eba4d819c73806424748a7bc6fa0d792cc1c7d1775a97"
    operation = {"Id": id, "Type": kind, "SubType": subtype, "Status": status}
    return operation | {"CallbackDetails": {"CallbackId": "c"}}


def test_an_annotated_event_is_built():
    @durable
    def by_dataclass(event: "Trip", ctx: "OnlyForTypeCheckers"):  # noqa: F821
        return repr(event)

    @durable
    def by_model(event: Order | None, ctx):
        return repr(event.trips[0])

    trip, expected = {"leaves": "2026-01-02"}, repr(Trip(date(2026, 1, 2)))
    assert LocalRunner(by_dataclass).run(trip).result == expected
    assert LocalRunner(by_model).run({"trips": [trip]}).result == expected
    refused = LocalRunner(by_model).run({"trips": [{"leaves": "soon"}]})
    assert "not a valid" in refused.error.message
    assert "trips.0.leaves" in refused.error.message
    assert refused.invocations == 1


@pytest.mark.parametrize(
    ("payload", "event"),
    [(None, {}), (" ", {}), ("null", None), ('{"$t":"set","v":[]}', {"$t": "set", "v": []})],
)
def test_the_input_is_plain_json(payload, event):
    assert json.loads(invoke(lambda event, ctx: repr(event), payload=payload)["Result"]) == repr(
        event
    )


def test_malformed_input_fails_instead_of_being_retried():
    assert invoke(lambda event, ctx: 1, payload="{")["Status"] == "FAILED"


def test_a_handler_that_cannot_work_is_refused_where_it_is_defined(monkeypatch):
    async def asynchronous(event, ctx):
        pass

    monkeypatch.setitem(sys.modules, "durable_parallel", None)
    with pytest.raises(TypeError, match="needs the durable-parallel package"):
        durable(asynchronous)
    with pytest.raises(TypeError, match="two arguments"):
        durable(lambda event: 1)
    with pytest.raises(TypeError, match="Wrap a boto3 client"):
        durable(client=object())


def test_an_ordinary_event_is_explained():
    with pytest.raises(UsageError, match="DurableConfig"):
        durable(lambda event, ctx: 1)({"a": 1}, None)


def test_the_local_service_wins_over_the_given_client():
    client = Scripted()
    assert LocalRunner(durable(client=client)(lambda e, ctx: ctx.step(int))).run().result == 0
    assert client.calls == []


def stubborn(event, ctx):
    for _ in range(2):
        try:  # noqa: SIM105
            ctx.step(int)
        except BaseException:
            pass
    return "a result"


def test_a_reply_with_no_token_ends_the_invocation_as_pending():
    client = Scripted({"NewExecutionState": {"NextMarker": "more"}})
    assert invoke(stubborn, client=client) == {"Status": "PENDING"}
    assert client.calls == [["START"]]


def test_a_passing_failure_raises_and_a_lasting_one_fails():
    with pytest.raises(ServiceError, match="busy"):
        invoke(stubborn, client=Scripted(ServiceError("busy")))
    response = invoke(stubborn, client=Scripted(ServiceError("denied", retryable=False)))
    assert (response["Status"], response["Error"]["ErrorMessage"]) == ("FAILED", "denied")


@pytest.mark.parametrize(
    ("kind", "subtype", "operation"),
    [
        ("STEP", "Step", lambda ctx: ctx.step(pytest.fail)),
        ("WAIT", "Wait", lambda ctx: ctx.wait(1)),
        ("CONTEXT", "RunInChildContext", lambda ctx: ctx.run_in_child_context(pytest.fail)),
        ("CALLBACK", "Callback", lambda ctx: ctx.create_callback().result()),
        ("CHAINED_INVOKE", "ChainedInvoke", lambda ctx: ctx.invoke("f")),
    ],
)
def test_an_unknown_status_fails_closed(kind, subtype, operation):
    response = invoke(lambda e, ctx: operation(ctx), first_operation(kind, subtype, "FROZEN"))
    assert "has the status FROZEN" in response["Error"]["ErrorMessage"]


def test_an_unknown_type_matters_only_where_the_code_meets_it():
    stranger = first_operation("TELEPORT", "Step", "SUCCEEDED")
    assert invoke(lambda e, ctx: 1, stranger) == {"Status": "SUCCEEDED", "Result": "1"}
    assert "TELEPORT" in invoke(lambda e, ctx: ctx.step(int), stranger)["Error"]["ErrorMessage"]


def test_importing_a_handler_loads_nothing_heavy():
    code = (
        "import sys, durable_parallel, durable_runtime, durable_aws\n"
        "durable_runtime.durable(client=durable_aws.LambdaClient())(lambda event, ctx: 1)\n"
        "print({'boto3', 'botocore', 'pydantic', 'cloudpickle', 'asyncio'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    "target", ["210987654321:function:f", "arn:aws:lambda:eu-west-1:123456789012:function:f"]
)
def test_an_invoke_into_another_account_or_region_is_an_ordinary_error(target):
    service = Service()
    handler = durable(client=LambdaClient(service))(lambda event, ctx: ctx.invoke(target))
    error = handler(service.event(), LAMBDA_CONTEXT)["Error"]
    assert (error["ErrorType"], service.calls) == ("ValueError", 0)
