"""The cache and a known run name count the code that really ran, predicted or not."""

import inspect
import os
import py_compile
import re
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached_map
from support.processes import python, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

PROGRAM = """
import sys, durable_local, durable_parallel as dp, main
workers = dp.Threads(1) if sys.argv[1] == "threads" else dp.Processes(1)
exec(sys.argv[2])
print(durable_local.cached_map(main.f, [1, 2], workers=workers, inputs=[]))
"""
BY_NAME = "import importlib\ndef f(n): return importlib.import_module('plugin').{}\n"
PLUGIN = "RATE = 2\ndef scale(n): return RATE * n\ndef unused(): return 'a'\n"
JOB = """
import importlib, os, durable_local
def job(event, ctx):
    answer = ctx.step(lambda: importlib.import_module("plugin").scale(1), name="work")
    ctx.step(lambda: os.path.exists("die") and os._exit(9), name="later")
    return answer
print(durable_local.run(job, name="nightly"))
"""
on_both = pytest.mark.parametrize("kind", ["threads", "processes"])


def project(**modules):
    for name, source in modules.items():
        write(Path(f"{name}.py"), source)


def edit(name, old, new):
    source = Path(name).read_text()
    assert old in source
    Path(name).write_text(source.replace(old, new))


def call(kind="processes", before=""):
    done = python("-B", "-c", PROGRAM, kind, before)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.slow
@on_both
def test_an_unpredicted_function_counts_but_comments_and_unused_functions_do_not(kind):
    project(main=BY_NAME.format("scale(n)"), plugin=PLUGIN)
    call(kind)
    edit("plugin.py", "'a'", "'b'  # a comment")
    assert "reused 2" in call(kind).stderr
    edit("plugin.py", "RATE * n", "RATE + n")
    done = call(kind)
    assert done.stdout == "[3, 4]\n"
    assert "plugin.scale changed" in done.stderr


KEEPING_PLUGIN = """
KEPT = {}
RATE = (lambda: 2)()
def scale(n): return KEPT.setdefault(n, RATE * n)
def unused(): return 'a'
"""


@pytest.mark.slow
def test_on_threads_an_imported_module_counts_as_its_import_left_it():
    project(main=BY_NAME.format("scale(n)"), plugin=KEEPING_PLUGIN)
    call("threads")
    edit("plugin.py", "'a'", "'b'")
    assert "reused 2" in call("threads").stderr
    edit("plugin.py", "lambda: 2", "lambda: 30")
    assert call("threads").stdout == "[30, 60]\n"
    assert "reused 2" in call("threads").stderr
    assert call("threads", before="import plugin; plugin.KEPT[1] = 7").stdout == "[7, 60]\n"


@pytest.mark.slow
def test_a_module_counts_when_only_its_constant_is_used():
    project(main=BY_NAME.format("RATE"), plugin=PLUGIN)
    call()
    edit("plugin.py", "RATE = 2", "RATE = 30")
    assert call().stdout == "[30, 30]\n"


@pytest.mark.slow
def test_a_lambda_that_only_a_library_holds_counts():
    project(
        main="import codecs, plugin as _\ndef f(n): return codecs.encode('', 'mine')",
        plugin="""
        import codecs
        INFO = codecs.CodecInfo(lambda text: (helper(), 0), None)
        codecs.register(lambda name: INFO if name == "mine" else None)
        def helper(): return 1
        """,
    )
    call("threads")
    assert "reused 2" in call("threads").stderr
    edit("plugin.py", "(helper(), 0)", "(helper() + 1, 0)")
    assert call("threads").stdout == "[2, 2]\n"


@pytest.mark.slow
def test_a_module_that_was_missing_counts():
    project(main="from importlib.util import find_spec\ndef f(n): return bool(find_spec('plugin'))")
    call()
    project(plugin="")
    assert call().stdout == "[True, True]\n"


@pytest.mark.slow
def test_a_module_saved_after_its_import_is_named_and_its_results_are_not_stored():
    project(main="import plugin\ndef f(n): return plugin.scale(n)", plugin=PLUGIN)
    edited = PLUGIN.replace("RATE * n", "999")
    done = call(before=f"open('plugin.py', 'w').write({edited!r})")
    assert "plugin was edited after it was imported" in done.stderr
    project(plugin=PLUGIN)
    assert call().stdout == "[2, 4]\n"


@pytest.mark.slow
def test_a_result_of_stale_bytecode_is_not_filed_under_the_new_source():
    project(main=BY_NAME.format("os.sep2"), plugin="import os\nos.sep2 = 1\n")
    bytecode = py_compile.compile("plugin.py")
    compiled_at = os.stat("plugin.py").st_mtime_ns
    edit("plugin.py", "= 1", "= 2")
    os.utime("plugin.py", ns=(compiled_at, compiled_at))
    assert call().stdout == "[1, 1]\n"
    os.remove(bytecode)
    assert call().stdout == "[2, 2]\n"


@pytest.mark.slow
@pytest.mark.parametrize("has_record", [True, False])
def test_a_dependency_of_a_library_counts(has_record):
    site = Path("site-packages").absolute()
    (site / "engine-1.0.dist-info").mkdir(parents=True)
    if has_record:
        write(site / "engine-1.0.dist-info/RECORD", "engine.py,,\n")
    write(site / "engine.py", "ANSWER = 1")
    write(site / "front.py", "def solve():\n    import engine\n    return engine.ANSWER")
    project(
        main=f"import sys; sys.path.append({str(site)!r})\n"
        "import front\ndef f(n): return front.solve()"
    )
    call()
    assert "reused 2" in call().stderr
    write(site / "engine.py", "ANSWER = 22")
    (site / "engine-1.0.dist-info").rename(site / "engine-2.0.dist-info")
    assert call().stdout == "[22, 22]\n"


def bystander(a, b=2):
    return a + b


def look_at_bystander(n):
    return str(inspect.signature(bystander))


def test_threads_leave_the_process_as_it_was():
    def hooks():
        in_importlib = vars(sys.modules["importlib._bootstrap"]).values()
        return [*sys.meta_path, SourceFileLoader.get_code, *in_importlib]

    bystander(1)
    code = bystander.__code__
    before = hooks()
    assert cached_map(look_at_bystander, [1], workers=dp.Threads(1)) == ["(a, b=2)"]
    assert bystander.__code__ is code
    assert hooks() == before


@pytest.mark.slow
def test_a_known_name_is_refused_only_after_an_edit_to_what_it_reached():
    project(job=JOB, plugin=PLUGIN)
    python("-B", "job.py")
    edit("plugin.py", "'a'", "'b'  # a comment")
    again = python("-B", "job.py")
    assert again.stdout == "2\n"
    assert re.search(r"was computed on \d{4}-\d\d-\d\d \d\d:\d\d", again.stderr)
    edit("plugin.py", "RATE * n", "RATE + n")
    assert "other code or data: plugin.scale changed" in python("-B", "job.py").stderr


def test_a_killed_run_remembers_what_it_had_reached():
    project(job=JOB, plugin=PLUGIN)
    Path("die").touch()
    assert python("-B", "job.py").returncode == 9
    edit("plugin.py", "RATE = 2", "RATE = 3")
    assert re.search("other code or data: .*plugin.RATE", python("-B", "job.py").stderr)
