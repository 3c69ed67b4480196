"""A function under Lambda's real runtime client."""

import os
import queue
import sys
import time
from contextlib import contextmanager

import pytest

from support import PATIENCE
from support.emulator import MAIN
from support.http_servers import serving
from support.processes import AS_ON_LAMBDA, started

ARN = f"arn:aws:lambda:us-east-1:123456789012:function:{MAIN}"


@contextmanager
def lambda_runtime(task_root, handler, log):
    """Lambda's real runtime client, and the API that it polls. Yields a function to invoke it."""
    events, responses = queue.Queue(), {}  # by request id, since invocations overlap

    def api(request):
        if not request.path.endswith("/next"):
            *_, request_id, kind = request.path.split("/")
            responses[request_id].put((kind, request.json))
            return 202, {}, {}
        if (waiting := events.get()) is None:
            return None
        event, context = waiting
        headers = {
            "Lambda-Runtime-Aws-Request-Id": context.aws_request_id,
            "Lambda-Runtime-Deadline-Ms": int(1000 * (time.time() + 900)),
            "Lambda-Runtime-Invoked-Function-Arn": ARN,
            "Content-Type": "application/json",
        }
        return 200, event, headers

    def invoke(event, context):
        response = responses[context.aws_request_id] = queue.Queue()
        events.put((event, context))
        kind, body = response.get(timeout=PATIENCE)
        if kind == "error":
            raise RuntimeError(body)
        return body

    with serving(api) as url, log.open("w") as output:
        env = {
            "AWS_LAMBDA_RUNTIME_API": url.removeprefix("http://"),
            "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "3538",
            "AWS_LAMBDA_LOG_FORMAT": "JSON",
            "AWS_LAMBDA_LOG_LEVEL": "INFO",
            "DURABLE_PART_KEY": "",  # the zip has its own
            "PYTHONPATH": os.pathsep.join([str(task_root), AS_ON_LAMBDA]),
        }
        with started("-m", "awslambdaric", handler, cwd=task_root, env=env, stdout=output):
            yield invoke
        events.put(None)


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Lambda's runtime client needs Linux")
