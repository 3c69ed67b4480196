"""Maps and `parallel` branches that format 2 stored must finish, whatever their items are."""

import json
import sys

import pytest
from click.testing import CliRunner

from durable_local import LocalRunner
from durable_local._cli import main
from support import answer_all, batches, effects, item_kinds
from support.processes import write
from support.saved_stores import SAVED, restore
from support.sqlite_inspection import query

WORKFLOWS = batches.MAPS | batches.BRANCHES
RESULT = ["A", "B", "C", "D"]
JOB = "from support.batches import async_branches, map_handler, plain_branches"

every_workflow = pytest.mark.parametrize("name", WORKFLOWS)

# Format 2 gave all rows one digest, for example. These are kinds whose items it told apart.
maps_over_distinct_items = pytest.mark.parametrize(
    "name", ["map-lazy", "map-handles", "chunks-cyclic-objects", "imap-pandas", "parts-arrays"]
)


def folder_of(name):
    if name in batches.MAPS:
        return "format-2-maps"
    return "format-2-branches"


def remove_facts(store, run_name):
    """Leave only what AWS would hold of the run's operations."""
    sql = "SELECT position, entries FROM log JOIN runs ON id = run WHERE name = ?"
    for position, text in query(store, sql, run_name):
        entries = json.loads(text)
        facts = [entry.pop("Facts") for entry in entries if "Facts" in entry]
        if facts:
            sql = "UPDATE log SET entries = ? WHERE position = ?"
            query(store, sql, json.dumps(entries), position)


def reverse_items(name, monkeypatch):
    _, event = WORKFLOWS[name]
    kind = item_kinds.KINDS[event["kind"]]
    reversed_kind = kind._replace(make_items=lambda: kind.make_items()[::-1])
    monkeypatch.setitem(item_kinds.KINDS, event["kind"], reversed_kind)


@pytest.fixture
def open_saved(tmp_path, monkeypatch):
    monkeypatch.setattr(effects, "performed", [])

    def open_run(name, stage, has_facts=True):
        store = restore(folder_of(name), tmp_path, monkeypatch)
        if not has_facts:
            remove_facts(store, f"{name}-{stage}")
        handler, event = WORKFLOWS[name]
        run = LocalRunner(handler, store=store).open(event, f"{name}-{stage}")
        assert run.invocations > 0, "the store has no such run"
        return run

    return open_run


@pytest.fixture
def replay(tmp_path, monkeypatch):
    """`durable replay` of an unfinished run's history, which has no local facts, as on AWS."""
    monkeypatch.setattr(sys, "path", sys.path.copy())  # loading the file adds its folder

    def replay_history(name):
        handler, _ = WORKFLOWS[name]
        job = write(tmp_path / "saved_batches_job.py", JOB)
        history = SAVED / folder_of(name) / f"{name}-unfinished.json"
        return CliRunner().invoke(main, ["replay", str(history), f"{job}:{handler.__name__}"])

    return replay_history


@every_workflow
@pytest.mark.parametrize("has_facts", [True, False], ids=["local", "as-on-aws"])
def test_an_unfinished_batch_runs_only_the_item_that_was_left(name, has_facts, open_saved):
    run = answer_all(open_saved(name, "unfinished", has_facts).resume())
    assert run.result == RESULT, run.tree()
    assert effects.performed == ["d"]


@every_workflow
@pytest.mark.parametrize("has_facts", [True, False], ids=["local", "as-on-aws"])
def test_a_finished_batch_gives_its_stored_results(name, has_facts, open_saved):
    run = answer_all(open_saved(name, "finished", has_facts))
    assert run.result == RESULT, run.tree()
    assert effects.performed == []


@every_workflow
def test_a_retry_runs_only_the_item_that_failed(name, open_saved):
    run = answer_all(open_saved(name, "failed").retry())
    assert run.result == RESULT, run.tree()
    assert effects.performed == ["d"]


@every_workflow
def test_a_batch_that_a_retry_finished_gives_its_stored_results(name, open_saved):
    run = answer_all(open_saved(name, "retried"))
    assert run.result == RESULT, run.tree()
    assert effects.performed == []


@every_workflow
def test_a_history_without_local_facts_replays(name, replay):
    replayed = replay(name)
    assert replayed.exit_code == 0, replayed.output


@maps_over_distinct_items
@pytest.mark.parametrize("has_facts", [True, False], ids=["local", "as-on-aws"])
def test_a_saved_map_refuses_items_in_another_order(name, has_facts, open_saved, monkeypatch):
    reverse_items(name, monkeypatch)
    run = open_saved(name, "unfinished", has_facts).resume()
    assert run.error.error_type == "NonDeterminismError"
    if name.startswith("parts"):
        assert effects.performed == ["d"]  # a part goes on with the items in its own event
    else:
        assert effects.performed == []


@maps_over_distinct_items
def test_a_history_does_not_replay_with_items_in_another_order(name, replay, monkeypatch):
    reverse_items(name, monkeypatch)
    replayed = replay(name)
    assert replayed.exit_code != 0
    assert "item_key" in replayed.output
