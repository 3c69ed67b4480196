"""What operations need to know of a trace. Only `durable_core.otel` makes one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from durable_core._history.observers import InvocationInfo


def derived_id(size: int, *parts: str) -> int:
    """Return an id of `size` bytes that any process can work out from the same parts.

    A span can then name a parent that is exported elsewhere.
    """
    return int.from_bytes(blake2b("/".join(parts).encode(), digest_size=size).digest())


class Trace(NamedTuple):
    """The trace of one execution. It is plain data, so it can be sent to a worker."""

    execution_arn: str
    trace_id: int
    is_sampled: bool

    def span_id(self, key: str) -> int:
        """Return the id of the span for `key`, which is usually an operation's id."""
        return derived_id(8, self.execution_arn, key)

    def header(self, operation_id: str) -> str:
        """Return the X-Ray header for the function that this operation invokes."""
        root = f"{self.trace_id:032x}"
        parent = self.span_id(operation_id)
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
            if flushes:
                flush = getattr(trace.get_tracer_provider(), "force_flush", None)
                if flush is not None:
                    flush()


class Tracer(ABC):
    """An observer that makes a trace."""

    @abstractmethod
    def trace_of(self, invocation: "InvocationInfo") -> Trace:
        """Return the trace of the execution that this invocation belongs to."""
