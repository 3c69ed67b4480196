"""A blob store that keeps its blobs in an S3 bucket."""

import functools
import os
import threading
from typing import Any

from durable_aws._boto import error_code, make_client, service_error

_shared_client_lock = threading.Lock()


@functools.lru_cache(maxsize=1)
def _shared_client(settings: tuple[tuple[str, str], ...]) -> Any:
    """Return the client that all `S3Blobs` share, since a worker unpickles a new one for each map.

    `settings` is only the cache's key, so that other AWS_ variables give another client.
    """
    return make_client("s3")


class S3Blobs:
    """A blob store in an S3 bucket, for `@durable(blobs=...)` and `Offload`.

    Args:
        bucket: The name of the bucket.
        prefix: The folder for the blobs. Each blob's key is this prefix, a slash and its hash.
        client: A boto3 S3 client. By default one is made at the first call. A client cannot be
            pickled, so worker processes need the default.
    """

    # Every machine can reach this store, so a cluster's workers write to it themselves.
    _is_everywhere = True

    def __init__(self, bucket: str, prefix: str = "", *, client: Any = None) -> None:
        self._bucket = bucket
        if prefix and not prefix.endswith("/"):
            prefix += "/"
        self._prefix = prefix
        self._client = client

    def put(self, key: str, data: bytes) -> None:
        """Store a blob.

        Args:
            key: The blob's name below the prefix.
            data: The blob's content.

        Raises:
            ServiceError: The write has failed. It is `retryable` if a later one may succeed.
        """
        try:
            self._s3().put_object(Bucket=self._bucket, Key=self._prefix + key, Body=data)
        except Exception as error:
            raise service_error(f"Writing to {self}", error) from error

    def get(self, key: str) -> bytes | None:
        """Read a blob.

        Args:
            key: The blob's name below the prefix.

        Returns:
            The blob's content, or None if the bucket has no such blob.

        Raises:
            ServiceError: The read has failed. It is `retryable` if a later one may succeed.
        """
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
        settings = tuple(
            (name, value) for name, value in os.environ.items() if name.startswith("AWS_")
        )
        # Without the lock, each of the first threads to arrive would make a client of its own.
        with _shared_client_lock:
            return _shared_client(settings)

    def __repr__(self) -> str:
        return f"s3://{self._bucket}/{self._prefix}"
