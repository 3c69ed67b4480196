import json
import os
import runpy
import shutil
import sysconfig
import threading
import zlib
from pathlib import Path

import pytest

from durable_local import Faults
from support import EXAMPLES, PATIENCE
from support.command_line import cli
from support.http_servers import serving
from support.processes import TESTS, started


@pytest.fixture
def example(durable_runner):
    def runner(name, **options):
        return durable_runner(runpy.run_path(str(EXAMPLES / f"{name}.py"))["handler"], **options)

    return runner


def test_code_stats_counts_every_function_and_lists_what_will_not_parse(example, tmp_path):
    (tmp_path / "tests").mkdir()
    files = {
        "a.py": b"def f(x):\n  async def g(): return 1 if x else 2\n  for _ in x: pass\n",
        "tests/windows.py": b"\xef\xbb\xbfclass A:\r\n  def m(self): pass\r\n",
        "latin.py": b"# coding: latin-1\ndef caf\xe9(): '\\d'\n",
        "broken.py": b"def (",
        "binary.py": b"\0\xff",
        "notes.txt": b"def ignored(): pass",
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    result = example("code_stats").run({"root": str(tmp_path)}).result
    assert (result["files"], result["functions"]) == (5, 4)
    assert result["unreadable"] == ["binary.py", "broken.py"]
    assert result["most_complex"][0] == {"complexity": 3, "name": "f", "file": "a.py", "line": 1}


# Each process notes the files that it opens to parse, and stops at one of them until it is told.
SPY = """
import os, sys
def note(event, arguments):
    if event == "open" and f"{os.sep}library{os.sep}" in (path := str(arguments[0])):
        from support import Flag, Tally
        Tally("tally")(os.path.basename(path))
        if path.endswith("pdb.py"):
            Flag("flag-0").set()
            Flag("flag-1").wait()
sys.addaudithook(note)
"""


@pytest.mark.slow
def test_code_stats_is_killed_resumed_and_retried_for_one_file(tmp_path, new_flag, tally):
    (library := tmp_path / "library").mkdir()
    for file in Path(sysconfig.get_path("stdlib")).glob("[a-p]*.py"):
        shutil.copy(file, library)
    source = (library / "glob.py").read_bytes()
    (library / "glob.py").write_text("def (")
    (tmp_path / "sitecustomize.py").write_text(SPY)
    reached, release = new_flag(), new_flag()
    options = {"cwd": tmp_path, "env": {"PYTHONPATH": f"{tmp_path}{os.pathsep}{TESTS}"}}
    event = json.dumps({"root": str(library)})
    command = "run", EXAMPLES / "code_stats.py", "--name", "stats", "--input", event

    with started("-m", "durable_local", *command, **options):
        reached.wait()
        assert any("✗" in cli("show", "stats", **options).stdout for _ in range(PATIENCE))
    release.set()
    first = json.loads(cli(*command, **options).stdout)
    assert (first["unreadable"], tally["glob.py"], tally["pdb.py"]) == (["glob.py"], 1, 2)

    (library / "glob.py").write_bytes(source)
    before = len(tally.marks)
    second = json.loads(cli("retry", "stats", "--failed", **options).stdout)
    assert (second["unreadable"], tally.marks[before:]) == ([], ["glob.py"])
    assert second["functions"] > first["functions"]


def test_code_stats_refuses_a_missing_folder(example, tmp_path):
    assert "not a folder" in example("code_stats").run({"root": str(tmp_path / "no")}).error.message


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        ('{"approved": true, "by": "ops"}', {"status": "approved", "by": "ops", "charged": "2.50"}),
        ('{"approved": false, "by": "ops"}', {"status": "rejected"}),
        (None, {"status": "expired"}),
    ],
)
def test_an_order_is_undone_unless_it_is_approved(example, answer, result):
    run = example("order_approval", faults=Faults(replay_always=True)).run(
        {"id": "A", "total": "2.50"}
    )
    assert run.operation("charge").attempts == 2
    if answer:
        run.callback("approval").succeed(answer)
    assert run.advance(3 * 86400).result == result
    undone = [each.name for each in run.operations if each.name in ("refund", "release")]
    assert undone == ([] if result["status"] == "approved" else ["refund", "release"])


def test_the_pipeline_reports_or_takes_its_failure_route(example, tmp_path):
    (file := tmp_path / "data").write_bytes(data := b"ab" * 5000)
    report = example("pipeline").run({"file": str(file)}).result
    assert (report["bytes"], report["compressed"]["zlib"]) == (10_000, len(zlib.compress(data)))
    assert "No such file" in example("pipeline").run({"file": str(tmp_path / "no")}).result["error"]


def test_fan_out_runs_the_whole_tree(example):
    run = example("fan_out").run({"stop": 10_000, "piece_size": 1000, "machines": 4})
    assert run.result == 1229
    assert [each.type for each in run.operations].count("CHAINED_INVOKE") == 4


@pytest.mark.parametrize(
    ("answer", "status"), [("approve", "done"), ("cancel", "cancelled"), (None, "expired")]
)
def test_the_agent_books_only_if_it_is_approved(example, answer, status):
    run = example("agent").run()
    if answer:
        run.callback(answer).succeed("yes")
    assert run.advance(3 * 86400).result["status"] == status
    assert ("book" in [each.name for each in run.operations]) == (status == "done")


@pytest.mark.slow
def test_a_killed_agent_repeats_no_stored_call(tmp_path):
    pretend = runpy.run_path(str(EXAMPLES / "agent.py"))["pretend"]
    calls, is_midway, was_killed = [], threading.Event(), threading.Event()

    def respond(request):
        calls.append(name := request.path.strip("/"))
        if calls.count("model") == 2 and not was_killed.is_set():
            is_midway.set()
            was_killed.wait(PATIENCE)
        return 200, pretend(name, request.json), {}

    with serving(respond) as url:
        command = "run", EXAMPLES / "agent.py", "--name", "a", "--input", json.dumps({"url": url})
        with started("-m", "durable_local", *command, cwd=tmp_path):
            assert is_midway.wait(PATIENCE)
        was_killed.set()
        cli(*command, cwd=tmp_path, code=3)
    assert calls == ["model", "weather", "weather", "weather", "model", "model"]
