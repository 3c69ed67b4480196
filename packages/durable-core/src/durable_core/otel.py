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
_MOST_REMEMBERED = 10_000  # executions


class _Origin(NamedTuple):
    trace: Trace
    caller: Context
    """It holds the parent of the execution's span, if that has one."""


class _DerivedIds(IdGenerator, threading.local):
    """Ids that any invocation can work out, so that a span can name a parent from another."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


_ids = _DerivedIds()


class OpenTelemetryObserver(Observer, Tracer):
    """Exports each span when its operation ends, with the times that the service recorded."""

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        provider = tracer_provider or trace.get_tracer_provider()
        if not isinstance(provider, TracerProvider):
            raise UsageError("Pass a TracerProvider of the OpenTelemetry SDK, or set one first.")
        self._provider = provider
        self._tracer = provider.get_tracer(__name__)
        if isinstance(self._tracer, SdkTracer):  # not if the SDK is disabled
            self._tracer.id_generator = _ids
            self._tracer.sampler = ALWAYS_ON  # the provider's is asked once, for the whole trace
        self._origins: dict[str, _Origin] = {}
        self._invocation_starts: dict[str, datetime] = {}

    def invocation_started(self, invocation: InvocationInfo) -> None:
        self.trace_of(invocation)
        self._invocation_starts[invocation.execution_arn] = datetime.now()

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        arn, status = invocation.execution_arn, invocation.status
        started = self._invocation_starts.pop(arn, None)
        key = f"invocation {invocation.request_id} {started}"
        self._export(arn, key, _EXECUTION, "invocation", started, None, None, status=status)
        if status in ("SUCCEEDED", "FAILED"):
            started, error = invocation.execution_started, invocation.error
            self._export(arn, _EXECUTION, None, _EXECUTION, started, None, error, status=status)
            del self._origins[arn]
        self._provider.force_flush()  # Lambda freezes the exporter's thread once we return

    def operation_ended(self, operation: OperationInfo) -> None:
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
        arn = invocation.execution_arn
        if arn not in self._origins:
            if len(self._origins) >= _MOST_REMEMBERED:  # those that went on in other sandboxes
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
        own, context = self._origins[arn]
        if not own.is_sampled:
            return
        _ids.trace_id, _ids.span_id = own.trace_id, own.span_id(key)
        if parent_key:
            context = _below(own.trace_id, own.span_id(parent_key), is_sampled=True)
        attributes = {f"durable.{field}": value for field, value in fields.items()}
        attributes["durable.execution_arn"] = arn
        span = self._tracer.start_span(
            name, context, attributes=attributes, start_time=_ns(started)
        )
        if error:
            span.set_attribute("error.type", error.error_type)
            span.set_status(trace.StatusCode.ERROR, error.message)
        span.end(_ns(ended))


def _read_header(header: str) -> tuple[int, Context]:
    """The trace id in an X-Ray header, or 0, and a context with the span that it names."""
    fields = dict(part.strip().partition("=")[::2] for part in header.split(";"))
    if not (root := _XRAY_ROOT.fullmatch(fields.get("Root", ""))):
        return 0, Context()
    trace_id = int(root[1] + root[2], 16)
    if not _XRAY_PARENT.fullmatch(fields.get("Parent", "")):
        return trace_id, Context()
    is_sampled = fields.get("Sampled") != "0"
    return trace_id, _below(trace_id, int(fields["Parent"], 16), is_sampled, is_remote=True)


def _below(trace_id: int, span_id: int, is_sampled: bool, is_remote: bool = False) -> Context:
    parent = trace.SpanContext(trace_id, span_id, is_remote, trace.TraceFlags(is_sampled))
    return trace.set_span_in_context(trace.NonRecordingSpan(parent), Context())


def _ns(when: datetime | None) -> int | None:
    return None if when is None else round(when.timestamp() * 1e6) * 1000
