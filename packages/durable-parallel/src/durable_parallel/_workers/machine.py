"""How many cores and how much memory this process may use, which is often less than it sees."""

import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache

from durable_core.limits import KIB, MIB

PROC = "/proc"
CGROUPS = "/sys/fs/cgroup"

_MEGABYTES_PER_CORE = 1769


def is_on_lambda() -> bool:
    return "AWS_LAMBDA_FUNCTION_NAME" in os.environ


def usable_cores() -> int:
    """Return how many cores this process can keep busy, given its quotas and Lambda's limits."""
    if hasattr(os, "sched_getaffinity"):
        visible = len(os.sched_getaffinity(0))
    else:
        visible = os.cpu_count() or 1
    cores = min([float(visible), *_recent_quotas(CGROUPS, int(time.monotonic()))])
    # Lambda shows a small function more cores than it gives it time on.
    megabytes = os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE")
    if megabytes:
        cores = min(cores, int(megabytes) / _MEGABYTES_PER_CORE)
    return max(1, math.ceil(cores / _runtime_count()))


def working_directory() -> str | None:
    """Return the current directory, or None if it has been deleted."""
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def peak_memory(pid: int) -> int | None:
    """Return the most bytes that a process has used, or None if the system does not say."""
    return _bytes_field(f"{PROC}/{pid}/status", "VmHWM:")


def read_umask() -> int | None:
    """Return this process's umask, or None if the system does not say.

    `os.umask` can read it only by changing it, which other threads would notice.
    """
    text = _field(f"{PROC}/self/status", "Umask:")
    return None if text is None else int(text, 8)


def free_memory(workers: Iterable[int]) -> int:
    """Return how many more bytes this process and its workers could use, or 0 if unknown."""
    free = min([_bytes_field(f"{PROC}/meminfo", "MemAvailable:") or 0, *_free_in_cgroups()])
    free //= _runtime_count()
    megabytes = os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE")
    if megabytes:
        used = sum(peak_memory(pid) or 0 for pid in (os.getpid(), *workers))
        free = min(free, int(megabytes) * MIB // _runtime_count() - used)
    return free


def _runtime_count() -> int:
    """Return how many Python runtimes share this machine, as on Lambda Managed Instances."""
    return max(1, int(os.environ.get("AWS_LAMBDA_MAX_CONCURRENCY") or 1))


@lru_cache(1)
def _recent_quotas(root: str, second: int) -> list[float]:
    """Return the CPU quotas. The arguments only make the cache expire, once a second.

    Reading the quotas takes longer than the rest of a small map's start.
    """
    return list(_cpu_quotas())


def _cpu_quotas() -> Iterator[float]:
    for folder in _cgroup_folders("cpu"):
        text = _read(f"{folder}/cpu.max")
        if not text:  # Version 1 of cgroups has two files.
            text = _read(f"{folder}/cpu.cfs_quota_us") + " " + _read(f"{folder}/cpu.cfs_period_us")
        with suppress(ValueError):  # There is no such file, or it says "max".
            quota, period = map(int, text.split())
            if quota > 0:
                yield quota / period


def _free_in_cgroups() -> Iterator[int]:
    for folder in _cgroup_folders("memory"):
        for limit, used in (("max", "current"), ("limit_in_bytes", "usage_in_bytes")):
            with suppress(ValueError):
                yield int(_read(f"{folder}/memory.{limit}")) - int(_read(f"{folder}/memory.{used}"))


def _cgroup_folders(controller: str) -> Iterator[str]:
    """Yield the folders of this process's control group and its parents. Any may set a limit."""
    for line in _read(f"{PROC}/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = f"{CGROUPS}/{controller}" if controllers else CGROUPS
            parts = [part for part in path.split("/") if part]
            for depth in range(len(parts) + 1):
                yield "/".join([root, *parts[:depth]])


def _bytes_field(file: str, label: str) -> int | None:
    """Return, in bytes, a field that a file of /proc gives in kilobytes."""
    text = _field(file, label)
    return None if text is None else int(text) * KIB


def _field(file: str, label: str) -> str | None:
    for line in _read(file).splitlines():
        if line.startswith(label):
            return line.split()[1]
    return None


def _read(file: str) -> str:
    try:
        with open(file, encoding="utf-8", errors="replace") as opened:
            return opened.read()
    except OSError:
        return ""
