"""What the store keeps for clients and servers, and how an older store comes to have it."""

import fcntl
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from durable_local import StoreError
from durable_local._service.schema import FORMAT
from durable_local._service.service import execution_started
from durable_local._service.store import Store
from support import runner_for
from support.processes import started, write
from support.sqlite_inspection import query

SAVED = Path(__file__).parents[3] / "tests" / "saved"
OLD_STORES = sorted(path.parent.name for path in SAVED.glob("format-[12]*/runs.db"))
HOUR = 3_600_000


def now():
    return int(1000 * time.time())


def add(store, name, function="orders", at=None):
    first = execution_started(name, function, "{}", 86_400, at or now())
    return store.find_or_add(name, first, function)


def due_names(store, at, functions=("orders",), limit=10):
    return [run.name for run in store.due_runs(functions, at, limit)]


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "runs.db")


@pytest.mark.parametrize("folder", OLD_STORES)
def test_an_old_store_is_unchanged_by_reading_and_whole_after_its_upgrade(tmp_path, folder):
    path = Path(shutil.copy(SAVED / folder / "runs.db", tmp_path))
    before = path.read_bytes()
    store = Store(path)
    runs = store.runs()
    logs = [store.log_of(run.name).news() for run in runs]
    assert store.due_runs(["orders"], now(), 10) == []
    assert store.next_due(["orders"]) is None
    assert store.blocked_runs(["orders"]) == []
    assert store.newest_runs("orders") == []
    assert len(store.newest_runs()) == len(runs)
    store.query("PRAGMA wal_checkpoint")
    assert path.read_bytes() == before

    add(Store(path), "new")
    assert query(path, "PRAGMA user_version") == [(FORMAT,)]
    assert store.runs()[:-1] == runs
    assert [store.log_of(run.name).news() for run in runs] == logs
    assert due_names(store, now()) == ["new"]


@pytest.mark.slow
def test_several_processes_may_upgrade_a_store_at_once(tmp_path):
    source = """
        import fcntl, sys
        from durable_local._service.store import Store

        store = Store(sys.argv[1])
        print("open", flush=True)
        with open(sys.argv[2]) as gate:
            fcntl.flock(gate, fcntl.LOCK_SH)
        store.find_or_add(sys.argv[3], {"EventTimestamp": 1}, "orders")
    """
    path = shutil.copy(SAVED / "format-2" / "runs.db", tmp_path)
    program = write(tmp_path / "add.py", source)
    with ExitStack() as stack:
        with open(tmp_path / "gate", "w") as gate:
            fcntl.flock(gate, fcntl.LOCK_EX)
            writers = [stack.enter_context(started(program, path, gate.name, n)) for n in "abc"]
            assert [writer.stdout.readline() for writer in writers] == ["open\n"] * 3
        assert [writer.wait() for writer in writers] == [0, 0, 0]
    assert sorted(due_names(Store(path), now())) == ["a", "b", "c"]


def test_a_store_that_a_newer_version_upgrades_meanwhile_is_no_longer_written(store):
    query(store.path, f"PRAGMA user_version = {FORMAT + 1}")
    with pytest.raises(StoreError, match="newer format"):
        add(store, "a")
    assert store.runs() == []


def test_due_follows_a_run_from_its_start_to_its_end(store):
    def body(ctx):
        seen.append(ctx.step(lambda: due_names(store, now())))
        return ctx.create_callback(name="approval", timeout=3600).result()

    seen = []
    add(store, "a")
    assert due_names(store, now()) == ["a"]
    run = runner_for(body, store=store.path).run(name="a")
    assert seen == [["a"]]
    assert due_names(store, now()) == []
    assert store.next_due(["orders"]) == pytest.approx(now() + HOUR, abs=60_000)
    run.advance(1800)
    assert store.next_due(["orders"]) == pytest.approx(now() + HOUR / 2, abs=60_000)
    run.callback("approval").succeed("yes")
    assert due_names(store, now()) == ["a"]
    run.resume()
    assert store.next_due(["orders"]) is None


def test_the_longest_overdue_runs_of_the_given_functions_come_first(store):
    for name, function, at in [("c", "orders", 3), ("a", "mail", 1), ("b", "orders", 2)]:
        add(store, name, function, at)
    add(store, "other", "reports", 1)
    assert due_names(store, 9, ["orders", "mail"], limit=2) == ["a", "b"]
    assert due_names(store, 2) == ["b"]
    assert store.next_due(["orders", "mail"], after=2) == 3


@pytest.mark.parametrize("action", ["stop", "resume"])
def test_a_run_is_blocked_until_it_ends_or_is_taken_up(store, action):
    add(store, "a")
    store.set_blocked("a", "The code differs.")
    run = runner_for(lambda ctx: ctx.create_callback().result(), store=store.path).open(name="a")
    run.send("news", "text")
    assert due_names(store, now()) == []
    assert store.next_due(["orders"]) is None
    assert [run.blocked for run in store.blocked_runs(["orders"])] == ["The code differs."]
    getattr(run, action)()
    assert store.blocked_runs(["orders"]) == []


def test_a_store_still_works_after_an_older_runner_has_set_its_number_back(store):
    add(store, "a")
    query(store.path, "PRAGMA user_version = 2")
    add(store, "b")
    assert due_names(store, now()) == ["a", "b"]
