"""An operation has one path: in errors, in the tree, in a saved history, and from its ids alone."""

import json
import re
import threading

import pytest

import durable_parallel as dp
from durable_local._runs.saved import read_history
from support import ALL, error_of, run
from support.command_line import cli


def named_items(ctx):
    names = ["Paris to Rome", "map-item-7", "rows[0-1]"]
    for size in (1, 2):
        options = {"batch_size": size, "item_name": str, "name": f"by {size}"}
        dp.map_steps(ctx, str, names[::2] + names[:1], **options)
    dp.map(ctx, lambda inner, _: inner.step(int), names[::2], item_name=lambda name: name)
    dp.map(ctx, lambda inner, _: inner.step(int), names, flat=True)
    dp.parallel(ctx, {"[3]": lambda inner: inner.wait(1)})
    list(dp.imap(ctx, str, range(5), name="s", window=2, batch_size=2))


def test_a_saved_history_has_the_paths_that_the_run_had(tmp_path):
    def body(ctx):
        named_items(ctx)
        ctx.run_in_child_context(named_items, name="virtual", virtual=True)

    finished = run(body, store=(store := tmp_path / "runs.db"))
    history = cli("history", finished.name, "--json", "--store", store).stdout
    (saved := tmp_path / "h.json").write_text(history)
    shown = json.loads(cli("show", saved, "--json").stdout)["operations"]
    assert [each["path"] for each in shown] == [each.path for each in finished.operations]


def test_paths_are_worked_out_where_there_are_no_facts():
    finished = run(named_items)
    bare = read_history(finished.history)
    assert not bare.facts
    assert [bare.path(each.id) for each in finished.operations] == [
        each.path for each in finished.operations
    ]


def test_a_step_that_looks_like_a_chunk_is_a_step():
    value = {"statuses": "F1", "items": [[0, "m", "p"]], "errors": [["E", [], "", ""]]}
    finished = run(lambda ctx: ctx.step(lambda: value, name="rows[0-0]"))
    assert finished.tree().count("\n") == 1
    with pytest.raises(LookupError):
        finished.operation("rows[0]")


def test_an_item_of_a_batched_stream_is_named_by_its_own_index():
    options = {"name": "rows", "batch_size": 2, "window": 4, "workers": dp.Processes(1)}
    error = error_of(lambda ctx: list(dp.imap(ctx, str, [*range(9), threading.Lock()], **options)))
    assert re.findall(r"rows\[\d+\]", error.message) == ["rows[9]"]


def test_the_tree_names_the_slowest_items_by_their_stored_times():
    options = {"name": "m", "completion": ALL}
    finished = run(
        lambda c: dp.map(c, lambda i, n: i.wait(1 + 900 * (n == 20)), range(30), **options)
    )
    assert "slowest: [20] 15m" in finished.tree()
