"""Lambda's API for those who operate executions. Every failure becomes one clear line."""

import re
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from durable_local._errors import RunnerError

_FUNCTION = re.compile(r"((?:.*?:function:)?[^:]+)(?::([^:]+))?")
_DENIED = ("AccessDeniedException", "AccessDenied")
_ATTEMPTS = 10
_CALLS_A_SECOND = 12  # of each kind. AWS allows 15 of some, for the whole account.
_PAGE_SIZE = 1000
_REMEDIES = {
    "NoCredentialsError": "There are no AWS credentials. Run aws configure, or set AWS_PROFILE.",
    "NoRegionError": "No AWS Region is set. Run aws configure, or set AWS_DEFAULT_REGION.",
}


class NotFound(RunnerError):
    pass


class Denied(RunnerError):
    pass


class Rejected(RunnerError):
    """The request makes no sense, or no longer does."""


class Function(NamedTuple):
    name: str
    qualifier: str | None

    @classmethod
    def parse(cls, text: str) -> "Function":
        if not (found := _FUNCTION.fullmatch(text.strip())):
            raise RunnerError(f"{text!r} is no function. Write it like primes or primes:live.")
        return cls(found[1], found[2])

    def __str__(self) -> str:
        return f"{self.name}:{self.qualifier}" if self.qualifier else self.name


class LambdaApi:
    def __init__(self, client: Any = None) -> None:
        self._client = client
        self._recent: dict[str, deque[float]] = {}

    def call(self, method: str, **request: Any) -> Any:
        with _explaining(method):
            self._pace(method)
            return getattr(self._connect(), method)(**request)

    def pages(self, method: str, key: str, **request: Any) -> Iterator[Any]:
        with _explaining(method):
            paginator = self._connect().get_paginator(method)
            self._pace(method)
            for page in paginator.paginate(PaginationConfig={"PageSize": _PAGE_SIZE}, **request):
                yield from page.get(key) or ()
                if page.get("NextMarker"):
                    self._pace(method)

    def _pace(self, method: str) -> None:
        if method.startswith("send_"):  # AWS allows thousands of these
            return
        recent = self._recent.setdefault(method, deque(maxlen=_CALLS_A_SECOND))
        if len(recent) == _CALLS_A_SECOND:
            time.sleep(max(0, recent[0] + 1 - time.monotonic()))
        recent.append(time.monotonic())

    def _connect(self) -> Any:
        if self._client is None:
            try:
                import boto3
                from botocore.config import Config
            except ImportError:
                raise RunnerError("Reaching AWS needs boto3. Run: pip install boto3") from None
            retries = {"mode": "standard", "total_max_attempts": _ATTEMPTS}
            self._client = boto3.client("lambda", config=Config(retries=retries))
        if not hasattr(self._client, "get_durable_execution_history"):
            raise RunnerError("This boto3 knows no durable functions. Upgrade it to 1.45 or newer.")
        return self._client


@contextmanager
def _explaining(method: str) -> Iterator[None]:
    try:
        yield
    except RunnerError:
        raise
    except Exception as error:
        raise _explain(method, error) from error


def _details(error: Exception) -> dict[str, Any]:
    response = getattr(error, "response", None)
    return response.get("Error") or {} if isinstance(response, dict) else {}


def _code(error: Exception) -> str:
    return str(_details(error).get("Code") or type(error).__name__)


def _explain(method: str, error: Exception) -> RunnerError:
    code = _code(error)
    message = " ".join(str(_details(error).get("Message") or error).split())
    action = "InvokeFunction" if method == "invoke" else method.title().replace("_", "")
    if code in _REMEDIES:
        return RunnerError(_REMEDIES[code])
    if code in _DENIED:
        return Denied(f"These credentials lack the permission lambda:{action}. AWS says: {message}")
    kinds = {"ResourceNotFoundException": NotFound, "InvalidParameterValueException": Rejected}
    kind = kinds.get(code, RunnerError)
    return kind(f"{action} failed with {code}: {message}")
