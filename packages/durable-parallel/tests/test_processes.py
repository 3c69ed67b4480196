"""What only worker processes can get wrong: pickling, dying, and outliving their parent."""

import ctypes
import errno
import fcntl
import json
import logging
import os
import signal
import stat
import sys
import threading
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import StepInterruptedError
from durable_parallel._workers.machine import usable_cores
from durable_parallel._workers.processes import workers as process_workers
from support import ALL, NEVER, ONE, error_of, mapped, result_of, run, throw
from support.processes import has_ended, python, script, started

TWO = dp.Processes(2)
LOCK = threading.Lock()


@dataclass
class Reading:
    value: int


def die_mid_message():
    for descriptor in range(3, 256):
        with suppress(OSError):
            if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
                os.write(descriptor, (1000).to_bytes(8) + b"half a message")
    os._exit(1)


def die_leaving_a_child():
    """The child holds the worker's socket open, so the parent sees no end of file."""
    if ctypes.PyDLL(None).fork() == 0:  # os.fork would close it
        signal.pause()
    os._exit(1)


DEATHS = {
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: ctypes.string_at(0),
    "exit code 3": lambda: os._exit(3),
    "exit code 4": lambda: sys.exit(4),
    "mid-message": die_mid_message,
    "leaving a child": die_leaving_a_child,
}


def mapping(form, fn, items, **options):
    options |= {"name": "m", "workers": TWO}
    if form == "steps":
        return lambda ctx: dp.map_steps(ctx, fn, items, **options)
    options["flat"] = form == "flat"
    return lambda ctx: dp.map(ctx, lambda c, item: c.step(lambda: fn(item)), items, **options)


all_forms = pytest.mark.parametrize("form", ["steps", "nested", "flat"])


def test_items_run_side_by_side_in_warm_workers(new_flag):
    def pids():
        flags = new_flag(), new_flag()

        def meet(n):
            flags[n].set()
            flags[1 - n].wait()
            return os.getpid()

        return set(result_of(lambda c: dp.map_steps(c, meet, [0, 1], workers=TWO).results()))

    first = pids()
    assert len(first - {os.getpid()}) == 2
    assert pids() == first


@pytest.mark.parametrize("form", ["steps", "nested"])
@pytest.mark.parametrize("death", DEATHS)
def test_a_dead_worker_costs_only_its_unfinished_item(death, form, tally):
    def item(n):
        return DEATHS[death]() if tally(n) == 1 and n == 3 else n

    finished = run(lambda ctx: mapping(form, item, range(8))(ctx).results(), announce_steps=True)
    assert (finished.result, finished.invocations) == (list(range(8)), 1)
    assert [tally[n] for n in range(8)] == [1, 1, 1, 2, 1, 1, 1, 1]


def test_an_at_most_once_attempt_in_a_dead_worker_is_spent(tally):
    def item(ctx, _):
        try:
            ctx.step(lambda: os._exit(tally()), at_most_once=True, retry=NEVER)
        except StepInterruptedError:
            return "spent"

    assert result_of(lambda ctx: dp.map(ctx, item, [0], workers=TWO).results()) == ["spent"]
    assert tally["ran"] == 1


@all_forms
def test_an_item_that_always_kills_its_worker_fails_alone(form, tally):
    def item(n):
        return tally(n) and (DEATHS["SIGKILL"]() if n == 1 else n)

    def body(ctx):
        batch = mapping(form, item, range(4), completion=ALL)(ctx)
        ctx.wait(1)
        (error,) = batch.errors()
        return batch.results(skip_failed=True), error.caused_by(dp.WorkerDiedError), error.message

    results, died, message = result_of(body)
    assert (results, died, tally[1]) == ([0, 2, 3], True, 3)
    assert message.startswith("m[1] was tried 3 times, and each time its worker died (SIGKILL)")


def test_an_exception_that_cannot_be_pickled_is_recorded():
    def body(ctx):
        fail = lambda _: throw(ValueError("held", threading.Lock()))  # noqa: E731
        return dp.map_steps(ctx, fail, [1], workers=TWO, retry=NEVER).errors()[0].error_type

    assert result_of(body) == "ValueError"


@pytest.mark.parametrize(
    ("fn", "items", "culprit"),
    [
        (lambda n: LOCK.locked(), [1], "the variable `LOCK` (lock)"),
        (lambda n, held=LOCK: n, [1], "the variable `held`"),
        (abs, [[LOCK], 1], "m[0] cannot be sent to a worker process, because of a lock"),
    ],
)
@pytest.mark.parametrize("form", ["steps", "nested"])
def test_what_cannot_be_pickled_is_named_before_any_checkpoint(form, fn, items, culprit):
    finished = run(mapping(form, fn, items))
    assert finished.error.error_type == "SerializationError"
    assert culprit in finished.error.message
    assert finished.operations == []


@pytest.mark.parametrize("batch_size", [1, 2])
def test_a_later_item_that_cannot_be_pickled_is_named_when_it_starts(batch_size):
    finished = run(mapping("steps", abs, [1, 2, 3, [LOCK]], batch_size=batch_size))
    assert finished.error.error_type == "SerializationError"
    assert "m[3] cannot be sent to a worker process, because of a lock" in finished.error.message


def test_a_class_of_a_test_module_comes_back_as_itself():
    def body(ctx):
        (reading,) = dp.map_steps(
            ctx, lambda r: Reading(r.value + 1), [Reading(1)], workers=TWO
        ).results()
        return type(reading) is Reading and reading.value

    assert result_of(body) == 2


def test_a_process_map_inside_a_process_map_starts_no_further_process():
    def outer(ctx, _):
        return dp.map_steps(ctx, lambda _: os.getpid(), range(4), workers=dp.Processes(4)).results()

    pids = result_of(lambda ctx: dp.map(ctx, outer, range(4), workers=TWO).results())
    assert 1 <= len({pid for inner in pids for pid in inner}) <= 2


def test_process_maps_on_threads_share_the_cores():
    def outer(ctx, _):
        return dp.map_steps(ctx, lambda _: os.getpid(), range(4), workers=TWO).results()

    pids = result_of(lambda ctx: dp.map(ctx, outer, range(8)).results())
    assert len({pid for inner in pids for pid in inner}) <= max(2, usable_cores())


@pytest.mark.slow
def test_50_mb_items_get_through():
    items = [b"x" * 50_000_000] * 3
    assert (
        result_of(lambda c: dp.map_steps(c, len, items, workers=TWO).results()) == [50_000_000] * 3
    )


def test_a_warm_worker_follows_the_environment_the_folder_and_the_log_level(
    monkeypatch, tmp_path, caplog
):
    def look(_):
        logging.getLogger("mine").info("seen %s", os.environ["COLOUR"])
        return os.getcwd()

    for colour, level in (("red", logging.WARNING), ("blue", logging.INFO)):
        (tmp_path / colour).mkdir()
        monkeypatch.chdir(tmp_path / colour)
        monkeypatch.setenv("COLOUR", colour)
        caplog.set_level(level)
        assert result_of(lambda c: dp.map_steps(c, look, [0], workers=TWO).results()) == [
            os.getcwd()
        ]
    assert caplog.messages == ["seen blue"]


@pytest.mark.parametrize(("megabytes", "cores"), [(128, 1), (1769, 1), (3008, 2), (10240, 6)])
def test_the_default_count_follows_lambdas_memory(monkeypatch, megabytes, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(6), raising=False)
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", str(megabytes))
    assert usable_cores() == cores


def test_an_unguarded_script_works_with_no_shared_memory(tmp_path):
    source = """
        import dataclasses, multiprocessing

        @dataclasses.dataclass
        class Square:
            side: int

        def grow(ctx, side):
            square = ctx.step(lambda: Square(side))
            ctx.wait(1)
            return Square(square.side + 1)

        print(result_of(lambda c: dp.map(c, grow, [1], workers=TWO).results() == [Square(2)]))
        multiprocessing.Lock()
    """
    done = python(script(tmp_path, source))
    assert done.stdout == "True\n"
    assert "Function not implemented" in done.stderr


def test_100_000_printed_lines_arrive_whole(tmp_path):
    source = """
        def chatter(n):
            for line in range(25_000):
                print(n, line, "end")

        result_of(lambda ctx: dp.map_steps(ctx, chatter, range(4), workers=TWO).results())
    """
    lines = python(script(tmp_path, source)).stdout.splitlines()
    assert sorted(lines) == sorted(f"{n} {line} end" for n in range(4) for line in range(25_000))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can kill a worker in C code")
def test_a_killed_parent_takes_a_worker_in_c_code_with_it(tmp_path):
    source = """
        import ctypes

        def hold_the_gil(_):
            print(os.getpid())
            ctypes.PyDLL(None).pause()

        run(lambda ctx: dp.map_steps(ctx, hold_the_gil, range(2), workers=TWO))
    """
    with started(script(tmp_path, source)) as parent:
        pids = [parent.stdout.readline(), parent.stdout.readline()]
        parent.kill()
        assert all(map(has_ended, pids))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts in /proc")
def test_200_maps_leak_nothing(tmp_path):
    source = """
        import glob, json, threading

        def census():
            children = " ".join(open(f).read() for f in glob.glob("/proc/self/task/*/children"))
            descriptors = os.listdir("/proc/self/fd")
            return [threading.active_count(), len(descriptors), len(children.split())]

        def maps(count):
            for n in range(count):
                item = lambda ctx, i: ctx.wait(1) if n % 10 == 0 else ctx.step(lambda: i)
                workers = TWO if n % 4 else dp.Threads(2)
                result_of(lambda ctx: dp.map(ctx, item, range(4), workers=workers).results())
            return census()

        print(json.dumps([maps(4), maps(200)]))
    """
    before, after = json.loads(python(script(tmp_path, source)).stdout)
    assert before == after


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


@pytest.mark.parametrize(
    ("error", "status", "invocations"),
    [(OSError(errno.EMFILE, "full"), "SUCCEEDED", 2), (ValueError("a bug"), "FAILED", 1)],
)
def test_only_a_shortage_is_tried_again(monkeypatch, error, status, invocations):
    errors, plan = [error], process_workers.plan_launch
    faulty = lambda *given: throw(errors.pop()) if errors else plan(*given)  # noqa: E731
    monkeypatch.setattr(process_workers, "plan_launch", faulty)
    finished = run(lambda ctx: dp.map_steps(ctx, abs, [1], workers=ONE, completion=ALL).results())
    assert (finished.status, finished.invocations) == (status, invocations)
