"""What runs in the cluster: on a worker, and on the scheduler."""

import asyncio
import gc
import logging
import marshal
import os
import pickle
import pkgutil
import threading
import time
from contextlib import suppress
from contextvars import ContextVar, copy_context
from dataclasses import replace
from functools import cache, lru_cache
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple

from distributed import SchedulerPlugin, WorkerPlugin, get_worker

from durable_core import SerializationError
from durable_core.extend.operations import (
    Abort,
    Invocation,
    LeftBlobs,
    Update,
    Verdict,
    class_name,
    classes,
)
from durable_parallel._journal.detached import Detached
from durable_parallel._journal.gate import Abandoned, Gate
from durable_parallel._tasks import Declined, Died, Halted, Ran, Report, Turn, run_task
from durable_parallel._wire import framing, internals, logs, messages
from durable_parallel._workers.dask import copies
from durable_parallel._workers.dask.carrying import Carried, in_hand

_TOKEN = os.urandom(16)


class MapSetup(NamedTuple):
    """What the tasks of a map have in common."""

    pickled: bytes
    buffers: list[Any]
    invocation: Invocation
    deadline: float
    """The deadline in epoch seconds, since machines share no monotonic clock."""
    modules: frozenset[str]
    """The modules that the parent would have on replay too."""
    log_setup: logs.LoggingSetup
    topic: str
    """The topic of Dask's events on which the parent listens."""


class Order(NamedTuple):
    """One task for a worker. It travels as bytes that are quick to load, and opaque to Dask."""

    batch: str
    body: bytes
    start: messages.Start
    blobs: Carried

    def write(self) -> bytes:
        return marshal.dumps((self.batch, self.body, framing.dump(self.start), self.blobs))

    @classmethod
    def read(cls, data: bytes) -> "Order":
        batch, body, start, blobs = marshal.loads(data)
        return cls(batch, body, framing.load(start), blobs)


class Reply(NamedTuple):
    """How a task ended, with the updates and the blobs that the parent must store."""

    report: Any
    posted: list[Update]
    blobs: Carried

    def write(self) -> bytes:
        finished = framing.dump(messages.Finished(self.report, 0, 0, False))
        return pickle.dumps((finished, self.posted, self.blobs))

    @classmethod
    def read(cls, data: bytes) -> "Reply":
        finished, posted, blobs = pickle.loads(data)
        return cls(framing.load(finished).report, posted, blobs)


class MapPlugin(WorkerPlugin):  # type: ignore[misc]
    """Holds a map's function on a worker.

    A plugin reaches each worker once, even one that joins later, and Dask never evicts it.
    """

    def __init__(self, map_setup: MapSetup) -> None:
        self.map_setup = map_setup

    def setup(self, worker: Any) -> None:
        self.withdrawn: dict[str, bool] = {}
        """By batch: whether its running tasks should stop too."""
        self.is_gone = False
        self.turns: dict[tuple[str, int], SimpleQueue[Turn]] = {}
        """By batch and task, where the parent's answer is awaited."""
        self.code: list[Any] = []
        self.body_of = lru_cache(2)(lambda pickled: copies.load(pickled, [])[0])
        self._lock = threading.Lock()
        self._invocation: Invocation | None = None

    def teardown(self, worker: Any) -> None:
        self.is_gone = True
        if self._invocation:
            classes.reset(_find_class)  # A remembered class would keep its module's globals alive.
            if self.map_setup.buffers:
                worker.loop.add_callback(gc.collect)  # A function and its globals form a cycle.

    def unpack(self) -> Invocation:
        """Load the map's function if that has not been done, and return its invocation."""
        with self._lock:
            if self._invocation is None:
                _prepare_process()
                map_setup = self.map_setup
                shared, self.code = copies.load(map_setup.pickled, map_setup.buffers)
                _, storage, stand_ins, _ = shared
                deadline = time.monotonic() + map_setup.deadline - time.time()
                runner = map_setup.invocation.runner.with_stand_ins(stand_ins)
                self._invocation = replace(
                    map_setup.invocation, storage=storage, deadline=deadline, runner=runner
                )
            return self._invocation

    def find_class(self, name: str) -> type | None:
        """Return the class of this name, if the parent would find it when it reads a result."""
        if name.partition(":")[0] not in self.map_setup.modules or "<locals>" in name:
            return None
        shipped = _class_among(self.code, name)
        with suppress(ImportError, AttributeError, ValueError):
            return shipped or _class_among(_running.get().code, name) or pkgutil.resolve_name(name)
        return None


class SchedulerWatch(SchedulerPlugin):  # type: ignore[misc]
    """Has the parent told of every death, and clears up after a parent that was killed."""

    def __init__(self, name: str, client: str, topic: str) -> None:
        self.name = name
        self._client = client
        self._topic = topic

    def update_graph(self, scheduler: Any, *, keys: Any, **_: Any) -> None:
        # Dask would otherwise rerun a lost task by itself, and fail its neighbours with it.
        for key in keys:
            if str(key).startswith(self.name) and key in scheduler.tasks:
                internals.forbid_rerun(scheduler, key)

    def remove_client(self, scheduler: Any, client: str) -> None:
        if client == self._client:
            task = asyncio.create_task(clear(self.name, self._topic, scheduler))
            _clearing.add(task)
            task.add_done_callback(_clearing.discard)


_clearing: set[Any] = set()


async def clear(name: str, topic: str, dask_scheduler: Any) -> None:
    """Remove a map's plugins and events from the cluster. This runs on the scheduler."""
    with suppress(ValueError):  # The plugin may be gone already.
        dask_scheduler.remove_plugin(name)
    with suppress(ValueError, OSError):  # So may this one, or a worker may have died.
        await dask_scheduler.unregister_worker_plugin(None, name)
    internals.forget_events(dask_scheduler, topic)


def this_process() -> str:
    """Return a text that tells this process from every other, on any machine."""
    return f"{_TOKEN.hex()} {os.getpid()}"


def introduce(dask_worker: Any) -> tuple[str, int]:
    """Return which process a worker is, and how many threads it has."""
    return this_process(), dask_worker.state.nthreads


Fault = tuple[str, str | None]
"""What has gone wrong, and the module that a worker lacks."""


async def try_to_unpack(name: str, dask_worker: Any) -> Fault | Literal["absent"] | None:
    """Load a map's function on a worker. Return None, a fault, or "absent" if it has not come."""
    if name not in dask_worker.plugins:
        return "absent"
    try:
        await asyncio.to_thread(dask_worker.plugins[name].unpack)
    except ModuleNotFoundError as error:
        return repr(error), error.name
    except Exception as error:
        return repr(error), None
    return None


def withdraw(name: str, batch: str, stops_running: bool, dask_worker: Any) -> None:
    """Have a worker decline a batch's queued tasks and, with `stops_running`, stop the others."""
    plugin = dask_worker.plugins.get(name)
    if plugin:
        plugin.withdrawn[batch] = stops_running or plugin.withdrawn.get(batch, False)


def answer(name: str, batch: str, key: int, turn: Turn, dask_worker: Any) -> None:
    """Give a task that has asked for its turn the parent's answer."""
    plugin = dask_worker.plugins.get(name)
    if plugin is None:
        return
    awaited = plugin.turns.pop((batch, key), None)
    if awaited is not None:
        awaited.put(turn)


class _Running(Detached):
    """The journal and the supervisor of one running task."""

    can_kill = False
    left_blobs: LeftBlobs | None = None

    def __init__(self, worker: Any, plugin: MapPlugin, order: Order) -> None:
        super().__init__()
        self.plugin = plugin
        self._worker = worker
        self._order = order
        self._sent = set(order.blobs)
        self.code: list[Any] = []

    def check(self) -> None:
        if self.plugin.is_gone or self.plugin.withdrawn.get(self._order.batch):
            raise Abandoned

    def keep(self, index: int, verdict: Verdict) -> None:
        # The verdict may refer to a blob, which would otherwise travel only with the reply.
        blobs = {place: data for place, data in in_hand.get().items() if place not in self._sent}
        if blobs:
            self.tell(blobs)
            self._sent.update(blobs)
        self.tell(messages.ItemEnded(index, verdict))

    def ask_turn(self, limiter: str, key: int, attempts: int) -> Turn:
        awaited: SimpleQueue[Turn] = SimpleQueue()
        self.plugin.turns[self._order.batch, key] = awaited
        self.tell(messages.AskTurn(limiter, key, attempts))
        while True:
            self.check()  # The parent may be gone.
            with suppress(Empty):
                return awaited.get(timeout=1)

    def tell(self, news: messages.ItemEnded | messages.AskTurn | logs.SentRecord | Carried) -> bool:
        """Send a message to the parent. Once this returns, it would outlive this process."""
        if self.plugin.is_gone:
            return False
        order = self._order
        worker = self._worker
        message = order.batch, order.start.task.key, worker.address, pickle.dumps(news)
        sending = worker.scheduler.log_event(topic=self.plugin.map_setup.topic, msg=message)
        asyncio.run_coroutine_threadsafe(sending, worker.loop.asyncio_loop).result()
        return True


_running: ContextVar[_Running] = ContextVar("running")


def run(name: str, order: bytes) -> bytes:
    """Run one order of the map whose plugin has this name. Every Dask task calls this."""
    return copy_context().run(_run, get_worker(), name, Order.read(order)).write()


def _run(worker: Any, name: str, order: Order) -> Reply:
    task = order.start.task
    plugin = worker.plugins.get(name)
    if plugin is None or order.batch in plugin.withdrawn:
        return Reply(Declined(task.key), [], {})
    running = _Running(worker, plugin, order)
    blobs = dict(order.blobs)
    report: Report
    try:
        invocation = plugin.unpack()
        copies.shipped.set(plugin.code)
        body = plugin.body_of(order.body)
        item, running.code = copies.load(order.start.item.pickled, [])
    except Exception as error:
        message = f"{worker.address} cannot load the function or item of {task.identity.path}"
        report = Halted(task.key, Abort(SerializationError(f"{message}: {error!r}")))
    else:
        _running.set(running)
        in_hand.set(blobs)
        began = time.monotonic()
        report = run_task(invocation, Gate(running), body, task, item, running)
        if isinstance(report, Ran):
            report = report._replace(seconds=time.monotonic() - began)
    written = {place: data for place, data in blobs.items() if place not in order.blobs}
    if not isinstance(report, Halted):
        return Reply(report, running.posted, written)
    if isinstance(report.signal, SystemExit | KeyboardInterrupt):
        # On `Processes` this would end the worker, so here too it counts as a death.
        return Reply(Died(task.key, f"it raised {report.signal!r}", "", {}), [], {})
    return Reply(messages.Raised.of(report), [], written if report.finished else {})


def _class_among(code: list[Any], name: str) -> type | None:
    for candidate in code:
        if isinstance(candidate, type) and class_name(candidate) == name:
            return candidate
    return None


def _find_class(name: str) -> type | None:
    running = _running.get(None)
    if running is None:
        return None
    return running.plugin.find_class(name)


@cache
def _prepare_process() -> None:
    """Route our tasks' logs and class look-ups. Nothing changes for the worker's other tasks."""
    classes.reset(_find_class)
    classes.note_imports(0)  # The parent may lack the modules that this process has loaded.
    logs.forward_records_of_tasks(_find_logging_parent)


def _find_logging_parent(logger: logging.Logger) -> tuple[logs.LoggingSetup, logs.Send] | None:
    """Return where a logger's records go, or None if they are not those of one of our tasks."""
    running = _running.get(None)
    if running is None or logger.name.startswith("distributed"):
        return None
    return running.plugin.map_setup.log_setup, running.tell
