"""Jobs that need something started first: DBOS, or a Dask cluster. Its start is not timed."""

import asyncio
import sqlite3
from contextlib import closing, contextmanager
from functools import partial

import durable_parallel as dp
from benchmarks.survey import echoing
from benchmarks.survey.inputs import echo, echo_async

DBOS_DATABASE = "sqlite:///dbos.db"


@contextmanager
def launched_dbos():
    from dbos import DBOS

    # DBOS gets the faster log that our store has, which is still synced at each commit.
    with closing(sqlite3.connect("dbos.db")) as database:
        database.execute("PRAGMA journal_mode = WAL")
    DBOS(config={"name": "survey", "system_database_url": DBOS_DATABASE, "log_level": "ERROR"})
    DBOS.launch()
    try:
        yield DBOS
    finally:
        DBOS.destroy(destroy_registry=True)


def dbos_steps(kind, size, stopwatch):
    with launched_dbos() as dbos:
        step = dbos.step()(echo)

        def run(values):
            results = []
            dbos.workflow(name="steps")(lambda: results.extend(map(step, values)))()
            return results

        echoing.first_time(run, kind, size, stopwatch)


def dbos_async_steps(kind, size, stopwatch):
    with launched_dbos() as dbos:
        step = dbos.step()(echo_async)

        def run(values):
            results = []

            @dbos.workflow(name="steps")
            async def workflow():
                for value in values:
                    results.append(await step(value))

            asyncio.run(workflow())
            return results

        echoing.first_time(run, kind, size, stopwatch)


def dbos_starts(size, stopwatch):
    from dbos import DBOSClient

    with launched_dbos():
        client = DBOSClient(system_database_url=DBOS_DATABASE)
        options = {"workflow_name": "orders", "queue_name": "orders"}
        with stopwatch:
            for n in range(size):
                client.enqueue(options, n)
            runs = client.list_workflows(load_input=False, load_output=False)
            statuses = [run.status for run in runs]
        client.destroy()
    assert statuses == ["ENQUEUED"] * size


def dbos_children(size, stopwatch):
    with launched_dbos() as dbos:
        child = dbos.workflow(name="child")(echo)

        @dbos.workflow(name="parent")
        def parent():
            return [dbos.start_workflow(child, n).workflow_id for n in range(size)]

        with stopwatch:
            handles = [dbos.retrieve_workflow(name) for name in parent()]
            results = [handle.get_result(polling_interval_sec=0.02) for handle in handles]
    assert results == list(range(size))


def on_dask(way, kind, size, stopwatch):
    """Time `way(client, values)` on a cluster of two worker processes."""
    from support.cluster import local_cluster

    with local_cluster(echoing.WORKERS, threads=1) as client:
        # The workers import what they need before the clock starts.
        client.run(kind, 0)
        client.run(echoing.small_groups, [])
        echoing.first_time(partial(way, client), kind, size, stopwatch)


def dask_map_steps(client, values):
    return echoing.as_job(echoing.map_steps, values, workers=dp.Dask(client))


def dask_cached_map(client, values):
    return echoing.cached_map(values, workers=dp.Dask(client))


def dask_client_map(client, values):
    return client.gather(client.map(echo, values, pure=False))
