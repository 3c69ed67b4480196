"""boto3's settings, and which of its failures are worth another invocation."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from durable_core import ServiceError
from durable_core.extend.operations import collection_paused

_creating = threading.Lock()  # boto3's default session is not thread-safe

# By name, so that classifying the error of a stand-in client does not import botocore.
_LASTING_ERRORS = {
    "KMSAccessDeniedException",
    "KMSDisabledException",
    "KMSInvalidStateException",
    "KMSNotFoundException",
    "NoRegionError",
    "ParamValidationError",
}
# S3, and the services behind it, report these with a 4xx status.
_PASSING_WORDS = (
    "Throttl",
    "SlowDown",
    "TooManyRequests",
    "RequestLimitExceeded",
    "BandwidthLimitExceeded",
    "Timeout",
    "RequestTimeTooSkewed",
    "ExpiredToken",
    "TokenRefreshRequired",
    "OperationAborted",
    "ConditionalRequestConflict",
    "PriorRequestNotComplete",
    "IncompleteBody",
)
_CONNECTIONS = 256  # each thread of a map may upload at once; they are opened only as needed


@contextmanager
def _without_collections() -> Iterator[None]:
    """boto3 loads many objects and no garbage. Looking through them took a fifth of its time."""
    with collection_paused():
        try:
            yield
        finally:
            if not gc.get_freeze_count():  # this makes them old, without a look at any
                gc.freeze()
                gc.unfreeze()


def make_client(service: str, attempts: int = 3) -> Any:
    with _creating, _without_collections():
        return _make_client(service, attempts)


def _make_client(service: str, attempts: int) -> Any:
    import boto3
    from botocore.config import Config

    # Stated in full, because boto3's defaults differ between its versions.
    retries = {"mode": "standard", "total_max_attempts": attempts}
    config = Config(
        connect_timeout=5, read_timeout=50, retries=retries, max_pool_connections=_CONNECTIONS
    )
    return boto3.client(service, config=config)


def error_code(error: Exception) -> str:
    return str(_reply(error, "Error").get("Code") or type(error).__name__)


def service_error(doing: str, error: Exception) -> ServiceError:
    return ServiceError(f"{doing} failed: {error}", is_passing(error))


def is_passing(error: Exception) -> bool:
    """Return whether the call that raised this may succeed if it is made again."""
    code = error_code(error)
    if code in _LASTING_ERRORS:
        return False
    status = _reply(error, "ResponseMetadata").get("HTTPStatusCode") or 0
    message = str(_reply(error, "Error").get("Message")).lower()
    if status == 400 and message.startswith("invalid checkpoint token"):
        return True
    if any(word in code for word in _PASSING_WORDS):
        return True
    return status in (408, 429) or not 400 <= status < 500


def _reply(error: Exception, part: str) -> dict[str, Any]:
    response = getattr(error, "response", None)
    return (response.get(part) if isinstance(response, dict) else None) or {}
