"""What Lambda documents and AWS's emulator lacks, as a server in front of the emulator."""

import json
import re
import threading
from urllib.parse import unquote

NAME_HEADER = "X-Amz-Durable-Execution-Name"


def refusal(status, error_type):
    return status, {"Message": "Refused."}, {"x-amzn-ErrorType": error_type}


class LambdaFront:
    """Keeps names unique, lists the newest first, and lets a test delete or move things."""

    def __init__(self, emulator):
        self.paths = []
        self.arns = {}
        """The ARN of each execution that an Invoke has started, by its name."""
        self.deleted = set()
        """The names of the executions that are past their retention."""
        self.refuses_repeats = set()
        """The names for which even the same input is refused, as if the alias had moved."""
        self._emulator = emulator
        self._payloads = {}
        self._lock = threading.Lock()

    def respond(self, request):
        self.paths.append(request.path)
        if NAME_HEADER in request.headers:
            return self._invoke(request)
        if "/durable-executions?" in request.path:
            return self._list(request)
        if self.name_in(request) in self.deleted:
            return refusal(404, "ResourceNotFoundException")
        return self._emulator.front(request)

    def name_in(self, request):
        """Return the name of the execution that a request starts or is about, or None."""
        if NAME_HEADER in request.headers:
            return request.headers[NAME_HEADER]
        path = unquote(request.path)
        with self._lock:  # An execution may make its first call before its Invoke has returned.
            return next((name for name, arn in self.arns.items() if arn in path), None)

    def _invoke(self, request):
        assert request.headers["X-Amz-Invocation-Type"] == "Event"
        name = request.headers[NAME_HEADER]
        function = unquote(request.path.split("/")[3]).rpartition("function:")[2]
        if function not in self._emulator.functions:
            return refusal(404, "ResourceNotFoundException")
        with self._lock:
            if name not in self.arns:
                self._payloads[name] = request.data
                self.arns[name] = self._emulator.start(name, request.data.decode(), function)
            elif self._payloads[name] != request.data or name in self.refuses_repeats:
                return refusal(409, "DurableExecutionAlreadyStartedException")
        return 202, b"", {"X-Amz-Durable-Execution-Arn": self.arns[name]}

    def _list(self, request):
        # The emulator knows a function only by its bare name.
        request.path = re.sub(r"(?<=/functions/)[^/]*%3Afunction%3A", "", request.path)
        request.path += "&ReverseOrder=true"
        status, body, headers = self._emulator.front(request)
        if status != 200 or not self.deleted:
            return status, body, headers
        page = json.loads(body)
        page["DurableExecutions"] = [
            summary
            for summary in page["DurableExecutions"]
            if summary["DurableExecutionName"] not in self.deleted
        ]
        return status, page, headers
