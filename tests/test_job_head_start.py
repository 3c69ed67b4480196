"""A new job starts its workers while it imports the runner, and a wrong guess costs only time."""

import json
import subprocess
import sys

import pytest

PROGRAM = """
import json, os, sys
import durable_local
import durable_parallel as dp
import psutil

starts = []

def note_start(event, arguments):
    if event == "subprocess.Popen":
        starts.append("late" if "durable_local._runner.jobs" in sys.modules else "early")

def is_hash_random(number):
    return sys.flags.hash_randomization

def handler(event, ctx):
    if event == "set a variable":
        os.environ["PYTHONHASHSEED"] = "0"
    if event == "run no map":
        return None
    return list(dp.imap(ctx, is_hash_random, [1], workers=dp.Processes()))

os.environ.pop("PYTHONHASHSEED", None)
sys.addaudithook(note_start)
result = durable_local.run(handler, sys.argv[1], name="job", store="runs.db")
children = len(psutil.Process().children())
print(json.dumps({"result": result, "starts": sorted(set(starts)), "children": children}))
"""


def run_program(folder, event):
    (folder / "program.py").write_text(PROGRAM)
    command = [sys.executable, "program.py", event]
    ended = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, timeout=60)
    return json.loads(ended.stdout)


@pytest.mark.slow
def test_new_job_runs_its_map_on_workers_that_started_early(tmp_path):
    report = run_program(tmp_path, "run a map")
    assert report["result"] == [1]
    assert report["starts"] == ["early"]


@pytest.mark.slow
def test_job_that_has_ended_starts_no_worker(tmp_path):
    run_program(tmp_path, "run a map")
    assert run_program(tmp_path, "run a map")["starts"] == []


@pytest.mark.slow
def test_variable_that_the_handler_sets_counts_at_its_workers_start(tmp_path):
    report = run_program(tmp_path, "set a variable")
    assert report["result"] == [0]
    assert report["starts"] == ["early", "late"]
    assert report["children"] == 1


def test_workers_that_the_job_never_used_end_with_it(tmp_path):
    report = run_program(tmp_path, "run no map")
    assert report["starts"] == ["early"]
    assert report["children"] == 0
