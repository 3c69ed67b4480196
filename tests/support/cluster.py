"""Dask clusters on 127.0.0.1."""

from contextlib import ExitStack, contextmanager

import dask
from distributed import Client, LocalCluster

from support import PATIENCE
from support.processes import started


@contextmanager
def local_cluster(workers=2, threads=2, processes=True):
    options = {"host": "127.0.0.1", "protocol": "tcp", "processes": processes, "silence_logs": 50}
    options |= {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        # Or a worker is given up for good if it happens to be down again 15 s after a death.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        LocalCluster(n_workers=workers, threads_per_worker=threads, **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


@contextmanager
def programs(folder, workers=1, threads=2, python_path=""):
    """Yields the scheduler's process and its address, once its workers are there."""
    folder.mkdir()
    common = ["--host", "127.0.0.1", "--no-dashboard", "--scheduler-file", "scheduler.json"]
    common += ["--dashboard-address", "127.0.0.1:0"]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        options = {"cwd": folder, "env": {"PYTHONPATH": python_path}, "stdout": log, "stderr": log}
        scheduler = stack.enter_context(
            started("-m", "dask", "scheduler", "--port", "0", *common, **options)
        )
        worker = "worker", "--no-nanny", "--nthreads", threads, "--memory-limit", "0"
        for _ in range(workers):
            stack.enter_context(started("-m", "dask", *worker, *common, **options))
        file = str(folder / "scheduler.json")
        with Client(scheduler_file=file, set_as_default=False, timeout=PATIENCE) as client:
            client.wait_for_workers(workers, PATIENCE)
            address = client.scheduler.address
        yield scheduler, address
