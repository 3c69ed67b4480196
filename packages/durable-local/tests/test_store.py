import os
import random
import resource
import signal
import sqlite3
from contextlib import closing

import pytest

from durable_local import RunnerError, StoreError
from durable_local._service.schema import FORMAT
from support import runner_for
from support.command_line import cli
from support.processes import python, started, write

JOB = """
    import sys
    from support import runner_for

    def body(ctx):
        for n in range(150):
            ctx.step(lambda: [n, "x" * 2000])
            print(n, flush=True)
        return "done"

    print(runner_for(body, store=sys.argv[1]).run(name="job").result)
"""


def stored_steps(store):
    run = runner_for(pytest.fail, store=store).open(name="job")
    return [each.result[0] for each in run.operations if each.status == "SUCCEEDED"]


@pytest.mark.slow
def test_sigkill_at_any_moment_loses_no_step_that_returned(tmp_path):
    job, store = write(tmp_path / "job.py", JOB), tmp_path / "runs.db"
    for target in sorted(random.Random(7).sample(range(120), 8)):
        with started(job, store) as process:
            while int(process.stdout.readline()) < target:
                pass
            process.kill()
            returned = [target, *(int(n) for n in process.stdout.read().split() if n.isdigit())]
        steps = stored_steps(store)
        assert steps == list(range(len(steps)))
        assert len(steps) > max(returned)
    assert python(job, store).stdout.endswith("done\n")
    with closing(sqlite3.connect(store)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


@pytest.mark.slow
def test_a_reader_in_another_process_sees_whole_steps_only(tmp_path):
    job, store = write(tmp_path / "job.py", JOB), tmp_path / "runs.db"
    with started(job, store) as process:
        for line in process.stdout:
            if line.strip().isdigit() and int(line) % 10 == 0:
                steps = stored_steps(store)
                assert steps == list(range(max(len(steps), int(line) + 1)))
        assert process.wait() == 0


@pytest.mark.slow
def test_a_full_disk_is_explained_and_the_run_goes_on_afterwards(tmp_path):
    def fill_at_200_kb():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    job, store = write(tmp_path / "job.py", JOB), tmp_path / "runs.db"
    full = python(job, store, preexec_fn=fill_at_200_kb)
    assert "If the disk is full" in full.stderr.splitlines()[-1]
    assert stored_steps(store) == list(map(int, full.stdout.split())) != []
    assert python(job, store).stdout.endswith("done\n")


def foreign_database(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE mine (a)")


def newer_store(path):
    python("-c", f"from support import *; runner_for(id, store={str(path)!r}).run()")
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {FORMAT + 1}")


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda path: path.write_text("my notes\n" * 100), "is not a store"),
        (lambda path: path.write_text("\n"), "is not a store"),
        (foreign_database, "is not a store"),
        (newer_store, "newer format 4"),
    ],
)
def test_a_file_that_cannot_be_used_is_left_as_it_was(tmp_path, make, reason):
    make(path := tmp_path / "runs.db")
    before = path.read_bytes()
    with pytest.raises(StoreError, match=reason):
        runner_for(id, store=path)
    assert path.read_bytes() == before


def test_a_folder_is_not_a_store(tmp_path):
    with pytest.raises(StoreError, match="cannot be used as a store"):
        runner_for(id, store=tmp_path)
    assert os.listdir(tmp_path) == []


def test_a_second_runner_is_refused_while_the_first_is_at_work(tmp_path):
    def body(ctx):
        with pytest.raises(RunnerError, match="in use"):
            runner_for(body, store=tmp_path / "s").run(name="job")
        return "first"

    assert runner_for(body, store=tmp_path / "s").run(name="job").result == "first"


def test_the_clock_and_the_callbacks_outlive_their_runner(tmp_path):
    def reopened():
        ask = lambda ctx: ctx.create_callback(name="größe", timeout=100).result()  # noqa: E731
        return runner_for(ask, store=tmp_path / "s").run(name="job")

    assert reopened().advance(60).callback("größe")
    assert reopened().advance(60).status == "FAILED"


pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE log SET entries = '[{\"Event' WHERE run = 1",
        "UPDATE log SET entries = '[{}]' WHERE run = 1",
        "UPDATE log SET entries = CAST(x'fffe00' AS TEXT) WHERE run = 1",
        "DELETE FROM log WHERE position = 1",
        "UPDATE runs SET source = '{', started = 'x' WHERE id = 1",
    ],
)
def test_a_damaged_run_is_named_and_harms_no_other(damage):
    for name in ("bad", "good"):
        runner_for(lambda ctx: ctx.create_callback().result(), store=".durable/runs.db").run(
            {}, name
        )
    with closing(sqlite3.connect(".durable/runs.db")) as connection, connection:
        connection.execute(damage)
    (line,) = cli("resume", "bad", code=2).stderr.splitlines()
    assert "'bad' is damaged" in line
    assert "good" in cli("list").stdout
    assert "waiting" in cli("show", "good").stdout
    cli("rm", "bad")
