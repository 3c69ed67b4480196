"""Ways to take one sample, each in a fresh process, and to compare samples."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.service import Service
from support.http_servers import serving

ROOT = Path(__file__).resolve().parents[1]


def python(*arguments, **env):
    command = [sys.executable, *arguments]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | env))


def in_memory(contender, env=None, **settings):
    settings = json.dumps({"contender": contender, **settings})
    return python("-m", "benchmarks.sample", settings, **env or {})


@contextmanager
def on_loopback(service, stored_at):
    """Yields the environment in which boto3 finds the service."""

    def respond(request):
        reply = service.checkpoint_durable_execution(**request.json)
        stored_at.append(time.perf_counter())
        return 200, reply, {}

    with serving(respond) as url:
        yield {"AWS_ENDPOINT_URL": url}


def over_http(contender, env=None, latency=0, is_cold_start=False, **settings):
    if contender == "bare":
        return in_memory(contender, **settings)
    service, stored_at = Service(latency), []
    with on_loopback(service, stored_at) as endpoint:
        began = time.perf_counter()
        sample = in_memory(contender, endpoint | (env or {}), http=True, **settings)
    sample |= {"calls": service.calls}
    return sample | {"seconds": stored_at[0] - began} if is_cold_start else sample


def full_call(contender, env=None):
    with on_loopback(Service(), []) as endpoint:
        return python("-m", "benchmarks.full_call", **endpoint | (env or {}))


def whole_program(tool, env=None, *, job, is_stored=False):
    """If it `is_stored`, it has run before in the same folder. Deleting that is not timed."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "benchmarks.data_jobs", tool, job, folder]
        if job.endswith("_files"):
            subprocess.run([*command[:3], "make_inputs", job, folder], cwd=ROOT, check=True)
        for _ in range(1 + is_stored):
            os.sync()
            began = time.perf_counter()
            subprocess.run(
                command, cwd=ROOT, check=True, capture_output=True, env=os.environ | (env or {})
            )
        return {"seconds": time.perf_counter() - began}


def peak_memory(tool, job):
    """The proportional set size of the whole process tree, in MiB.

    It needs a run of its own, since looking at memory takes a core's time.
    """
    command = [sys.executable, "-m", "benchmarks.data_jobs", tool, job]
    peak = 0
    with psutil.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as root:
        while root.poll() is None:
            with suppress(psutil.Error):
                tree = [root, *root.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in tree))
            time.sleep(0.03)
    return peak / 2**20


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
