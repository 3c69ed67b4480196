"""Save runs for later releases to open.

    uv run tools/save_runs.py formats tests/saved/NEW-FOLDER
    uv run tools/save_runs.py retried tests/saved/NEW-FOLDER
    uv run tools/save_runs.py ordered tests/saved/NEW-FOLDER
    uv run tools/save_runs.py conversation tests/saved/NEW-FOLDER

`formats` saves each workflow of support/formats.py and additions.py twice: finished, and as its
first invocation left it. It adds those of everything.py, finished. `retried` saves each of
support/retried.py, failed and then retried. `ordered` saves that of support/ordered.py, and
`conversation` that of support/conversation.py, finished and midway.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing, suppress
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

import durable_local  # noqa: E402
from durable_core import DurableError  # noqa: E402
from durable_local import LocalRunner  # noqa: E402
from durable_local._runner.source import Source  # noqa: E402
from support import additions, answer_all, conversation, everything, formats, ordered, retried  # noqa: E402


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
    for name, handler in retried.WORKFLOWS.items():
        retried.is_broken = True
        with suppress(DurableError):
            durable_local.run(handler, name=name, store=store)
        retried.is_broken = False
        failed = LocalRunner(handler, store=store).open({}, name)
        assert failed.status == "FAILED"
        assert failed.retry(retried.RETRY_FROM.get(name)).status == "SUCCEEDED"
    return retried.WORKFLOWS


def save_ordered(store):
    assert LocalRunner(ordered.handler, store=store).start({}, "ordered").advance(1000).result
    return ["ordered"]


def save_conversation(store):
    runner = LocalRunner(conversation.handler, store=store)
    conversation.converse(runner.open({}, "midway"), conversation.MESSAGES[:2])
    assert conversation.converse(runner.open({}, "conversation")).result == conversation.RESULT
    return ["conversation"]


def hide_checkout():
    """Tracebacks name the place of this checkout, also inside blobs."""
    format_exception = traceback.format_exception

    def without_root(*arguments):
        return [line.replace(f"{ROOT}{os.sep}", "") for line in format_exception(*arguments)]

    traceback.format_exception = without_root


def main(kind, folder):
    Path(folder).mkdir()
    store = Path(folder, "runs.db")
    hide_checkout()
    savers = save_formats, save_retried, save_ordered, save_conversation
    names = {each.__name__: each for each in savers}[f"save_{kind}"](store)
    with closing(sqlite3.connect(store, isolation_level=None)) as connection:
        connection.execute("UPDATE runs SET source = NULL WHERE name != 'handler'")
        connection.execute("VACUUM")
    for name in names:
        command = sys.executable, "-m", "durable_local", "history", name, "--json", "--store", store
        history = json.loads(subprocess.check_output(command))
        lines = ",\n".join(map(json.dumps, history))
        Path(folder, f"{name}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")
    shutil.rmtree(f"{store}.locks")


if __name__ == "__main__":
    main(*sys.argv[1:])
