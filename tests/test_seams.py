"""One contract for each seam, run over every implementation."""

import pickle
from contextlib import ExitStack

import boto3
import pytest

import durable_parallel as dp
from durable_aws import LambdaClient, S3Blobs
from durable_core import DirectoryBlobs, Json, Offload, Pickle, ServiceError
from durable_core._serde import TEXT
from durable_core.extend.hosts import DEFAULT_SERDE, PLAIN_JSON
from durable_core.extend.operations import Kinds, StepSlot, scope_of
from durable_local import CloudRunner, LocalRunner, Run, RunnerError
from durable_local._runs.saved import SavedSource
from durable_local._service.connection import Connection
from durable_local._service.log import MemoryLog
from durable_local._service.store import Store
from durable_runtime import durable
from support import result_of, run
from support.emulator import MAIN, emulating
from support.http_servers import serving
from support.s3 import s3_bucket


def client_contract(client, event):
    arn, first = event["DurableExecutionArn"], event["CheckpointToken"]
    start = {"Id": "w", "Type": "CALLBACK", "Action": "START", "SubType": "Callback", "Name": "n"}

    reply = client.checkpoint(arn, first, [start])
    (stored,) = reply["NewExecutionState"]["Operations"]
    assert (stored["Id"], stored["Name"], stored["Status"]) == ("w", "n", "STARTED")
    assert stored["CallbackDetails"]["CallbackId"]
    assert 1e12 < stored["StartTimestamp"] < 1e13  # milliseconds

    with pytest.raises(ServiceError) as stale:
        client.checkpoint(arn, first, [])
    with pytest.raises(ServiceError) as refused:
        client.checkpoint(arn, reply["CheckpointToken"], [start])
    assert (stale.value.retryable, refused.value.retryable) == (True, False)

    refresh = client.checkpoint(arn, reply["CheckpointToken"], [])
    assert refresh["NewExecutionState"]["Operations"] == []
    assert refresh["CheckpointToken"] not in (first, reply["CheckpointToken"])
    return {"Status": "SUCCEEDED", "Result": "true"}


def test_service_client_local():
    runner = LocalRunner(lambda event, context: client_contract(context.durable_host.client, event))
    assert (finished := runner.run()).result, finished.error.stack_trace


@pytest.mark.slow
def test_service_client_lambda(monkeypatch):
    functions = {MAIN: lambda event, context: client_contract(LambdaClient(), event)}
    with emulating(functions, monkeypatch) as emulator:
        assert emulator.execute({})[0].get("Result") == "true"


def journal_contract(ctx):
    scope = scope_of(ctx)
    journal = scope.routine.journal
    slots = [StepSlot.reserve(scope, Kinds.STEP, None) for _ in range(200)]
    ids = [slot.identity.id for slot in slots]
    assert journal.get(ids[0]) is None
    before = journal.count()

    journal.post(slots[0].update("START"))
    journal.commit()
    snapshot = journal.get(ids[0])
    for slot in slots[1:]:
        journal.post(slot.update("START"), slot.update("SUCCEED", Payload=slot.identity.id))
    journal.commit(slots[0].update("SUCCEED", Payload=ids[0]))

    assert [journal.get(id).result for id in ids] == ids
    assert snapshot.status == "STARTED"
    assert journal.count() >= before + 200
    assert [each.operation["Id"] for each in journal.children(scope.identity.id)][:200] == ids
    return " ".join(
        type(each).__name__ for each in (journal, getattr(journal, "shared", None)) if each
    )


async def in_an_async_handler(ctx):
    return [await ctx.run_in_child_context(journal_contract)]


def test_journal_of_a_fiber():
    assert result_of(in_an_async_handler) == ["OperationGate CombiningJournal"]


@pytest.mark.parametrize(
    ("workers", "name"),
    [
        (None, "DirectJournal"),
        (dp.Threads(), "Gate CombiningJournal"),
        (dp.Processes(), "Gate PipeJournal"),
    ],
)
def test_journal(workers, name, monkeypatch):
    calls, checkpoint = [], Connection.checkpoint

    def spy(self, arn, token, updates):
        calls.append([each["Id"] for each in updates if each["Type"] == "STEP"])
        return checkpoint(self, arn, token, updates)

    def body(ctx):
        if workers is None:
            return [journal_contract(ctx)]
        return dp.parallel(ctx, [journal_contract], workers=workers).results()

    monkeypatch.setattr(Connection, "checkpoint", spy)
    assert result_of(body) == [name]
    _, *others = dict.fromkeys(id for call in calls for id in call)
    assert all(call.count(id) in (0, 2) for call in calls for id in others), "a group was split"


def as_async(fn):
    async def branch(ctx):
        return await ctx.run_in_child_context(fn, virtual=True)

    return branch


@pytest.mark.parametrize("kind", ["threads", "processes", "the event loop"])
def test_workers(kind):
    """A branch's every kind of end is reported: a result, an error, a suspension and an abort."""
    branches = [lambda ctx: 1, lambda ctx: 1 / 0, lambda ctx: ctx.create_callback().result()]
    workers = dp.Processes(2) if kind == "processes" else dp.Threads(2)
    wrap = as_async if kind == "the event loop" else lambda fn: fn

    def plain(ctx):
        options = {"workers": workers, "completion": dp.Completion()}
        dp.parallel(ctx, list(map(wrap, branches)), name="p", **options)
        dp.parallel(ctx, [wrap(lambda ctx: object())], workers=workers)

    body = wrap(plain)
    waiting = run(body)
    statuses = [each.status for each in waiting.operations if each.subtype == "ParallelBranch"]
    assert statuses == ["SUCCEEDED", "FAILED", "STARTED"]
    waiting.callbacks[0].succeed()
    assert waiting.resume().error.error_type == "SerializationError"


@pytest.mark.parametrize(
    "value", ["", "größe 📦", '"\n', '{"$t":"set","v":[]}', "blob:sha256:" + "0" * 64]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda folder: DEFAULT_SERDE,
        lambda folder: PLAIN_JSON,
        lambda folder: TEXT,
        lambda folder: Json(str),
        lambda folder: Pickle(),
        lambda folder: Offload(DirectoryBlobs(folder), threshold=0),
        lambda folder: Offload(DirectoryBlobs(folder), TEXT),
    ],
)
def test_serde(make, value, tmp_path):
    text = make(tmp_path).dumps(value)
    assert type(text) is str
    assert text == make(tmp_path).dumps(value)
    assert pickle.loads(pickle.dumps(make(tmp_path))).loads(text) == value


@pytest.mark.parametrize("kind", ["directory", "s3"])
def test_blobs(kind, tmp_path, monkeypatch):
    with ExitStack() as stack:
        blobs = DirectoryBlobs(tmp_path / "blobs")
        if kind == "s3":
            stack.enter_context(s3_bucket("bucket", monkeypatch))
            blobs = S3Blobs("bucket", "prefix/")
        assert blobs.get("key") is None
        for data in (b"", b"\0\xff" * 1000):
            blobs.put("key", data)
            assert pickle.loads(pickle.dumps(blobs)).get("key") == data


@pytest.mark.parametrize("kind", ["memory", "sqlite"])
def test_log(kind, tmp_path):
    first, second = {"EventTimestamp": 1}, {"größe": [2]}
    log = MemoryLog([first]) if kind == "memory" else Store(tmp_path / "db").find_or_add("r", first)
    assert (log.news(), log.news()) == ([first], [])
    with log.claimed():
        assert log.is_claimed()
        log.atomically(lambda: log.append([second], "READY"))
    assert log.news() == []
    log.rewind()
    assert log.news() == [first, second]


@pytest.mark.parametrize("kind", ["local", "saved", "aws"])
def test_run_source(kind, monkeypatch):
    handler = durable(lambda event, ctx: dp.map_steps(ctx, abs, event, name="m").results())
    with ExitStack() as stack:
        finished = LocalRunner(handler).run([-1, -2])
        if kind == "saved":
            finished = Run("saved", SavedSource(finished.history))
        elif kind == "aws":
            emulator = stack.enter_context(emulating({MAIN: handler}, monkeypatch))
            client = boto3.client(
                "lambda", endpoint_url=stack.enter_context(serving(emulator.front))
            )
            finished = CloudRunner(f"{MAIN}:$LATEST", client).run([-1, -2])
        assert (finished.status, finished.result, finished.callbacks) == ("SUCCEEDED", [1, 2], [])
        assert {each.path for each in finished.operations} == {"m", "m[0]", "m[1]"}
        assert (finished.operation("m[1]").result, "2/2 done" in finished.tree()) == (2, True)
        for refused in (finished.stop, finished.retry):
            with pytest.raises(RunnerError):
                refused()
