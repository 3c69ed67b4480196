"""The context and the host that a handler is given when it is invoked locally."""

import time
import uuid
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Self

from durable_core import Blobs, DirectoryBlobs, Observer
from durable_core.extend.hosts import Facts, Host, Storage
from durable_core.limits import CONTEXT_BYTES
from durable_local._service.service import ARN_PREFIX


class NotCancellable(BaseException):
    """A run was cancelled before it began, and its handler turns out not to allow that."""


@dataclass(frozen=True)
class LocalHost(Host):
    """The `Host` that the local runner gives a handler, in place of the one for Lambda.

    It also collects what the SDK reports during the invocation, for the invoker to read afterwards.
    """

    folder: Blobs | None = None
    """The run's own folder of blobs, if it is in a store."""
    limits: str | None = None
    """As in `Settings`."""
    awaited: list[str] = field(default_factory=list)
    """The ids of the operations for which the invocation has suspended."""
    failure: Facts = field(default_factory=Facts)
    """What the SDK knows of the error with which the handler has failed."""
    answer_times: list[float] = field(default_factory=list)
    """When the last answer that the handler has seen arrived, each time that was reported."""
    is_cancelled_at_start: bool = False
    """Whether the run was asked to cancel before it had stored any operation."""

    def with_options(
        self,
        announce_steps: bool,
        observers: Sequence[Observer],
        storage: Storage,
        is_cancellable: bool = False,
    ) -> Self:
        if self.is_cancelled_at_start and not is_cancellable:
            raise NotCancellable
        return super().with_options(announce_steps, observers, storage, is_cancellable)

    def note_last_answer(self, arrived_at: float) -> None:
        self.answer_times.append(arrived_at)

    def note_failure(self, facts: Facts) -> None:
        self.failure.update(facts)

    def note_suspension(self, awaits: Collection[str]) -> None:
        self.awaited.extend(awaits)

    def choose_storage(self, handlers: Storage) -> Storage:
        """Return where large values go, given the storage that the handler has asked for."""
        if self.folder is None:
            return handlers
        if self.limits is None or (self.limits == "strict" and handlers.blobs is None):
            return handlers._replace(also_read=(self.folder,))
        if handlers.blobs is None:
            # Files are slower, so they get only the values that a context cannot hold.
            return handlers._replace(blobs=self.folder, threshold=CONTEXT_BYTES)
        # The folder stands in for the handler's store, which may be a real bucket.
        earlier = (handlers.blobs,) if isinstance(handlers.blobs, DirectoryBlobs) else ()
        return handlers._replace(blobs=self.folder, also_read=earlier)


@dataclass
class LambdaContext:
    """Stands in for the context object that Lambda passes to a handler."""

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
