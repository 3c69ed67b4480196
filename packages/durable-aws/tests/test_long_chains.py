"""How many calls it takes to follow a long chain, and how `start_run` reports Lambda's refusals."""

import json
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import boto3
import pytest
from botocore.stub import Stubber

from durable_aws import Client, LambdaClient
from durable_core import RunExistsError, ServiceError
from durable_core.extend.clients import Succession, name_in_chain
from durable_core.service import NewRun

LONG_AGO = datetime(2020, 1, 1, tzinfo=UTC)


class Executions:
    """Stands in for a boto3 client. It lists and describes executions, and counts those calls."""

    meta = None
    get_durable_execution_history = None

    def __init__(self):
        self.calls = 0
        self.by_arn = {}

    def add_chain(self, first_name, length, label=""):
        arn = None
        for number in range(length):
            name = name_in_chain(first_name, number)
            event = {}
            if number:
                succession = Succession(first_name, number, arn, "f:live", None, [], False)
                event = {"__durable_successor": succession._asdict()}
            arn = f"arn:{label}{name}"
            marker = {"__durable_continued_as": name_in_chain(first_name, number + 1)}
            self.by_arn[arn] = {
                "DurableExecutionName": name,
                "DurableExecutionArn": arn,
                "StartTimestamp": LONG_AGO + timedelta(days=len(self.by_arn)),
                "Status": "SUCCEEDED",
                "InputPayload": json.dumps(event),
                "Result": json.dumps(marker),
            }
        return self.by_arn[arn]

    def get_durable_execution(self, DurableExecutionArn, IncludeExecutionData):
        self.calls += 1
        return self.by_arn[DurableExecutionArn]

    def get_paginator(self, method):
        return SimpleNamespace(paginate=self._list)

    def _list(self, DurableExecutionName=None, **ignored):
        self.calls += 1
        found = [
            execution
            for execution in reversed(self.by_arn.values())
            if DurableExecutionName in (None, execution["DurableExecutionName"])
        ]
        return [{"DurableExecutions": found}]


@pytest.mark.parametrize("length", [2, 3, 22, 513, 1000])
def test_the_last_link_is_found_in_few_calls_and_remembered(length):
    aws = Executions()
    aws.add_chain("plan", length)["Status"] = "RUNNING"
    run = Client("f", aws).get("plan")
    assert run.status == "RUNNING"
    assert aws.calls <= 4 * length.bit_length() + 2

    aws.calls = 0
    assert run.status == "RUNNING"
    assert aws.calls == 1


def test_a_long_chain_is_listed_once_in_few_calls():
    aws = Executions()
    aws.add_chain("plan", 1000)["Result"] = "7"
    (run,) = Client("f", aws).list()
    assert run.name == "plan"
    assert run.result == 7
    assert aws.calls <= 3


def test_an_older_chain_with_the_same_name_is_not_followed():
    aws = Executions()
    aws.add_chain("plan", 9, label="old-")["Result"] = '"old"'
    aws.add_chain("plan", 3)["Result"] = '"new"'
    assert Client("f", aws).get("plan").result == "new"


@pytest.fixture
def stubber():
    with Stubber(boto3.client("lambda")) as stubber:
        yield stubber
        stubber.assert_no_pending_responses()


def refusal_of(stubber, new_run):
    with pytest.raises(ServiceError) as raised:
        LambdaClient(stubber.client).start_run("arn", new_run)
    return raised.value


def test_a_run_is_started_asynchronously_with_its_name_and_tenant(stubber):
    request = {
        "FunctionName": "f",
        "Qualifier": "live",
        "InvocationType": "Event",
        "DurableExecutionName": "a",
        "Payload": b"{}",
        "TenantId": "ann",
    }
    stubber.add_response("invoke", {"DurableExecutionArn": "new"}, request)
    LambdaClient(stubber.client).start_run("arn", NewRun("f:live", "a", "{}", "ann"))


@pytest.mark.parametrize(
    ("code", "status", "is_retryable", "words"),
    [
        ("TooManyRequestsException", 429, True, "not started"),
        ("ServiceException", 500, True, "not started"),
        ("ResourceConflictException", 409, True, "not started"),
        ("ResourceNotFoundException", 404, False, "not started"),
        ("AccessDeniedException", 403, False, "lambda:InvokeFunction"),
        ("RecursiveInvocationException", 400, False, "RecursiveLoop: Allow"),
    ],
)
def test_only_a_passing_failure_is_retryable(stubber, code, status, is_retryable, words):
    stubber.add_client_error("invoke", code, http_status_code=status)
    refusal = refusal_of(stubber, NewRun("f:live", "a", "{}"))
    assert refusal.retryable == is_retryable
    assert words in str(refusal)


def test_a_function_that_is_unqualified_or_not_durable_is_refused_for_good(stubber):
    unqualified = refusal_of(stubber, NewRun("f", "a", "{}"))
    assert not unqualified.retryable
    assert "as in f:live" in str(unqualified)

    stubber.add_response("invoke", {})
    not_durable = refusal_of(stubber, NewRun("f:live", "a", "{}"))
    assert not not_durable.retryable
    assert "is not durable" in str(not_durable)


@pytest.mark.parametrize(
    ("code", "status", "is_retryable"),
    [("AccessDeniedException", 403, False), ("TooManyRequestsException", 429, True)],
)
def test_a_name_that_cannot_be_looked_up_is_not_called_taken(stubber, code, status, is_retryable):
    stubber.add_client_error("invoke", "DurableExecutionAlreadyStartedException")
    stubber.add_client_error("list_durable_executions_by_function", code, http_status_code=status)
    refusal = refusal_of(stubber, NewRun("f:live", "a", "{}"))
    assert refusal.retryable == is_retryable
    assert "ListDurableExecutionsByFunction" in str(refusal)
    assert not isinstance(refusal.__cause__, RunExistsError)
