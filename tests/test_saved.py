"""What earlier releases stored must still open. Never change the files in tests/saved/."""

import json
import re
import shutil
import sqlite3
import time
from contextlib import closing

import pytest

from durable_core._serde import instances, tags
from durable_local import LocalRunner
from durable_parallel._statuses import unpack_statuses
from support import ROOT, answer_all, everything
from support.processes import python, write

SAVED = ROOT / "tests" / "saved" / "format-1"
RESULTS = {"handler": everything.RESULT, "rare": everything.RARE_RESULT}
JOB = """
    from support.everything import FUNCTIONS, handler, rare
    double = FUNCTIONS["double"]
"""


def query(store, sql, *values):
    with closing(sqlite3.connect(store)) as connection, connection:
        return connection.execute(sql, values).fetchall()


def copy_until(position, folder):
    """The saved store, as it was when its log ended at `position`, and the time it was saved."""
    store = shutil.copy(SAVED / "runs.db", folder / f"{position}.db")
    query(store, "DELETE FROM log WHERE position > ?", position)
    # Without that time, its runs would pass their timeout a year after they were saved.
    return store, query(store, "SELECT max(started) FROM runs")[0][0] / 1000


def positions(name, folder):
    store = shutil.copy(SAVED / "runs.db", folder)
    sql = "SELECT position, entries FROM log JOIN runs ON id = run WHERE name = ? ORDER BY position"
    return dict(query(store, sql, name))


@pytest.mark.parametrize("name", RESULTS)
def test_a_saved_history_replays(name, tmp_path):
    job = write(tmp_path / "job.py", JOB)
    finished = python("-m", "durable_local", "replay", SAVED / f"{name}.json", f"{job}:{name}")
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize("name", RESULTS)
def test_a_saved_run_opens_whole(name, tmp_path):
    store = shutil.copy(SAVED / "runs.db", tmp_path)
    finished = python("-m", "durable_local", "history", name, "--json", "--store", store)
    assert json.loads(finished.stdout) == json.loads((SAVED / f"{name}.json").read_bytes())


@pytest.mark.parametrize("name", RESULTS)
def test_a_saved_run_goes_on_from_any_point(name, tmp_path, monkeypatch):
    for position in positions(name, tmp_path):
        store, then = copy_until(position, tmp_path)
        monkeypatch.setattr(time, "time", lambda then=then: then)
        runner = LocalRunner(getattr(everything, name), functions=everything.FUNCTIONS, store=store)
        run = answer_all(runner.run({}, name))
        assert run.result == RESULTS[name], f"from {position}\n{run.tree()}"


def test_the_command_line_resumes_a_saved_run(tmp_path):
    log = positions("handler", tmp_path)
    answered = max(position for position in log if "CallbackSucceeded" in log[position])
    store, then = copy_until(answered, tmp_path)
    write(tmp_path / "job.py", JOB)
    program = f"import time; time.time = lambda: {then}; import durable_local.__main__"
    finished = python("-c", program, "resume", "handler", "--store", store, cwd=tmp_path)
    assert json.loads(finished.stdout or "null") == everything.RESULT, finished.stderr


def test_every_tag_has_been_saved():
    saved = "".join(file.read_text(encoding="utf-8") for file in SAVED.parent.glob("*/*.json"))
    known = {tag.name for tag in tags.TAGS.values()} | instances.FAMILIES.keys()
    assert set(re.findall(r'"\$t\\":\\"(\w+)', saved)) == known


def test_compressed_statuses_are_still_read():
    assert unpack_statuses("zlib:eJwLNnIzDDJ0NgQACSkB9A==") == [
        "SUCCEEDED",
        "SUCCEEDED",
        "FAILED",
        "STARTED",
        "CANCELLED",
    ]
