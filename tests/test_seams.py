"""One contract for each of the four seams, run over every implementation."""

import pickle

import pytest

import durable_parallel as dp
from durable_aws import LambdaClient
from durable_core import DirectoryBlobs, Json, Offload, ServiceError
from durable_core._serde import TEXT
from durable_core.extend.hosts import DEFAULT_SERDE, PLAIN_JSON
from durable_core.extend.operations import Kinds, StepSlot, scope_of
from durable_local import LocalRunner
from durable_local._service.connection import Connection
from support import result_of, run
from support.emulator import MAIN, emulating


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
    return type(getattr(journal, "shared", journal)).__name__


@pytest.mark.parametrize(
    ("workers", "name"),
    [(None, "DirectJournal"), (dp.Threads(), "CombiningJournal"), (dp.Processes(), "PipeJournal")],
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


def test_workers(workers):
    """A branch's every kind of end is reported: a result, an error, a suspension and an abort."""
    branches = [lambda ctx: 1, lambda ctx: 1 / 0, lambda ctx: ctx.create_callback().result()]

    def body(ctx):
        dp.parallel(ctx, branches, name="p", workers=workers, completion=dp.Completion())
        dp.parallel(ctx, [lambda ctx: object()], workers=workers)

    waiting = run(body)
    statuses = [waiting.operation(f"p[{index}]").status for index in range(3)]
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
        lambda folder: Offload(DirectoryBlobs(folder), threshold=0),
        lambda folder: Offload(DirectoryBlobs(folder), TEXT),
    ],
)
def test_serde(make, value, tmp_path):
    text = make(tmp_path).dumps(value)
    assert type(text) is str
    assert text == make(tmp_path).dumps(value)
    assert pickle.loads(pickle.dumps(make(tmp_path))).loads(text) == value
