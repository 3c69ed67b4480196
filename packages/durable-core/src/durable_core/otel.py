"""An observer that makes one OpenTelemetry trace of each execution. It needs the `otel` extra."""

import threading
from datetime import datetime
from hashlib import blake2b
from typing import Any

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.sdk.trace import Tracer, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import Decision

from durable_core._basics.errors import DurableError, UsageError
from durable_core._history.observers import InvocationInfo, Observer, OperationInfo

__all__ = ["OpenTelemetryObserver"]

_EXECUTION = "execution"


def _number(size: int, *parts: str) -> int:
    return int.from_bytes(blake2b("/".join(parts).encode(), digest_size=size).digest())


class _DerivedIds(IdGenerator, threading.local):
    """Ids that any invocation can work out, so that a span can name a parent from another."""

    trace_id = span_id = 0

    def generate_trace_id(self) -> int:
        return self.trace_id

    def generate_span_id(self) -> int:
        return self.span_id


_ids = _DerivedIds()


class OpenTelemetryObserver(Observer):
    """Exports each span when its operation ends, with the times that the service recorded."""

    def __init__(self, tracer_provider: TracerProvider | None = None) -> None:
        provider = tracer_provider or trace.get_tracer_provider()
        if not isinstance(provider, TracerProvider):
            raise UsageError("Pass a TracerProvider of the OpenTelemetry SDK, or set one first.")
        self._provider = provider
        self._tracer = provider.get_tracer(__name__)
        if isinstance(self._tracer, Tracer):  # not if the SDK is disabled
            self._tracer.id_generator = _ids
        self._invocation_starts: dict[str, datetime] = {}

    def invocation_started(self, invocation: InvocationInfo) -> None:
        self._invocation_starts[invocation.execution_arn] = datetime.now()

    def invocation_ended(self, invocation: InvocationInfo) -> None:
        arn, status = invocation.execution_arn, invocation.status
        started = self._invocation_starts.pop(arn, None)
        key = f"invocation {invocation.request_id} {started}"
        self._export(arn, key, _EXECUTION, "invocation", started, None, None, status=status)
        if status in ("SUCCEEDED", "FAILED"):
            started, error = invocation.execution_started, invocation.error
            self._export(arn, _EXECUTION, None, _EXECUTION, started, None, error, status=status)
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
        _ids.trace_id, _ids.span_id = _number(16, arn), _number(8, arn, key)
        context = Context()
        if parent_key:
            # The root is exported last, so its children ask the sampler what it will say.
            sampling = self._provider.sampler.should_sample(context, _ids.trace_id, _EXECUTION)
            flags = trace.TraceFlags(int(sampling.decision is Decision.RECORD_AND_SAMPLE))
            parent = trace.SpanContext(_ids.trace_id, _number(8, arn, parent_key), False, flags)
            context = trace.set_span_in_context(trace.NonRecordingSpan(parent), context)
        attributes = {f"durable.{field}": value for field, value in fields.items()}
        attributes["durable.execution_arn"] = arn
        span = self._tracer.start_span(
            name, context, attributes=attributes, start_time=_ns(started)
        )
        if error:
            span.set_attribute("error.type", error.error_type)
            span.set_status(trace.StatusCode.ERROR, error.message)
        span.end(_ns(ended))


def _ns(when: datetime | None) -> int | None:
    return None if when is None else round(when.timestamp() * 1e6) * 1000
