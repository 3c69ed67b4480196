"""A checkpoint service in memory, with boto3's two methods and a set latency.

It checks nothing, so that its own cost is small beside any SDK's.
"""

import json
import threading
import time
from types import SimpleNamespace

ARN = "arn:aws:lambda:us-east-1:123456789012:function:f:1/durable-execution/name/id"
EXECUTION = {
    "Id": "id",
    "Type": "EXECUTION",
    "Status": "STARTED",
    "ExecutionDetails": {"InputPayload": "{}"},
}
LAMBDA_CONTEXT = SimpleNamespace(
    aws_request_id="request",
    function_name="f",
    function_version="1",
    invoked_function_arn=ARN.partition("/")[0],
    tenant_id=None,
    get_remaining_time_in_millis=lambda: 900_000,
)


class Service:
    def __init__(self, latency=0.0):
        self.latency = latency
        self.operations = {"id": EXECUTION}
        self.calls = self.most_threads = 0

    def checkpoint_durable_execution(self, Updates=(), **ignored):
        self.calls += 1
        self.most_threads = max(self.most_threads, threading.active_count())
        if self.latency:
            time.sleep(self.latency)
        changed = {update["Id"]: as_operation(update) for update in Updates}
        self.operations.update(changed)
        state = {"Operations": list(changed.values())}
        return {"CheckpointToken": "dG9rZW4=", "NewExecutionState": state}

    def get_durable_execution_state(self, **ignored):
        raise AssertionError("The event holds the whole history.")

    def event(self):
        state = {"Operations": list(self.operations.values()), "NextMarker": ""}
        return {
            "DurableExecutionArn": ARN,
            "CheckpointToken": "dG9rZW4=",
            "InitialExecutionState": state,
        }


def invoke(handler, event):
    response = handler(event, LAMBDA_CONTEXT)
    assert response["Status"] == "SUCCEEDED", response
    return json.loads(response["Result"])


def as_operation(update):
    operation = {
        key: update[key] for key in ("Id", "Type", "SubType", "Name", "ParentId") if key in update
    }
    operation["StartTimestamp"] = 1_800_000_000.125
    if update["Action"] == "START":
        return operation | {"Status": "STARTED"}
    assert update["Action"] == "SUCCEED", update
    details = {"Result": update.get("Payload", ""), **update.get("ContextOptions", {})}
    operation["EndTimestamp"] = 1_800_000_000.25
    return operation | {"Status": "SUCCEEDED", f"{update['Type'].title()}Details": details}
