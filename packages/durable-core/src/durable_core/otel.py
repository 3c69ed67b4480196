"""An observer that makes one OpenTelemetry trace of each execution. It needs the `otel` extra."""

import re
import threading
from datetime import datetime
from typing import Any, NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer as SdkTracer
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON, Decision

from durable_core._basics.errors import DurableError, UsageError
from durable_core._history.observers import InvocationInfo, Observer, OperationInfo
from durable_core._history.tracing import Trace, Tracer, derived_id

__all__ = ["OpenTelemetryObserver"]

_EXECUTION = "execution"
_XRAY_ROOT = re.compile(r"1-([0-9a-fA-F]{8})-([0-9a-fA-F]{24})")
_XRAY_PARENT = re.compile(r"[0-9a-fA-F]{16}")
_MAX_REMEMBERED_EXECUTIONS = 10_000


class _Origin(NamedTuple):
    """An execution's trace, and where that trace came from."""

    trace: Trace
    caller: Context
    """The context that holds the parent of the execution's span, if that has a parent."""


class _DerivedIds(IdGenerator, threading.local):
    """Ids that any invocation can work out, so that a span can name a parent from another."""

    trace_id = 0
    span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


_ids = _DerivedIds()


class OpenTelemetryObserver(Observer, Tracer):
    """An observer that exports one trace for each execution, with a span for each operation.

    A span is exported when its operation ends, with the times that the service recorded.

    Args:
        tracer_provider: The provider to export through. The default is the global one.

    Raises:
        UsageError: The provider is not a `TracerProvider` of the OpenTelemetry SDK.
    """

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        provider = tracer_provider or trace.get_tracer_provider()
        if not isinstance(provider, TracerProvider):
            raise UsageError("Pass a TracerProvider of the OpenTelemetry SDK, or set one first.")
        self._provider = provider
        self._tracer = provider.get_tracer(__name__)
        if isinstance(self._tracer, SdkTracer):  # A disabled SDK gives another kind of tracer.
            self._tracer.id_generator = _ids
            # The provider's sampler is asked only once, for the whole trace, in `trace_of`.
            self._tracer.sampler = ALWAYS_ON
        self._origins: dict[str, _Origin] = {}
        self._invocation_starts: dict[str, datetime] = {}

    def invocation_started(self, invocation: InvocationInfo) -> None:
        """Note when the invocation began, for its span."""
        self.trace_of(invocation)
        self._invocation_starts[invocation.execution_arn] = datetime.now()

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        """Export the invocation's span, and the execution's if that has ended. Then flush."""
        arn = invocation.execution_arn
        status = invocation.status
        started = self._invocation_starts.pop(arn, None)
        key = f"invocation {invocation.request_id} {started}"
        self._export(arn, key, _EXECUTION, "invocation", started, None, None, status=status)
        if status in ("SUCCEEDED", "FAILED"):
            started = invocation.execution_started
            error = invocation.error
            self._export(arn, _EXECUTION, None, _EXECUTION, started, None, error, status=status)
            del self._origins[arn]
        self._provider.force_flush()  # Lambda freezes the exporter's thread on return.

    def operation_ended(self, operation: OperationInfo) -> None:
        """Export the operation's span."""
        self._export(
            operation.execution_arn,
            operation.id,
            operation.parent_id or _EXECUTION,
            operation.name or operation.subtype or operation.type,
            operation.started,
            operation.ended,
            operation.error,
            status=operation.status,
            path=operation.path,
            type=operation.type,
            attempts=operation.attempts,
        )

    def trace_of(self, invocation: InvocationInfo) -> Trace:
        """Return the execution's trace. It continues any trace that the X-Ray header names."""
        arn = invocation.execution_arn
        if arn not in self._origins:
            # We never see the end of an execution that goes on in another sandbox.
            if len(self._origins) >= _MAX_REMEMBERED_EXECUTIONS:
                del self._origins[next(iter(self._origins))]
            trace_id, caller = _read_header(invocation.trace_header or "")
            trace_id = trace_id or derived_id(16, arn)
            answer = self._provider.sampler.should_sample(caller, trace_id, _EXECUTION)
            is_sampled = answer.decision is Decision.RECORD_AND_SAMPLE
            self._origins[arn] = _Origin(Trace(arn, trace_id, is_sampled), caller)
        return self._origins[arn].trace

    def _export(
        self,
        arn: str,
        key: str,
        parent_key: str | None,
        name: str,
        started: datetime | None,
        ended: datetime | None,
        error: DurableError | None,
        **fields: Any,
    ) -> None:
        execution_trace, context = self._origins[arn]
        if not execution_trace.is_sampled:
            return
        _ids.trace_id = execution_trace.trace_id
        _ids.span_id = execution_trace.span_id(key)
        if parent_key:
            context = _below(
                execution_trace.trace_id, execution_trace.span_id(parent_key), is_sampled=True
            )
        attributes = {f"durable.{field}": value for field, value in fields.items()}
        attributes["durable.execution_arn"] = arn
        span = self._tracer.start_span(
            name, context, attributes=attributes, start_time=_in_nanoseconds(started)
        )
        if error:
            span.set_attribute("error.type", error.error_type)
            span.set_status(trace.StatusCode.ERROR, error.message)
        span.end(_in_nanoseconds(ended))


def _read_header(header: str) -> tuple[int, Context]:
    """Return the trace id in an X-Ray header, or 0, and a context with the span that it names."""
    fields = {}
    for part in header.split(";"):
        key, _, value = part.strip().partition("=")
        fields[key] = value
    root = _XRAY_ROOT.fullmatch(fields.get("Root", ""))
    if root is None:
        return 0, Context()
    trace_id = int(root[1] + root[2], 16)
    if not _XRAY_PARENT.fullmatch(fields.get("Parent", "")):
        return trace_id, Context()
    is_sampled = fields.get("Sampled") != "0"
    return trace_id, _below(trace_id, int(fields["Parent"], 16), is_sampled, is_remote=True)


def _below(trace_id: int, span_id: int, is_sampled: bool, is_remote: bool = False) -> Context:
    """Return a context in which new spans are children of the given span."""
    parent = trace.SpanContext(trace_id, span_id, is_remote, trace.TraceFlags(is_sampled))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _in_nanoseconds(when: datetime | None) -> int | None:
    if when is None:
        return None
    return round(when.timestamp() * 1e6) * 1000
