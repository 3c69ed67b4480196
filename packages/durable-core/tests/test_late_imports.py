"""A stored value's class must be one that a fresh process has, though replay skips steps."""

import pytest

from support.processes import output_of, write

SHAPES = "import dataclasses\n@dataclasses.dataclass\nclass Box:\n    side: int\n"
LOAD = """
    def load(*_):
        from shapes import Box
        return Box(3)

    def touch(*_):
        import shapes

    def outcome(body):
        finished = run(body)
        return finished.error.message if finished.error else finished.result
"""


def outcome_of(tmp_path, source):
    write(tmp_path / "shapes.py", SHAPES)
    return output_of(tmp_path, f"{LOAD}\n    {source}")


@pytest.mark.parametrize(
    "body",
    [
        "c.step(load).side",
        "c.step(touch) or c.step(load).side",
        "c.run_in_child_context(load).side",
        "c.run_in_child_context(lambda c: touch() or c.wait(1)) or c.step(load).side",
        "dp.map_steps(c, load, [0], workers=ONE).success_count",
        "c.step(touch) or dp.map_steps(c, load, [0], workers=ONE).success_count",
    ],
)
def test_it_is_refused_as_it_is_stored_and_the_remedy_works_in_the_same_process(tmp_path, body):
    attempt = f"print(outcome(lambda c: {body}))"
    refusal, result = outcome_of(tmp_path, f"{attempt}; import shapes; {attempt}").splitlines()
    assert "cannot store its result" in refusal
    assert "Add `import shapes` to the top" in refusal
    assert result in ("3", "1")


@pytest.mark.parametrize(
    "body",
    [
        "touch() or c.wait(1) or c.step(load).side",
        "c.run_in_child_context(lambda c: touch() or c.wait(1) or c.step(load).side)",
        "touch() or dp.map_steps(c, load, [0], workers=ONE).results()[0].side",
    ],
)
def test_it_is_stored_if_code_that_replay_runs_has_imported_it(tmp_path, body):
    assert outcome_of(tmp_path, f"print(outcome(lambda c: {body}))") == "3"
