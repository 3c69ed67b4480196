"""A worker process goes on to its next item before the scheduler has heard of the last."""

import errno
import os
import signal
import threading
import time

import pytest

import durable_parallel as dp
from durable_core import DirectoryBlobs, Retry
from durable_local import LocalRunner, StoreError
from durable_parallel._workers.processes import queueing
from durable_parallel._workers.processes.loop import Loop
from durable_parallel._workers.processes.workers import ProcessWorkers
from durable_runtime import durable
from support import ALL, NEVER, ONE, PATIENCE, Tally, result_of, run

COUNT = 100
ONCE_EACH = {str(number): 1 for number in range(COUNT)}
LARGE = 100_000


@pytest.fixture
def queued(monkeypatch):
    """The items that have been queued. All count as quick, however busy the machine is."""
    items = []
    queue = ProcessWorkers.queue

    def note(self, task, item, opening):
        items.append(item)
        queue(self, task, item, opening)

    monkeypatch.setattr(queueing, "_QUICK_SECONDS", PATIENCE)
    monkeypatch.setattr(ProcessWorkers, "queue", note)
    return items


@pytest.fixture
def no_expiry(monkeypatch):
    monkeypatch.setattr(queueing, "EXPIRY_SECONDS", PATIENCE)


@pytest.fixture
def ran(tmp_path):
    return Tally(tmp_path / "ran")


def map_all(fn, workers=ONE, retry=NEVER):
    def body(ctx):
        return dp.map_steps(
            ctx, fn, range(COUNT), workers=workers, retry=retry, completion=ALL
        ).results()

    return body


@pytest.mark.parametrize("announce_steps", [False, True])
@pytest.mark.parametrize("expiry", [0, 0.0005, 0.002, PATIENCE])
def test_each_item_runs_once_whenever_queues_expire(
    queued, ran, monkeypatch, expiry, announce_steps
):
    monkeypatch.setattr(queueing, "EXPIRY_SECONDS", expiry)
    body = map_all(lambda number: ran(number) and number, dp.Processes(2))
    assert result_of(body, announce_steps=announce_steps) == list(range(COUNT))
    assert ran.counts == ONCE_EACH
    assert queued


def test_items_that_wait_behind_a_slow_one_go_to_another_worker(queued, ran, new_flag):
    all_others_ran = new_flag()

    def work(number):
        ran(number)
        if len(ran.marks) == COUNT:
            all_others_ran.set()
        if number == 50:
            all_others_ran.wait()

    result_of(map_all(work, dp.Processes(2)), announce_steps=True)
    assert ran.counts == ONCE_EACH
    assert queued


def test_a_death_repeats_only_the_item_that_was_running(queued, no_expiry, ran):
    def work(number):
        if ran(number) == 1 and number == 50:
            os.kill(os.getpid(), signal.SIGKILL)

    result_of(map_all(work), announce_steps=True)
    assert ran.counts == ONCE_EACH | {"50": 2}
    assert 50 in queued


def test_a_queued_item_can_be_retried(queued, no_expiry, ran):
    def work(number):
        if ran(number) == 1 and number == 50:
            raise ValueError

    result_of(map_all(work, retry=Retry()), announce_steps=True)
    assert ran.counts == ONCE_EACH | {"50": 2}
    assert 50 in queued


def test_no_item_starts_after_one_has_failed_the_map(queued, ran):
    def work(number):
        ran(number)
        assert number != 50

    run(lambda ctx: dp.map_steps(ctx, work, range(COUNT), workers=ONE, retry=NEVER).results())
    assert ran.marks == [str(number) for number in range(51)]


@pytest.mark.slow
def test_an_interrupt_keeps_what_a_worker_ran_by_itself(queued, no_expiry, ran, monkeypatch):
    poll = Loop.poll

    def interrupt_once(self, seconds):
        if 50 in queued:
            monkeypatch.setattr(Loop, "poll", poll)
            raise KeyboardInterrupt
        return poll(self, seconds)

    monkeypatch.setattr(Loop, "poll", interrupt_once)
    body = map_all(lambda number: ran(number))
    runner = LocalRunner(durable(lambda event, ctx: body(ctx)), store=ran.path.parent / "runs.db")
    with pytest.raises(KeyboardInterrupt):
        runner.run(name="interrupted")
    assert runner.run(name="interrupted").status == "SUCCEEDED"
    assert len(ran.marks) <= COUNT + 1  # One item may have been running.


@pytest.mark.slow
def test_queued_items_do_not_widen_a_streams_windows(queued, no_expiry, ran, monkeypatch):
    # Windows also grow when their items are quick, which is not what is tested here.
    monkeypatch.setattr("durable_parallel._api.stream._QUICK_SECONDS", 0)

    def body(ctx):
        stream = dp.imap(ctx, lambda number: ran(number), range(10_000), workers=dp.Processes(2))
        return [next(stream) for _ in range(641)]

    result_of(body)
    assert len(ran.marks) == 6 * 128
    assert queued


def runner_with_blobs(folder, fn, count, **options):
    @durable(blobs=DirectoryBlobs(folder))
    def handler(event, ctx):
        results = dp.map_steps(ctx, fn, range(count), workers=ONE, retry=NEVER).results()
        return [len(result) for result in results]

    return LocalRunner(handler, **options)


def test_a_result_that_is_being_synced_outlives_its_worker(tmp_path, ran, monkeypatch):
    def work(number):
        if ran(number) == 1 and number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return bytes(LARGE + number)

    def sync_late(descriptor):
        give_up = time.monotonic() + PATIENCE
        while ran[1] < 2:
            assert time.monotonic() < give_up
            time.sleep(0.005)
        syncs.append(descriptor)

    syncs = []
    monkeypatch.setattr(os, "fsync", sync_late)
    (tmp_path / "blobs").mkdir()
    assert runner_with_blobs(tmp_path / "blobs", work, 2).run().result == [LARGE, LARGE + 1]
    assert ran.counts == {"0": 1, "1": 2}
    assert len(syncs) == 4  # Each blob's file is synced, and then its folder.
    assert not list((tmp_path / "blobs").glob("*.part"))


def test_a_result_whose_sync_fails_is_not_stored(tmp_path, ran, monkeypatch):
    def fail_once(descriptor):
        if threading.current_thread().name == "durable-sync" and ran[0] == 1:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fail_once)
    runner = runner_with_blobs(
        tmp_path / "blobs",
        lambda number: ran(number) and bytes(LARGE),
        1,
        store=tmp_path / "runs.db",
    )
    with pytest.raises(StoreError, match=r"map#1\[0\] cannot store its result"):
        runner.run(name="large")
    assert runner.run(name="large").result == [LARGE]
    assert ran.counts == {"0": 2}
    assert not list((tmp_path / "blobs").glob("*.part"))
