"""A simulated Region: each invocation has a thread, so executions really run side by side."""

import json
import os
import threading
import time

from benchmarks.service import ARN, EXECUTION, LAMBDA_CONTEXT, as_operation
from durable_aws import LambdaClient
from durable_runtime import durable


class Execution:
    def __init__(self, number, text, caller=None):
        self.arn = f"{ARN}-{number}"
        self.caller = caller
        self.operations = {"id": EXECUTION | {"ExecutionDetails": {"InputPayload": text}}}
        self.unseen = {}
        self.is_invoked = False
        self.invocations = self.stored_bytes = self.cpu_seconds = 0


class Region:
    """With `one_by_one`, nothing overlaps, and each part's end wakes the parent: its worst case."""

    def __init__(self, workflow, latency=0.0, one_by_one=False):
        os.environ["DURABLE_PART_KEY"] = "simulated"
        self._handler = durable(client=LambdaClient(self))(workflow)
        self._latency = latency
        self._one_by_one = one_by_one
        self._executions = {}
        self._due = []
        self._changed = threading.Condition()
        self._response = None

    def run(self, event):
        """Returns the result, and the first execution."""
        with self._changed:
            root = self._start(json.dumps(event))
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._due or self._response)
                if self._response:
                    assert self._response["Status"] == "SUCCEEDED", self._response
                    return json.loads(self._response["Result"]), root
                execution = self._due.pop()
            if self._one_by_one:
                self._invoke(execution)
            else:
                threading.Thread(target=self._invoke, args=(execution,), daemon=True).start()

    def checkpoint_durable_execution(self, DurableExecutionArn, Updates=(), **ignored):
        time.sleep(self._latency)
        with self._changed:
            execution = self._executions[DurableExecutionArn]
            for update in Updates:
                operation = as_operation(update)
                execution.operations[update["Id"]] = execution.unseen[update["Id"]] = operation
                execution.stored_bytes += len(update.get("Payload", ""))
                if update["Type"] == "CHAINED_INVOKE":
                    self._start(update["Payload"], (execution, update["Id"]))
            changed, execution.unseen = list(execution.unseen.values()), {}
        return {"CheckpointToken": "dG9rZW4=", "NewExecutionState": {"Operations": changed}}

    def _start(self, text, caller=None):
        execution = Execution(len(self._executions), text, caller)
        self._executions[execution.arn] = execution
        self._wake(execution)
        return execution

    def _wake(self, execution):
        if not execution.is_invoked:
            execution.is_invoked = True
            self._due.append(execution)
            self._changed.notify()

    def _invoke(self, execution):
        time.sleep(self._latency)
        with self._changed:
            state = {"Operations": list(execution.operations.values())}
            execution.unseen = {}
        event = {"DurableExecutionArn": execution.arn, "CheckpointToken": "dG9rZW4="}
        text = json.dumps(event | {"InitialExecutionState": state})
        began = time.process_time()
        response = self._handler(json.loads(text), LAMBDA_CONTEXT)
        execution.cpu_seconds += time.process_time() - began
        execution.invocations += 1
        with self._changed:
            execution.is_invoked = False
            if response["Status"] != "PENDING":
                self._end(execution, response)
            elif execution.unseen:
                self._wake(execution)

    def _end(self, execution, response):
        if execution.caller is None or response["Status"] != "SUCCEEDED":
            self._response = response
            self._changed.notify()
            return
        caller, id = execution.caller
        ended = {"Status": "SUCCEEDED", "ChainedInvokeDetails": {"Result": response["Result"]}}
        caller.operations[id] = caller.unseen[id] = caller.operations[id] | ended
        caller.stored_bytes += len(response["Result"])
        self._wake(caller)
