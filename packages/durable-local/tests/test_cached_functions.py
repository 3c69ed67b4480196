"""`@cached`. Most functions here return the time, which shows whether they ran again."""

import asyncio
import importlib
import inspect
import os
import pickle
import shutil
import signal
import sys
import time
import traceback
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import StoreError, cached, cached_imap, cached_map, explain
from durable_local._cache.decorator import calling
from durable_parallel._workers.machine import usable_cores
from support.processes import python

watched = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can watch a worker.")


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # A call that must print a line never takes the quick way.
    monkeypatch.setattr("durable_local._cache.messages.CALLS_ALWAYS_SHOWN", 3)


@pytest.fixture
def module_from(tmp_path, monkeypatch):
    """Write a module and import it. Each has a name of its own, and so its own workers."""
    name = f"job_{os.urandom(4).hex()}"
    monkeypatch.syspath_prepend(tmp_path)

    def load(source):
        header = "import os, pathlib, time\nfrom durable_local import cached\n"
        Path(f"{name}.py").write_text(header + inspect.cleandoc(source) + "\n")
        importlib.invalidate_caches()
        return importlib.import_module(name)

    yield load
    sys.modules.pop(name, None)


@cached
def train(table, depth=3, *more, fast=False, **settings):
    """Fit a model."""
    return table, depth, more, fast, settings, time.time_ns()


def test_it_keeps_its_name_docstring_and_signature():
    assert train.__name__ == "train"
    assert train.__doc__ == "Fit a model."
    assert str(inspect.signature(train)) == "(table, depth=3, *more, fast=False, **settings)"
    assert pickle.loads(pickle.dumps(train)) is train


@pytest.mark.slow
def test_all_spellings_of_a_call_share_one_result():
    first = train("t")
    assert train("t", 3) == first
    assert train(depth=3, fast=False, table="t") == first
    assert train.map(["t"]) == [first]
    assert cached_map(train, ["t"]) == [first]
    assert list(cached_imap(train, ["t"])) == [first]
    assert explain(train, ["t"]).reused == 1

    deep = train("t", 5)
    assert deep[:2] == ("t", 5)
    assert train("t", depth=5) == deep
    assert cached_map(partial(train, depth=5), ["t"]) == [deep]
    assert train("t") == first


@pytest.mark.slow
def test_arguments_arrive_as_they_were_given():
    assert repr(train("t", 3.0)[1]) == "3.0"
    assert train("t", 3, "a", "b", more=1)[:5] == ("t", 3, ("a", "b"), False, {"more": 1})

    @cached
    def odd(a=1, b=2, /, *, c=3, **rest):
        return a, b, c, rest

    assert odd() == (1, 2, 3, {})
    assert odd(1, 5, a=7) == (1, 5, 3, {"a": 7})
    assert cached(lambda: "none")() == "none"
    assert cached(lambda *numbers: numbers)(1, 2) == (1, 2)
    with pytest.raises(TypeError, match=r"train\(\) missing a required argument: 'table'"):
        train()


def test_bad_uses_are_refused_where_the_function_is_defined():
    with pytest.raises(TypeError, match="no option 'maxage'"):
        cached(maxage=3)
    with pytest.raises(TypeError, match="Give options by keyword"):
        cached(3600)
    with pytest.raises(TypeError, match="return a list"):
        cached(lambda: (yield))


def test_the_decorators_options_hold_for_maps_unless_they_give_others():
    @cached(store="elsewhere/runs.db")
    def stamp(x):
        return time.time_ns()

    first = stamp(1)
    assert cached_map(stamp, [1]) == [first]
    assert not Path(".durable").exists()
    assert stamp.map([1], refresh=True) != [first]


def test_an_ignored_parameter_does_not_count():
    @cached(ignore=["log", "verbose"])
    def work(log, x, verbose=False):
        return log, x, verbose, time.time_ns()

    first = work("a", 1, True)
    assert first[:3] == ("a", 1, True)
    for _ in range(4):
        assert work("b", 1) == first
    assert work("b", 2)[:2] == ("b", 2)


def test_an_inputs_function_gets_the_arguments_or_the_item():
    Path("a1").write_text("one")
    for inputs in (lambda name, number: [f"{name}{number}"], lambda name: [f"{name}1"]):
        stamp = cached(lambda name, number: time.time_ns(), inputs=inputs)
        first = stamp("a", 1)
        assert stamp("a", 1) == first
        Path("a1").write_text(str(first))
        assert stamp("a", 1) != first


class Model:
    def __init__(self, scale):
        self.scale = scale
        self.seen = []

    @cached
    def predict(self, x, offset=0):
        """Scale a number."""
        self.seen.append(x)
        return self.scale * x + offset, len(self.seen), time.time_ns()

    @cached
    @classmethod
    def outside(cls, x):
        return cls.__name__, x, time.time_ns()

    @classmethod
    @cached
    def inside(cls, x):
        return cls.__name__, x, time.time_ns()

    @staticmethod
    @cached
    def static_inside(x):
        return x, time.time_ns()

    @cached
    @staticmethod
    def static_outside(x):
        return x, time.time_ns()


class Derived(Model):
    pass


@pytest.mark.slow
def test_a_method_depends_on_its_instance_and_leaves_it_unchanged():
    model = Model(2)
    first = model.predict(5)
    assert first[:2] == (10, 1)
    assert model.predict(6)[:2] == (12, 1)
    assert model.seen == []
    assert Model(2).predict(x=5) == first
    assert Model.predict(model, 5) == first
    assert model.predict.map([5]) == [first]
    assert cached_map(model.predict, [5]) == [first]
    assert pickle.loads(pickle.dumps(model.predict))(5) == first
    model.scale = 3
    assert model.predict(5)[0] == 15
    assert model.predict.__name__ == "predict"
    assert model.predict.__doc__ == "Scale a number."
    assert str(inspect.signature(model.predict)) == "(x, offset=0)"


@pytest.mark.slow
def test_class_and_static_methods():
    for name in ("outside", "inside"):
        first = getattr(Model, name)(1)
        assert first[:2] == ("Model", 1)
        assert cached_map(getattr(Model(0), name), [1]) == [first]
        assert getattr(Derived, name)(1)[0] == "Derived"
    for name in ("static_inside", "static_outside"):
        assert getattr(Model(0), name).map([1]) == [getattr(Model, name)(1)]
    assert Model.outside.map([1]) == [Model.outside(1)]
    with pytest.raises(TypeError, match="put @cached above @classmethod"):
        Model.inside.map([1])


def test_an_error_has_the_users_traceback_and_is_not_cached():
    @cached
    def fail(path):
        return Path(path).read_text()

    with pytest.raises(FileNotFoundError) as caught:
        fail("late.txt")
    assert "fail" in [frame.name for frame in traceback.extract_tb(caught.value.__traceback__)]
    assert "item 0" not in "".join(getattr(caught.value, "__notes__", []))
    Path("late.txt").write_text("here")
    assert fail("late.txt") == "here"


@pytest.mark.slow
def test_calls_from_several_threads():
    with ThreadPoolExecutor(4) as threads:
        first = list(threads.map(train, range(4)))
        again = list(threads.map(train, [0, 1, 2, 3] * 20))
    assert [result[0] for result in first] == [0, 1, 2, 3]
    assert again == first * 20


@pytest.mark.slow
def test_awaiting_a_call_leaves_the_loop_free():
    @cached(ignore=["started", "go"])
    async def wait_for_loop(x):
        Path("started").touch()
        while not os.path.exists("go"):
            await asyncio.sleep(0.01)
        return x, time.time_ns()

    async def main():
        task = asyncio.create_task(wait_for_loop(1))
        while not os.path.exists("started") and not task.done():
            await asyncio.sleep(0.01)
        Path("go").touch()
        return await task

    assert inspect.iscoroutinefunction(wait_for_loop)
    assert asyncio.run(main())[0] == 1


@pytest.mark.slow
def test_async_functions_nest_and_share_results_with_maps():
    @cached
    async def depth(n):
        return (await depth(n - 1))[0] + 1 if n else 0, time.time_ns()

    first = asyncio.run(depth(8))
    assert first[0] == 8
    assert asyncio.run(depth(8)) == first
    assert depth.map([8]) == [first]


# Nesting


RECURSIVE = """
from durable_local import cached

@cached
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

print(fibonacci(20), fibonacci.map([19, 7]))
"""


@pytest.mark.slow
def test_recursion_stores_every_level():
    done = python("-c", RECURSIVE)
    assert done.stdout == "6765 [4181, 13]\n", done.stderr
    assert "reused 2 of 2" in done.stderr


@pytest.mark.slow
@watched
@pytest.mark.parametrize("is_inner_stored", [False, True])
def test_an_outer_result_depends_on_what_the_inner_call_read(is_inner_stored, module_from):
    job = module_from("""
        @cached
        def inner(name):
            return pathlib.Path(name).read_text(), os.getpid()
        @cached
        def outer(name):
            return *inner(name), os.getpid(), time.time_ns()
    """)
    inner = job.inner
    outer = job.outer
    warnings.resetwarnings()  # A worker gets only some of pytest's filters, and they count.
    Path("a.txt").write_text("one")
    if is_inner_stored:
        inner("a.txt")
    first = outer("a.txt")
    assert (first[1] != first[2]) == is_inner_stored
    for _ in range(4):
        assert outer("a.txt") == first
    Path("a.txt").write_text("two")
    assert outer("a.txt")[0] == "two"


@pytest.mark.slow
@watched
def test_a_comment_in_the_module_keeps_an_outer_result():
    source = "import time\nfrom durable_local import cached\n"
    source += "@cached\ndef inner(x):\n    return x\n"
    source += "@cached\ndef outer(x):\n    return inner(x), time.time_ns()\n"
    printed = []
    for comment in ("", "# A comment.\n"):
        Path("stages.py").write_text(source + comment)
        done = python("-c", "import stages; print(stages.outer(1))")
        assert done.returncode == 0, done.stderr
        printed.append(done.stdout)
    assert printed[0] == printed[1]


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, dp.Threads(1)])
def test_an_inner_call_does_not_change_the_outer_ones_values(workers):
    @cached
    def inner(values):
        values.append("inner")
        return os.getpid()

    @cached(workers=workers)
    def outer(values):
        values.append("outer")
        return inner(values) == os.getpid(), values

    given = []
    assert outer(given) == (True, ["outer"])
    assert given == []


def test_a_single_call_gets_every_core(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    threads = cached(lambda: os.environ["OMP_NUM_THREADS"])()
    assert int(threads) == usable_cores()


@pytest.mark.slow
def test_a_map_inside_says_that_it_uses_one_core(capfd):
    @cached
    def outer(count):
        return [result[0] for result in train.map(range(count))]

    assert outer(3) == [0, 1, 2]
    assert capfd.readouterr().err.count("run one at a time") == 1


# Hits in a loop

LOOP = """
    import decimal
    SCALE = 2
    TABLE = {"offsets": [1]}
    def helper(x, power=1):
        return x**power
    @cached
    def work(x, extra=0):
        text = pathlib.Path("a.txt").read_text()
        from_outside = text, os.environ.get("FLAVOUR"), decimal.Decimal(1) / 3
        return helper(x) * SCALE + sum(TABLE["offsets"]) + extra, from_outside, [time.time_ns()]
"""


def warm_up(fn, *args):
    """Call a function until its hits no longer take a whole call. Return its result."""
    for _ in range(5):
        result = fn(*args)
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(calling, "map_items")
        assert fn(*args) == result
    return result


@pytest.mark.slow
def test_a_hit_in_a_loop_sees_every_change(module_from, monkeypatch):
    import decimal

    Path("a.txt").write_text("one")
    job = module_from(LOOP)
    changes = [
        lambda: setattr(job, "SCALE", 3),
        lambda: setattr(job, "SCALE", 3.0),
        lambda: job.TABLE["offsets"].append(4),
        lambda: setattr(job.helper, "__defaults__", (2,)),
        lambda: setattr(job, "helper", abs),
        lambda: Path("a.txt").write_text("two"),
        lambda: monkeypatch.setenv("FLAVOUR", "mint"),
        lambda: setattr(decimal.getcontext(), "prec", 5),
        lambda: setattr(job, "sum", len),
    ]
    with decimal.localcontext():
        for change in changes:
            before = warm_up(job.work, 5, 1)
            change()
            expected = job.work.__wrapped__(5, 1)
            assert repr(expected[:2]) != repr(before[:2])
            assert repr(job.work(5, 1)[:2]) == repr(expected[:2])


def test_a_hit_in_a_loop_tells_arguments_apart_and_is_a_copy(module_from):
    Path("a.txt").write_text("one")
    job = module_from(LOOP)
    results = [warm_up(job.work, 5, extra) for extra in (0, 1, 1.0)]
    assert [repr(result[0]) for result in results] == ["11", "12", "12.0"]
    job.work(5)[2].clear()
    assert job.work(5) == results[0]


@pytest.mark.slow
def test_a_hit_in_a_loop_sees_a_refresh_and_a_removed_store():
    first = warm_up(train, "t")
    [refreshed] = train.map(["t"], refresh=True)
    assert refreshed != first
    assert train("t") == refreshed
    shutil.rmtree(".durable")
    assert train("t") != refreshed


def test_a_hit_in_a_loop_sees_max_age(monkeypatch):
    stamp = cached(lambda x: time.time_ns(), max_age=60)
    first = warm_up(stamp, 1)
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    assert stamp(1) != first


@pytest.mark.slow
def test_a_loop_sees_a_change_inside_an_object(module_from):
    job = module_from("""
        class Settings:
            scale = 2
        settings = Settings()
        @cached
        def work(x):
            return x * settings.scale
    """)
    assert [job.work(5) for _ in range(6)] == [10] * 6
    job.settings.scale = 3
    assert job.work(5) == 15


@pytest.mark.slow
def test_a_loop_never_gets_the_same_sample_twice(module_from):
    job = module_from("""
        import random
        @cached
        def draw():
            return random.random()
    """)
    assert len({job.draw() for _ in range(7)}) == 7


@pytest.mark.slow
def test_a_worker_uses_its_own_modules_globals(module_from):
    job = module_from("""
        import threading
        lock = threading.Lock()  # It cannot be pickled.
        class Job:
            @cached
            def run(self, x):
                with lock:
                    return x
        @cached
        def work(x):
            return lock.locked() or Job().run(x)
    """)
    assert job.work(1) == 1
    assert job.Job().run(2) == 2


# Whole programs

SCRIPT = """
import os, signal, sys
from durable_local import cached

class Stages:
    @cached
    def stage(self, n):
        with open(f"ran{n}", "a") as log:
            log.write("x")
        return n

@cached
def total(count):
    return Stages().stage(count) + total(count - 1) if count else finish()

def finish():
    if os.path.exists("crash"):
        os.remove("crash")
        os.kill(int(os.environ["PROGRAM"]), signal.SIGKILL)
        os.kill(os.getpid(), signal.SIGKILL)
    return 0

os.environ["PROGRAM"] = str(os.getpid())
print(total(3), Stages().stage(2))
"""


@pytest.mark.slow
@watched
def test_inner_results_survive_a_kill_of_the_outer_call():
    Path("job.py").write_text(SCRIPT)
    Path("crash").touch()
    assert python("job.py").returncode == -signal.SIGKILL
    done = python("job.py")
    assert done.stdout == "6 2\n", done.stderr
    assert [Path(f"ran{n}").read_text() for n in (1, 2, 3)] == ["x"] * 3
    again = python("job.py")
    assert again.stdout == "6 2\n"
    assert "reused 0" not in again.stderr


def test_a_cache_that_others_may_write_to_is_refused_while_it_is_open():
    cached_abs = cached(abs)
    assert cached_abs(-1) == 1
    Path(".durable/runs.db.cache").chmod(0o777)
    with pytest.raises(StoreError, match="Others can write"):
        cached_abs(-2)
