"""What operations need to know of a trace. Only `durable_core.otel` makes one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from durable_core._history.observers import InvocationInfo


def derived_id(size: int, *parts: str) -> int:
    """Any process can work it out, so a span can name a parent that is exported elsewhere."""
    return int.from_bytes(blake2b("/".join(parts).encode(), digest_size=size).digest())


class Trace(NamedTuple):
    """An execution's. It is plain data, so it can be sent to a worker."""

    execution_arn: str
    trace_id: int
    is_sampled: bool

    def span_id(self, key: str) -> int:
        return derived_id(8, self.execution_arn, key)

    def header(self, operation_id: str) -> str:
        """In X-Ray's format, for the function that this operation invokes."""
        root, parent = f"{self.trace_id:032x}", self.span_id(operation_id)
        return f"Root=1-{root[:8]}-{root[8:]};Parent={parent:016x};Sampled={self.is_sampled:d}"

    @contextmanager
    def inside(self, operation_id: str, flushes: bool) -> Iterator[None]:
        """Make the operation's span the current one."""
        from opentelemetry import trace

        flags = trace.TraceFlags(self.is_sampled)
        span = trace.SpanContext(self.trace_id, self.span_id(operation_id), False, flags)
        try:
            with trace.use_span(trace.NonRecordingSpan(span)):
                yield
        finally:
            if flushes and (flush := getattr(trace.get_tracer_provider(), "force_flush", None)):
                flush()


class Tracer(ABC):
    """An observer that makes a trace."""

    @abstractmethod
    def trace_of(self, invocation: "InvocationInfo") -> Trace: ...
