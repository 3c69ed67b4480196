"""Runs one side of a row at each size, and writes a line of JSON for each to the file `times`.

    python -m benchmarks.survey.sample TITLE ours|peer LIMIT SIZE...

A size that takes over LIMIT seconds, with its preparation, ends the process by SIGALRM.
"""

import json
import signal
import sys
import tempfile
import time
from contextlib import chdir, suppress

import psutil

from benchmarks.survey.rows import ROWS


class Stopwatch:
    """Measures a `with` block: its elapsed time, and the CPU time of all of our processes."""

    def __enter__(self):
        self._children_before = children_cpu_seconds()
        self._cpu_before = time.process_time()
        self._began = time.perf_counter()

    def __exit__(self, *error):
        wall = time.perf_counter() - self._began
        cpu = time.process_time() - self._cpu_before
        cpu += children_cpu_seconds() - self._children_before
        self.seconds = {"wall": wall, "cpu": cpu}


def children_cpu_seconds():
    """Return the CPU time of this process's descendants, whether they are alive or have ended."""
    process = psutil.Process()
    own = process.cpu_times()
    seconds = own.children_user + own.children_system
    for child in process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            times = child.cpu_times()
            seconds += times.user + times.system + times.children_user + times.children_system
    return seconds


def main(title, side, limit, *sizes):
    row = next(row for row in ROWS if row.title == title)
    job = getattr(row, side)
    with open("times", "w") as times:
        for size in sizes:
            stopwatch = Stopwatch()
            signal.alarm(int(limit))
            # The folder stays until the sample ends, since warm workers may still be in it.
            with chdir(tempfile.mkdtemp(dir=".")):
                job(int(size), stopwatch)
            print(json.dumps(stopwatch.seconds), file=times, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
