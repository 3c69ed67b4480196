"""Runs the examples of the README and the docs. docs/contributing.md says how to write them."""

import ast
import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

import botocore.session
import pytest

from support import EXAMPLES, PATIENCE, ROOT
from support.pages import CONTENTS, PAGES, README, blocks
from support.processes import python

DURATION = re.compile(r"[\d.]+ m?s\b")
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") or blocks(page, "console")]


def name(path):
    return path.name


@pytest.fixture
def clone(tmp_path):
    """Like the top of a checkout, but with room to write."""
    for entry in ("docs", "packages", "uv.lock"):
        (tmp_path / entry).symlink_to(ROOT / entry)
    return tmp_path


def shell(command, folder, codes=(0, 3)):  # 3 is waiting
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    finished = subprocess.run(
        command.removeprefix("uv run "),  # the tests are already in that environment
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=2 * PATIENCE,
    )
    assert finished.returncode in codes, f"$ {command}\n{finished.stdout}"
    return finished.stdout


@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name)
def test_a_pages_examples_do_what_they_show(page, clone):
    script = ""
    for code in blocks(page, "python"):
        if file := re.match(r"# (\w+\.py)\n", code):
            (clone / file[1]).write_text(code, encoding="utf-8")
        else:
            script += code
    (clone / "page.py").write_text(script, encoding="utf-8")
    finished = python("page.py", cwd=clone)
    assert finished.returncode == 0, finished.stderr

    for exchange in re.split(r"(?m)^\$ ", "".join(blocks(page, "console")))[1:]:
        command, _, shown = exchange.partition("\n")
        output = shell(command, clone)
        timeless = (DURATION.sub("TIME", text) for text in (shown, output))
        assert doctest.OutputChecker().check_output(*timeless, doctest.ELLIPSIS), output


def test_the_readmes_first_command_is_that_of_an_example():
    first = blocks(README, "sh")[0].splitlines()[0].removeprefix("uv run --no-dev ")
    assert f"    {first}\n" in (EXAMPLES / "code_stats.py").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("example", sorted(EXAMPLES.glob("*.py")), ids=name)
def test_the_commands_at_the_top_of_an_example_work(example, clone):
    commands = re.findall(
        r"(?m)^\s*((?:durable|python) .*)", ast.get_docstring(ast.parse(example.read_bytes()))
    )
    for command in commands[:-1]:
        shell(command, clone)
    assert shell(commands[-1], clone, codes=[0]).strip()


def _anchor(heading):
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?=[\w./-]*[#)])([^#)]*)#?([^)]*)\)", text):
        file = page.parent / target if target else page
        assert file.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", file.read_text(encoding="utf-8")) if anchor else []
        assert not anchor or anchor in [_anchor(each) for each in headings], anchor


def test_the_contents_page_links_to_every_other_page():
    contents = CONTENTS.read_text(encoding="utf-8")
    for page in PAGES:
        if page not in (README, CONTENTS):
            assert f"]({page.name})" in contents, f"docs/index.md does not link to {page.name}"


def test_each_call_to_lambda_has_a_permission_and_a_resource_in_the_manual():
    client = botocore.session.get_session().get_service_model("lambda")
    source = "".join(file.read_text() for file in ROOT.glob("packages/*/src/**/*.py"))
    rows = (ROOT / "docs" / "deploying.md").read_text().splitlines()
    actions = [
        action
        for action in client.operation_names
        if "Durable" in action and botocore.xform_name(action) in source
    ]
    assert "StopDurableExecution" in actions
    for action in actions:
        # The client and the commands each have a table.
        its_rows = [row for row in rows if f"`lambda:{action}`" in row]
        assert its_rows, action
        for row in its_rows:
            assert "`FUNCTION:*`" in row.split("|")[2]
