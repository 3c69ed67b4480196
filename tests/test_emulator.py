"""Real boto3, over HTTP, against AWS's emulator."""

import asyncio
import json

import aws_durable_execution_sdk_python as aws
import pytest
from aws_durable_execution_sdk_python import config, waits

import durable_parallel as dp
from durable_core import Poll
from durable_runtime import durable
from support import EXAMPLES, everything
from support.emulator import MAIN, emulating
from support.processes import python


@pytest.mark.slow
@pytest.mark.parametrize(("processes", "page_bytes"), [(False, None), (True, 2000)])
def test_every_operation_works(processes, page_bytes, monkeypatch, tally):
    handler, paged = durable(everything.handler.__wrapped__), []  # a new one has no client yet

    def main(event, context):
        paged.append(bool(event["InitialExecutionState"].get("NextMarker")))
        return handler(event, context)

    with emulating({MAIN: main, **everything.FUNCTIONS}, monkeypatch, page_bytes) as emulator:
        state, _ = emulator.execute({"processes": processes, "tally": str(tally.path)})
    assert json.loads(state.get("Result", "null")) == everything.RESULT, state
    assert set(tally.counts.values()) == {1}
    assert any(paged) == bool(page_bytes)


def ours(event, ctx):
    def inner(ctx, *item):
        return ctx.step(lambda: 1, name="inner")

    ctx.step(lambda: 1)
    ctx.wait(1, name="pause")
    ctx.run_in_child_context(inner, name="child")
    ctx.run_in_child_context(inner, virtual=True)
    ctx.create_callback(name="plain").result()
    ctx.wait_for_callback(lambda id: None, name="submitted")
    ctx.invoke("double", 1)
    ctx.wait_for_condition(lambda n: n + 1, initial=0, poll=Poll(lambda n: n == 2, delay=1))
    for flat in (False, True):
        dp.map(ctx, inner, "ab", name="map", flat=flat, workers=dp.Processes(2))
        dp.parallel(ctx, [inner, inner], flat=flat)


def theirs(event, ctx):
    def inner(ctx, *item):
        return ctx.step(lambda _: 1, name="inner")

    def poll(count, attempt):
        decision = waits.WaitForConditionDecision
        return decision.stop_polling() if count == 2 else decision.continue_waiting(second)

    second = config.Duration.from_seconds(1)
    ctx.step(lambda _: 1)
    ctx.wait(second, name="pause")
    ctx.run_in_child_context(inner, name="child")
    ctx.run_in_child_context(inner, config=config.ChildConfig(is_virtual=True))
    ctx.create_callback(name="plain").result()
    ctx.wait_for_callback(lambda id, _: None, name="submitted")
    ctx.invoke("double", 1)
    ctx.wait_for_condition(lambda n, _: n + 1, waits.WaitForConditionConfig(poll, 0))
    for nesting in (config.NestingType.NESTED, config.NestingType.FLAT):
        ctx.map("ab", inner, name="map", config=config.MapConfig(nesting_type=nesting))
        ctx.parallel([inner, inner], config=config.ParallelConfig(nesting_type=nesting))


@pytest.mark.slow
def test_aws_sdk_and_ours_record_the_same_operations(monkeypatch):
    fields, recorded = ("Id", "EventType", "SubType", "ParentId", "Name"), []
    with emulating({MAIN: None, **everything.FUNCTIONS}, monkeypatch) as emulator:
        for handler in (aws.durable_execution(theirs), durable(ours)):
            emulator.functions[MAIN] = handler
            state, history = emulator.execute({})
            assert state["Status"] == "SUCCEEDED", state
            # The ids of our batches end in a digest.
            batches = [e["Id"] for e in history if e.get("SubType") in ("Map", "Parallel")]
            stems = {id: id[:48] for id in batches}
            rows = (map(e.get, fields) for e in history if e.get("SubType"))
            recorded.append({tuple(stems.get(cell, cell) for cell in row) for row in rows})
    assert recorded[0] == recorded[1]
    assert len(recorded[0]) == 2 * 27


@pytest.mark.slow
def test_markers_and_timers_of_async_code_are_accepted(monkeypatch):
    @durable
    async def main(event, ctx):
        pauses = [ctx.wait(2), asyncio.create_task(asyncio.sleep(1.2))]
        first = await asyncio.wait(pauses, return_when=asyncio.FIRST_COMPLETED)
        try:
            await asyncio.wait_for(ctx.wait(600), 2)
        except TimeoutError:
            await ctx.wait(1)
            return len(first[0])

    with emulating({MAIN: main}, monkeypatch) as emulator:
        assert emulator.execute({})[0].get("Result") == "1"


@pytest.mark.slow
def test_the_emulators_history_can_be_replayed(monkeypatch, tmp_path):
    file = EXAMPLES / "pipeline.py"
    monkeypatch.syspath_prepend(EXAMPLES)
    with emulating({MAIN: __import__("pipeline").handler}, monkeypatch) as emulator:
        _, history = emulator.execute({"file": str(file)})
    # As the AWS command line prints it.
    (saved := tmp_path / "history.json").write_text(json.dumps({"Events": history}, default=str))
    assert python("-m", "durable_local", "replay", saved, file).returncode == 0
    assert python("-m", "durable_local", "replay", saved, EXAMPLES / "fan_out.py").returncode == 1
