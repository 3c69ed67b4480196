"""Save runs for later releases to open.

    uv run tools/save_runs.py KIND tests/saved/NEW-FOLDER

To save what a release writes, run this file with a Python that has that release installed.
The workflows are in tests/support/, and the kinds are:

formats       Each of formats.py and additions.py twice: finished, and as its first invocation
              left it. Also those of everything.py, finished.
retried       Each of retried.py, failed and then retried.
ordered       That of saved_async_order.py.
conversation  That of conversation.py, finished and midway.
maps          Each map of batches.py, at each of its stages.
branches      Each `parallel` of batches.py, at each of its stages.
named         Runs of named_job.py, with their fingerprints.
in-flight     Each run of in_flight.py, where that file leaves it.
cache         The results of cached_job.py, in a cache beside an empty store.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import traceback
from contextlib import closing, suppress
from datetime import datetime
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import durable_local  # noqa: E402
from durable_core import DurableError  # noqa: E402
from durable_local import LocalRunner  # noqa: E402
from durable_local._runner.source import Source  # noqa: E402
from support import (  # noqa: E402
    additions,
    answer_all,
    batches,
    conversation,
    effects,
    everything,
    formats,
    in_flight,
    named_runs,
    retried,
    saved_async_order,
)


def save_formats(store):
    workflows = formats.WORKFLOWS | additions.WORKFLOWS
    for name, handler in workflows.items():
        runner = LocalRunner(handler, store=store, **formats.settings(name))
        assert runner.start({}, f"{name}-midway").status == "RUNNING"
        assert answer_all(runner.run({}, name)).status == "SUCCEEDED"
    for name in ("handler", "rare"):
        runner = LocalRunner(getattr(everything, name), functions=everything.FUNCTIONS, store=store)
        assert answer_all(runner.run({}, name)).status == "SUCCEEDED"
    Source("job.py:handler", {"double": "job.py:double"}, ".").remember(store, "handler")
    return [*workflows, "handler", "rare"]


def save_retried(store):
    for row_id, name in enumerate(retried.WORKFLOWS, start=1):
        # The retry writes to the handler's own store of blobs, so that must be the run's folder.
        handler = retried.handler_of(name, f"{store}.blobs/{row_id}")
        retried.is_broken = True
        with suppress(DurableError):
            durable_local.run(handler, name=name, store=store)
        retried.is_broken = False
        failed = LocalRunner(handler, store=store).open({}, name)
        assert failed.status == "FAILED"
        assert failed.retry(retried.RETRY_FROM.get(name)).status == "SUCCEEDED"
    return retried.WORKFLOWS


def save_ordered(store):
    assert (
        LocalRunner(saved_async_order.handler, store=store)
        .start({}, "ordered")
        .advance(1000)
        .result
    )
    return ["ordered"]


def save_conversation(store):
    runner = LocalRunner(conversation.handler, store=store)
    conversation.converse(runner.open({}, "midway"), conversation.MESSAGES[:2])
    assert conversation.converse(runner.open({}, "conversation")).result == conversation.RESULT
    return ["conversation"]


def save_batches(store, workflows):
    for name, (handler, event) in workflows.items():
        runner = LocalRunner(handler, store=store)
        for stage, bring_to_stage in batches.STAGES.items():
            bring_to_stage(runner.open(event, f"{name}-{stage}"))
            effects.outages.clear()
        history = runner.open(event, f"{name}-unfinished").history
        write_history(store.with_name(f"{name}-unfinished.json"), history)
    return []


def save_maps(store):
    return save_batches(store, batches.MAPS)


def save_branches(store):
    return save_batches(store, batches.BRANCHES)


def save_named(store):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        named_runs.write_job(folder)
        for way in named_runs.WAYS:
            named_runs.start(way, f"{way}-waiting", folder)
            named_runs.start(way, f"{way}-succeeded", folder)
            named_runs.approve(f"{way}-succeeded", folder)
            finished = named_runs.start(way, f"{way}-succeeded", folder)
            assert finished.returncode == 0, finished.stderr
        with closing(sqlite3.connect(folder / "runs.db")) as connection:
            connection.execute("VACUUM INTO ?", [str(store)])
    return []


def save_in_flight(store):
    for name, saved in in_flight.RUNS.items():
        saved.leave(LocalRunner(saved.handler, store=store).open(saved.event, name))
        effects.outages.clear()
    return []


def save_cache(store):
    with tempfile.TemporaryDirectory() as temporary:
        shutil.copy(ROOT / "tests" / "support" / "cached_job.py", Path(temporary, "job.py"))
        subprocess.run([sys.executable, "job.py"], cwd=temporary, check=True)
        shutil.copy(Path(temporary, "runs.db"), store)
        shutil.copytree(Path(temporary, "runs.db.cache"), f"{store}.cache")
    return []


SAVERS = {
    "formats": save_formats,
    "retried": save_retried,
    "ordered": save_ordered,
    "conversation": save_conversation,
    "maps": save_maps,
    "branches": save_branches,
    "named": save_named,
    "in-flight": save_in_flight,
    "cache": save_cache,
}
"""Each fills a store, and returns the runs whose histories are to be saved with their facts."""


def hide_checkout():
    """Tracebacks name the places of this checkout and of Python, also inside blobs."""
    format_exception = traceback.format_exception

    def without_places(*arguments):
        lines = format_exception(*arguments)
        for place in (ROOT, sys.prefix, sys.base_prefix):
            lines = [line.replace(f"{place}{os.sep}", "") for line in lines]
        return lines

    traceback.format_exception = without_places


def write_history(path, history):
    lines = ",\n".join(json.dumps(event, default=datetime.isoformat) for event in history)
    path.write_text(f"[\n{lines}\n]\n", encoding="utf-8")


def main(kind, folder):
    Path(folder).mkdir()
    store = Path(folder, "runs.db")
    hide_checkout()
    names = SAVERS[kind](store)
    with closing(sqlite3.connect(store, isolation_level=None)) as connection:
        connection.execute("UPDATE runs SET source = NULL WHERE name != 'handler'")
        connection.execute("VACUUM")
    for name in names:
        command = sys.executable, "-m", "durable_local", "history", name, "--json", "--store", store
        write_history(Path(folder, f"{name}.json"), json.loads(subprocess.check_output(command)))
    shutil.rmtree(f"{store}.locks", ignore_errors=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
