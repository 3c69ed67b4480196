"""The parent's connection to a cluster, and what it has sent there for one map."""

import asyncio
import os
import pickle
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from hashlib import sha256
from itertools import count
from typing import Any

from distributed import Client, LocalCluster, Security
from distributed.comm import connect

from durable_core import SerializationError, UsageError
from durable_core.extend.loops import run_to_end
from durable_core.extend.operations import Abort, Invocation, Outage, classes
from durable_parallel._wire import logs
from durable_parallel._workers.dask import remote

PATIENCE = 20.0  # The seconds for which a scheduler may be silent.
LOOK_EVERY = 0.2  # A wait checks the connection after this many seconds.
COUNT_EVERY = 1.0  # The cluster's threads are counted again after this many seconds.
TASKS_PER_THREAD = 4  # A thread then finds its next task while the parent stores the last.
_CONNECTING_SECONDS = 5.0
_SENDING_SECONDS = 900.0  # This covers the function's data, and its imports.
_CLEARING_SECONDS = 5.0
_PACKAGES = ["durable-core", "durable-parallel"]

listeners: dict[str, Callable[[int, str, bytes], None]] = {}
"""For each batch, the function to call with the messages that its running tasks send."""


class Cluster:
    """A connection that lasts for one map. Methods raise `Abort` if the cluster cannot be used."""

    def __init__(self, client: Any) -> None:
        """`client` is a `distributed.Client`, or the address of a scheduler."""
        self._owns_client = isinstance(client, str)
        if self._owns_client:
            self._address = client
            self.client = self._connect()
        else:
            self._address = getattr(client.scheduler, "address", "")  # A closed client has none.
            self.client = client
        self.name = ""
        """The name of the plugin that holds the map's function, once that has been sent."""
        self.threads = 0
        self.is_in_this_process = False
        """Whether its workers are threads of this process."""
        self._only_workers: list[str] | None = None
        self._digest = ""
        self._is_lost = False
        self._key_prefix = _new_name()
        self._task_numbers = count()
        self._topic = f"durable-{self.client.id}"

    def _connect(self) -> Any:
        async def probe() -> None:
            """Check that the scheduler answers. A Client would wait for ever for a silent one."""
            security = Security().get_connection_args("client")
            connection = await connect(self._address, _CONNECTING_SECONDS, **security)
            await connection.close()

        try:
            run_to_end(probe(), PATIENCE)
            return Client(self._address, timeout=PATIENCE, set_as_default=False)
        except OSError as error:
            raise self.outage(error) from error
        except ValueError as error:
            message = f"{self._address!r} is no Dask scheduler's address: {error}"
            raise Abort(UsageError(message)) from None

    def check(self) -> None:
        """Refuse a cluster with other versions than ours, and learn where its workers are."""
        versions = self._ask(lambda: self.client.get_versions(packages=_PACKAGES))
        ours = _relevant_versions(versions["client"])
        _check_versions(ours, _relevant_versions(versions["scheduler"]), self._address)
        for address, worker_versions in versions["workers"].items():
            _check_versions(ours, _relevant_versions(worker_versions), address)

        workers = self._ask(lambda: self.client.run(remote.introduce, on_error="ignore"))
        self.threads = sum(threads for _, threads in workers.values())
        this_process = remote.this_process()
        here = [address for address, (process, _) in workers.items() if process == this_process]
        # Such a cluster may have no worker yet, if it starts them on demand.
        manager = self.client.cluster
        starts_threads = isinstance(manager, LocalCluster) and not manager.processes
        self.is_in_this_process = bool(here) or starts_threads
        if here and len(here) < len(workers):
            self._only_workers = here

    def send(self, pickled: bytes, buffers: list[memoryview], invocation: Invocation) -> None:
        """Send the map's function to every worker, unless a stream's last window sent the same."""
        if self._digest and self._digest == _digest_of(pickled, buffers):
            return
        self._clear()
        self.name = _new_name()
        client = self.client
        map_setup = remote.MapSetup(
            pickled,
            list(map(pickle.PickleBuffer, buffers)),
            invocation.portable(),
            time.time() + invocation.deadline - time.monotonic(),
            classes.lasting_modules(),
            logs.read_setup(),
            self._topic,
        )
        client.subscribe_topic(self._topic, _deliver)

        async def send() -> Any:
            await client.register_plugin(remote.SchedulerWatch(self.name, client.id, self._topic))
            try:
                await client.register_plugin(remote.MapPlugin(map_setup), self.name)
            except OSError:  # A worker has died. The plugin is still on its way to the others.
                await asyncio.sleep(LOOK_EVERY)  # Or Dask may call the dead one, for 30 seconds.
            while True:
                faults = await client.run(remote.try_to_unpack, self.name, on_error="ignore")
                if "absent" not in faults.values():
                    return faults
                await asyncio.sleep(LOOK_EVERY)

        sending = self.start(partial(self._watch, send), _SENDING_SECONDS)
        digest = _digest_of(pickled, buffers)  # This runs while the data is on its way.
        for worker, fault in self._await(sending).items():
            if fault is None:
                continue
            error, missing_module = fault
            if missing_module:
                message = f"The Dask worker {worker} lacks the module {missing_module}."
                raise Abort(UsageError(f"{message} Install its package on every worker."))
            message = f"The Dask worker {worker} cannot load the map's function: {error}"
            raise Abort(SerializationError(message))
        self._digest = digest

    def new_key(self) -> str:
        """Return a key that no earlier task had. Dask may still hold that one's reply."""
        return f"{self.name or self._key_prefix}-{next(self._task_numbers)}"

    def submit(self, fn: Callable[[Any], Any], arguments: list[Any], keys: list[str]) -> Any:
        """Submit one task for each argument, and return their futures."""
        self.check_connection()
        try:
            return self.client.map(fn, arguments, key=keys, pure=False, workers=self._only_workers)
        except Exception as error:  # The client is closing.
            raise self.outage(error) from error

    def start(self, call: Callable[[], Awaitable[Any]], seconds: float | None) -> "Future[Any]":
        """Call the client on its own loop, where its methods can be awaited and given up."""

        async def limited() -> Any:
            return await asyncio.wait_for(call(), seconds)

        self.check_connection()
        return asyncio.run_coroutine_threadsafe(limited(), self.client.loop.asyncio_loop)

    def tidy(self, call: Callable[[], Awaitable[Any]], seconds: float) -> None:
        """Make a call that we can do without. One slow worker fails it, which is no outage."""
        if not self._is_lost:
            with suppress(Abort, OSError):
                self.start(call, seconds).result(seconds)

    def check_connection(self) -> None:
        """Raise `Abort` unless the client is still connected."""
        if self.client.status != "running":
            raise self.outage(f"its client is {self.client.status}")

    def outage(self, cause: object) -> BaseException:
        """Note that the cluster is lost, and return the signal to raise for that."""
        self._is_lost = True
        cause = str(cause) or "it does not answer"
        scheduler = "The Dask scheduler"
        if self._address:
            scheduler += f" at {self._address}"
        return Abort(Outage(f"{scheduler} cannot be reached ({cause})."))

    def close(self) -> None:
        self._clear()
        if self._owns_client:
            with suppress(OSError):
                self.client.close(_CLEARING_SECONDS)

    def _ask(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Make a call of the client, and return its answer."""
        return self._await(self.start(partial(self._watch, call), None))

    async def _watch(self, call: Callable[[], Awaitable[Any]]) -> Any:
        """Await a call, however long its workers take, as long as the scheduler answers."""
        answer = asyncio.ensure_future(call())
        try:
            while True:
                done, _ = await asyncio.wait([answer], timeout=PATIENCE / 20)
                if done:
                    return answer.result()
                await asyncio.wait_for(self.client.nthreads(), PATIENCE)
        finally:
            answer.cancel()

    def _await(self, answer: "Future[Any]") -> Any:
        try:
            while not answer.done():
                self.check_connection()
                with suppress(TimeoutError):
                    answer.exception(LOOK_EVERY)
            return answer.result()
        except OSError as error:
            raise self.outage(error) from error
        finally:
            answer.cancel()

    def _clear(self) -> None:
        """Take the function off the cluster. If this fails, the scheduler does so later."""
        name = self.name
        self.name = ""
        self._digest = ""
        if name:
            run = self.client.run_on_scheduler
            self.tidy(lambda: run(remote.clear, name, self._topic), _CLEARING_SECONDS)


def _new_name() -> str:
    return f"durable-{os.urandom(16).hex()}"


def _digest_of(pickled: bytes, buffers: list[memoryview]) -> str:
    hasher = sha256(pickled)
    for buffer in buffers:
        hasher.update(buffer)
    return hasher.hexdigest()


def _deliver(event: Any) -> None:
    """Pass one of Dask's events, which a task has sent, to the listener of its batch."""
    _, (batch, key, worker, pickled) = event
    listener = listeners.get(batch)
    if listener:
        listener(key, worker, pickled)


def _relevant_versions(versions: dict[str, Any]) -> dict[str, str | None]:
    """Return the versions that must be the same everywhere, from all that Dask reports."""
    major, minor, *_ = versions["host"]["python"].split(".")
    relevant: dict[str, str | None] = {"Python": f"{major}.{minor}"}
    for name in _PACKAGES:
        relevant[name] = versions["packages"].get(name)
    return relevant


def _check_versions(ours: dict[str, str | None], theirs: dict[str, str | None], where: str) -> None:
    lacking = [f"{name} {version}" for name, version in ours.items() if theirs[name] != version]
    if not lacking:
        return
    present = [f"{name} {version}" for name, version in theirs.items() if version]
    message = (
        f"The Dask cluster needs {' and '.join(lacking)}, as this program has, but "
        f"{where} has {', '.join(present)}. Install that on its scheduler and on every worker, our "
        "packages from where you got them here, and start them again."
    )
    raise Abort(UsageError(message))
