"""Nothing of a served run is acted on, or reported, while a power failure could take it back."""

import json
import os
from multiprocessing import Pipe

import pytest

from durable_local import Client
from durable_local._server.sources import EditGuard, read_folders
from durable_local._server.worker import ServerOptions, _Worker
from durable_local._service.store import Store
from durable_runtime import durable
from support.sqlite_inspection import query

STORE = "runs.db"


class Disk:
    """Lists the last entry at each sync among what has `happened`."""

    def __init__(self):
        self.happened = []
        self.kills_at = None
        """The type of the entry whose writer dies just before its sync."""

    def sync(self, descriptor):
        assert os.path.samestat(os.fstat(descriptor), os.stat(f"{STORE}-wal"))
        ((text,),) = query(STORE, "SELECT entries FROM log ORDER BY position DESC LIMIT 1")
        types = [entry["EventType"] for entry in json.loads(text)]
        if self.kills_at in types:
            self.kills_at = None
            self.happened.clear()
            raise KeyboardInterrupt
        self.happened.append([name for name in types if name != "RunnerDetached"][-1])


@pytest.fixture
def disk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    disk = Disk()
    monkeypatch.setattr(os, "fdatasync", disk.sync, raising=False)
    return disk


@pytest.fixture
def drive(disk):
    @durable
    def handler(event, ctx):
        ctx.step(lambda: disk.happened.append("ordinary"), name="ordinary")
        ctx.step(lambda: disk.happened.append("once"), name="once", at_most_once=True)
        return "done"

    def drive_in_new_worker():
        channel, _supervisor = Pipe()
        options = ServerOptions(STORE, {}, 1, False)
        worker = _Worker(channel, options, {"orders": handler}, EditGuard(read_folders([])))
        return worker.drive("order").status

    return drive_in_new_worker


def test_syncs_cover_the_start_each_result_and_each_at_most_once_start(disk, drive):
    Client("orders", STORE).start(name="order")
    assert disk.happened == ["ExecutionStarted"]
    disk.happened.clear()
    assert drive() == "succeeded"
    assert disk.happened == [
        *("ExecutionStarted", "ordinary", "StepSucceeded"),
        *("StepStarted", "once", "StepSucceeded"),
        "ExecutionSucceeded",
    ]


def test_worker_first_syncs_what_a_killed_one_has_left(disk, drive):
    Client("orders", STORE).start(name="order")
    disk.kills_at = "StepSucceeded"
    with pytest.raises(KeyboardInterrupt):
        drive()
    assert drive() == "succeeded"
    assert disk.happened[0] == "StepSucceeded"


@pytest.mark.parametrize(
    "read",
    [
        lambda client, run: run.status,
        lambda client, run: run.result,
        lambda client, run: run.state,
        lambda client, run: client.get("order"),
        lambda client, run: client.start(name="order"),
        lambda client, run: client.list(),
        lambda client, run: client.list(status="SUCCEEDED"),
        lambda client, run: Store(STORE).runs(),
    ],
    ids=["status", "result", "state", "get", "start", "list", "list-by-status", "command"],
)
def test_reader_syncs_an_end_that_its_writer_has_not(disk, drive, read):
    client = Client("orders", STORE)
    run = client.start(name="order")
    disk.kills_at = "ExecutionSucceeded"
    with pytest.raises(KeyboardInterrupt):
        drive()
    assert disk.happened == []
    read(client, run)
    assert disk.happened == ["ExecutionSucceeded"]
    assert run.result == "done"
