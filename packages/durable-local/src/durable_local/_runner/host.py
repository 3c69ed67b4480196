"""What the local runner gives a handler in place of Lambda: its host and its context object."""

import time
import uuid
from collections.abc import Collection
from dataclasses import dataclass, field

from durable_core import Blobs, DirectoryBlobs
from durable_core.extend.hosts import Facts, Host, Storage
from durable_core.limits import PAYLOAD_BYTES
from durable_local._service.service import ARN_PREFIX


@dataclass(frozen=True)
class LocalHost(Host):
    is_local: bool = True
    folder: Blobs | None = None
    """The run's own."""
    limits: str | None = None
    awaited: list[str] = field(default_factory=list)
    failure: Facts = field(default_factory=Facts)

    def note_failure(self, facts: Facts) -> None:
        self.failure.update(facts)

    def note_suspension(self, awaits: Collection[str]) -> None:
        self.awaited.extend(awaits)

    def choose_storage(self, handlers: Storage) -> Storage:
        if self.folder is None:
            return handlers
        if self.limits is None or (self.limits == "strict" and handlers.blobs is None):
            return handlers._replace(also_read=(self.folder,))
        if handlers.blobs is None:  # only what Lambda would refuse, so that it can be told apart
            return handlers._replace(blobs=self.folder, threshold=PAYLOAD_BYTES)
        # The folder stands in for the handler's store, which may be a real bucket.
        earlier = (handlers.blobs,) if isinstance(handlers.blobs, DirectoryBlobs) else ()
        return handlers._replace(blobs=self.folder, also_read=earlier)


@dataclass
class LambdaContext:
    function_name: str
    durable_host: Host | None = field(repr=False)
    deadline: float = float("inf")
    tenant_id: str | None = None
    aws_request_id: str = field(default_factory=lambda: str(uuid.uuid4()))
    function_version: str = "$LATEST"
    memory_limit_in_mb: str = "10240"
    log_group_name: str = "local"
    log_stream_name: str = "local"
    identity: None = None
    client_context: None = None

    @property
    def invoked_function_arn(self) -> str:
        return f"{ARN_PREFIX}{self.function_name}:{self.function_version}"

    def get_remaining_time_in_millis(self) -> int:
        return int(1000 * min(max(0, self.deadline - time.monotonic()), 2**31))
