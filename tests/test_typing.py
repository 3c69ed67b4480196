import pytest

from support import ROOT
from support.processes import python


@pytest.mark.slow
def test_results_are_typed_and_wrong_types_are_rejected():
    checked = python("-m", "mypy", "tests/typed_program.py", cwd=ROOT)  # strict, by pyproject.toml
    assert checked.returncode == 0, checked.stdout
