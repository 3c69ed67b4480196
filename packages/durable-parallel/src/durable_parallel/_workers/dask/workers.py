"""The parent's side of a batch on Dask: it submits tasks, and fetches their replies."""

import asyncio
import os
import pickle
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, cast

from distributed import KilledWorker

from durable_core import ServiceError
from durable_core.extend.operations import Abort, Invocation, Outage, Verdict
from durable_parallel._journal.gate import SharedJournal
from durable_parallel._rates import ask_turn
from durable_parallel._tasks import Body, Cell, Declined, Died, Halted, Report, Task, pace_of
from durable_parallel._wire import logs, messages
from durable_parallel._workers.dask import remote
from durable_parallel._workers.dask.carrying import needed_by
from durable_parallel._workers.dask.cluster import (
    COUNT_EVERY,
    LOOK_EVERY,
    PATIENCE,
    TASKS_PER_THREAD,
    Cluster,
    listeners,
)
from durable_parallel._workers.dask.driving import DrivenWorkers
from durable_parallel._workers.dask.shipping import DaskPacker

_FETCH_DELAY_SECONDS = 0.05  # A finished task waits this long for others to be fetched with.
_WITHDRAWING_SECONDS = 2.0
_LOSSES_BEFORE_ISOLATION = 2  # A task that has been lost this often runs alone from then on.


class DaskWorkers(DrivenWorkers):
    """The `Workers` for a cluster in other processes.

    When a worker dies, all of its tasks are lost, and nobody knows which one killed it. So a task
    that keeps being lost is a suspect, and runs with no other.
    """

    def __init__(
        self,
        cluster: Cluster,
        packer: DaskPacker,
        invocation: Invocation,
        body: Body,
        journal: SharedJournal,
    ) -> None:
        super().__init__()
        self._cluster = cluster
        self._packer = packer
        self._stores = packer.shipping.stores
        self._invocation = invocation
        self._journal = journal
        self._pace = pace_of(invocation)
        self._sent_body = packer.shipping.dumps(body)
        self._batch = os.urandom(8).hex()
        self._unsent: dict[int, bytes] = {}
        """The orders that have not been submitted yet, by the keys of their tasks."""
        self._suspects: dict[int, bytes] = {}
        """The orders that wait to run alone."""
        self._futures: dict[int, Any] = {}
        """Dask's future of each submitted task."""
        self._done: dict[int, Any] = {}
        """The futures that have finished, and whose replies have not been asked for yet."""
        self._losses: Counter[int] = Counter()
        self._verdicts: dict[int, dict[int, Verdict]] = {}
        self._finished_items: dict[int, dict[int, Cell]] = {}
        self._calls: deque[Future[Any]] = deque()
        self._is_alone = False
        self._has_abandoned = False
        self._is_counting = False
        self._fetch_at = 0.0
        self._count_at = time.monotonic() + COUNT_EVERY
        listeners[self._batch] = self._queue_message

    def has_room(self) -> bool:
        if self._suspects or self._is_alone:
            return False
        threads = self._cluster.threads or 1  # A cluster may start workers once it has tasks.
        room = TASKS_PER_THREAD * threads - len(self._futures) - len(self._unsent)
        # A submission costs the scheduler far more than each task in it does.
        if self._unsent:
            return room > 0
        return room >= threads

    def start(self, task: Task, item: Any) -> None:
        packed, _ = self._packer.pack(task.identity, item)
        if task.finished_items is not None:
            self._finished_items[task.key] = task.finished_items
        blobs = {}
        if task.record:
            blobs = needed_by(task.record.result, self._invocation.storage)
        order = remote.Order(
            self._batch, self._sent_body, messages.Start(task, packed, self._pace, None), blobs
        )
        if self._losses[task.key] >= _LOSSES_BEFORE_ISOLATION:
            self._suspects[task.key] = order.write()
        else:
            self._unsent[task.key] = order.write()

    def withdraw(self) -> None:
        self._call(partial(self._withdraw, False))

    def wind_down(self) -> None:
        for held in (self._unsent, self._suspects):
            for key in held:
                self.report(Declined(key))
            held.clear()
        self.withdraw()

    def cancel(self, key: int) -> None:
        for held in (self._unsent, self._suspects, self._done):
            held.pop(key, None)
        future = self._futures.pop(key, None)
        if future:
            future.release()
            self._has_abandoned = True

    def _submit_and_wait(self) -> None:
        self._submit()
        self._wait()
        failure = self._journal.failure
        if failure:
            raise failure

    def close(self, at_once: bool) -> None:
        del listeners[self._batch]
        for key in list(self._futures):
            self.cancel(key)
        for call in self._calls:
            call.cancel()
        if self._has_abandoned:
            self._cluster.tidy(partial(self._withdraw, True), _WITHDRAWING_SECONDS)

    def _withdraw(self, stops_running: bool) -> Any:
        arguments = self._cluster.name, self._batch, stops_running
        return self._cluster.client.run(remote.withdraw, *arguments, on_error="ignore")

    def _submit(self) -> None:
        orders = self._unsent
        self._unsent = {}
        if self._suspects and not (orders or self._futures):
            key = next(iter(self._suspects))
            orders = {key: self._suspects.pop(key)}
            self._is_alone = True
        if not orders:
            return
        cluster = self._cluster
        keys = [cluster.new_key() for _ in orders]
        futures = cluster.submit(partial(remote.run, cluster.name), list(orders.values()), keys)
        for key, future in zip(orders, futures, strict=True):
            self._futures[key] = future
            future.add_done_callback(partial(self._note_done, key))

    def _note_done(self, key: int, future: Any) -> None:
        self._actions.put(partial(self._take_done, key, future))

    def _wait(self) -> None:
        """Wait until there is something to report, or a while has passed."""
        give_up = time.monotonic() + LOOK_EVERY
        while not self._reports:
            seconds_left = give_up - time.monotonic()
            if seconds_left <= 0:
                break
            self._run_actions(timeout=_FETCH_DELAY_SECONDS if self._done else seconds_left)
            self._fetch()
        self._cluster.check_connection()
        if not self._is_counting and time.monotonic() > self._count_at:
            self._is_counting = True  # This also shows whether the scheduler is still there.
            self._call(self._cluster.client.nthreads, self._note_thread_counts, PATIENCE)

    def _note_thread_counts(self, threads: dict[str, int]) -> None:
        self._cluster.threads = sum(threads.values())
        self._is_counting = False
        self._count_at = time.monotonic() + COUNT_EVERY

    def _take_done(self, key: int, future: Any) -> None:
        if self._futures.get(key) is future:
            if not self._done:
                self._fetch_at = time.monotonic() + _FETCH_DELAY_SECONDS
            self._done[key] = future

    def _fetch(self) -> None:
        """Fetch the replies of finished tasks, several at once, since each call is costly."""
        is_enough = len(self._done) >= min(self._cluster.threads, len(self._futures)) // 2
        if self._done and (is_enough or time.monotonic() >= self._fetch_at):
            done = self._done
            self._done = {}
            futures = list(done.values())
            # A client's callers share one gather, and cancelling that can break it for good.
            self._call(lambda: asyncio.shield(self._gather(futures)), partial(self._take, done))

    async def _gather(self, futures: list[Any]) -> list[Any]:
        """Return each future's reply or, if Dask has lost its task, the exception that says why."""
        with suppress(Exception):
            if all(future.status == "finished" for future in futures):
                return list(await self._cluster.client.gather(futures))
        replies = []
        for future in futures:
            try:
                replies.append(await future)
            except BaseException as error:
                if future.status not in ("error", "cancelled"):
                    raise
                replies.append(error)
        return replies

    def _take(self, done: dict[int, Any], replies: list[Any]) -> None:
        for (key, future), reply in zip(done.items(), replies, strict=True):
            if self._futures.get(key) is future:
                self._futures.pop(key).release()
                self._is_alone = False
                self._reports.append(self._report_of(key, reply))

    def _report_of(self, key: int, reply: bytes | BaseException) -> Report:
        """Store what a task's reply holds, and return the report for the scheduler."""
        verdicts = self._verdicts.pop(key, {})
        self._finished_items.pop(key, None)
        if isinstance(reply, KilledWorker):
            self._losses[key] += 1
            return Died(key, f"Dask lost {reply.last_worker.address}", "", verdicts)
        if isinstance(reply, BaseException):
            message = f"The Dask cluster has dropped a task ({reply!r})."
            if self._cluster.client.status == "running":
                return Halted(key, Abort(Outage(message)))
            return Halted(key, self._cluster.outage(""))
        report, posted, blobs = remote.Reply.read(reply)
        if isinstance(report, Died):
            return report._replace(verdicts=verdicts)
        try:
            self._stores.store(blobs)
        except ServiceError as error:
            return Halted(key, Abort(error))
        if isinstance(report, messages.Raised):
            return Halted(key, report.signal(), report.finished)
        if posted:
            self._journal.post(*posted)
        return cast(Report, report)

    def _queue_message(self, key: int, worker: str, pickled: bytes) -> None:
        self._actions.put(partial(self._handle_message, key, worker, pickled))

    def _handle_message(self, key: int, worker: str, pickled: bytes) -> None:
        """Act on what a running task has sent: a log record, a request, blobs or an item's end."""
        message = pickle.loads(pickled)
        if isinstance(message, logs.SentRecord):
            logs.handle_forwarded(message)
        elif isinstance(message, messages.AskTurn):
            cluster = self._cluster
            turn = ask_turn(*message)
            run = partial(cluster.client.run, workers=[worker], on_error="ignore")
            self._call(lambda: run(remote.answer, cluster.name, self._batch, key, turn))
        elif isinstance(message, dict):
            self._stores.store(message)
        else:
            self._verdicts.setdefault(key, {})[message.item] = message.verdict
            if key in self._finished_items:
                self._finished_items[key][message.item] = message.verdict

    def _call(
        self,
        call: Callable[[], Any],
        then: Callable[[Any], object] = id,
        seconds: float | None = None,
    ) -> None:
        """Begin a call of the client. `then` is given its answer, on the driving thread."""

        def answered(answer: "Future[Any]") -> None:
            self._calls.remove(answer)
            try:
                value = answer.result()
            except Exception as error:
                raise self._cluster.outage(error) from error
            then(value)

        answer = self._cluster.start(call, seconds)
        self._calls.append(answer)
        # A callback that held `answer` would form a cycle, and keep large replies in memory.
        answer.add_done_callback(lambda done: self._actions.put(partial(answered, done)))
