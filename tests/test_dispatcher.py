"""`durable_aws.dispatcher` through real boto3, against a server that acts as Lambda's `Invoke`."""

import json
import runpy
from urllib.parse import unquote

import pytest

import durable_aws
from support import EXAMPLES, ROOT
from support.http_servers import serving
from support.manual_pages import blocks

QUEUE = "arn:aws:sqs:us-east-1:123456789012:jobs"
FUNCTION = "arn:aws:lambda:us-east-1:123456789012:function:etl:1"


class FakeLambda:
    """Starts one execution for each name, and refuses a known name with another input."""

    def __init__(self):
        self.inputs = {}
        self.denied_names = set()
        self.calls = set()

    def respond(self, request):
        self.calls.add((unquote(request.path), request.headers["X-Amz-Invocation-Type"]))
        name = request.headers["X-Amz-Durable-Execution-Name"]
        if name in self.denied_names:
            return 403, {"message": "no"}, {"X-Amzn-ErrorType": "AccessDeniedException"}
        if self.inputs.setdefault(name, request.json) != request.json:
            error_type = "DurableExecutionAlreadyStartedException"
            return 409, {"message": "known name"}, {"X-Amzn-ErrorType": error_type}
        return 202, b"", {"X-Amz-Durable-Execution-Arn": f"{FUNCTION}/durable-execution/{name}/id"}


@pytest.fixture
def service(monkeypatch):
    fake = FakeLambda()
    with serving(fake.respond) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield fake


def record(message_id, queue=QUEUE, receipt="first", body="text"):
    return {
        "messageId": message_id,
        "receiptHandle": receipt,
        "body": body,
        "eventSource": "aws:sqs",
        "eventSourceARN": queue,
    }


def dispatch(records):
    """Return the ids of the messages that a new dispatcher reports as failed."""
    reply = durable_aws.dispatcher("etl:live")({"Records": records}, None)
    return [failure["itemIdentifier"] for failure in reply["batchItemFailures"]]


def test_each_record_starts_a_run_that_is_named_after_its_message(service):
    assert dispatch([record("a"), record("b")]) == []
    assert service.inputs == {"a": record("a"), "b": record("b")}
    # Any other call would need a permission that the template does not grant.
    assert service.calls == {("/2015-03-31/functions/etl/invocations?Qualifier=live", "Event")}


@pytest.mark.parametrize("queue", [QUEUE, f"{QUEUE}.fifo"])
def test_a_redelivery_starts_nothing_and_counts_as_started(service, queue):
    dispatch([record("a", queue)])
    assert dispatch([record("a", queue, receipt="second"), record("b", queue)]) == []
    assert service.inputs == {"a": record("a", queue), "b": record("b", queue)}
    assert len(service.calls) == 1


def test_a_record_that_cannot_start_is_logged_and_reported_alone(service, caplog):
    service.denied_names.add("b")
    assert dispatch([record(name) for name in "abc"]) == ["b"]
    assert list(service.inputs) == ["a", "c"]
    assert "Could not start a run for the message 'b'" in caplog.text


def test_in_a_fifo_queue_nothing_overtakes_a_record_that_cannot_start(service):
    records = [record(name, f"{QUEUE}.fifo") for name in "abcd"]
    service.denied_names.add("b")
    assert dispatch(records) == ["b", "c", "d"]
    assert list(service.inputs) == ["a"]

    service.denied_names.clear()
    assert dispatch(records[1:]) == []
    assert list(service.inputs) == ["a", "b", "c", "d"]


def test_a_record_that_is_too_large_for_an_input_is_reported(service):
    assert dispatch([record("a", body="x" * 2**20), record("b")]) == ["a"]
    assert list(service.inputs) == ["b"]


@pytest.mark.parametrize(
    "event", [None, {}, {"Records": [record("a"), {"s3": {}}]}, {"Records": [None]}]
)
def test_an_event_that_is_not_from_sqs_is_refused(service, event):
    with pytest.raises(ValueError, match="takes events from an SQS queue"):
        durable_aws.dispatcher("etl:live")(event, None)
    assert service.inputs == {}


def test_the_templates_function_dispatches(service, monkeypatch):
    monkeypatch.setenv("DURABLE_FUNCTION", "etl:live")
    handler = runpy.run_path(str(EXAMPLES / "queue" / "dispatch.py"))["handler"]
    assert json.dumps(handler({"Records": [record("a")]}, None)) == '{"batchItemFailures": []}'
    assert list(service.inputs) == ["a"]


def test_the_manuals_triggers_start_one_run_for_an_event_that_comes_twice(service):
    examples = blocks(ROOT / "docs" / "applications.md", "python")
    (source,) = (code for code in examples if code.startswith("# triggers.py"))
    triggers = {}
    exec(source, triggers)
    upload = {"bucket": {"name": "b"}, "object": {"key": "a+b%C3%A9", "sequencer": "01"}}
    for _ in range(2):
        triggers["on_upload"]({"Records": [{"s3": upload}]}, None)
        triggers["on_event"]({"id": "e", "detail": {"n": 1}}, None)
        triggers["on_schedule"]({"time": "2030-01-01T00:00:00Z"}, None)
    assert list(service.inputs.values()) == [
        {"bucket": "b", "key": "a bé", "sequencer": "01"},
        {"id": "e", "detail": {"n": 1}},
        {"time": "2030-01-01T00:00:00Z"},
    ]
