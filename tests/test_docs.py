"""Runs the examples of the README and the docs. docs/contributing.md says how to write them."""

import ast
import doctest
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import botocore.session
import pytest

from support import EXAMPLES, PATIENCE, ROOT
from support.manual_pages import (
    CONTENTS,
    PAGES,
    README,
    apply_diff,
    blocks,
    blocks_in_order,
    file_named_in,
)
from support.processes import python

DURATION = re.compile(r"[\d.]+ m?s\b")
WITH_EXAMPLES = [page for page in PAGES if blocks(page, "python") or blocks(page, "console")]
TUTORIALS = [page for page in PAGES if page.name.startswith("tutorial-")]
PROGRAMS = Path(sys.executable).parent
# A shell either becomes the command, and is killed itself, or reports the signal in its exit code.
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


def name(path):
    return path.name


@pytest.fixture
def clone(tmp_path):
    """Like the top of a checkout, but with room to write."""
    for entry in ("docs", "packages", "uv.lock"):
        (tmp_path / entry).symlink_to(ROOT / entry)
    return tmp_path


def shell(command, folder, codes=(0, 3), programs=PROGRAMS):  # 3 is waiting
    finished = subprocess.run(
        command.removeprefix("uv run "),  # the tests are already in that environment
        shell=True,
        cwd=folder,
        env=os.environ | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        timeout=2 * PATIENCE,
    )
    assert finished.returncode in codes, f"$ {command}\n{finished.stdout}"
    return finished.stdout


def check_console(block, folder, programs):
    """Run each command of a `console` block, and compare its output with what the block shows."""
    for exchange in re.split(r"(?m)^\$ ", block)[1:]:
        command, _, shown = exchange.partition("\n")
        if shown.endswith("Killed\n"):
            # The shell prints that word, and not every shell does. The exit code says the same.
            shown = shown.removesuffix("Killed\n")
            output = shell(command, folder, KILLED, programs).removesuffix("Killed\n")
        else:
            output = shell(command, folder, programs=programs)
        timeless = (DURATION.sub("TIME", text) for text in (shown, output))
        matches = doctest.OutputChecker().check_output(*timeless, doctest.ELLIPSIS)
        assert matches, f"$ {command}\n{output}"


def follow(page, folder, programs=PROGRAMS):
    """Save files, edit them and run commands, in the order in which the page shows them."""
    for language, block in blocks_in_order(page):
        file_name = file_named_in(block)
        if language == "python" and file_name:
            (folder / file_name).write_text(block, encoding="utf-8")
        elif language == "diff":
            assert file_name, f"This edit does not name its file:\n{block}"
            apply_diff(block, folder / file_name)
        elif language == "console":
            check_console(block, folder, programs)


def run_script(page, folder):
    """Run, as one script, the `python` blocks that are not files. It may import the files."""
    script = "".join(block for block in blocks(page, "python") if not file_named_in(block))
    if not script:
        return
    for block in reversed(blocks(page, "python")):  # so that a file's first version is left
        if file_name := file_named_in(block):
            (folder / file_name).write_text(block, encoding="utf-8")
    (folder / "page.py").write_text(script, encoding="utf-8")
    finished = python("page.py", cwd=folder)
    assert finished.returncode == 0, finished.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name)
def test_a_pages_examples_do_what_they_show(page, clone):
    run_script(page, clone)
    follow(page, clone)


@pytest.mark.slow
@pytest.mark.parametrize("page", TUTORIALS, ids=name)
def test_a_tutorial_needs_only_what_it_installs(page, repository, offline, tmp_path):
    setup = blocks(page, "sh")[0].replace("/path/to/your/clone", str(repository))
    # uv takes pip's place, since it can build our packages with no index. pip knows nothing of
    # uv's workspace, so uv must not use it either.
    setup = setup.replace("-m venv", "-m venv --without-pip")
    setup = setup.replace("pip install", '"${UV:-uv}" pip install --no-sources --python .venv')
    path = f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"
    subprocess.run(["bash", "-ec", setup], cwd=tmp_path, env=offline | {"PATH": path}, check=True)

    (project,) = tmp_path.iterdir()
    follow(page, project, programs=project / ".venv" / "bin")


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


def test_the_readmes_test_command_is_the_one_that_ci_runs():
    test_command = blocks(README, "sh")[0].splitlines()[1]
    assert test_command in (ROOT / ".ci" / "run").read_text().splitlines()
