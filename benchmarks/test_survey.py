"""Keeps the survey working. Each job checks its own result."""

import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import pytest

from benchmarks.survey.rows import KIND_NAMES, ROWS, SMALL

ROOT = Path(__file__).resolve().parents[1]


def one_row_for_each_job():
    """Rows that differ only in their kind of input run the same job."""
    rows = {}
    for row in ROWS:
        job, _, kind = row.title.rpartition(": ")
        rows.setdefault(job if kind in KIND_NAMES.values() else row.title, row)
    return list(rows.values())


@pytest.mark.parametrize("row", one_row_for_each_job(), ids=lambda row: row.title)
def test_our_job_gives_the_right_result(row, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "tests")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    row.ours(SMALL, nullcontext())


def test_the_command_prints_the_rows_that_it_is_asked_for():
    command = [sys.executable, "-m", "benchmarks.survey", "--only", "child contexts, nested"]
    output = subprocess.check_output(command, cwd=ROOT, text=True)
    table = [line for line in output.splitlines() if line.startswith("|")]
    assert len(table) == 3
    assert table[2].startswith("| child contexts, nested: numbers | 3 / 6 / 60 |")
    assert "| - |" not in table[2]
