"""Saved runs that failed and were retried must finish from any point, with the same keys."""

import shutil
import time

import pytest

from durable_local import LocalRunner
from support import ROOT, retried, swept
from support.sqlite_inspection import query

FOLDERS = sorted(each.name for each in (ROOT / "tests" / "saved").glob("*-retried"))


def copy_of(saved, target):
    shutil.copytree(ROOT / "tests" / "saved" / saved, target)
    return target / "runs.db"


def stored_keys(store):
    """Each step returns its key, so that of a stored one stands in the log or in a blob."""
    logs = [row[0] for row in query(store, "SELECT entries FROM log")]
    blobs = [each for each in store.parent.glob("*.blobs/*/*") if each.name in "".join(logs)]
    return "".join(logs + [each.read_text() for each in blobs])


@pytest.mark.sweep
@pytest.mark.parametrize("saved", FOLDERS)
@pytest.mark.parametrize("name", retried.WORKFLOWS)
def test_a_retried_run_finishes_from_any_point(saved, name, tmp_path, monkeypatch):
    whole = copy_of(saved, tmp_path / "whole")
    handler = retried.handler_of(name, tmp_path / "new-blobs")
    ((then,),) = query(whole, "SELECT max(started) FROM runs")
    monkeypatch.setattr(time, "time", lambda: then / 1000)  # or it would time out in a year
    monkeypatch.setattr(retried, "is_broken", False)
    expected = LocalRunner(handler, store=whole).open({}, name).result
    sql = "SELECT position, entries FROM log JOIN runs ON id = run WHERE name = ? ORDER BY position"
    log = dict(query(whole, sql, name))
    path = retried.RETRY_FROM.get(name)
    # A step that the saved retry ran again has a new key, which an earlier cut cannot lead to.
    has_new_keys = any('"Rerun":["' in entries for entries in log.values())
    turn = "ExecutionFailed" if path else "ExecutionRetried"
    same_from = min(position for position in log if not has_new_keys or turn in log[position])

    for position in swept(log):
        store = copy_of(saved, tmp_path / str(position))
        query(store, "DELETE FROM log WHERE position > ?", position)
        stored = stored_keys(store)
        monkeypatch.setattr(retried, "ran", [])
        run = LocalRunner(handler, store=store).run({}, name)
        if run.status == "FAILED":
            run.retry(path, repeat="format-1" in saved)
        assert run.status == "SUCCEEDED", f"from {position}\n{run.tree()}"
        assert run.result == expected or position < same_from, f"from {position}"
        assert not [key for key in retried.ran if key in stored], f"from {position}"
        assert len(set(retried.ran)) == len(retried.ran), f"from {position}"
