"""The command line, as a test calls it."""

import shlex

from support.processes import python

HEADER = """
    import os, sys, time
    import durable_parallel as dp
    from durable_core import Retry
    from durable_runtime import durable
    from support import Flag, Tally
"""


def cli(*arguments, code=0, **options):
    done = python("-m", "durable_local", *arguments, **options)
    assert done.returncode == code, done.stderr
    return done


def suggested(output):
    """The arguments of each command that it suggests."""
    return [shlex.split(line)[1:] for line in output.splitlines() if line.startswith("  durable ")]
