"""Several connections to one SQLite file: the write lock, forks, and the size of the log."""

import fcntl
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from durable_local import Client, StoreError
from durable_local._cache.table import Table
from durable_local._service import database
from durable_local._service.store import Store
from durable_local._service.write_lock import WriteLock
from support import PATIENCE
from support.processes import python, write
from support.sqlite_inspection import query


@contextmanager
def another_writer(path):
    with open(f"{path}-wal") as log:
        fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_SECONDS", 0)
    Client("orders", tmp_path / "runs.db").start({}, "a")
    return Store(tmp_path / "runs.db")


@pytest.mark.parametrize(
    "change",
    [
        lambda store: store.set_blocked("a", "reason"),
        lambda store: store.log_of("a").set_source("{}"),
        lambda store: store.shrink(),
    ],
    ids=["transaction", "statement", "checkpoint"],
)
def test_nothing_is_written_or_checkpointed_while_another_has_the_lock(store, change):
    with another_writer(store.path):
        with pytest.raises(StoreError, match="locked by another writer"):
            change(store)
        assert Client("orders", store.path).get("a").status == "RUNNING"
    change(store)


def test_a_shared_client_can_read_while_one_of_its_threads_waits_to_write(store, monkeypatch):
    monkeypatch.setattr(database, "_BUSY_SECONDS", PATIENCE)
    is_waiting = threading.Event()
    acquire = WriteLock.acquire

    def note_and_acquire(lock, timeout):
        is_waiting.set()
        return acquire(lock, timeout)

    monkeypatch.setattr(WriteLock, "acquire", note_and_acquire)
    client = Client("orders", store.path)
    with ThreadPoolExecutor() as threads, another_writer(store.path):
        writing = threads.submit(client.start, {}, "b")
        assert is_waiting.wait(PATIENCE)
        reading = threads.submit(lambda: client.get("a").status)
        assert reading.result(PATIENCE / 2) == "RUNNING"
    assert writing.result().name == "b"


def test_the_cache_takes_the_lock_too(store):
    table = Table(store.path)
    with another_writer(table.folder / "results.db"), pytest.raises(StoreError, match="locked"):
        table.put_fact("id", 1)


def test_the_lock_is_held_throughout_a_transaction_and_released_by_ctrl_c(store):
    def interrupted():
        store.query("DELETE FROM runs")
        with pytest.raises(BlockingIOError), another_writer(store.path):
            pass
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        store.atomically(interrupted)
    with another_writer(store.path):
        assert store.find("a")


def test_a_forked_child_loses_nothing_when_its_parent_closes_the_store(tmp_path):
    source = """
        import gc, os, sys
        from durable_local import Client

        client = Client("orders", sys.argv[1])
        client.start({}, "parent")
        from_child, to_parent = os.pipe()
        from_parent, to_child = os.pipe()
        if os.fork() == 0:
            client.start({}, "before")
            os.write(to_parent, b".")
            os.read(from_parent, 1)
            client.start({}, "after")
            os._exit(0)
        os.close(to_parent)
        os.read(from_child, 1)
        client.start({}, "parent-again")
        del client
        gc.collect()
        os.write(to_child, b".")
        os.wait()
    """
    done = python(write(tmp_path / "forks.py", source), tmp_path / "runs.db")
    assert done.stderr == ""
    names = [run.name for run in Store(tmp_path / "runs.db").runs()]
    assert names == ["parent", "before", "parent-again", "after"]


def test_after_a_fork_the_settings_hold_and_a_deleted_cache_is_made_anew(tmp_path):
    source = """
        import os, shutil, sys
        from durable_local._cache.table import Table
        from durable_local._service.store import Store

        store = Store(sys.argv[1])
        table = Table(sys.argv[1])
        if os.fork() == 0:
            os._exit(0)
        os.wait()
        shutil.rmtree(table.folder)
        table.put_fact("id", "kept")
        print(table.fact("id"), store.query("PRAGMA journal_size_limit")[0][0])
    """
    done = python(write(tmp_path / "forks.py", source), tmp_path / "runs.db")
    assert done.stdout.split() == ["kept", str(16 * 1024 * 1024)], done.stderr


def test_a_log_that_a_long_reader_has_made_large_shrinks_again(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_MAX_IDLE_LOG_BYTES", 1_000_000)
    client = Client("orders", tmp_path / "runs.db")
    log = Path(f"{tmp_path}/runs.db-wal")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as reader:
        reader.execute("BEGIN")
        reader.execute("SELECT * FROM runs").fetchall()
        for _ in range(30):
            client.start("x" * 200_000)
        assert log.stat().st_size > 6_000_000
    for _ in range(2):  # The first checkpoints the log, and the second restarts it.
        client.start()
    assert log.stat().st_size <= 1_000_000


def test_what_an_interrupted_removal_left_is_deleted_by_the_next(store):
    Client("orders", store.path).start({}, "b")
    blobs = store.beside("blobs") / "1"
    blobs.mkdir(parents=True)
    query(store.path, "DELETE FROM runs WHERE name = 'a'")
    store.log_of("b").remove()
    assert query(store.path, "SELECT * FROM log") == []
    assert query(store.path, "SELECT * FROM removed") == []
    assert not blobs.exists()
