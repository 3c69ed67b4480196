"""LambdaClient through real botocore, against a server that gives scripted replies."""

import time
from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import parse_qs, urlsplit

import pytest

from durable_aws import LambdaClient
from durable_aws._boto import make_client
from durable_core import ServiceError
from durable_runtime import durable
from support.http_servers import serving

ARN = "arn:aws:lambda:us-east-1:123456789012:function:f:1/durable-execution/n/e"
EXECUTION = {"Id": "e", "Type": "EXECUTION", "Status": "STARTED"}
OK = 200, {"CheckpointToken": "next"}, {}


def failure(status, code, message="no"):
    return status, {"message": message}, {"X-Amzn-ErrorType": code} if code else {}


@pytest.fixture
def service(monkeypatch):
    """Give it replies, of which the last repeats, and it returns the list of requests."""
    monkeypatch.setattr(time, "sleep", lambda seconds: None)  # botocore's back-off

    def script(*replies):
        def respond(request):
            requests.append((request.path, request.json))
            return replies[min(len(requests), len(replies)) - 1]

        monkeypatch.setenv("AWS_ENDPOINT_URL", stack.enter_context(serving(respond)))
        return requests

    requests = []
    with ExitStack() as stack:
        yield script


def invoke(workflow=lambda event, ctx: ctx.step(int), client=None, **state):
    event = {"DurableExecutionArn": ARN, "CheckpointToken": "first"}
    event["InitialExecutionState"] = state or {"Operations": [EXECUTION]}
    return durable(client=client)(workflow)(event, None)


def test_timeouts_and_retries_are_explicit():
    settings = make_client("lambda").meta.config
    assert (settings.connect_timeout, settings.read_timeout) == (5, 50)
    assert settings.retries == {"mode": "standard", "total_max_attempts": 3}


@pytest.mark.parametrize(
    ("reply", "attempts"),
    [
        (failure(429, "TooManyRequestsException"), 3),
        (failure(500, "ServiceException"), 3),
        (None, 3),
        (failure(400, "InvalidParameterValueException", "Invalid checkpoint token"), 1),
        (failure(400, None, "Invalid Checkpoint Token: stale"), 1),
    ],
)
def test_a_passing_failure_raises_so_that_lambda_invokes_again(service, reply, attempts):
    requests = service(reply)
    with pytest.raises(ServiceError):
        invoke()
    assert len(requests) == attempts


@pytest.mark.parametrize(
    "reply",
    [
        failure(400, "InvalidParameterValueException"),
        failure(403, "AccessDeniedException"),
        failure(404, "ResourceNotFoundException"),
        failure(413, "RequestTooLargeException"),
        *(failure(502, f"KMS{why}Exception") for why in ("AccessDenied", "Disabled")),
        *(failure(502, f"KMS{why}Exception") for why in ("InvalidState", "NotFound")),
    ],
)
def test_a_lasting_failure_fails_the_execution(service, reply):
    service(reply)
    response = invoke()
    assert response["Status"] == "FAILED"
    assert reply[2]["X-Amzn-ErrorType"] in response["Error"]["ErrorMessage"]


def test_a_request_that_botocore_refuses_is_not_retried(service):
    service(OK)
    with pytest.raises(ServiceError) as raised:
        LambdaClient().checkpoint(ARN, "token", [{"Unknown": 1}])
    assert not raised.value.retryable


def test_a_retry_resends_the_same_request_and_the_next_call_has_the_new_token(service):
    requests = service(failure(503, None), OK)
    assert invoke() == {"Status": "SUCCEEDED", "Result": "0"}
    first, again, second = (body for _, body in requests)
    assert first == again
    assert (first["CheckpointToken"], second["CheckpointToken"]) == ("first", "next")
    assert first["ClientToken"] != second["ClientToken"]


def test_after_a_reply_with_no_token_nothing_more_is_sent(service):
    requests = service((200, {"NewExecutionState": {"NextMarker": "m"}}, {}))
    assert (invoke(), len(requests)) == ({"Status": "PENDING"}, 1)


def test_pages_are_followed_with_the_newest_token(service):
    callback = {"Id": "1ced8f5be2db23a6513eba4d819c73806424748a7bc6fa0d792cc1c7d1775a97"}
    callback |= {"Type": "CALLBACK", "Status": "STARTED", "CallbackDetails": {"CallbackId": "c"}}
    requests = service(
        (200, {"Operations": [EXECUTION]}, {}),
        (200, {"CheckpointToken": "next", "NewExecutionState": {"NextMarker": "b"}}, {}),
        (200, {"Operations": [callback]}, {}),
    )
    assert invoke(lambda event, ctx: ctx.create_callback().id, NextMarker="a")["Result"] == '"c"'
    queries = [parse_qs(urlsplit(path).query) for path, _ in requests[::2]]
    assert [each["CheckpointToken"] + each["Marker"] for each in queries] == [
        *(["first", "a"], ["next", "b"])
    ]


def test_a_boto3_that_is_too_old_is_named():
    assert (
        "boto3 is too old"
        in invoke(client=LambdaClient(SimpleNamespace()))["Error"]["ErrorMessage"]
    )


@pytest.mark.parametrize("stamp", [1798216577.783, "2026-12-25T16:36:17.783Z"])
def test_our_own_client_says_and_hears_what_a_plain_one_does(service, stamp):
    operation = EXECUTION | {
        "StartTimestamp": stamp,
        "StepDetails": {"NextAttemptTimestamp": stamp},
    }
    page = {"Operations": [operation], "NextMarker": "m"}
    stored = 200, {"CheckpointToken": "next", "NewExecutionState": page}, {}
    requests = service(*[stored, (200, page, {})] * 2)
    updates = [{"Id": "a", "Type": "STEP", "Action": "SUCCEED", "Payload": '"größer 😀"'}]
    ours, plain = (
        (client.checkpoint(ARN, "token", updates), client.get_state(ARN, "token", "m"))
        for client in (LambdaClient(), LambdaClient(make_client("lambda")))
    )
    assert ours == plain
    assert ours[1]["Operations"][0]["StartTimestamp"] == 1798216577783
    first, second = (body | {"ClientToken": len(body["ClientToken"])} for _, body in requests[::2])
    assert first == second


# botocore documents neither the events that the shortcut hooks nor their arguments. If an event
# were renamed, calls would still work, only more slowly, and no other test would notice.


def test_botocore_still_lets_us_take_updates_past_its_validation(service):
    requests = service(OK)
    updates = [{"Id": 1, "Type": "STEP", "Action": "START"}]  # botocore would demand a string
    LambdaClient().checkpoint(ARN, "token", updates)
    ((_, body),) = requests
    assert body["Updates"] == updates


def test_botocore_still_lets_us_take_operations_past_its_parser(service):
    operations = [EXECUTION | {"Novelty": 1}]  # botocore would drop a field that it does not know
    page = {"Operations": operations}
    service((200, {"CheckpointToken": "next", "NewExecutionState": page}, {}), (200, page, {}))
    client = LambdaClient()
    assert client.checkpoint(ARN, "token", [])["NewExecutionState"]["Operations"] == operations
    assert client.get_state(ARN, "token", "marker")["Operations"] == operations
