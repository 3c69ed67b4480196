"""Lambda's API for those who operate executions. Every failure becomes one clear line."""

import random
import re
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from durable_local._errors import RunnerError

_FUNCTION = re.compile(r"((?:.*function:)?[^:]+)(?::([^:]+))?")
_THROTTLED = ("TooManyRequestsException", "ThrottlingException")
_DENIED = ("AccessDeniedException", "AccessDenied")
_BACKOFFS = (0.2, 0.5, 1, 2, 4, 8, 16)  # seconds, on top of boto3's own retries
_PAGE_SIZE = 1000
_REMEDIES = {
    "NoCredentialsError": "There are no AWS credentials. Run aws configure, or set AWS_PROFILE.",
    "NoRegionError": "No AWS Region is set. Run aws configure, or set AWS_DEFAULT_REGION.",
}


class NotFound(RunnerError):
    pass


class Denied(RunnerError):
    pass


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

    def call(self, method: str, **request: Any) -> Any:
        for backoff in (*_BACKOFFS, None):
            try:
                return getattr(self._connect(), method)(**request)
            except RunnerError:
                raise
            except Exception as error:
                if backoff is None or _code(error) not in _THROTTLED:
                    raise _explain(method, error) from error
            time.sleep(backoff * random.SystemRandom().uniform(0.5, 1))

    def pages(self, method: str, key: str, **request: Any) -> Iterator[Any]:
        """Not boto3's paginator, which could not go on from a page that was throttled."""
        while True:
            page = self.call(method, MaxItems=_PAGE_SIZE, **request)
            yield from page.get(key) or ()
            if not page.get("NextMarker"):
                return
            request["Marker"] = page["NextMarker"]

    def _connect(self) -> Any:
        if self._client is None:
            try:
                import boto3
            except ImportError:
                raise RunnerError("Reaching AWS needs boto3. Run: pip install boto3") from None
            self._client = boto3.client("lambda")
        if not hasattr(self._client, "get_durable_execution_history"):
            raise RunnerError("This boto3 knows no durable functions. Upgrade it to 1.45 or newer.")
        return self._client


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
    kind = NotFound if code == "ResourceNotFoundException" else RunnerError
    return kind(f"{action} failed with {code}: {message}")
