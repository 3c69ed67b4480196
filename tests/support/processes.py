"""Programs that a test starts, and the workers that they start in turn."""

import os
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support import PATIENCE

TESTS = Path(__file__).parents[1]
AS_ON_LAMBDA = str(TESTS / "support" / "no_shm")


def write(path, source):
    path.write_text(textwrap.dedent(source), encoding="utf-8")
    return path


@contextmanager
def started(*arguments, **options):
    """This Python, with no /dev/shm. It is killed if it outlives the block."""
    env = os.environ | {"PYTHONPATH": os.pathsep.join([AS_ON_LAMBDA, str(TESTS)])}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    options = pipes | options | {"env": env | options.get("env", {})}
    with subprocess.Popen([sys.executable, *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.kill()


def python(*arguments, **options):
    with started(*arguments, **options) as process:
        output = process.communicate(timeout=4 * PATIENCE)
    return subprocess.CompletedProcess(arguments, process.returncode, *output)


def has_ended(pid):
    """Wait for a process that need not be our child. In a container, nobody may reap it."""
    give_up = time.monotonic() + PATIENCE
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid))
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > give_up:
                return False
            with suppress(psutil.TimeoutExpired):
                process.wait(0.1)
    return True


def script(folder, source):
    """A script that has `mapped` and the other helpers at hand."""
    preamble = "import os, durable_parallel as dp; from support import *; TWO = dp.Processes(2);"
    preamble += "from durable_local import LocalRunner; from durable_runtime import durable\n"
    return write(folder / "script.py", preamble + textwrap.dedent(source))


def output_of(folder, source, *options):
    done = python(*options, script(folder, source), cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()
