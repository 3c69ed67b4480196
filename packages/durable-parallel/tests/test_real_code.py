"""Code that works in a plain loop works in a worker."""

import ctypes
import enum
import errno
import fcntl
import importlib
import os
import signal
import sys
import threading
import time
from functools import partial

import pytest

import durable_parallel as dp
from durable_parallel._workers import machine
from durable_parallel._workers.processes import workers as process_workers
from support import ALL, NEVER, ONE, error_of, mapped, result_of, run, throw
from support.processes import has_ended, output_of, write

TWO = dp.Processes(2)


@pytest.fixture
def new_module(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = []

    def make(name, source):
        write(tmp_path / f"{name}.py", source)
        names.append(name)
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield make
    for name in names:
        sys.modules.pop(name, None)


def test_a_branch_may_hold_a_lock_across_a_step(tmp_path):
    def item(ctx, n):
        with (tmp_path / "lock").open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return ctx.step(lambda: n)

    assert result_of(lambda c: dp.map(c, item, range(20), workers=TWO).results()) == [*range(20)]


def test_a_branch_has_its_process_and_the_main_thread_to_itself(tmp_path):
    def item(ctx, n):
        signal.signal(signal.SIGUSR1, signal.SIG_DFL)
        (tmp_path / str(n)).mkdir()
        os.chdir(tmp_path / str(n))
        ctx.step(int)
        return [os.path.basename(os.getcwd()), threading.active_count()]

    results = result_of(lambda ctx: dp.map(ctx, item, range(20), workers=TWO).results())
    assert results == [[str(n), 1] for n in range(20)]


def test_a_quick_step_before_a_slow_one_does_not_fool_the_deadline():
    def item(ctx, n):
        ctx.step(int)
        return ctx.step(lambda: time.sleep(0.4) or n, at_most_once=True, retry=NEVER)

    finished = run(lambda c: dp.map(c, item, range(8), workers=ONE).results(), invocation_timeout=3)
    assert (finished.result, finished.invocations > 1) == ([*range(8)], True)
    assert not any("Error" in e.get("InvocationCompletedDetails", {}) for e in finished.history)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_context_variable_reaches_no_other_item(workers, batch_size, new_module):
    job = new_module(
        "tenants",
        """
        import contextvars
        tenant = contextvars.ContextVar("tenant", default=None)
        def swap(name):
            before = tenant.get()
            tenant.set(name)
            return before
        """,
    )
    for _ in range(2):
        assert mapped(job.swap, "abcdef", workers, batch_size=batch_size) == [None] * 6


def test_native_libraries_get_a_share_of_the_cores_unless_the_user_chose(monkeypatch):
    def threads(_):
        return [os.environ.get(f"{name}_THREADS") for name in ("OMP_NUM", "MKL_NUM", "POLARS_MAX")]

    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(machine, "CGROUPS", os.devnull)
    assert mapped(threads, workers=TWO) == [["4", "4", "4"]]
    assert mapped(threads, workers=dp.Processes()) == [["1", "1", "1"]]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert mapped(threads, workers=TWO) == [["3", None, "4"]]


def test_blas_really_runs_with_that_share(tmp_path):
    source = """
        for name in [name for name in os.environ if name.endswith("_THREADS")]:
            del os.environ[name]

        def width(_):
            import numpy, threadpoolctl
            return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

        print(mapped(width, workers=dp.Processes()))
    """
    assert output_of(tmp_path, source) == "[1]"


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


def test_a_scripts_functools_helpers_work_and_keep_their_caches(tmp_path):
    source = """
        import functools

        @functools.cache
        def fib(n):
            return n if n < 2 else fib(n - 1) + fib(n - 2)

        @functools.singledispatch
        def size(value):
            return 1

        @size.register
        def _(value: list):
            return sum(map(size, value))

        class Box:
            @functools.cached_property
            def side(self):
                return 3

        def work(_):
            return fib(10), fib.cache_info().misses, size([0, [0, 0]]), Box().side

        print(mapped(work, range(2)))
        branches = [lambda c: (fib.cache_info().currsize, fib(3))] * 2
        print(result_of(lambda c: dp.parallel(c, branches, workers=ONE).results()))
    """
    lines = output_of(tmp_path, source).splitlines()
    assert lines == ["[[55, 11, 3, 3], [55, 11, 3, 3]]", "[[0, 2], [4, 2]]"]


def test_a_scripts_traceback_is_the_same_as_on_threads(tmp_path):
    source = """
        def work(n):
            return 1 / n

        def trace(workers):
            body = lambda c: dp.map_steps(c, work, [0], workers=workers, retry=NEVER).errors()[0]
            return result_of(lambda c: body(c).stack_trace)

        assert trace(ONE) == trace(dp.Threads())
        print(trace(ONE))
    """
    assert 'script.py", line 4, in work\n    return 1 / n' in output_of(tmp_path, source)


def test_no_worker_runs_a_helper_as_it_was_before_a_reload(new_module, tmp_path):
    rates = new_module("rates", "def rate(): return 1")
    job = new_module("rated", "import rates\ndef work(n): return n * rates.rate()")
    assert mapped(job.work, [10]) == [10]
    write(tmp_path / "rates.py", "def rate(): return 200")
    importlib.reload(rates)
    assert mapped(job.work, [10]) == [2000]


class Word(enum.StrEnum):
    LOAD = "load"


class Loud(str):
    pass


@pytest.mark.parametrize("text", [Word.LOAD, Loud("load")], ids=["enum", "subclass"])
def test_a_subclass_of_str_serves_as_any_name(workers, text):
    def branch(ctx):
        ctx.step(int, name=text)
        return ctx.invoke(text, tenant_id=text)

    def body(ctx):
        return dp.parallel(ctx, {text: branch}, name=text, workers=workers).results()

    finished = run(body, functions={"load": lambda event, context: context.tenant_id})
    assert finished.result == ["load"]
    assert finished.operation("load/load/load").name == "load"


def test_deaths_count_across_invocations(tally):
    def die(_):
        tally()
        os._exit(1)

    def body(ctx):
        (error,) = dp.map_steps(ctx, die, [0], workers=ONE).errors()
        return error.caused_by(dp.WorkerDiedError)

    # So short that each invocation pauses after its first death.
    finished = run(body, invocation_timeout=1.5)
    assert (finished.result, tally["ran"], finished.invocations) == (True, 3, 3)
    assert "0/1 done, 1 failed" in finished.tree()


def test_a_map_runs_though_the_working_directory_is_gone(tmp_path, monkeypatch):
    (tmp_path / "doomed").mkdir()
    monkeypatch.chdir(tmp_path / "doomed")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    (tmp_path / "doomed").rmdir()
    assert mapped(lambda _: os.path.exists("pyproject.toml") or os.listdir()) == [[]]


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


@pytest.mark.parametrize(
    ("child", "code"), [(int, 0), (partial(sys.exit, 3), 3), (partial(throw, OSError()), 1)]
)
def test_a_child_that_an_item_forks_never_reports(child, code):
    def item(_):
        if (pid := os.fork()) == 0:
            return child()
        return ["parent", os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])]

    assert mapped(item, range(2)) == [["parent", code]] * 2


def test_a_crash_in_native_code_shows_the_python_stack():
    def reckless(_):
        ctypes.string_at(0)

    error = error_of(lambda ctx: dp.map_steps(ctx, reckless, [0], workers=ONE).results())
    assert "in reckless" in error.stack_trace
    assert "durable_parallel/_workers" not in error.stack_trace


class Huge:
    def __reduce__(self):
        raise MemoryError


def test_pickling_that_runs_out_of_memory_says_so():
    message = error_of(lambda ctx: dp.map_steps(ctx, id, [Huge()], workers=ONE)).message
    assert "memory ran out" in message
    assert "top-level" not in message


@pytest.mark.parametrize(
    ("error", "status", "invocations"),
    [(OSError(errno.EMFILE, "full"), "SUCCEEDED", 2), (ValueError("a bug"), "FAILED", 1)],
)
def test_only_a_shortage_is_tried_again(monkeypatch, error, status, invocations):
    errors, plan = [error], process_workers.plan_launch
    faulty = lambda count: throw(errors.pop()) if errors else plan(count)  # noqa: E731
    monkeypatch.setattr(process_workers, "plan_launch", faulty)
    finished = run(lambda ctx: dp.map_steps(ctx, abs, [1], workers=ONE, completion=ALL).results())
    assert (finished.status, finished.invocations) == (status, invocations)


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_the_default_count_follows_a_quota(monkeypatch, tmp_path, cgroup, files, cores):
    for name, text in {"self/cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", str(tmp_path))
    assert machine.usable_cores() == cores
    monkeypatch.setenv("AWS_LAMBDA_MAX_CONCURRENCY", "4")
    assert machine.usable_cores() == -(-cores // 4)
