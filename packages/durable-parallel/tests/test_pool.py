"""The pool's permits and processes, and the spare workers."""

import os
import signal
import sys
import threading
import time

import pytest

import durable_parallel as dp
from durable_core import ServiceError
from durable_core.extend.operations import Abort
from durable_local._service.connection import Connection
from durable_parallel._workers.machine import usable_cores
from durable_parallel._workers.processes import pool as pool_module
from durable_parallel._workers.processes import workers as process_workers
from durable_parallel._workers.processes.pool import Borrower, Pool
from durable_parallel._workers.processes.process import plan_launch
from support import PATIENCE, mapped, result_of, run
from support.processes import has_ended, output_of, write


@pytest.fixture
def pool():
    yield (made := Pool())
    made.shut_down()


def test_seats_are_limited_and_go_to_those_who_wait_in_turn(pool):
    woken = []
    a, b, c = (Borrower(2, lambda name=name: woken.append(name)) for name in "abc")
    assert [pool.reserve(each) for each in (a, a, b, c)] == [True, True, False, False]
    pool.free_permit()
    assert woken == ["b"]
    assert [pool.reserve(each) for each in (a, c, b)] == [False, False, True]
    pool.free_permit()
    pool.leave(c)
    assert (woken, pool.reserve(a)) == (["b", "c", "a"], True)


def test_a_warm_process_serves_only_its_like_and_the_rest_exit(pool):
    launch = plan_launch(1, "")
    pool.reserve(Borrower(1, int))
    pool.take_back(first := pool.borrow(launch, 1))
    assert pool.borrow(launch, 1) is first
    pool.take_back(first)
    pool.take_back(second := pool.borrow(launch._replace(options=["-O"]), 1))
    assert second is not first
    assert has_ended(first.pid)


def test_a_process_that_died_while_idle_is_not_lent(pool):
    pool.take_back(first := pool.borrow(launch := plan_launch(1, ""), 1))
    os.kill(first.pid, signal.SIGKILL)
    first.await_exit(PATIENCE)
    pool.take_back(second := pool.borrow(launch, 1))
    assert second.is_alive()


def test_a_worker_whose_exit_hangs_is_killed(monkeypatch):
    def hang_at_exit(_):
        __import__("atexit").register(signal.pause)
        return os.getpid()

    monkeypatch.setattr(pool_module, "EXIT_SECONDS", 0.1)
    assert has_ended(*mapped(hang_at_exit, workers=dp.Processes(1, max_items=1)))


def test_a_short_map_gets_a_turn_while_a_long_one_runs(new_flag, tmp_path):
    running, done = new_flag(), tmp_path / "done"

    def busy(_):
        running.set()
        return done.exists() or bool(time.sleep(0.02))  # the work itself

    results, every_core = [], dp.Processes(usable_cores())
    items = range(500 * usable_cores())
    long = threading.Thread(target=lambda: results.extend(mapped(busy, items, every_core)))
    long.start()
    running.wait()
    mapped(lambda _: done.touch(), workers=every_core)
    long.join()
    assert results.count(True) > len(items) // 2


def test_a_failure_of_the_service_kills_a_worker_that_does_not_stop(new_flag, tally):
    running = new_flag()

    def lose_the_service(ctx):
        # After a fault of the program itself, the batch would wait for the other branch.
        running.wait()
        raise Abort(ServiceError("The service refuses.", retryable=False))

    branches = [lambda ctx: (tally(os.getpid()), running.set(), signal.pause()), lose_the_service]
    assert run(lambda ctx: dp.parallel(ctx, branches, workers=dp.Processes(2))).status == "FAILED"
    assert has_ended(*tally.marks)


def test_a_forked_child_does_not_keep_its_parents_workers_alive(tmp_path):
    source = """
        from support.processes import has_ended
        (worker,) = mapped(lambda _: os.getpid())
        if os.fork() == 0:
            print(has_ended(worker), flush=True)
        os._exit(0)
    """
    assert output_of(tmp_path, source) == "True"


@pytest.mark.parametrize(
    ("free", "expected"), [(10**12, [2, 3, 4, 4, 7, 8, 8, 8, 2]), (0, [2] * 9)]
)
def test_spares_come_while_workers_wait_and_memory_allows(monkeypatch, free, expected):
    monkeypatch.setattr(pool_module, "free_memory", lambda pids: free)
    monkeypatch.setattr(pool_module, "peak_memory", lambda pid: 10**8)
    judge, wanted = pool_module.Spares(2), []
    for waited in (0.09, 0.3, 0.3, 0.25, 0.7, 0.7, 0.7, 0.07, 0.01):  # at 0.25, the cores are full
        assert judge.note_task(2, 2 * waited)
        judge.judge(range(judge.wanted))
        wanted.append(judge.wanted)
    assert wanted == expected


@pytest.mark.parametrize(("count", "has_spares"), [(None, True), (1, False)])
def test_only_the_default_count_gets_spares(monkeypatch, count, has_spares):
    def slow_call(*arguments, call=Connection.checkpoint):
        time.sleep(0.02)  # the service's latency
        return call(*arguments)

    def body(ctx):
        item = lambda c, _: c.step(os.getpid)  # noqa: E731
        return dp.map(ctx, item, range(20), workers=dp.Processes(count)).results()

    monkeypatch.setattr(Connection, "checkpoint", slow_call)
    monkeypatch.setattr(pool_module, "_room_for", lambda pids: 9)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: [0], raising=False)
    assert len(set(result_of(body))) in ((2, 3, 4) if has_spares else (1,))


def test_a_worker_exits_cleanly_with_its_parent(tmp_path):
    source = """
        import atexit, pathlib, time
        slow_hook = lambda: time.sleep(0.5) or pathlib.Path("hook ran").touch()
        mapped(lambda _: atexit.register(slow_hook) and None)
    """
    output_of(tmp_path, source)
    assert (tmp_path / "hook ran").exists()


def test_an_idle_worker_exits_cleanly_and_another_takes_its_place(monkeypatch, tally):
    def item(_):
        __import__("atexit").register(tally, os.getpid())
        return os.getpid()

    monkeypatch.setattr(process_workers, "IDLE_SECONDS", 0.2)
    (first,) = mapped(item)
    assert has_ended(first)
    assert tally[first] == 1
    assert mapped(item) != [first]


def test_on_lambda_a_worker_has_no_idle_limit(monkeypatch):
    def idle_seconds(_):
        frame = sys._getframe()  # noqa: SLF001
        while "idle_seconds" not in frame.f_locals:
            frame = frame.f_back
        return frame.f_locals["idle_seconds"]

    assert mapped(idle_seconds) == [300]
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_NAME", "f")
    assert mapped(idle_seconds) == [None]


def test_a_worker_dies_with_its_parent_though_the_kernel_will_not_help(tmp_path):
    write(
        tmp_path / "sitecustomize.py",
        """
        import fcntl
        real = fcntl.fcntl
        def refuse(descriptor, command, *rest):
            if command == getattr(fcntl, "F_SETSIG", None):
                raise PermissionError
            return real(descriptor, command, *rest)
        fcntl.fcntl = refuse
        """,
    )
    source = """
        import signal, threading
        os.environ["PYTHONPATH"] = "."
        signal.signal(signal.SIGUSR1, lambda *_: os._exit(0))

        def outlive(_):
            print(os.getpid(), threading.active_count())
            os.kill(os.getppid(), signal.SIGUSR1)
            signal.pause()

        mapped(outlive)
    """
    pid, threads = output_of(tmp_path, source).split()
    assert (has_ended(pid), threads) == (True, "2")
