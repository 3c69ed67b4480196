"""How `@cached` treats a call's arguments and options."""

import functools
import inspect
import os
import random
import time
from pathlib import Path

import pytest

import durable_parallel as dp
from durable_local import cached, cached_map


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("sets_signature", [False, True])
def test_a_wrapper_gets_the_arguments_as_they_were_given(sets_signature):
    def inner(x, y=1):
        pass

    @functools.wraps(inner)
    def wrapper(*args, **kwargs):
        return args, kwargs, time.time_ns()

    if sets_signature:
        wrapper.__signature__ = inspect.signature(inner)
    echo = cached(wrapper, progress=False)
    for args, kwargs in [((1,), {}), ((1,), {"y": 1}), ((1, 1), {}), ((), {"x": 1}), ((), {})]:
        assert echo(*args, **kwargs)[:2] == (args, kwargs)
    assert echo.map([1]) == [echo(1)]


def test_a_quick_hit_does_not_mix_batched_and_plain_results():
    @cached(batched=2, progress=False)
    def twice(values):
        return [value * 2 for value in values]

    assert twice.map([(1, 2)], batched=None) == [[2, 4]]
    assert twice((1, 2)) == (1, 2, 1, 2)


@pytest.mark.slow
def test_an_option_with_its_default_value_replaces_the_decorators():
    @cached(workers=dp.Threads(1), errors="return")
    def pid(x):
        return os.getpid() // x

    assert cached_map(pid, [1], workers=dp.Processes()) != [os.getpid()]
    with pytest.raises(ZeroDivisionError):
        cached_map(pid, [0], errors="raise")


@pytest.mark.slow
@pytest.mark.parametrize("path", ["run.log", "*.log"])
def test_an_ignored_path_is_no_parameter(path):
    @cached(ignore=[path], workers=dp.Threads(1))
    def stamp(log):
        log.append(1)
        return time.time_ns()

    log = []
    first = stamp(log)
    assert log == []
    assert stamp.map([[]]) == [first]


@pytest.mark.parametrize(
    "inputs",
    [
        lambda name, depth: [f"{name}{depth}"],
        lambda name, *, depth=9: [f"{name}{depth}"],
        lambda first, second, third: [f"{first}{third}"],
        lambda first, depth: [f"{first}{depth}"],
    ],
)
def test_an_inputs_function_gets_the_defaults(inputs):
    stamp = cached(lambda name, fast=False, depth=3: time.time_ns(), inputs=inputs)
    Path("a3").write_text("one")
    first = stamp("a")
    assert stamp.map(["a"]) == [first]
    Path("a3").write_text("other")
    assert stamp("a") != first


def test_an_inputs_function_that_does_not_fit_is_explained():
    with pytest.raises(TypeError, match="Give it the same parameters"):
        cached(lambda x: x, inputs=lambda x, y: [])(1)


def test_a_generator_that_is_passed_gives_fresh_draws():
    @cached(progress=False)
    def draw(generators):
        return generators[0].random()

    generators = [random.Random(0)]
    assert len({draw(generators) for _ in range(3)}) == 3


def test_an_iterator_is_refused():
    take = cached(lambda x, y=None: None)
    for args in [(iter([1]),), (1, {"rows": [iter([1])]})]:
        with pytest.raises(TypeError, match="Pass a list"):
            take(*args)


@pytest.mark.slow
def test_a_rate_holds_over_single_calls():
    @cached(rate=4, workers=dp.Threads(1))
    def call(x):
        return x

    began = time.monotonic()
    assert [call(x) for x in range(4)] == [0, 1, 2, 3]
    assert time.monotonic() - began >= 0.74


@cached(refresh=True)
def fresh(x):
    return time.time_ns()


@cached
def middle(x):
    return fresh(x)


@pytest.mark.slow
def test_an_inner_refresh_is_not_frozen_by_outer_hits():
    @cached(progress=False)
    def outer(x):
        return middle(x)

    assert len({outer(1) for _ in range(3)}) == 3


def test_slow_calls_that_run_together_do_not_each_get_a_line(monkeypatch, capsys):
    from durable_local._cache import messages
    from durable_local._cache.tally import Tally

    monkeypatch.setattr(messages, "CALLS_ALWAYS_SHOWN", 3)
    monkeypatch.setattr(messages, "_SLOW_SECONDS", 0)
    calls = [messages.CallMessages("gathered", Tally()) for _ in range(24)]
    for call in calls:
        call.close(1)
    assert capsys.readouterr().err.count("gathered:") == 3
