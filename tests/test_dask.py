"""Maps on real Dask clusters."""

import asyncio
import gc
import itertools
import json
import logging
import os
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from distributed import Client, Future

import durable_parallel as dp
from durable_core import DirectoryBlobs, Offload, Retry, StepTimeoutError
from durable_local import Faults, LocalRunner, RunnerError, cached_map
from durable_runtime import durable
from support import ALL, NEVER, PATIENCE, error_of, mapped, result_of, run, runner_for, throw
from support.cluster import local_cluster, programs
from support.command_line import cli
from support.processes import python, started, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.fixture(scope="module")
def shared_client():
    with local_cluster() as client:
        yield client


@pytest.fixture
def cluster(shared_client, tmp_path_factory):
    """Whatever a test does, nothing of ours may stay behind."""
    shared_client.run(os.chdir, tmp_path_factory.getbasetemp())  # a test's own folder is deleted
    yield dp.Dask(shared_client)
    shared_client.run_on_scheduler(await_two_workers)
    assert shared_client.run_on_scheduler(left_on_the_scheduler) == []
    assert not any(shared_client.run(left_on_a_worker).values())


async def await_two_workers(dask_scheduler):
    """Dask's own wait can break its cluster's list of workers, if one has just left."""
    async with asyncio.timeout(PATIENCE):
        while not len(dask_scheduler.running) == len(dask_scheduler.workers) == 2:
            await asyncio.sleep(0.01)


async def left_on_the_scheduler(dask_scheduler):
    held = dask_scheduler.tasks, dask_scheduler.plugins, dask_scheduler.worker_plugins
    return await left_of_ours(lambda: itertools.chain(*held, dask_scheduler.get_events()))


async def left_on_a_worker(dask_worker):
    return await left_of_ours(lambda: [*dask_worker.plugins, *dask_worker.data])


async def left_of_ours(held):
    for _ in range(100 * PATIENCE):  # Dask has no event for this
        if not (left := [each for each in held() if "durable" in str(each)]):
            break
        await asyncio.sleep(0.01)
    return left


@dataclass
class Point:
    x: int


def flaky(point, info):
    if point.x % 7 == 0 and info.attempt == 1:
        raise ConnectionError("once")
    if point.x == 12:
        raise ValueError("twelve")
    return Point(point.x * 2), info.attempt


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 5, "auto"])
def test_results_errors_and_retries_are_as_on_threads(cluster, batch_size):
    def outcomes(workers):
        def body(ctx):
            options = {"workers": workers, "batch_size": batch_size, "completion": ALL}
            batch = dp.map_steps(ctx, flaky, map(Point, range(15)), retry=Retry(2), **options)
            assert all(type(point) is Point for point, _ in batch.results(skip_failed=True))
            errors = [(e.path, e.error_type, e.message, e.stack_trace) for e in batch.errors()]
            return [repr(batch.results(skip_failed=True)), errors]

        finished = run(body, faults=Faults(replay_always=batch_size == 5))
        paths = [] if batch_size == "auto" else [(e.id, e.path) for e in finished.operations]
        return finished.result, sorted(paths)

    found = outcomes(cluster)
    assert found == outcomes(dp.Threads())
    assert 'raise ValueError("twelve")' in found[0][1][0][3]


def test_a_record_reaches_the_parent_at_the_parents_level(cluster, caplog):
    def speak(n, info):
        info.logger.info("item %s", n)
        logging.getLogger("mine").debug("unwanted")

    with caplog.at_level(logging.INFO):
        mapped(speak, [4], cluster, name="talk")
    ours = [each for each in caplog.records if each.name in ("durable", "mine")]
    assert [(each.message, each.operation) for each in ours] == [("item 4", "talk[0]")]


@pytest.mark.slow
def test_the_users_modules_go_by_value_and_never_go_stale(cluster, new_module):
    new_module("late_helper", "FACTOR = 3")
    source = """
        import circle
        MISSING, MODEL = object(), None
        def load():
            global MODEL
            MODEL = {}
        def scale(n):
            from late_helper import FACTOR
            again = lambda: __import__("late_helper").FACTOR
            return "missing" if n is MISSING else again() * FACTOR * n
    """
    new_module("circle", "import sys\ndef back():\n    return model.MODEL")
    for value in (5, 6):
        sys.modules.pop("model", None)
        model = sys.modules["circle"].model = new_module("model", source.format(value))

        def work(n, model=model):
            model.load()
            return [model.MODEL, model.circle.back(), model.scale(n)]

        found = mapped(work, [2, model.MISSING], cluster)
        assert found == [[value, value, 18], [value, value, "missing"]]
    assert mapped(lambda _: model.scale.__globals__ is vars(sys.modules["model"])) == [True]


def test_the_classes_of_items_are_loaded_once_and_never_changed_under_a_running_item(
    cluster, new_module, tally
):
    source = """
        import functools, os
        @functools.cache
        def load(tally):
            tally(os.getpid())
        class First:
            def work(self, tally):
                load(tally)
                return Later().work(tally)
        class Later:
            def work(self, tally):
                import kinds
                return len(kinds.__name__)
        class Rare(Later):
            pass
    """
    kinds = new_module("kinds", source)
    items = [kinds.First(), kinds.Rare()] * 40
    assert mapped(lambda item: item.work(tally), items, cluster) == [5] * 80
    assert max(tally.counts.values()) <= 2  # each of a worker's threads may miss the cache once


@pytest.mark.slow
def test_loading_an_item_leaves_the_class_of_one_that_is_running_alone(cluster, tally, new_flag):
    flag = new_flag()

    class Rare:
        def work(self):
            before = vars(Rare)["work"]
            flag.set() if tally() >= 3 else flag.wait()  # two of three share a worker
            return vars(Rare)["work"] is before

    assert mapped(lambda item: not item or item.work(), [0, *[Rare()] * 3], cluster) == [True] * 4


@pytest.mark.slow
def test_a_cached_helper_starts_empty_in_each_map_and_nothing_outlives_one(cluster, new_module):
    source = """
        import dataclasses, functools
        @dataclasses.dataclass
        class HeldByTheModule:
            factor: int
        SETTINGS = HeldByTheModule(0)
        @functools.cache
        def scaled(n):
            return scaled(n - 1) if n else HeldByTheModule(SETTINGS.factor)
    """
    module = new_module("settings", source)
    for module.SETTINGS.factor in (1, 2):
        found = result_of(
            lambda ctx: dp.map_steps(ctx, module.scaled, [2] * 8, workers=cluster).results()
        )
        assert found == [{"factor": module.SETTINGS.factor}] * 8

    def count_held():
        gc.collect()
        return sum(type(each).__name__ == "HeldByTheModule" for each in gc.get_objects())

    assert set(cluster.client.run(count_held).values()) == {0}


@pytest.mark.parametrize("batch_size", [1, 2, "auto"])
def test_a_window_never_gets_the_replies_that_dask_still_holds_for_the_last(
    cluster, monkeypatch, batch_size
):
    def body(ctx):
        options = {"workers": cluster, "window": 4, "batch_size": batch_size}
        return list(dp.imap(ctx, abs, range(12), **options))

    release = Future.release
    with ExitStack() as later, monkeypatch.context() as patch:  # as on a busy scheduler
        patch.setattr(Future, "release", lambda future: later.callback(release, future))
        assert result_of(body) == list(range(12))


class Counted:
    """Notes each process that loads it."""

    def __init__(self, tally, data):
        self.tally, self.data = tally, data

    def __setstate__(self, state):
        vars(self).update(state)
        self.tally(os.getpid())


@pytest.mark.slow
def test_what_a_stream_holds_is_sent_once_and_again_only_if_it_changes(cluster, tally):
    held = Counted(tally, np.zeros(500_000))

    def body(ctx):
        seen = []
        for each in dp.imap(ctx, lambda n: held.data[0], range(40), workers=cluster, window=10):
            seen.append(int(each))
            if len(seen) == 30:
                assert list(tally.counts.values()) == [1, 1]
                held.data[0] = 1
        return seen

    assert result_of(body) == [0] * 30 + [1] * 10
    assert list(tally.counts.values()) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, 400])
def test_large_results_come_back_to_a_store_that_only_the_parent_reaches(
    cluster, tmp_path, batch_size
):
    parent = os.getpid()

    class OnlyHere(DirectoryBlobs):
        def put(self, key, data):
            assert os.getpid() == parent
            super().put(key, data)

        def get(self, key):
            assert os.getpid() == parent
            return super().get(key)

    def large(n, info):
        if n == 1 and info.attempt == 1:
            raise ConnectionError
        return np.full(100_000, n) if n < 3 else "x" * 500

    @durable(blobs=OnlyHere(tmp_path / "blobs"))
    def handler(event, ctx):
        items, options = range(max(3, batch_size)), {"workers": cluster, "batch_size": batch_size}
        arrays = dp.map_steps(ctx, large, items, **options).results()[:3]
        serde = Offload(OnlyHere(tmp_path / "aside"), threshold=0)
        texts = dp.map_steps(ctx, str, range(3), item_serde=serde, workers=cluster).results()
        return [int(each.sum()) for each in arrays], texts

    assert LocalRunner(handler).run().result == [[0, 100_000, 200_000], ["0", "1", "2"]]


@pytest.mark.slow
def test_a_reply_is_dropped_without_waiting_for_the_garbage_collector(cluster, request):
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    mapped(lambda n: f"reply {n} " * 10, range(40), cluster)
    lists = [each for each in gc.get_objects() if type(each) is list]
    held = {part for each in lists for part in each if type(part) is bytes and b"reply " in part}
    assert len(held) < 20  # Dask's own frames may hold the last that it fetched


def test_an_item_past_its_timeout_is_abandoned(cluster, new_flag):
    flag = new_flag()

    def body(ctx):
        options = {"workers": cluster, "timeout": 0.5, "retry": NEVER, "completion": ALL}
        batch = dp.map_steps(ctx, lambda n: n or flag.wait(), [0, 1], batch_size=2, **options)
        return batch.results(skip_failed=True), [
            each.caused_by(StepTimeoutError) for each in batch.errors()
        ]

    assert result_of(body) == [[1], [True]]
    flag.set()


@pytest.mark.slow
@pytest.mark.parametrize("batch_size", [1, "auto"])
def test_an_item_that_keeps_killing_workers_fails_alone(cluster, batch_size, tally):
    def fragile(n):
        return os._exit(tally()) if n == 45 else n

    def body(ctx):
        options = {"workers": cluster, "completion": ALL, "batch_size": batch_size}
        batch = dp.map_steps(ctx, fragile, range(60), **options)
        (error,) = batch.errors()
        return (
            len(batch.results(skip_failed=True)),
            error.path,
            error.caused_by(dp.WorkerDiedError),
        )

    assert result_of(body) == [59, "map#1[45]", True]
    assert tally["ran"] <= 3  # it may be lost with a neighbour before it begins


@pytest.mark.slow
def test_a_map_goes_on_if_a_worker_dies_before_the_others_have_its_function(cluster):
    def die(dask_worker):
        dask_worker.handlers["plugin-add"] = lambda **_: os._exit(1)

    def receive_late(dask_worker):
        usual, asked = dict(dask_worker.handlers), asyncio.Event()

        async def add(**message):
            dask_worker.handlers["run"] = run
            await asked.wait()
            dask_worker.handlers.update(usual)
            return await usual["plugin-add"](**message)

        async def run(comm, **message):
            reply = await usual["run"](comm, **message)
            asked.set()
            return reply

        dask_worker.handlers["plugin-add"] = add

    first, *others = cluster.client.nthreads()
    cluster.client.run(die, workers=[first])
    cluster.client.run(receive_late, workers=others)
    assert mapped(abs, range(8), cluster) == list(range(8))


@pytest.mark.parametrize("scheduler_answers", [True, False])
def test_a_silent_worker_is_waited_for_while_its_scheduler_answers(
    cluster, monkeypatch, new_flag, scheduler_answers
):
    flag, asked = new_flag(), itertools.count()

    def fall_silent(dask_worker):
        usual = dask_worker.handlers["versions"]

        async def versions(**message):
            dask_worker.handlers["versions"] = usual
            await asyncio.to_thread(flag.wait)
            return usual(**message)

        dask_worker.handlers["versions"] = versions

    async def nthreads():
        if not scheduler_answers:
            await asyncio.Event().wait()
        if next(asked) == 30:  # our patience has passed
            flag.set()
        return {"worker": 4}

    cluster.client.run(fall_silent)
    monkeypatch.setattr("durable_parallel._workers.dask.cluster.PATIENCE", 0.2)
    monkeypatch.setattr(cluster.client, "nthreads", nthreads)
    if scheduler_answers:
        assert mapped(abs, [-1], cluster) == [1]
    else:
        with pytest.raises(RunnerError, match="it does not answer"):
            mapped(abs, [-1], cluster)
        flag.set()


def test_a_map_is_cleared_though_a_worker_is_slow_to_withdraw_its_tasks(
    cluster, monkeypatch, new_flag
):
    flag, first = new_flag(), dp.Completion.first_successful(cancel_running=True)
    monkeypatch.setattr("durable_parallel._workers.dask.workers._WITHDRAWING_SECONDS", 0.01)
    monkeypatch.setattr(
        "durable_parallel._workers.dask.workers.DaskWorkers._withdraw",
        lambda *_: asyncio.Event().wait(),
    )

    def body(ctx):
        dp.map_steps(ctx, lambda n: n and flag.wait(), [0, 1], workers=cluster, completion=first)

    result_of(body)
    flag.set()
    assert cluster.client.run_on_scheduler(left_on_the_scheduler) == []


def test_a_map_that_ends_while_it_fetches_leaves_the_client_usable(cluster, monkeypatch, new_flag):
    client, flag, calls = cluster.client, new_flag(), itertools.count()
    fetch = client._gather_remote  # noqa: SLF001
    second_has_begun, has_ended = asyncio.Event(), asyncio.Event()

    async def fetch_late(*arguments):
        if next(calls):
            second_has_begun.set()
            await has_ended.wait()
            return await fetch(*arguments)
        fetched = await fetch(*arguments)
        flag.set()
        await second_has_begun.wait()
        return fetched

    def body(ctx):
        first = dp.Completion.first_successful(cancel_running=True)
        dp.map_steps(ctx, lambda n: n and flag.wait(), [0, 1], workers=cluster, completion=first)

    monkeypatch.setattr(client, "_gather_remote", fetch_late)
    result_of(body)
    client.loop.add_callback(has_ended.set)
    assert client.submit(abs, -1).result(PATIENCE) == 1


@pytest.mark.slow
def test_a_worker_that_joins_takes_part(cluster, new_flag):
    client, began, joined = cluster.client, new_flag(), new_flag()
    first = set(client.run(os.getpid).values())

    def work(n):
        began.set()
        joined.wait() if os.getpid() in first else joined.set()
        return n

    def scale():
        began.wait()
        client.cluster.scale(3)

    (scaling := threading.Thread(target=scale)).start()
    assert mapped(work, range(40), cluster) == list(range(40))
    scaling.join()
    client.sync(client.cluster.scale_down, [max(client.cluster.workers)])


@pytest.mark.parametrize("cancels", [False, True])
def test_an_early_end_starts_nothing_that_was_queued(cluster, tally, new_flag, cancels):
    flag = new_flag()

    def work(n):
        tally(n)
        return n and flag.wait()

    def release_once_withdrawn():
        async def is_withdrawn(dask_worker):
            while not any(getattr(e, "withdrawn", 0) for e in dask_worker.plugins.values()):
                await asyncio.sleep(0.01)

        cluster.client.run(is_withdrawn)
        flag.set()

    def body(ctx):
        first = dp.Completion.first_successful(cancel_running=cancels)
        return dp.map_steps(
            ctx, work, range(100), workers=cluster, completion=first
        ).completion_reason

    if not cancels:
        threading.Thread(target=release_once_withdrawn, daemon=True).start()
    assert result_of(body) == "MIN_SUCCESSFUL_REACHED"
    flag.set()
    assert len(tally.marks) <= 5  # one for each thread, and one that follows the success


@pytest.mark.slow
def test_a_rate_holds_over_the_cluster_and_stand_ins_reach_it(cluster):
    def body(ctx):
        options = {"workers": cluster, "rate": 20, "batch_size": 2, "name": "m"}
        return dp.map_steps(ctx, str, range(7), **options).results()

    began = time.monotonic()
    *starts, last = result_of(body, steps={"m": lambda: time.monotonic(), "m[6]": abs})
    assert all(start >= began + n / 20 for n, start in enumerate(sorted(starts)))
    assert last == 6


@pytest.mark.slow
def test_an_async_handler_may_leave_an_endless_stream(cluster):
    async def double(n):
        return 2 * n

    @durable
    async def handler(event, ctx):
        async for each in dp.imap(ctx, double, itertools.count(), workers=cluster, window=8):
            if each > 20:
                return each

    assert LocalRunner(handler).run().result == 22


@pytest.mark.slow
def test_a_branch_in_a_worker_process_connects_for_itself(cluster):
    def branch(ctx, n):
        return dp.map_steps(ctx, abs, [-n], workers=cluster).results()

    found = result_of(lambda ctx: dp.map(ctx, branch, [3], workers=dp.Processes(1)).results())
    assert found == [[3]]


@pytest.mark.slow
def test_cached_map_reuses_results_and_sees_a_changed_file(cluster, tally, tmp_path):
    def read(n):
        tally()
        return Point(n * int((tmp_path / "".join(reversed("atad"))).read_text()))

    for text, runs in [("2", 3), ("2", 3), ("30", 6), ("30", 6)]:
        if tally["ran"] < runs:
            (tmp_path / "data").write_text(text)
        expected = [Point(n * int(text)) for n in range(3)]
        assert cached_map(read, range(3), workers=cluster, ignore=[tally.path]) == expected
        assert tally["ran"] == runs


@pytest.mark.slow
def test_cached_map_sees_a_file_appear_in_the_folder_of_the_workers(cluster, tmp_path_factory):
    def read(_):
        try:
            return Path("".join(reversed("etal"))).read_text()
        except FileNotFoundError:
            return None

    assert cached_map(read, [0], workers=cluster) == [None]
    (tmp_path_factory.getbasetemp() / "late").write_text("here")
    assert cached_map(read, [0], workers=cluster) == ["here"]


@pytest.mark.slow
def test_a_file_that_another_machine_lacks_is_looked_for_again(cluster, tally, monkeypatch):
    def read(_):
        with suppress(FileNotFoundError):
            Path("missing").read_text()
        return tally()

    options = {"workers": cluster, "ignore": [tally.path], "inputs": []}
    assert [cached_map(read, [0], **options) for _ in range(2)] == [[1], [1]]
    system, _, *rest = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((system, "a-laptop", *rest)))
    assert [cached_map(read, [1], **options) for _ in range(2)] == [[2], [3]]


def test_cached_map_raises_a_class_that_is_defined_in_a_function_as_itself(cluster):
    class Local(Exception):
        pass

    with pytest.raises(Local):
        cached_map(lambda n: throw(Local(n)), [1], workers=cluster)


def test_what_cannot_run_there_is_refused_before_any_checkpoint(cluster, tmp_path, monkeypatch):
    lock, table = threading.Lock(), np.memmap(tmp_path / "table", "u1", "w+", shape=4)
    site = tmp_path / "site-packages"
    site.mkdir()
    write(site / "only_here.py", "def work(n):\n    return n")
    monkeypatch.syspath_prepend(site)
    monkeypatch.delitem(sys.modules, "only_here", raising=False)
    for fn, cause in [
        (lambda n: lock, "the variable `lock`"),
        (lambda n: table[0], "writable map"),
        (__import__("only_here").work, "lacks the module only_here. Install"),
    ]:
        finished = run(lambda ctx, fn=fn: dp.map_steps(ctx, fn, [0], workers=cluster))
        assert cause in finished.error.message
        assert finished.operations == []
    readable = np.memmap(tmp_path / "table", "u1", "r")
    os.remove(tmp_path / "table")
    assert mapped(lambda n: int(readable[n]), [1], cluster) == [0]


@pytest.mark.parametrize(
    ("change", "needs"),
    [
        (lambda found: found["host"].update(python="2.7.18.final.0"), "needs Python 3."),
        (lambda found: found["packages"].update({"durable-core": None}), "needs durable-core 0."),
    ],
)
def test_a_cluster_that_differs_is_refused(cluster, monkeypatch, change, needs):
    get_versions = cluster.client.get_versions

    async def differing(**options):
        versions = await get_versions(**options)
        change(next(iter(versions["workers"].values())))
        return versions

    monkeypatch.setattr(cluster.client, "get_versions", differing)
    finished = run(lambda ctx: dp.map_steps(ctx, abs, [0], workers=cluster))
    assert needs in finished.error.message
    assert finished.operations == []


def test_only_steps_run_there():
    workers = dp.Dask("tcp://127.0.0.1:1")
    for body in (
        lambda ctx: dp.map(ctx, lambda ctx, n: n, [0], workers=workers),
        lambda ctx: dp.parallel(ctx, [lambda ctx: 0], workers=workers),
        lambda ctx: dp.flow(ctx, dp.Flow(), outputs=[], workers=workers),
    ):
        assert "Only map_steps, imap and cached_map run on Dask" in error_of(body).message
    with pytest.raises(TypeError, match="Client or an address"):
        dp.Dask(4)


JOB = """
import os, sys
import durable_local, durable_parallel as dp
import helper

ADDRESS = os.environ.get("CLUSTER")

def handler(event, ctx):
    workers = dp.Dask(ADDRESS) if ADDRESS else dp.Threads(1)
    batch = dp.map_steps(ctx, helper.work, range(40), workers=workers, max_concurrency=1)
    return sum(each.value for each in batch.results())

print(durable_local.run(handler, name="job"))
"""

HELPER = """
import dataclasses, os

@dataclasses.dataclass
class Boxed:
    value: int

def work(n):
    with open({tally!r}, "a") as tally:
        tally.write(f"{{n}}\\n")
    if n in (10, 20, 30) and open({tally!r}).read().split().count(str(n)) == 1:
        with open({began!r}, "w") as began:
            began.write("!")
        open({release!r}).read()
    return Boxed(n)
"""


@pytest.mark.slow
def test_a_job_outlives_a_kill_ctrl_c_and_its_scheduler(cluster, tmp_path, tally):
    """One cluster is of programs in another folder, which cannot import the job's modules."""
    paths = {name: str(tmp_path / name) for name in ("began", "release")}
    for path in paths.values():
        os.mkfifo(path)
    write(tmp_path / "helper.py", HELPER.format(tally=str(tally.path), **paths))
    job = write(tmp_path / "job.py", JOB)

    def interrupted(address, interrupt):
        with started(job, env={"CLUSTER": address}) as driver:
            Path(paths["began"]).read_text()
            interrupt(driver)
            errors = driver.communicate(timeout=PATIENCE)[1]
        Path(paths["release"]).write_text("")
        return errors

    with programs(tmp_path / "elsewhere") as (scheduler, address):
        interrupted(cluster.client.scheduler.address, lambda driver: driver.kill())
        shown = json.loads(cli("show", "job", "--json").stdout)["operations"]
        stored = sum(each["status"] == "SUCCEEDED" for each in shown)
        errors = interrupted(address, lambda driver: driver.send_signal(signal.SIGINT))
        assert "Traceback" not in errors
        with Client(address, set_as_default=False) as client:
            assert "durable" not in str(client.run(lambda dask_worker: list(dask_worker.plugins)))
        errors = interrupted(address, lambda driver: scheduler.kill())
    assert f"The Dask scheduler at {address} cannot be reached" in errors
    assert python(job).stdout == f"{sum(range(40))}\n"
    repeated = *range(stored, 10), 10, 20, 30  # the kill may have overtaken a checkpoint
    assert tally.counts == {str(n): 1 + (n in repeated) for n in range(40)}


def test_a_scheduler_that_says_nothing_is_given_up(monkeypatch):
    monkeypatch.setattr("durable_parallel._workers.dask.cluster.PATIENCE", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        workers = dp.Dask(f"tcp://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(RunnerError, match="it does not answer"):
            cached_map(abs, [-1], workers=workers)


@pytest.mark.slow
def test_a_scheduler_that_cannot_be_reached_fails_no_item(monkeypatch):
    monkeypatch.setattr("durable_parallel._workers.dask.cluster._CONNECTING_SECONDS", 0.2)
    workers = [dp.Dask("tcp://127.0.0.1:1")]
    runner = runner_for(lambda ctx: dp.map_steps(ctx, abs, [-1], workers=workers[0]).results())
    with pytest.raises(RunnerError, match=r"127\.0\.0\.1:1 cannot be reached"):
        runner.run(name="job")
    with pytest.raises(RunnerError, match="cannot be reached"):
        cached_map(abs, [-1], workers=workers[0])
    workers[0] = dp.Threads()
    assert runner.run(name="job").result == [1]
