from collections import Counter
from functools import partial

from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import durable_parallel as dp
from durable_core.otel import OpenTelemetryObserver
from durable_local import Faults
from support import NEVER, result_of, run, throw


class Diary:
    def __init__(self):
        self.entries = []

    def __getattr__(self, event):
        return lambda info: self.entries.append((event, getattr(info, "path", ""), info))

    @property
    def lines(self):
        return [f"{event} {path}".strip() for event, path, _ in self.entries]


def workflow(workers, ctx):
    ctx.step(lambda info: info.attempt > 1 or throw(OSError("down")), name="flaky")
    ctx.wait(5, name="pause")
    dp.map(ctx, lambda c, n: c.step(lambda: 1 / n, name="s", retry=NEVER), [1, 0], **workers)


def test_each_change_is_reported_once_across_invocations():
    diary = Diary()
    result_of(partial(workflow, {"name": "m", "max_concurrency": 1}), observers=[diary])
    assert [line for line in diary.lines if "progressed" not in line][:11] == [
        "invocation_started",
        "operation_started flaky",
        "operation_retried flaky",
        "invocation_ended",
        "invocation_started",
        "operation_ended flaky",
        "operation_started pause",
        "invocation_ended",
        "invocation_started",
        "operation_ended pause",
        "operation_started m",
    ]
    assert diary.entries[2][2].error.message == "down"
    ends = [info.status for event, _, info in diary.entries if event == "invocation_ended"]
    assert ends == ["PENDING", "PENDING", "SUCCEEDED"]


def test_branches_are_reported_in_the_parent(workers):
    diary = Diary()
    result_of(partial(workflow, {"name": "m", "workers": workers}), observers=[diary])
    assert {"operation_ended m[0]/s", "operation_ended m[1]/s"} <= set(diary.lines)
    last = [info for event, _, info in diary.entries if event == "progressed"][-1]
    assert (last.total_count, last.success_count, last.failure_count) == (2, 1, 1)


def test_a_failing_observer_affects_nothing_and_is_logged_once(caplog):
    class Broken:
        def operation_ended(self, operation):
            raise RuntimeError

    diary = Diary()
    assert result_of(lambda c: [c.step(int), c.step(int)], observers=[Broken(), diary]) == [0, 0]
    assert sum("operation_ended" in line for line in diary.lines) == 2
    assert caplog.messages == ["An observer's operation_ended failed."]


def test_an_execution_is_one_trace_with_one_span_for_each_operation(workers):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    options = {"observers": [OpenTelemetryObserver(provider)], "faults": Faults(replay_always=True)}
    body = partial(workflow, {"workers": workers, "completion": dp.Completion()})
    finished = run(body, **options)

    spans = exporter.get_finished_spans()
    by_id = {span.context.span_id: span for span in spans}
    assert len(by_id) == len(spans)
    assert len({span.context.trace_id for span in spans}) == 1
    assert [span.name for span in spans if span.parent is None] == ["execution"]
    assert all(span.parent.span_id in by_id for span in spans if span.parent)
    assert sum(span.name == "invocation" for span in spans) == finished.invocations
    paths = Counter(filter(None, (span.attributes.get("durable.path") for span in spans)))
    assert paths == Counter(operation.path for operation in finished.operations)
    failed = [span for span in spans if not span.status.is_ok]
    assert {span.attributes["error.type"] for span in failed} == {"ZeroDivisionError"}

    run(body, **options)
    assert len({span.context.trace_id for span in exporter.get_finished_spans()}) == 2
