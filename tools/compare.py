"""Run the same workloads in this SDK and its peers, and write docs/performance.md's figures.

    uv run --group peers tools/compare.py [SECTION ...]
    uv run --group peers tools/compare.py --against COMMIT

Every sample is a fresh process. The contenders take turns, and a ratio is the median of the ratios
within each round, because a shared machine's speed drifts.
"""

import argparse
import os
import platform
import subprocess
import sys
import tempfile
from functools import partial
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from benchmarks import many_machines  # noqa: E402
from benchmarks.page import draw, table, write_section  # noqa: E402
from benchmarks.sampling import (  # noqa: E402
    full_call,
    in_memory,
    middle,
    over_http,
    peak_memory,
    python,
    ratio,
    take_turns,
    whole_program,
)
from support.plugin import confine_to_loopback  # noqa: E402

SDKS = {"ours": "This SDK", "aws": "AWS's SDK", "asynchronous": "async SDK"}
TOOLS = {
    "ours": "This SDK",
    "joblib": "joblib",
    "joblib_memory": "joblib with Memory",
    "mpire": "mpire",
    "dask": "Dask",
}
PEERS = "aws-durable-execution-sdk-python", "async-durable-execution", "joblib", "mpire", "dask"
LATENCY = 0.02


def workload(measure=over_http, peers=("aws", "asynchronous"), bare=False, repeats=1, **settings):
    """A short sample is a noisy one, so it `repeats`."""
    return partial(measure, **settings), ("ours", *peers, *["bare"] * bare), repeats


CPU = {"shape": "cores", "count": 200, "seconds": 0.05, "latency": LATENCY, "bare": True}
WIDE = {"count": 1000, "latency": LATENCY}
GATHER = {"shape": "gather", "count": 1000, "peers": ["asynchronous"], "repeats": 2}
ORCHESTRATION = {
    "CPU map, cold": workload(**CPU),
    "CPU map, cold, pure": workload(**CPU, pure=True),
    "The same, with boto3 still to load": workload(**CPU, pure=True, is_connected=False),
    "10 ms branches": workload(**CPU | {"count": 500, "seconds": 0.01}),
    "5 ms items": workload(**WIDE, shape="map_steps", seconds=0.005, bare=True),
    "1,000 branches": workload(**WIDE, shape="threads"),
    "1,000 branches, pure": workload(**WIDE, shape="threads", pure=True),
    "1,000 items, leanest layout": workload(**WIDE, shape="leanest"),
    "1,000 gathered steps of 0.5 s": workload(**GATHER, seconds=0.5, latency=LATENCY),
    "100 steps": workload(shape="steps", count=100, latency=LATENCY),
    "100 steps, pure": workload(shape="steps", count=100, latency=LATENCY, pure=True),
    "Cold start": workload(
        repeats=3, shape="steps", count=1, is_cold_start=True, is_connected=False
    ),
    "No boto3: 1,000 branches, pure": workload(in_memory, **WIDE, shape="threads", pure=True),
    "No boto3: 1,000 gathered steps": workload(in_memory, **GATHER, latency=LATENCY),
    "Free service: 1,000 gathered steps": workload(in_memory, **GATHER),
    "Free service: 500 steps": workload(in_memory, shape="steps", count=500),
    "Replay of 1,000 steps": workload(in_memory, shape="steps", count=1000, replay=True),
}
DATA_JOBS = {
    "64 SVDs of 500 x 500": "svd",
    "100 sorts of a column of one 200 MB array": "columns",
    "100 results of 8 MB, summed": "large_results",
    '2,000 empty items, "auto"': "small",
    '100,000 empty items, "auto"': "many_small",
    "2,000 empty items, a step each": "stream",
    "1,500 uneven sleeps on 8 workers": "uneven",
    "1,500 uneven sleeps on 16 workers": "uneven_on_16",
}
TOO_SLOW = {("many_small", "dask"), ("many_small", "joblib_memory")}  # they take minutes
# Each with the tool that it is compared with.
CACHED_JOBS = {
    "100,000 short strings": ("short_strings", "joblib"),
    "2,000 empty items": ("small", "joblib_memory"),
    "5,000 small JSON files": ("json_files", "joblib_memory"),
    "100 results of 8 MB": ("large_results", "joblib_memory"),
    "100 items over one 200 MB array": ("columns", "joblib_memory"),
}
AFTER_AN_EDIT = "48 uneven items on 8 workers, rising in cost, after an edit of the code"
STREAM_MEMORY = "`cached_imap` of ten million short strings"
ONE_HIT = "One hit of a small `@cached` function, in a loop"
SHORT_RUNS = "Short runs of three steps"
IDLE_SERVER = "An idle server with 100,000 waiting runs"
ANSWER_LATENCY = "From an answer to the next step, in that store"
CHAIN_CALLS = {
    "renew": "One renewal by `continue_as_new`, after 1,000 of them",
    "find": "Finding the last execution of that chain, and its state",
}
GROWTH = {
    "Steps": {"shape": "steps"},
    "Replay of steps": {"shape": "steps", "replay": True},
    "Replay of gathered steps": {"shape": "gather", "replay": True},
    "Two gathers of tasks, in CPU time": {"shape": "two_gathers"},
    "Cancelling tasks, in CPU time": {"shape": "cancel"},
    "`map` on 64 threads": {"shape": "threads"},
    "`map` on processes": {"shape": "cores"},
    "`map_steps` on processes": {"shape": "map_steps"},
}


def cached_program(sdk, env=None, *, job):
    return whole_program("cached_map", env, job=job)


def long_history(workload, sdk, env=None):
    return python("-m", "benchmarks.long_histories", workload, "1000", **env or {})


# Each with how many things it times.
WARM = partial(in_memory, warm=True)
OWN_COSTS = {
    "A full checkpoint call through boto3, CPU time": (full_call, 1),
    "A step": (partial(WARM, shape="steps", count=10_000), 10_000),
    "A step, replayed": (partial(WARM, shape="steps", count=10_000, replay=True), 10_000),
    "An item of the CPU map": (
        partial(in_memory, shape="cores", count=60, seconds=0.05, latency=LATENCY),
        60,
    ),
    "An empty item of `map_steps` on processes": (
        partial(WARM, shape="map_steps", count=10_000),
        10_000,
    ),
    "An item of 100,000 in chunks": (partial(WARM, shape="chunks", count=100_000), 100_000),
    "A gathered step": (partial(WARM, shape="gather", count=1000, latency=LATENCY), 1000),
    "A gathered step, with a free service": (partial(WARM, shape="gather", count=1000), 1000),
    "A gathered step, replayed": (partial(WARM, shape="gather", count=1000, replay=True), 1000),
    "The start of a map on warm workers": (partial(WARM, shape="maps", count=400), 200),
    "A worker's start, to its first result": (partial(in_memory, shape="map_steps", count=1), 1),
    "A map whose 1,000 branches each wake at their own time": (
        partial(long_history, "waking_branches"),
        1,
    ),
    "1,000 messages, with a resume after each": (partial(long_history, "single_messages"), 1),
}
WHOLE_PROGRAMS = {
    **{title: (partial(whole_program, job=job), 1) for title, job in [*DATA_JOBS.items()][:3]},
    "`cached_map`, cold: 160 CPU-bound items": (partial(cached_program, job="cpu_bound"), 1),
    "`cached_map`, cold: 200 Parquet files": (partial(cached_program, job="parquet_files"), 1),
    "A parent of 1,000 parts, CPU time": (partial(long_history, "parent_of_parts"), 1),
}


def chosen(rows, only):
    return [(title, row) for title, row in rows.items() if only in title]


def shown(row):
    print(*row, sep=" | ", flush=True)
    return row


def duration(seconds):
    return f"{1e6 * seconds:,.0f} µs" if seconds < 0.005 else f"{1000 * seconds:,.0f} ms"


def speed(rounds, only):
    rows = []
    for title, (measure, contenders, repeats) in chosen(ORCHESTRATION, only):
        samples = take_turns(contenders, measure, rounds * repeats)
        ours = samples["ours"]
        over = [f"{ratio(samples[p], ours):.2f}x" if p in samples else "" for p in [*SDKS][1:]]
        share = f"{ratio(samples['bare'], ours):.2f}" if "bare" in samples else ""
        rows.append(shown([title, duration(middle(ours, "seconds")), *over, share]))
        each = [
            " / ".join(f"{middle(samples[s], field):.0f}" if s in samples else "-" for s in SDKS)
            for field in ("calls", "megabytes")
        ]
        rows[-1] += each
    header = ["Workload", "Time", "Against AWS's", "Against async", "Share of bare", "Calls", "MiB"]
    return table(header, *rows) + (
        f"\nMedians of at least {rounds} rounds on {os.cpu_count()} {platform.machine()} cores, "
        f"with Python {platform.python_version()}, "
        + ", ".join(f"{peer} {version(peer)}" for peer in PEERS)
        + ".\n"
    )


def data(rounds, only):
    rows = []
    for title, job in chosen(DATA_JOBS, only):
        tools = [tool for tool in TOOLS if (job, tool) not in TOO_SLOW]
        close, far = tools[:2], tools[2:]  # the closest race gets the most rounds
        repeats = 7 if "large" in job else 3 if "small" in job else 1  # the disk is noisy
        samples = take_turns(close, partial(whole_program, job=job), rounds * repeats)
        others = take_turns(["ours", *far], partial(whole_program, job=job), rounds)
        leads = {
            tool: ratio(each[tool], each["ours"]) for each in (samples, others) for tool in each
        }
        over = [f"{leads[tool]:.2f}x" if tool in leads else "" for tool in [*TOOLS][1:]]
        memory = " / ".join(f"{peak_memory(tool, job):.0f}" for tool in close)
        rows.append(shown([title, f"{middle(samples['ours'], 'seconds'):.1f} s", *over, memory]))
    return table(
        ["Job", "Time", *(f"Against {TOOLS[tool]}" for tool in [*TOOLS][1:]), "MiB"], *rows
    )


def cache(rounds, only):
    rows = []
    for title, (job, peer) in chosen(CACHED_JOBS, only):
        leads = []
        repeats = 3 if job in ("small", "short_strings") else 1
        for is_stored in (False, True):
            measure = partial(whole_program, job=job, is_stored=is_stored)
            samples = take_turns(("cached_map", peer), measure, rounds * repeats)
            leads.append(f"{ratio(samples[peer], samples['cached_map']):.2f}")
        rows.append(shown([title, TOOLS[peer], *leads]))
    if only in ONE_HIT:
        seconds = python("-m", "benchmarks.cached_hit")
        lead = seconds["joblib_memory"] / seconds["cached"]
        rows.append(shown([ONE_HIT, "`joblib.Memory`", "", f"{lead:.2f}"]))
    text = table(["Job", "Against", "Times as fast, cold", "When all are stored"], *rows)
    if only in AFTER_AN_EDIT:
        measure = partial(whole_program, job="rising_after_an_edit", is_stored=True)
        samples = take_turns(("cached_map", "joblib"), measure, rounds)
        lead = f"{ratio(samples['joblib'], samples['cached_map']):.2f}"
        shown([AFTER_AN_EDIT, lead])
        text += f"\n{AFTER_AN_EDIT}: {lead} times as fast as joblib.\n"
    if only in STREAM_MEMORY:
        memory = f"{peak_memory('cached_imap', 'ten_million_strings'):.0f} MiB"
        shown([STREAM_MEMORY, memory])
        text += f"\n{STREAM_MEMORY} peaks at {memory}, with its workers.\n"
    if only not in "Growth":
        return text

    jobs = "short_strings", "a_million_strings"
    few, many = take_turns(jobs, lambda job: whole_program("cached_map", job=job), rounds).values()
    time_growth = ratio(many, few)
    memory_growth = peak_memory("cached_map", jobs[1]) / peak_memory("cached_map", jobs[0])
    shown(["Growth", f"{time_growth:.1f}", f"{memory_growth:.1f}"])
    return text + (
        f"\nA million short strings take {time_growth:.1f} times as long as 100,000, and "
        f"{memory_growth:.1f} times the memory.\n"
    )


def cluster(rounds, only):
    found = python("-m", "benchmarks.cluster", str(rounds), only, PYTHONPATH=str(ROOT / "tests"))
    rows = [
        shown([title, f"{seconds:.1f} s", f"{speed:.2f}", duration(cpu)])
        for title, (seconds, speed, cpu) in found["rows"].items()
    ]
    few, many = found["memory"]
    return table(["Map", "Time", "Times as fast as bare", "The driver's CPU, an item"], *rows) + (
        f"\nWhile a stream of ten windows holds a 200 MB array, {found['copies']:.2f} times its "
        "size is sent in all: to the scheduler, and to two workers. An `imap` of 200 results of "
        f"1 MB adds {few:.0f} MiB to the driver, and then one of 2,000 adds {many:.0f} MiB.\n"
    )


def growth(rounds, only):
    rows = []
    for title, settings in chosen(GROWTH, only):
        measure = partial(sized, settings)
        small, large = take_turns((1000, 10_000), measure, rounds).values()
        memory = (
            "" if "replay" in settings else f"{ratio(large, small, 'added_megabytes') / 10:.2f}"
        )
        threads = " and ".join(f"{middle(each, 'threads'):.0f}" for each in (small, large))
        clock = "cpu_seconds" if title.endswith("in CPU time") else "seconds"
        rows.append(shown([title, f"{ratio(large, small, clock) / 10:.2f}", memory, threads]))
    jobs = "stream", "long_stream"
    short, long = take_turns(jobs, lambda job: whole_program("ours", job=job), rounds).values()
    added = peak_memory("ours", jobs[1]) - peak_memory("ours", jobs[0])
    return table(["Workload", "Growth in time", "Growth in memory", "Threads"], *rows) + (
        f"\nAs a whole program, an `imap` of 20,000 empty items takes "
        f"{ratio(long, short) / 10:.2f} times as long for each as one of 2,000.\n"
        f"Each adds {1024 * added / 18_000:.1f} KiB of "
        "memory, which is its history.\n"
    )


def sized(settings, count):
    return in_memory("ours", count=count, warm=True, **settings)


def costs(rounds, only):
    rows = []
    for title, (measure, count) in chosen(OWN_COSTS, only):
        samples = take_turns(["ours"], measure, rounds)["ours"]
        rows.append(shown([title, duration(middle(samples, "seconds") / count)]))
    if only:
        return ""
    shares = python("-m", "benchmarks.digests")
    return table(["What", "Time"], *rows) + (
        f"\nDigests add {shares['aws']:.1%} to that map of 100,000 in chunks, and "
        f"{shares['local']:.1%} to it as a local job. For 100 items that share one 200 MB array, "
        f"they take {shares['shared']:.2f} times as long as hashing the array once.\n"
    )


def against_commit(commit, rounds, only):
    """Print each row's time as a share of that under an earlier commit. The manual has none."""
    with tempfile.TemporaryDirectory() as folder:
        source = subprocess.check_output(["git", "archive", commit, "packages"], cwd=ROOT)
        subprocess.run(["tar", "x"], input=source, cwd=folder, check=True)
        old = {"PYTHONPATH": os.pathsep.join(map(str, Path(folder).glob("packages/*/src")))}
        for shape in ("cores", "gather"):
            in_memory("ours", old, shape=shape, count=2)  # This compiles it.
        for title, (measure, count) in chosen(OWN_COSTS | WHOLE_PROGRAMS, only):
            sides = {"now": partial(measure, "ours"), "then": partial(measure, "ours", old)}
            samples = take_turns([*sides], lambda side, sides=sides: sides[side](), rounds)
            time_each = duration(middle(samples["now"], "seconds") / count)
            share = ratio(samples["now"], samples["then"])
            shown([title, time_each, f"{share:.2f} of the time under {commit}"])


def machines(rounds, only):
    many, one = many_machines.seconds_for(3000, 50), many_machines.seconds_for(3000, 1)
    rows = []
    for parts in (100, 1000):
        parent = many_machines.parent_of(parts)
        facts = f"{parent.invocations:,}", f"{parent.cpu_seconds:.1f} s", f"{parent.stored_bytes:,}"
        rows.append(shown([f"{parts:,}", *facts]))
    return (
        f"On 50 functions it takes {many:.1f} s, and on one {one:.0f} s: "
        f"**{one / many:.0f} times as fast**.\n\n"
    ) + table(["Parts", "The parent's invocations", "Its CPU time", "Its stored bytes"], *rows)


def server(rounds, only):
    measure = partial(python, "-m", "benchmarks.serving")
    rows = []
    if only in SHORT_RUNS:
        samples = take_turns(("ours", "dbos"), measure, rounds)
        lead = ratio(samples["ours"], samples["dbos"], "rate")
        figure = (
            f"{middle(samples['ours'], 'rate'):.0f} a second, **{lead:.1f} times** the "
            f"{middle(samples['dbos'], 'rate'):.0f} of DBOS {version('dbos')}"
        )
        rows.append(shown([SHORT_RUNS, figure]))
    if only in IDLE_SERVER or only in ANSWER_LATENCY:
        sample = measure("waiting")
        rows.append(shown([IDLE_SERVER, f"{sample['idle_share']:.1%} of a core"]))
        rows.append(shown([ANSWER_LATENCY, f"{duration(sample['latency'])} at the median"]))
    if any(only in label for label in CHAIN_CALLS.values()):
        sample = python("-m", "benchmarks.chains")
        for call, label in CHAIN_CALLS.items():
            long = sample[f"{call} long"]
            growth = long / sample[f"{call} short"]
            rows.append(shown([label, f"{duration(long)}, {growth:.2f} times as long as after 10"]))
    return table(["What", "Measured"], *rows)


SECTIONS = {
    each.__name__: each for each in (speed, data, cache, cluster, growth, costs, machines, server)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(SECTIONS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", metavar="TEXT", help="print the matching rows, and write nothing")
    parser.add_argument(
        "--against", metavar="COMMIT", help="only print the SDK's own costs beside that commit's"
    )
    given = parser.parse_args()
    if unknown := [name for name in given.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}")
    names = given.sections or [each for each in SECTIONS if not (given.only and each == "machines")]
    confine_to_loopback()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    with tempfile.TemporaryDirectory() as os.environ["PYTHONPYCACHEPREFIX"]:
        # This compiles everyone's bytecode, as a deployment would.
        for sdk in SDKS:
            over_http(sdk, shape="cores", count=2)
        over_http("ours", shape="gather", count=2)
        if given.against:
            against_commit(given.against, given.rounds, given.only or "")
            return
        for tool in [*TOOLS, "cached_map"] if {"data", "cache"} & {*names} else ():
            whole_program(tool, job="stream")
            whole_program(tool, job="large_results")
        for name in names:
            content = SECTIONS[name](given.rounds, given.only or "")
            if not given.only:
                write_section(name, content)
    if not given.only:
        draw()


if __name__ == "__main__":
    main()
