"""Takes the samples, and prints them as a Markdown table with the worst gap first."""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path

# The benchmarks share the tests' helpers.
sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

from benchmarks.sampling import ROOT, middle, ratio, take_turns
from benchmarks.survey.rows import ROWS
from support.plugin import confine_to_loopback

SIDES = ("ours", "peer")
SIZE_NAMES = ("small", "large", "tenfold")
HEADINGS = (
    "Job",
    "Sizes",
    "Our time, ms",
    "Peer",
    "Gap: small",
    "large",
    "ten times",
    "Growth",
    "The peer's",
)
LEGEND = """\
A gap is our {clock} time divided by the peer's, so over 1 we are the slower. The small size is the
first call in its process, so it includes lazy imports and starting workers. Growth is the time for
ten times the large size, divided by ten times that for the large size, so 1 is linear. A dash
marks a sample that did not end within {limit} seconds."""


def sample(row, options, side):
    """Run one side of a row in a fresh process, and return its seconds by the name of the size."""
    command = [sys.executable, "-m", "benchmarks.survey.sample", row.title, side]
    command += [str(options.limit), *map(str, row.sizes)]
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        with log.open("w") as file:
            process = subprocess.Popen(
                command, cwd=folder, env=env, stdout=file, stderr=file, start_new_session=True
            )
        try:
            process.wait()
        finally:
            # A sample that ran out of time leaves its workers behind.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        if process.returncode not in (0, -signal.SIGALRM):
            sys.exit(f"{row.title} ({side}) failed:\n{log.read_text()[-4000:]}")
        lines = Path(folder, "times").read_text().splitlines()
    seconds = dict.fromkeys(SIZE_NAMES, math.inf)
    for name, line in zip(SIZE_NAMES, lines, strict=False):
        seconds[name] = json.loads(line)[options.clock]
    return seconds


def shown(number):
    if number == 0 or not math.isfinite(number):
        return "-"
    if number >= 10:
        return f"{number:,.0f}"
    return f"{number:.2g}"


def growth(samples):
    return middle(samples, "tenfold") / middle(samples, "large") / 10


def measure(row, options):
    """Return a row's worst gap at the two larger sizes, and its cells."""
    print(row.title, file=sys.stderr)
    ours, peer = take_turns(SIDES, partial(sample, row, options), options.rounds).values()
    gaps = {name: ratio(ours, peer, name) for name in SIZE_NAMES}
    cells = [
        row.title,
        " / ".join(f"{size:,}" for size in row.sizes),
        " / ".join(shown(1000 * middle(ours, name)) for name in SIZE_NAMES),
        row.peer_name,
        *map(shown, gaps.values()),
        shown(growth(ours)),
        shown(growth(peer)),
    ]
    if math.isinf(middle(ours, "tenfold")):
        return math.inf, cells
    return max(gaps["large"], gaps["tenfold"]), cells


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.survey")
    parser.add_argument(
        "--only",
        action="append",
        metavar="TEXT",
        help="take the rows whose title has this text; repeat it for more",
    )
    parser.add_argument(
        "--wall",
        dest="clock",
        action="store_const",
        const="wall",
        default="cpu",
        help="compare elapsed time, and not the CPU time of all the processes",
    )
    parser.add_argument("--rounds", type=int, default=1, help="take the median of so many")
    parser.add_argument("--limit", type=int, default=20, help="the seconds that a sample may take")
    return parser.parse_args()


def main():
    options = parse_arguments()
    wanted = options.only or [""]
    rows = [row for row in ROWS if any(text in row.title for text in wanted)]
    if not rows:
        sys.exit("No row's title has that text. They are in benchmarks/survey/rows.py.")
    confine_to_loopback()
    measured = sorted((measure(row, options) for row in rows), reverse=True)
    table = [HEADINGS, ["---"] * len(HEADINGS), *(cells for _, cells in measured)]
    for cells in table:
        print("|", " | ".join(cells), "|")
    print()
    print(LEGEND.format(clock=options.clock.replace("cpu", "CPU"), limit=options.limit))


if __name__ == "__main__":
    main()
