import asyncio
from functools import partial

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider, sampling
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import durable_parallel as dp
from durable_core.otel import OpenTelemetryObserver
from durable_local import Faults
from durable_runtime import durable
from support import result_of
from support.processes import output_of, write

TRACE_ID, PARENT_ID = 0x5759E988BD862E3FE1BE46A994272793, 0x53995C3F42CD8AD8
HEADER = "Root=1-5759e988-bd862e3fe1be46a994272793;Parent=53995c3f42cd8ad8;Sampled={};Lineage=a:0"


def traced(body, sampler=None, **options):
    provider, exporter = TracerProvider(sampler), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    result = result_of(body, observers=[OpenTelemetryObserver(provider)], **options)
    return result, exporter.get_finished_spans()


def own_span(*_):
    with TracerProvider().get_tracer("user").start_as_current_span("mine") as span:
        return span.context.trace_id, span.parent.span_id


async def own_span_later():
    await asyncio.sleep(0)
    return own_span()


def test_a_span_inside_a_step_is_a_child_of_the_steps(workers):
    async def body(ctx):
        batches = await asyncio.gather(
            dp.map_steps(ctx, own_span, [0], name="steps", workers=workers),
            dp.map_steps(ctx, own_span, [0, 1], name="chunk", workers=workers, batch_size=2),
            dp.map(ctx, lambda c, n: c.step(own_span, name="s"), [0], name="map", workers=workers),
        )
        paths = "steps[0]", "chunk[0-1]", "map[0]/s"
        found = {path: each.results()[0] for path, each in zip(paths, batches, strict=True)}
        found["timed"] = await ctx.step(own_span, name="timed", timeout=60)
        found["async"] = await ctx.step(own_span_later, name="async")
        assert not trace.get_current_span().get_span_context().is_valid
        return found

    parents, spans = traced(body)
    by_path = {span.attributes.get("durable.path"): span.context for span in spans}
    assert parents == {path: [by_path[path].trace_id, by_path[path].span_id] for path in parents}


def test_a_workers_spans_are_flushed_before_lambda_can_freeze_it(tmp_path):
    work = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export

        exporter = export.ConsoleSpanExporter(formatter=lambda span: f"{span.name}\\n")
        trace.set_tracer_provider(provider := TracerProvider(shutdown_on_exit=False))
        provider.add_span_processor(export.BatchSpanProcessor(exporter, schedule_delay_millis=1e7))

        def item(n):
            trace.get_tracer("user").start_span("mine").end()
    """
    write(tmp_path / "work.py", work)
    source = """
        from durable_core.otel import OpenTelemetryObserver
        from work import item
        run(lambda c: dp.map_steps(c, item, [0], workers=ONE), observers=[OpenTelemetryObserver()])
    """
    assert "mine" in output_of(tmp_path, source).split()


def calls_another(ctx):
    ctx.step(int, name="first")
    return ctx.invoke("callee:1", name="call")


CALLEE = {"callee": durable(lambda event, ctx: ctx.step(int, name="inner"))}


def test_the_trace_joins_lambdas_and_passes_to_an_invoked_function(monkeypatch):
    monkeypatch.setenv("_X_AMZN_TRACE_ID", HEADER.format(1))
    _, spans = traced(calls_another, functions=CALLEE)
    assert {span.context.trace_id for span in spans} == {TRACE_ID}
    (call,) = (span for span in spans if span.name == "call")
    executions = [span.parent.span_id for span in spans if span.name == "execution"]
    assert executions == [call.context.span_id, PARENT_ID]


@pytest.mark.parametrize("header", ["", "Root=1-zz;;=;Parent", HEADER.format(0)])
def test_a_header_that_is_absent_damaged_or_unsampled(monkeypatch, header):
    monkeypatch.setenv("_X_AMZN_TRACE_ID", header)
    _, spans = traced(calls_another, functions=CALLEE)
    assert len({span.context.trace_id for span in spans}) == ("Sampled=0" not in header)


class Fickle(sampling.Sampler):
    def __init__(self, first):
        self.answers = [first]

    def should_sample(self, *given, **more):
        self.answers.append(not self.answers[-1])
        return (sampling.ALWAYS_ON if self.answers[-2] else sampling.ALWAYS_OFF).should_sample(
            *given, **more
        )

    def get_description(self):
        return "fickle"


@pytest.mark.parametrize("first", [True, False])
def test_the_sampler_is_asked_once_so_a_trace_is_whole_or_absent(first):
    run = partial(traced, calls_another, functions=CALLEE, faults=Faults(replay_always=True))
    sampler = Fickle(first)
    spans, whole = run(sampling.ParentBased(sampler))[1], run()[1]
    assert len(sampler.answers) == 2
    assert len(spans) == (len(whole) if first else 0)
