"""A project is edited at random. The cache agrees with a plain loop, and misses only then."""

import importlib
import sys
from contextlib import chdir
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import durable_parallel as dp
from durable_local import cached_map
from support import edited
from support.processes import python

edits = st.lists(st.sampled_from([*edited.KNOBS, None, None, None]), min_size=1, max_size=6)


def load_afresh():
    for name in [name for name in sys.modules if name.startswith("edited_")]:
        del sys.modules[name]
    importlib.invalidate_caches()
    return importlib.import_module("edited_main").score


def runs():
    return len(Path("calls.log").read_text().split())


@settings(max_examples=settings().max_examples // 10)
@given(edits)
@example([None, *edited.KNOBS, None])
def test_no_edit_gives_a_stale_result_and_no_harmless_one_a_miss(tmp_path_factory, edits):
    folder, knobs, harmless = tmp_path_factory.mktemp("project"), dict.fromkeys(edited.KNOBS, 1), 0
    with chdir(folder), pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        patch.setattr(sys, "dont_write_bytecode", True)
        Path("calls.log").touch()
        for turn, edit in enumerate(["helper", *edits], 2):
            if edit is None:
                harmless += 1
            else:
                knobs[edit] = turn
            patch.setenv("EDITED", str(knobs["variable"]))
            edited.lay_out(folder, knobs, harmless)
            before = runs()
            found = cached_map(load_afresh(), range(4), workers=dp.Threads(2))
            assert (runs() == before) == (edit is None), edit
            assert found == list(map(load_afresh(), range(4))), edit


def test_on_processes_a_new_program_reuses_all_and_notices_each_kind_of_file(tmp_path):
    program = """
import durable_local, durable_parallel as dp, edited_main as main, pathlib
def attempt():
    found = durable_local.cached_map(main.score, range(4), workers=dp.Processes(1))
    main.load.cache_clear()
    assert found == list(map(main.score, range(4)))
attempt()
for name in sys.argv[1:]:
    pathlib.Path(name).write_text("edited")
    attempt()
"""
    edited.lay_out(tmp_path, dict.fromkeys(edited.KNOBS, 1), 0)
    files = ["data/loader.txt", "data/file1.txt", "named.txt", "listed/new"]
    said = [
        python(
            "-c",
            f"import sys\n{program}",
            *each,
            cwd=tmp_path,
            env={"EDITED": "1", "PYTHONHASHSEED": seed},
        )
        for seed, each in [("1", []), ("2", files)]
    ]
    assert [each.returncode for each in said] == [0, 0], said[-1].stderr
    lines = [line for line in said[1].stderr.splitlines() if "reused" in line]
    assert lines[0] == "score: reused 4 of 4 results"
    assert "reused 0 of 4 results: data/loader.txt changed" in lines[1]
