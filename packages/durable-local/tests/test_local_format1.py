"""Log entries and stores of format 1, and what a retry guesses about them."""

import shutil

from durable_core.limits import ALL_SEEN
from durable_local._retry.history import HistoryTree
from durable_local._service.execution import Execution, event, payload
from durable_local._service.store import Store
from support import ROOT
from support.sqlite_inspection import query


def execution_of(*steps):
    """An execution as format 1 logged it. Each step is a path, with when it started and ended."""
    execution = Execution()
    execution.apply(event("ExecutionStarted", {"Id": "run"}, 0))
    for path, started, ended in steps:
        about = {"Id": path, "SubType": "Step"}
        execution.apply(event("StepStarted", about, started, local={"Path": path}))
        execution.apply(event("StepSucceeded", about, ended, Result=payload("1")))
    return execution


def seen_by(path, execution):
    """By path, how much of each other operation the retry takes this one to have seen."""
    seen = {}
    for node in HistoryTree(execution, str).root.walk():
        for follower in node.followers:
            if follower.node.path == path:
                seen[node.path] = follower.amount_seen
    return seen


def two_tasks():
    return execution_of(
        ("a", 0, 1), ("left#1/b", 2, 5), ("right#2/c", 2, 3), ("d", 4, 6), ("e", 7, 8)
    )


def test_a_path_is_read_from_the_services_own_notes():
    assert execution_of(("order/pay", 0, 1)).path("order/pay") == "order/pay"


def test_a_tasks_first_step_follows_its_creator_and_not_its_sibling():
    assert seen_by("right#2/c", two_tasks()) == {"a": ALL_SEEN}


def test_a_step_has_seen_only_what_had_ended():
    assert seen_by("d", two_tasks()) == {"a": ALL_SEEN, "left#1/b": 0, "right#2/c": ALL_SEEN}


def test_a_step_follows_what_was_still_running_when_the_last_one_started():
    assert seen_by("e", two_tasks()) == {"left#1/b": ALL_SEEN, "d": ALL_SEEN}


def test_a_sweep_makes_an_old_store_shrinkable_and_keeps_its_log(tmp_path):
    path = shutil.copy(ROOT / "tests/saved/format-1/runs.db", tmp_path)
    log = query(path, "SELECT * FROM log")
    assert query(path, "PRAGMA auto_vacuum") == [(0,)]
    Store(path).sweep()
    assert query(path, "PRAGMA auto_vacuum") == [(2,)]
    assert query(path, "SELECT * FROM log") == log
