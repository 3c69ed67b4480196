"""A cache that 1476b17 filled must open. Its results may be reused, or computed again."""

import json
import shutil

import pytest

from support import ROOT
from support.command_line import cli
from support.processes import python
from support.saved_stores import SAVED

SOURCE = (ROOT / "tests" / "support" / "cached_job.py").read_text(encoding="utf-8")
RECIPROCALS = ["1/2", "1/4"]


@pytest.fixture(autouse=True)
def saved_cache(tmp_path):
    shutil.copytree(SAVED / "format-2-cache", tmp_path, dirs_exist_ok=True)
    (tmp_path / "runs.db.cache").chmod(0o700)  # git keeps no modes, and a shared cache is refused


def results_of(source, folder):
    (folder / "job.py").write_text(source, encoding="utf-8")
    finished = python("job.py", cwd=folder)
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def test_unchanged_code_gets_the_right_results(tmp_path):
    assert results_of(SOURCE, tmp_path) == [[1, 4, 9], RECIPROCALS]


@pytest.mark.slow
def test_edited_code_gets_no_saved_result(tmp_path):
    edited = SOURCE.replace("POWER = 2", "POWER = 3")
    assert results_of(edited, tmp_path) == [[1, 8, 27], RECIPROCALS]


@pytest.mark.slow
def test_it_can_be_pruned_and_then_used(tmp_path):
    cli("prune", "--cache", "--store", tmp_path / "runs.db")
    assert results_of(SOURCE, tmp_path) == [[1, 4, 9], RECIPROCALS]
