from support import ROOT
from support.processes import python


def test_results_are_typed_and_wrong_types_are_rejected(tmp_path):
    checked = python("-m", "mypy", "--strict", ROOT / "tests" / "typed_program.py", cwd=tmp_path)
    assert checked.returncode == 0, checked.stdout
