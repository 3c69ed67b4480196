"""Calls Lambda's API, and turns every failure into a `RunnerError` with a one-line message."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from durable_aws._boto import error_code, make_client, reply_part
from durable_core import RunnerError

# A function's name may be an ARN, which has colons of its own.
_FUNCTION = re.compile(r"(?P<name>(?:.*?:function:)?[^:]+)(?::(?P<qualifier>[^:]+))?")

_MAX_ATTEMPTS = 10
MAX_PAGE_SIZE = 1000

_REMEDIES = {
    "ModuleNotFoundError": "Reaching AWS needs boto3. Run: pip install boto3",
    "NoCredentialsError": "There are no AWS credentials. Run aws configure, or set AWS_PROFILE.",
    "NoRegionError": "No AWS Region is set. Run aws configure, or set AWS_DEFAULT_REGION.",
}


class NotFound(RunnerError):
    """The function or the execution does not exist, or is not visible yet."""


class Denied(RunnerError):
    """The credentials lack a permission."""


class Rejected(RunnerError):
    """Lambda has refused the request as invalid, such as a stop of an execution that has ended."""


class NameTaken(RunnerError):
    """An execution with this name exists already."""


class CallbackClosed(RunnerError):
    """The callback has been answered, or has timed out."""


_ERROR_CLASSES: dict[str, type[RunnerError]] = {
    "ResourceNotFoundException": NotFound,
    "404": NotFound,  # boto3 gives the status as the code if a reply names no type.
    "InvalidParameterValueException": Rejected,
    "DurableExecutionAlreadyStartedException": NameTaken,
    "CallbackTimeoutException": CallbackClosed,
}


class Function(NamedTuple):
    """A Lambda function, with the version or the alias if one was given."""

    name: str
    qualifier: str | None

    @classmethod
    def parse(cls, text: str) -> "Function":
        """Split a text such as "orders:live". Raise `RunnerError` if it names no function."""
        if not isinstance(text, str):
            raise TypeError(f'A function is given by its name, as in "orders:live", not {text!r}.')
        match = _FUNCTION.fullmatch(text.strip())
        if match is None:
            raise RunnerError(f"{text!r} is no function. Write it like primes or primes:live.")
        return cls(match["name"], match["qualifier"])

    def __str__(self) -> str:
        if self.qualifier:
            return f"{self.name}:{self.qualifier}"
        return self.name


class LambdaApi:
    """Calls a boto3 Lambda client, which is made at the first call if none is given.

    Calls are not paced, since AWS's rates differ by account. The client backs off when throttled.
    """

    def __init__(self, client: Any = None) -> None:
        if client is not None and not (hasattr(client, "invoke") or hasattr(client, "meta")):
            raise TypeError(f'Pass a boto3 client, as boto3.client("lambda"), not {client!r}.')
        self._client = client
        self._lock = threading.Lock()

    def call(self, method: str, **request: Any) -> Any:
        """Call one of the client's methods, and return its reply."""
        with _explaining_errors(method):
            client = self._connect()
            return getattr(client, method)(**request)

    def list_all(
        self, method: str, key: str, page_size: int = MAX_PAGE_SIZE, **request: Any
    ) -> Iterator[Any]:
        """Yield the items under `key` in each page of a method's replies."""
        with _explaining_errors(method):
            paginator = self._connect().get_paginator(method)
            for page in paginator.paginate(PaginationConfig={"PageSize": page_size}, **request):
                yield from page.get(key) or ()

    def _connect(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = make_client("lambda", _MAX_ATTEMPTS)
        if not hasattr(self._client, "get_durable_execution_history"):
            raise RunnerError("This boto3 knows no durable functions. Upgrade it to 1.45 or newer.")
        return self._client


@contextmanager
def _explaining_errors(method: str) -> Iterator[None]:
    try:
        yield
    except RunnerError:
        raise
    except Exception as error:
        raise _explain(method, error) from error


def _explain(method: str, error: Exception) -> RunnerError:
    """Return the error that tells a user why a call failed."""
    code = error_code(error)
    if code in _REMEDIES:
        return RunnerError(_REMEDIES[code])

    message = str(reply_part(error, "Error").get("Message") or error)
    message = " ".join(message.split())
    action = _iam_action(method)
    if code in ("AccessDeniedException", "AccessDenied"):
        return Denied(f"These credentials lack the permission lambda:{action}. AWS says: {message}")

    error_class = _ERROR_CLASSES.get(code, RunnerError)
    return error_class(f"{action} failed with {code}: {message}")


def _iam_action(method: str) -> str:
    """Return the name that IAM gives to one of boto3's methods."""
    if method == "invoke":
        return "InvokeFunction"
    return method.title().replace("_", "")
