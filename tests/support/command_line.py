"""The command line, as a test calls it."""

import shlex
import subprocess

from click.testing import CliRunner

from durable_local._cli import main
from support.processes import python

_RUN_NO_HANDLER = (
    "list",
    "show",
    "history",
    "callback",
    "send",
    "cancel",
    "stop",
    "rm",
    "prune",
    "cache",
)

HEADER = """
    import os, sys, time
    import durable_parallel as dp
    from durable_core import Retry
    from durable_runtime import durable
    from support import Flag, Tally
"""


def cli(*arguments, code=0, **options):
    if arguments and arguments[0] in _RUN_NO_HANDLER and not options:  # spares an interpreter
        ran = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        done = subprocess.CompletedProcess(arguments, ran.exit_code, ran.stdout, ran.stderr)
    else:
        done = python("-m", "durable_local", *arguments, **options)
    assert done.returncode == code, done.stderr
    return done


def suggested(output):
    """The arguments of each command that it suggests."""
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  durable ")]
