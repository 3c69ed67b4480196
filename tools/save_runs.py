"""Save runs of the workflows in support/formats.py and additions.py, for later releases to open.

    uv run tools/save_runs.py tests/saved/NEW-FOLDER [WORKFLOW ...]

Each is saved twice: finished, and as its first invocation left it.
"""

import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from durable_local import LocalRunner  # noqa: E402
from support import additions, answer_all, formats  # noqa: E402

WORKFLOWS = formats.WORKFLOWS | additions.WORKFLOWS


def main(folder, *names):
    Path(folder).mkdir()
    store = Path(folder, "runs.db")
    for name in names or WORKFLOWS:
        runner = LocalRunner(WORKFLOWS[name], store=store, **formats.settings(name))
        assert runner.start({}, f"{name}-midway").status == "RUNNING"
        assert answer_all(runner.run({}, name)).status == "SUCCEEDED"
    with closing(sqlite3.connect(store, isolation_level=None)) as connection:
        # Tracebacks hold the place of this checkout.
        connection.execute("UPDATE log SET entries = replace(entries, ?, '')", [f"{ROOT}{os.sep}"])
        connection.execute("VACUUM")
    for name in names or WORKFLOWS:
        command = sys.executable, "-m", "durable_local", "history", name, "--json", "--store", store
        history = json.loads(subprocess.check_output(command))
        lines = ",\n".join(map(json.dumps, history))
        Path(folder, f"{name}.json").write_text(f"[\n{lines}\n]\n", encoding="utf-8")
    shutil.rmtree(f"{store}.locks")


if __name__ == "__main__":
    main(*sys.argv[1:])
