"""Blobs in an S3 bucket."""

import functools
import os
import threading
from typing import Any

from durable_aws._boto import error_code, make_client, service_error

_sharing = threading.Lock()


@functools.lru_cache(maxsize=1)
def _shared_client(settings: tuple[tuple[str, str], ...]) -> Any:
    """One for all S3Blobs, which a worker unpickles afresh for each map."""
    return make_client("s3")


class S3Blobs:
    """A blob store for `Offload`. Each blob's key is `prefix`, a slash and its hash.

    A `client` cannot be pickled, so worker processes need the default one.
    """

    _is_everywhere = True  # so a cluster's workers write to it themselves

    def __init__(self, bucket: str, prefix: str = "", *, client: Any = None) -> None:
        self._bucket = bucket
        self._prefix = prefix if not prefix or prefix.endswith("/") else f"{prefix}/"
        self._client = client

    def put(self, key: str, data: bytes) -> None:
        try:
            self._s3().put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)
        except Exception as error:
            raise service_error(f"Writing to {self}", error) from error

    def get(self, key: str) -> bytes | None:
        try:
            reply = self._s3().get_object(Bucket=self._bucket, Key=self._prefix + key)
            return bytes(reply["Body"].read())
        except Exception as error:
            if error_code(error) == "NoSuchKey":
                return None
            raise service_error(f"Reading from {self}", error) from error

    def _s3(self) -> Any:
        if self._client:
            return self._client
        # A warm worker is sent its parent's environment, and must follow changes to it.
        settings = tuple(item for item in os.environ.items() if item[0].startswith("AWS_"))
        with _sharing:  # or each thread that arrives first would make its own
            return _shared_client(settings)

    def __repr__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}"
