"""The survey's rows. A large size is chosen so that ten times as much takes a second or two."""
# ruff: noqa: E501  (The table has one line for each entry.)

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.survey import echoing, handlers, recursion, services, stored
from benchmarks.survey.echoing import PROCESSES, THREADS, first_time, second_time
from benchmarks.survey.inputs import frame, long_string, number, order, record

SMALL = 3
KIND_NAMES = {
    number: "numbers",
    long_string: "long strings",
    record: "nested records",
    order: "dataclasses",
    frame: "frames",
}


class Row(NamedTuple):
    title: str
    large: int
    ours: Callable
    peer_name: str
    peer: Callable

    @property
    def sizes(self):
        return SMALL, self.large, 10 * self.large


def rows(title, ours, peer, large_by_kind):
    """Return a row for each kind of input. `ours` and the peer's job take the kind first."""
    peer_name, peer_job = peer
    return [
        Row(
            f"{title}: {KIND_NAMES[kind]}",
            large,
            partial(ours, kind),
            peer_name,
            partial(peer_job, kind),
        )
        for kind, large in large_by_kind.items()
    ]


def cold(way, *arguments, **options):
    return partial(first_time, partial(way, *arguments, **options))


def warm(way):
    return partial(second_time, way)


def job(body, **options):
    return cold(echoing.as_job, body, **options)


def on_dask(way):
    return partial(services.on_dask, way)


DBOS = "DBOS", services.dbos_steps
DBOS_ASYNC = "DBOS", services.dbos_async_steps
COMMITS = "bare loop of commits", cold(echoing.commit_loop)
POOL = "bare thread pool", cold(echoing.thread_pool)
JOBLIB = "joblib with Memory", cold(echoing.memory_map)
JOBLIB_STORED = "joblib with Memory", warm(echoing.memory_map)
JOBLIB_SMALL = "joblib with Memory", cold(echoing.in_small_maps, echoing.memory_map)
JOBLIB_THREADS = "joblib's threads with Memory", cold(echoing.memory_map, prefer="threads")
MEMORY = "joblib.Memory", cold(echoing.memory_calls)
MEMORY_STORED = "joblib.Memory", warm(echoing.memory_calls)
DASK_CHAIN = "Dask's threads, storing nothing", cold(echoing.dask_graph, is_chain=True)
DASK_FAN = "Dask's threads, storing nothing", cold(echoing.dask_graph, is_chain=False)
DASK_MAP = "bare client.map", on_dask(services.dask_client_map)
READING_LOOP = "bare loop of reads", stored.reading_loop
WRITING_LOOP = "bare loop of commits", stored.writing_loop
READING_SCRIPT = "bare script", stored.reading_script
WRITING_SCRIPT = "bare script", stored.writing_script
DELETING_SCRIPT = "bare script", stored.deleting_script

DATA = {long_string: 50, record: 100, order: 100, frame: 20}

# fmt: off
ROWS = [
    *rows("step", job(echoing.steps), DBOS, {number: 100, long_string: 30, record: 50, order: 50, frame: 20}),
    *rows("step that binds every value", job(echoing.steps_that_bind_all), COMMITS, {number: 200, record: 100, frame: 20}),
    *rows("step, async", job(echoing.async_steps), DBOS_ASYNC, {record: 50}),
    *rows("step, gathered", job(echoing.gathered_steps), COMMITS, {record: 100}),
    *rows("child contexts", job(echoing.children), COMMITS, {record: 100}),
    *rows("child contexts, async", job(echoing.async_children), COMMITS, {record: 100}),
    *rows("child contexts, nested", job(echoing.nested_children), COMMITS, {number: 6}),
    *rows("map on threads", job(echoing.map_branches, workers=THREADS), JOBLIB_THREADS, {record: 100}),
    *rows("map on processes", job(echoing.map_branches, workers=PROCESSES), JOBLIB, {order: 50}),
    *rows("map, async", job(echoing.async_map_branches), JOBLIB_THREADS, {record: 100}),
    *rows("map, nested", job(echoing.nested_maps), JOBLIB_THREADS, {number: 30}),
    *rows("map_steps on threads", job(echoing.map_steps, workers=THREADS), JOBLIB_THREADS, DATA),
    *rows("map_steps on processes", job(echoing.map_steps, workers=PROCESSES), JOBLIB, DATA),
    *rows("map_steps, async", job(echoing.async_map_steps), JOBLIB_THREADS, {record: 100}),
    *rows("map_steps, many small on threads", job(echoing.small_maps, workers=THREADS), JOBLIB_THREADS, {number: 100}),
    *rows("map_steps, many small on processes", job(echoing.small_maps, workers=PROCESSES), JOBLIB_SMALL, {number: 60}),
    *rows("map_steps on Dask", on_dask(services.dask_map_steps), DASK_MAP, {record: 50}),
    *rows("map_steps on Lambdas", cold(echoing.on_lambdas), POOL, {record: 100, order: 50}),
    *rows("imap on processes, auto", job(echoing.imap, workers=PROCESSES, batch_size="auto"), JOBLIB, {long_string: 50, record: 100}),
    *rows("imap, async", job(echoing.async_imap), JOBLIB_THREADS, {record: 100}),
    *rows("flow, a chain", job(echoing.flow, is_chain=True), DASK_CHAIN, {number: 100}),
    *rows("flow, a fan", job(echoing.flow, is_chain=False), DASK_FAN, {record: 100}),
    *rows("flow, async", job(echoing.async_flow, is_chain=True), DASK_CHAIN, {number: 100}),
    *rows("cached_map", cold(echoing.cached_map), JOBLIB, DATA),
    *rows("cached_map, stored", warm(echoing.cached_map), JOBLIB_STORED, DATA),
    *rows("cached_map on threads", cold(echoing.cached_map, workers=THREADS), JOBLIB_THREADS, {record: 100}),
    *rows("cached_map on Dask", on_dask(services.dask_cached_map), DASK_MAP, {record: 50}),
    *rows("cached_map, async", cold(echoing.async_cached_map), JOBLIB_THREADS, {record: 100}),
    *rows("cached_map, many small", cold(echoing.in_small_maps, echoing.cached_map), JOBLIB_SMALL, {number: 30}),
    *rows("cached_imap", cold(echoing.cached_imap), JOBLIB, {order: 100, frame: 20}),
    *rows("joblib backend", cold(echoing.joblib_backend), JOBLIB, {record: 100, frame: 20}),
    *rows("@cached, misses", cold(echoing.cached_calls), MEMORY, {number: 10}),
    *rows("@cached, hits", warm(echoing.cached_calls), MEMORY_STORED, {number: 20, long_string: 10, record: 10, order: 10, frame: 10}),
    *rows("@cached, async hits", warm(echoing.async_cached_calls), MEMORY_STORED, {number: 20}),
    Row("@cached, recursive", 15, recursion.with_cached, "joblib.Memory", recursion.with_memory),
    Row("inbox", 100, partial(stored.messages, handlers.receiving), *WRITING_LOOP),
    Row("inbox, async", 100, partial(stored.messages, handlers.receiving_async), *WRITING_LOOP),
    Row("spawn", 50, stored.spawns, "DBOS", services.dbos_children),
    Row("continue_as_new", 50, stored.successors, *WRITING_LOOP),
    Row("retry: a long history", 300, partial(stored.retry, handlers.failing_last_step), *READING_LOOP),
    Row("retry: a tenth of a map", 300, partial(stored.retry, handlers.failing_items), *READING_LOOP),
    Row("run, with a known name: a long history", 200, stored.known_name, *READING_LOOP),
    Row("client: start and list", 50, stored.client_starts, "DBOS", services.dbos_starts),
    Row("client: get and send", 50, stored.client_sends, *WRITING_LOOP),
    Row("client: state and result of a long history", 200, stored.client_reads, *READING_LOOP),
    Row("durable run: a long history", 200, stored.run_command, *WRITING_SCRIPT),
    Row("durable show: a long history", 200, partial(stored.show_command, handlers.steps), *READING_SCRIPT),
    Row("durable show: a large map", 500, partial(stored.show_command, handlers.mapped), *READING_SCRIPT),
    Row("durable history: a long history", 200, stored.history_command, *READING_SCRIPT),
    Row("durable replay: a long history", 200, stored.replay_command, *READING_SCRIPT),
    Row("durable list: a large store", 500, stored.list_command, *READING_SCRIPT),
    Row("durable prune: a large store", 200, stored.prune_command, *DELETING_SCRIPT),
    Row("durable prune --cache: a large store", 1000, stored.prune_cache_command, *DELETING_SCRIPT),
]
# fmt: on
