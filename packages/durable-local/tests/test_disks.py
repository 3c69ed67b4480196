"""A full, read-only, shared or remote disk, a power cut, and Ctrl-C."""

import gc
import os
import resource
import shutil
import signal
import sqlite3
import stat
import sys
from contextlib import closing
from functools import partial
from itertools import count, islice
from pathlib import Path

import pytest

import durable_local
import durable_parallel as dp
from durable_core import DirectoryBlobs, limits
from durable_local import StoreError
from durable_local._cli import pruning
from durable_local._service import database
from durable_local._service.store import Store
from durable_parallel._batch import run as batch_run
from support import error_of, runner_for
from support.command_line import cli, suggested
from support.processes import python, script

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def test_a_blob_and_every_new_folder_above_it_are_synced(tmp_path, monkeypatch):
    synced = []
    note = lambda fd: synced.append((os.fstat(fd).st_ino, target.exists()))  # noqa: E731
    monkeypatch.setattr(os, "fsync", note)
    target = tmp_path / "a" / "b" / "key"
    DirectoryBlobs(target.parent).put("key", b"data")
    inodes = [each.stat().st_ino for each in (tmp_path, tmp_path / "a", target, target.parent)]
    assert synced == list(zip(inodes, [False, False, False, True], strict=True))


def test_ctrl_c_leaves_no_half_of_a_blob(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "replace", lambda *_: signal.default_int_handler(2, None))
    with pytest.raises(KeyboardInterrupt):
        DirectoryBlobs(tmp_path).put("key", b"data")
    assert os.listdir(tmp_path) == []


def limit_files_to(size):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.slow
@pytest.mark.parametrize("workers", ["Threads", "Processes"])
def test_a_blob_that_cannot_be_written_stops_the_run_at_once_and_resumably(job, tally, workers):
    source = f"""
    def large(_):
        Tally({str(tally.path)!r})()
        return bytes(2_000_000)

    @durable
    def handler(event, ctx):
        return len(dp.map_steps(ctx, large, [0], workers=dp.{workers}(1)).results()[0])
    """
    full = cli("run", job(source), code=2, preexec_fn=partial(limit_files_to, 1_000_000))
    assert ("free some space" in full.stderr, "Traceback" in full.stderr) == (True, False)
    assert (tally["ran"], list(Path().rglob("*.part"))) == (1, [])
    assert cli(*suggested(full.stderr)[0]).stdout == "2000000\n"


def test_runs_can_be_looked_at_where_no_byte_can_be_written():
    runner_for(lambda ctx: ctx.step(lambda: 7, name="seven"), store="runs.db").run(name="r")
    gc.collect()  # closes the store
    full = cli("show", "r", "seven", "--store", "runs.db", preexec_fn=partial(limit_files_to, 0))
    assert full.stdout == "7\n"


@pytest.mark.parametrize("kept", ["", "-wal", "-wal -shm"])
def test_a_read_only_copy_can_be_read_whole_and_refuses_to_run(tmp_path, monkeypatch, kept):
    body = lambda ctx: ctx.step(lambda: 7) and ctx.create_callback().result()  # noqa: E731
    waiting = runner_for(body, store="runs.db").run(name="r")
    if not kept:
        del waiting
        gc.collect()
    (backup := tmp_path / "backup").mkdir()
    for suffix in ("", *kept.split()):
        shutil.copy(f"runs.db{suffix}", backup)
    before = (backup / "runs.db").read_bytes()
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # root may write anything
    store = Store(backup / "runs.db")
    assert "7" in str(store.log_of("r").news())
    with pytest.raises(StoreError, match="is read-only"):
        runner_for(body, store=backup / "runs.db").run(name="r")
    assert (backup / "runs.db").read_bytes() == before


def test_runs_are_listed_though_their_blobs_are_private(monkeypatch):
    runner_for(lambda ctx: len(ctx.step(lambda: "x" * 500_000)), store="runs.db").run(name="mine")

    def guarded(call, path, *rest, **options):  # root may read anything
        if "runs.db.blobs/" in str(path):
            raise PermissionError(13, "Permission denied", path)
        return call(path, *rest, **options)

    for name in ("stat", "scandir"):
        monkeypatch.setattr(os, name, partial(guarded, getattr(os, name)))
    assert "mine" in cli("list", "--store", "runs.db").stdout


def test_a_new_store_is_its_owners_alone(tmp_path):
    source = """
        import durable_local
        os.umask(0)
        durable_local.run(lambda event, ctx: len(ctx.step(lambda: "x" * 500_000)))
    """
    python(script(tmp_path, source))
    modes = {stat.S_IMODE(each.stat().st_mode) for each in tmp_path.glob(".durable/**/*")}
    assert (modes, stat.S_IMODE(os.stat(".durable").st_mode)) == ({0o600, 0o700}, 0o700)


def test_removing_a_run_gives_its_space_back():
    def body(event, ctx):
        return len([ctx.step(lambda n=n: "x" * n) for n in [200_000] * 10 + [900_000]])

    durable_local.run(body, name="r")
    gc.collect()
    cli("rm", "r")
    assert sum(each.stat().st_size for each in Path().rglob("*") if each.is_file()) < 50_000


@pytest.fixture
def mount(tmp_path, monkeypatch):
    def mount(kind_and_options):
        folder = str(tmp_path / "my drive").replace(" ", r"\040")
        Path("mounts").write_text(f"a / ext4 rw 0 0\nb {folder} {kind_and_options} 0 0\n")
        monkeypatch.setattr(database, "MOUNTS", tmp_path / "mounts")
        return tmp_path / "my drive" / "runs.db"

    return mount


@pytest.mark.parametrize("drive", ["nfs rw,nolock", "nfs4 local_lock=all", "fuse.sshfs rw"])
def test_a_drive_whose_locks_cannot_be_trusted_is_refused(mount, drive):
    with pytest.raises(StoreError, match="locks cannot be trusted"):
        runner_for(id, store=mount(drive))
    assert runner_for(lambda ctx: 1, store="my drive 2/runs.db").run().result == 1


def test_a_network_drive_with_locks_gets_no_log_that_needs_shared_memory(mount):
    store = mount("nfs4 rw")
    assert runner_for(lambda ctx: 1, store=store).run().result == 1
    with closing(sqlite3.connect(store)) as db:
        assert db.execute("PRAGMA journal_mode").fetchall() == [("delete",)]


def test_without_fcntl_the_plugin_loads_and_only_a_store_is_refused():
    source = (
        "import sys; sys.modules['fcntl'] = None; import durable_local._pytest_plugin as p;"
        "print(p.LocalRunner(id) and 'loaded'); p.LocalRunner(id, store='s')"
    )
    done = python("-c", source)
    assert done.stdout == "loaded\n"
    assert "needs POSIX file locks" in done.stderr.splitlines()[-1]


def test_ctrl_c_in_a_script_says_how_to_go_on_and_no_more(tmp_path):
    source = """
        import durable_local, signal
        stop = lambda: signal.raise_signal(signal.SIGINT)
        durable_local.run(lambda event, ctx: ctx.step(stop), name="r")
    """
    default = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    done = python(script(tmp_path, source), preexec_fn=default)
    assert done.stderr == "Run r\n\nInterrupted. To go on, call run again with name='r'.\n"
    assert done.returncode == -signal.SIGINT


def test_a_huge_window_is_refused_before_its_items_are_drawn():
    items = count()
    error = error_of(lambda ctx: next(dp.imap(ctx, abs, items, window=sys.maxsize)))
    assert ("smaller window" in error.message, next(items)) == (True, limits.OPERATIONS + 1)


def test_an_endless_stream_goes_on_in_a_job_and_on_lambda_is_told_of_batch_size(monkeypatch):
    for module in (limits, batch_run):
        monkeypatch.setattr(module, "OPERATIONS", 100)

    def body(ctx):
        return sum(islice(dp.imap(ctx, abs, count(), window=20), 300))

    assert durable_local.run(lambda event, ctx: body(ctx)) == sum(range(300))
    error = error_of(body)
    assert (error.error_type, "larger batch_size" in error.message) == ("LimitError", True)


def store_runs_that_end_and_one_that_waits(count):
    for number in range(count):
        runner_for(lambda ctx: ctx.step(lambda: 1), store="runs.db").run(name=f"r{number}")
        if number == 1:
            runner_for(lambda ctx: ctx.create_callback().result(), store="runs.db").run(name="w")


def assert_only_the_waiting_run_is_left():
    store = Store("runs.db")
    [waiting] = store.runs()
    assert waiting.name == "w"
    assert store.query("SELECT DISTINCT run FROM log") == [(waiting.id,)]
    assert store.query("SELECT * FROM removed") == []


def test_prune_removes_several_batches_of_runs(monkeypatch, capsys):
    monkeypatch.setattr(pruning, "_REMOVED_AT_ONCE", 3)
    store_runs_that_end_and_one_that_waits(7)
    pruning.prune.main(["--store", "runs.db"], standalone_mode=False)
    assert capsys.readouterr().err == "Removed 7 runs.\n"
    assert_only_the_waiting_run_is_left()


def test_prune_deletes_a_little_at_a_time_where_there_is_no_room_for_more(monkeypatch, capsys):
    query = Store.query

    def query_on_a_nearly_full_disk(store, sql, *values):
        is_many_runs = sql.startswith("DELETE FROM runs") and "," in values[0]
        is_many_entries = sql.startswith("DELETE FROM log") and values[1] > 32
        if is_many_runs or is_many_entries:
            raise StoreError("The disk is full.")
        return query(store, sql, *values)

    store_runs_that_end_and_one_that_waits(4)
    monkeypatch.setattr(Store, "query", query_on_a_nearly_full_disk)
    pruning.prune.main(["--store", "runs.db"], standalone_mode=False)
    assert capsys.readouterr().err == "Removed 4 runs.\n"
    assert_only_the_waiting_run_is_left()
