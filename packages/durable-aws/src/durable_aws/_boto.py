"""Creates boto3 clients, and tells which of their failures are worth another invocation."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from durable_core import ServiceError
from durable_core.extend.operations import collection_paused

_session_lock = threading.Lock()  # boto3's default session is not thread-safe.

# These are listed by name, so that classifying a stand-in client's error does not import botocore.
_PERMANENT_ERRORS = {
    "KMSAccessDeniedException",
    "KMSDisabledException",
    "KMSInvalidStateException",
    "KMSNotFoundException",
    "NoRegionError",
    "ParamValidationError",
}
# An error whose code contains one of these may pass, although S3 and the services behind it report
# it with a 4xx status.
_TRANSIENT_WORDS = (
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
# Every thread of a map may upload at the same time. Connections are opened only as they are needed.
_MAX_CONNECTIONS = 256


@contextmanager
def _without_collections() -> Iterator[None]:
    """Keep the garbage collector away from the objects that are created in the block.

    boto3 loads many objects and no garbage. Looking through them took a fifth of its time.
    """
    with collection_paused():
        try:
            yield
        finally:
            # Freezing and unfreezing moves the objects to the oldest generation without scanning
            # them. If the program has frozen objects of its own, those must stay frozen.
            if not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()


def make_client(service: str, attempts: int = 3) -> Any:
    """Return a new boto3 client for a service, which tries each call up to `attempts` times."""
    with _session_lock, _without_collections():
        return _make_client(service, attempts)


def _make_client(service: str, attempts: int) -> Any:
    import boto3
    from botocore.config import Config

    # The settings are stated in full, because boto3's defaults differ between its versions.
    retries = {"mode": "standard", "total_max_attempts": attempts}
    config = Config(
        connect_timeout=5, read_timeout=50, retries=retries, max_pool_connections=_MAX_CONNECTIONS
    )
    return boto3.client(service, config=config)


def error_code(error: Exception) -> str:
    """Return the code that AWS gave an error, or else the name of the error's class."""
    return str(reply_part(error, "Error").get("Code") or type(error).__name__)


def service_error(action: str, error: Exception) -> ServiceError:
    """Return the `ServiceError` which says that `action` has failed with a boto3 error."""
    return ServiceError(f"{action} failed: {error}", is_transient(error))


def is_transient(error: Exception) -> bool:
    """Return whether the call that raised this may succeed if it is made again."""
    code = error_code(error)
    if code in _PERMANENT_ERRORS:
        return False
    status = reply_part(error, "ResponseMetadata").get("HTTPStatusCode") or 0
    message = str(reply_part(error, "Error").get("Message")).lower()
    if status == 400 and message.startswith("invalid checkpoint token"):
        return True
    if any(word in code for word in _TRANSIENT_WORDS):
        return True
    if status in (408, 429):  # The request has timed out, or was throttled.
        return True
    is_client_error = 400 <= status < 500
    return not is_client_error


def reply_part(error: Exception, part: str) -> dict[str, Any]:
    """Return one part of the reply that caused an error. It is empty if there was no reply."""
    response = getattr(error, "response", None)
    if not isinstance(response, dict):
        return {}
    return response.get(part) or {}
