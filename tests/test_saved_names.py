"""A run that format 2 stored under a name goes on with the same code, and refuses other code."""

import json
import sys
import time

import pytest

from support import named_runs
from support.saved_stores import restore
from support.sqlite_inspection import query

RESULT = "18 EUR, approved by Ada"

# A fingerprint holds bytecode, so it is good for one minor version of Python.
FOLDERS = {(3, 11): "format-2-named", (3, 14): "format-2-named-python-3.14"}
PYTHON = sys.version_info[:2]
OTHER_PYTHONS = [folder for version, folder in FOLDERS.items() if version != PYTHON]

every_way = pytest.mark.parametrize("way", named_runs.WAYS)
both_stages = pytest.mark.parametrize("stage", ["waiting", "succeeded"])

EDITS = {
    "SHIPPING": ("SHIPPING = 3", "SHIPPING = 4"),
    "total_of": ("SHIPPING - discount", "SHIPPING + discount"),
    "Invoice.describe": ("{self.amount} {", "{self.amount}{"),
    # Only the map's function reaches these two.
    "TAX": ("TAX = 0.25", "TAX = 0.5"),
    "with_tax": ("math.ceil", "math.floor"),
}
"""By the name of what changes, the text before and after."""


@pytest.fixture(autouse=True)
def job_and_effects(tmp_path):
    named_runs.write_job(tmp_path)
    (tmp_path / "effects.txt").touch()


@pytest.fixture
def store(tmp_path, monkeypatch):
    """The runs that this version of Python saved."""
    if PYTHON not in FOLDERS:
        pytest.skip("no fingerprint was saved with this version of Python")
    return restore(FOLDERS[PYTHON], tmp_path, monkeypatch)


@pytest.fixture(params=OTHER_PYTHONS)
def store_of_another_python(request, tmp_path, monkeypatch):
    return restore(request.param, tmp_path, monkeypatch)


def start(way, stage, folder):
    return named_runs.start(way, f"{way}-{stage}", folder, now=time.time())


def effects_in(folder):
    return (folder / "effects.txt").read_text().splitlines()


@every_way
def test_a_waiting_run_goes_on_with_unchanged_code(way, store, tmp_path):
    named_runs.approve(f"{way}-waiting", tmp_path)
    finished = start(way, "waiting", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout) == RESULT
    assert effects_in(tmp_path) == ["charge"]


@every_way
def test_a_succeeded_run_gives_its_result_to_unchanged_code(way, store, tmp_path):
    finished = start(way, "succeeded", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout) == RESULT
    assert effects_in(tmp_path) == []


def test_comments_and_moved_lines_are_no_edit(store, tmp_path):
    named_runs.write_job(tmp_path, f"# Reviewed.\n\n{named_runs.SOURCE}")
    finished = start("command", "succeeded", tmp_path)
    assert finished.returncode == 0, finished.stderr
    assert json.loads(finished.stdout) == RESULT


@pytest.mark.slow
def test_an_edit_is_still_refused_after_the_run_was_taken_up_unchanged(store, tmp_path):
    assert "other code or data" not in start("command", "waiting", tmp_path).stderr
    named_runs.write_job(tmp_path, named_runs.SOURCE.replace(*EDITS["TAX"]))
    assert "TAX changed" in start("command", "waiting", tmp_path).stderr


@pytest.mark.parametrize(
    ("way", "stage", "edited"),
    [
        ("command", "waiting", "SHIPPING"),
        ("command", "waiting", "with_tax"),
        ("command", "succeeded", "total_of"),
        ("command", "succeeded", "TAX"),
        ("script", "waiting", "total_of"),
        ("script", "succeeded", "SHIPPING"),
        ("import", "waiting", "Invoice.describe"),
        ("import", "succeeded", "with_tax"),
    ],
)
def test_an_edit_is_refused_by_its_name(way, stage, edited, store, tmp_path):
    named_runs.approve(f"{way}-waiting", tmp_path)
    log = query(store, "SELECT * FROM log")
    named_runs.write_job(tmp_path, named_runs.SOURCE.replace(*EDITS[edited]))
    refused = start(way, stage, tmp_path)
    assert refused.returncode != 0
    assert f"{edited} changed" in refused.stderr
    assert effects_in(tmp_path) == []
    assert query(store, "SELECT * FROM log") == log


@both_stages
def test_another_python_counts_as_other_code(stage, store_of_another_python, tmp_path):
    named_runs.approve("command-waiting", tmp_path)
    refused = start("command", stage, tmp_path)
    assert refused.returncode != 0
    assert "other code or data" in refused.stderr
    assert effects_in(tmp_path) == []


def test_a_waiting_run_can_be_resumed_on_another_python(store_of_another_python, tmp_path):
    named_runs.approve("import-waiting", tmp_path)
    program = """
import durable_local, job
print(durable_local.run(job.handler, name="import-waiting", store="runs.db", retry=True))
"""
    finished = named_runs.run_program(program, [], tmp_path, now=time.time())
    assert finished.stdout.strip() == RESULT, finished.stderr
    assert effects_in(tmp_path) == ["charge"]
