"""Run the same workloads in this SDK and its peers, and write docs/performance.md's figures.

    uv run --group peers tools/compare.py

Every sample is a fresh process. The contenders take turns, and a ratio is the median of the ratios
within each round, because a shared machine's speed drifts.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path[:0] = [str(ROOT), str(ROOT / "tests")]

from benchmarks.service import Service  # noqa: E402
from support.plugin import confine_to_loopback  # noqa: E402
from support.servers import serving  # noqa: E402

SDKS = {"ours": "This SDK", "aws": "AWS's SDK", "asynchronous": "async SDK"}
MODULES = {
    "ours": "durable_core, durable_runtime, durable_parallel",
    "aws": "aws_durable_execution_sdk_python",
    "asynchronous": "async_durable_execution",
}
TOOLS = "ours", "joblib", "dask"
LATENCY = 0.02


def python(*arguments, **env):
    command = [sys.executable, *arguments]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | env))


def in_memory(contender, **settings):
    return python("-m", "benchmarks.sample", json.dumps({"contender": contender, **settings}))


def over_http(contender, latency=0, is_cold_start=False, **settings):
    if contender == "bare":
        return in_memory(contender, **settings)
    service, stored_at = Service(latency), []

    def respond(request):
        reply = service.checkpoint_durable_execution(**request.json)
        stored_at.append(time.perf_counter())
        return 200, reply, {}

    with serving(respond) as url:
        settings = json.dumps({"contender": contender, "http": True, **settings})
        began = time.perf_counter()
        sample = python("-m", "benchmarks.sample", settings, AWS_ENDPOINT_URL=url)
    sample |= {"calls": service.calls}
    return sample | {"seconds": stored_at[0] - began} if is_cold_start else sample


def importing(contender):
    clock = "__import__('time').perf_counter()"
    program = f"t = {clock}; import {MODULES[contender]}; print({clock} - t)"
    return {"seconds": python("-c", program)}


def whole_program(tool, job):
    """Timed in one run. Weighed in another, since looking at memory takes a core's time."""
    command = [sys.executable, "-m", "benchmarks.data_jobs", tool, job]
    began = time.perf_counter()
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    return {"seconds": time.perf_counter() - began}


def peak_memory(tool, job):
    """The proportional set size of the whole process tree, in MiB."""
    command = [sys.executable, "-m", "benchmarks.data_jobs", tool, job]
    peak = 0
    with psutil.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as root:
        while root.poll() is None:
            with suppress(psutil.Error):
                tree = [root, *root.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.03)
    return peak / 2**20


def data_row(title, job, rounds):
    samples = take_turns(TOOLS, partial(whole_program, job=job), rounds)
    times = [f"{middle(samples[tool], 'seconds'):.1f} s" for tool in TOOLS]
    leads = [f"{ratio(samples[tool], samples['ours']):.2f}x" for tool in TOOLS[1:]]
    return [title, *times, *leads, " / ".join(f"{peak_memory(tool, job):.0f}" for tool in TOOLS)]


def stream_row(rounds):
    jobs = "stream", "long_stream"
    short, long = take_turns(jobs, partial(whole_program, "ours"), rounds).values()
    added = peak_memory("ours", jobs[1]) - peak_memory("ours", jobs[0])
    return (
        f"A stream of 20,000 empty items takes {ratio(long, short) / 10:.2f} times as long for "
        f"each as one of 2,000, start-up included, and {1024 * added / 18_000:.1f} KiB more for "
        "each, which is its history.\n"
    )


class Workload(NamedTuple):
    title: str
    measure: object
    contenders: tuple = (*SDKS,)
    repeats: int = 1  # a short sample is a noisy one


def workload(title, measure=in_memory, bare=False, repeats=1, **settings):
    return Workload(title, partial(measure, **settings), (*SDKS, *["bare"] * bare), repeats)


CPU = {"shape": "cores", "count": 200, "seconds": 0.05, "latency": LATENCY, "bare": True}
WIDE = {"count": 1000, "latency": LATENCY, "repeats": 2}
SMALL = {"shape": "map_steps", "count": 1000, "seconds": 0.005, "latency": LATENCY, "bare": True}
WORKLOADS = [
    workload("CPU map, cold", **CPU),
    workload("CPU map, cold, pure", **CPU, pure=True),
    workload("CPU map, warm", **CPU, warm=True),
    workload("CPU map, cold, real boto3", over_http, **CPU),
    workload("10 ms branches, warm", **CPU | {"count": 500, "seconds": 0.01}, warm=True),
    workload("5 ms items, warm", **SMALL, warm=True),
    workload("1,000 items, 64 threads", shape="threads", **WIDE),
    workload("1,000 items, 64 threads, pure", shape="threads", **WIDE, pure=True),
    workload("1,000 items, leanest layout", shape="leanest", **WIDE),
    workload("Replay of 1,000 steps", shape="steps", count=1000, replay=True),
    workload("500 steps, no latency", shape="steps", count=500, repeats=3),
    workload("100 steps", shape="steps", count=100, latency=LATENCY, bare=True),
    workload("100 steps, pure", shape="steps", count=100, latency=LATENCY, pure=True),
    workload("Import", importing, repeats=5),
    workload(
        "Cold start, real boto3", over_http, repeats=5, shape="steps", count=1, is_cold_start=True
    ),
]
DATA_JOBS = {
    "64 SVDs of 500 x 500": "svd",
    "100 sorts of a column of one 200 MB array": "columns",
    "100 results of 8 MB, summed": "large_results",
    "2,000 empty items": "stream",
}
GROWTH = {
    "Steps": {"shape": "steps"},
    "Replay of steps": {"shape": "steps", "replay": True},
    "`map` on 64 threads": {"shape": "threads"},
    "`map` on processes": {"shape": "cores"},
    "`map_steps` on processes": {"shape": "map_steps"},
}


def take_turns(contenders, measure, rounds):
    samples = {contender: [] for contender in contenders}
    for turn in range(rounds):
        for contender in contenders[:: -1 if turn % 2 else 1]:
            samples[contender].append(measure(contender))
    return samples


def middle(samples, field):
    return median(sample[field] for sample in samples)


def ratio(above, below, field="seconds"):
    return median(a[field] / b[field] for a, b in zip(above, below, strict=True))


def table(*rows):
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def speed_row(title, samples):
    ours = samples["ours"]
    times = [f"{1000 * middle(samples[sdk], 'seconds'):,.0f} ms" for sdk in SDKS]
    leads = [f"{ratio(samples[sdk], ours):.1f}x" for sdk in SDKS if sdk != "ours"]
    share = f"{ratio(samples['bare'], ours):.2f}" if "bare" in samples else ""
    return [title, *times, *leads, share]


def cost_row(title, samples):
    fields = "calls", "megabytes"
    return [title, *(" / ".join(f"{middle(samples[s], f):.0f}" for s in SDKS) for f in fields)]


def growth_row(title, settings, rounds):
    def measure(count):
        return in_memory("ours", count=count, warm=True, **settings)

    small, large = take_turns((1000, 10_000), measure, 3 * rounds).values()
    memory = "" if settings.get("replay") else f"{ratio(large, small, 'added_megabytes') / 10:.2f}"
    threads = " and ".join(f"{middle(each, 'threads'):.0f}" for each in (small, large))
    each = f"{100 * middle(large, 'seconds'):.0f} µs"
    return [title, each, f"{ratio(large, small) / 10:.2f}", memory, threads]


def draw(results, path):
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for offset, sdk, colour in ((-0.2, "aws", "#1f6fb2"), (0.2, "asynchronous", "#9fb8cc")):
        leads = [ratio(samples[sdk], samples["ours"]) for samples in results.values()]
        places, widths = [row + offset for row in range(len(leads))], [lead - 1 for lead in leads]
        bars = axes.barh(places, widths, 0.38, left=1, color=colour, label=f"against {SDKS[sdk]}")
        axes.bar_label(bars, [f"{lead:.1f}x" for lead in leads], padding=3, fontsize=8)
    axes.set(xscale="log", xlabel="times as fast, on a simulated service (log scale)")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50, 100], labels=map(str, ticks))
    axes.set_yticks(range(len(results)), list(results))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", metavar="TEXT", help="print the matching rows, and write nothing")
    arguments = parser.parse_args()
    rounds, only = arguments.rounds, arguments.only or ""
    confine_to_loopback()
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

    with tempfile.TemporaryDirectory() as os.environ["PYTHONPYCACHEPREFIX"]:
        for sdk in SDKS:  # compiles everyone's bytecode, as a deployment would
            over_http(sdk, shape="cores", count=2)
        results, data, growth, stream = {}, [], [], ""
        for title, measure, contenders, repeats in WORKLOADS:
            if only in title:
                results[title] = take_turns(contenders, measure, rounds * repeats)
                print(*speed_row(title, results[title]), sep=" | ", flush=True)
        for title, job in DATA_JOBS.items():
            if only in title:
                data.append(data_row(title, job, rounds))
                print(*data[-1], sep=" | ", flush=True)
        if only in "A long stream":
            print(stream := stream_row(rounds))
        for title, settings in GROWTH.items():
            if only in title:
                growth.append(growth_row(title, settings, rounds))
                print(*growth[-1], sep=" | ", flush=True)
    if not only:
        write_page(results, data, stream, growth, rounds)


def write_page(results, data, stream, growth, rounds):
    peers = "aws-durable-execution-sdk-python", "async-durable-execution"
    sections = {
        "speed": table(
            [
                "Workload",
                *SDKS.values(),
                "Lead over AWS's",
                "Lead over async",
                "Share of bare speed",
            ],
            *(speed_row(*each) for each in results.items()),
        )
        + f"\nMedians of at least {rounds} rounds on {os.cpu_count()} {platform.machine()} cores, "
        f"with Python {platform.python_version()}, "
        + " and ".join(f"{peer} {version(peer)}" for peer in peers)
        + ".\n",
        "data": table(
            ["Job", "This SDK", "joblib", "Dask", "Lead over joblib", "Over Dask", "Memory, MiB"],
            *data,
        )
        + f"\n{stream}",
        "cost": table(
            ["Workload", "Calls", "Peak memory, MiB"],
            *(cost_row(*each) for each in results.items() if "Import" not in each[0]),
        ),
        "growth": table(
            [
                "Workload",
                "Time for each of 10,000",
                "Growth in time",
                "Growth in memory",
                "Threads",
            ],
            *growth,
        ),
    }
    page = ROOT / "docs" / "performance.md"
    text = page.read_text(encoding="utf-8")
    for name, content in sections.items():
        text = re.sub(
            f"(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1\n{content}\n\2", text, flags=re.S
        )
    page.write_text(text, encoding="utf-8")
    draw(results, ROOT / "docs" / "images" / "performance.svg")


if __name__ == "__main__":
    main()
