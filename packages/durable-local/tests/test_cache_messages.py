"""What cached calls say on stderr."""

import os
import pty
import sys
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached_map
from durable_local._cache.messages import CallMessages
from durable_local._cache.tally import Tally
from support.processes import python

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

SETUP = """
import warnings
warnings.filterwarnings("ignore", module="joblib")  # It warns where there are no semaphores.
import socket, joblib, durable_local, durable_parallel as dp
from pathlib import Path
server = socket.create_server(("127.0.0.1", 0))
def work(item):
    if isinstance(item, str):
        return Path(item).read_text()
    if isinstance(item, tuple):
        socket.create_connection(item).close()
def call(item, **options):
    durable_local.cached_map(work, [item], workers=1, **options)
"""


def lines_of(source):
    Path("job.py").write_text(SETUP + source, encoding="utf-8")
    done = python("job.py")
    assert done.returncode == 0, done.stderr
    return done.stderr.splitlines()


def read(name):
    with open(name) as file:
        return file.read()


def test_a_quick_call_says_one_line(capsys):
    cached_map(abs, range(4), workers=dp.Threads(1))
    assert capsys.readouterr().err == "abs: reused 0 of 4 results: none is stored yet\n"


def test_one_items_reason_is_not_given_for_the_others(capsys):
    for name in "abc":
        Path(name).write_text(name)
    cached_map(read, ["a"], workers=dp.Threads(1))
    Path("a").write_text("edited")
    cached_map(read, ["a", "b", "c"], workers=dp.Threads(1))
    last = capsys.readouterr().err.splitlines()[-1]
    assert last == "read: reused 0 of 3 results: a changed (1 item); 2 items are new"


@pytest.mark.slow
def test_a_loop_of_calls_says_what_is_new_and_then_its_total():
    lines = lines_of("""
Path("a.txt").write_text("one")
call("a.txt")
for n in range(20):
    call(n % 10)
Path("a.txt").write_text("three")
call("a.txt")
for n in range(8):
    call(server.getsockname())
""")
    assert len(lines) < 10
    assert any(line.endswith("a.txt changed") for line in lines)
    assert sum("will not be reused" in line for line in lines) == 1
    assert lines[-1].startswith("work: reused ")
    assert lines[-1].endswith(" of 30 results in 30 calls")


@pytest.mark.slow
def test_a_loop_of_parallel_calls_ends_with_its_total():
    lines = lines_of("""
durable_local.register_joblib()
for n in range(30):
    joblib.Parallel(2, backend="durable")(joblib.delayed(abs)(k) for k in range(2))
""")
    assert len(lines) < 8
    assert lines[-1] == "joblib: reused 58 of 60 results in 30 calls"


@pytest.mark.slow
def test_without_progress_only_a_warning_is_given():
    lines = lines_of("""
durable_local.register_joblib()
with joblib.parallel_config(backend="durable", progress=False):
    joblib.Parallel(2)([joblib.delayed(abs)(1)])
for item in [*range(5), server.getsockname(), server.getsockname()]:
    call(item, progress=False)
""")
    assert len(lines) == 1, lines
    assert "pass max_age" in lines[0]


def test_the_rate_leaves_out_the_workers_start_and_reused_items(monkeypatch):
    clock = iter([0.0, 12.0, 12.0, 14.0])  # Two workers take 10 s to start, and an item takes 2 s.
    with monkeypatch.context() as patch:
        patch.setattr(
            "durable_local._cache.tally.time", type("Time", (), {"monotonic": clock.__next__})
        )
        tally = Tally()
        tally.note_hits(1000, is_stale=False)
        tally.note_computed(1, 2.0)
        tally.note_computed(1, 2.0)
        assert tally.items_per_second() == 1
        tally.note_computed(2, 2.0)
        assert tally.items_per_second() == 1


def test_a_terminal_gets_a_bar_that_is_cleared_at_the_end(monkeypatch):
    screen, device = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    with open(screen, "rb"), open(device, "w") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", terminal)
        tally = Tally()
        tally.note_hits(1, is_stale=False)
        messages = CallMessages("f", tally)
        messages.update(4)
        shown = os.read(screen, 1000)
        messages.close()
        terminal.write("$")
        terminal.flush()
        while not shown.endswith(b"$"):
            shown += os.read(screen, 1000)
    assert b"f [######------------------] 1/4" in shown
    assert shown.endswith(b"\r\x1b[K$")
