"""A program's first cached map starts its workers while it imports the rest of the cache."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, sys
import durable_local

starts = []

def note_start(event, arguments):
    if event == "subprocess.Popen":
        starts.append("late" if "durable_local._cache.session" in sys.modules else "early")

def double(number):
    return 2 * number

def triple(number):
    return 3 * number

sys.addaudithook(note_start)
fn = globals()[sys.argv[1]]
options = json.loads(sys.argv[2])
results = durable_local.cached_map(fn, [1, 2], workers=1, store="runs.db", **options)
print(json.dumps({"results": results, "starts": starts}))
"""


def run_program(folder, function, **options):
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", function, json.dumps(options)]
    ended = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, timeout=60)
    return json.loads(ended.stdout)


@pytest.mark.slow
def test_only_a_new_function_starts_a_worker_early_and_that_worker_runs_it(tmp_path):
    assert run_program(tmp_path, "double") == {"results": [2, 4], "starts": ["early"]}
    assert run_program(tmp_path, "double") == {"results": [2, 4], "starts": []}
    assert run_program(tmp_path, "triple") == {"results": [3, 6], "starts": ["early"]}


def test_a_refresh_starts_no_worker_that_it_would_replace(tmp_path):
    assert run_program(tmp_path, "double", refresh=True) == {"results": [2, 4], "starts": ["late"]}
