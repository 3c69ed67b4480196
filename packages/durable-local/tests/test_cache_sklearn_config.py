"""scikit-learn's configuration, which belongs to a thread, reaches the items and counts."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import sklearn

import durable_parallel as dp
from durable_local import cached, cached_imap, cached_map
from support import PATIENCE
from support.processes import python

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
THREAD = dp.Threads(1)


def output_kind(_):
    return sklearn.get_config()["transform_output"]


async def output_kind_later(_):
    return output_kind(_)


@pytest.mark.slow
@pytest.mark.parametrize("run", [cached_map, cached_imap])
@pytest.mark.parametrize(
    ("fn", "workers"),
    [(output_kind, THREAD), (output_kind, dp.Processes(1)), (output_kind_later, THREAD)],
)
def test_the_configuration_reaches_the_items_and_counts(run, fn, workers):
    for kind in ("default", "pandas", "default"):
        with sklearn.config_context(transform_output=kind):
            assert list(run(fn, [1], workers=workers, inputs=[])) == [kind]


@pytest.mark.slow
def test_the_configuration_reaches_an_inner_call():
    inner = cached(output_kind)

    @cached
    def outer(number):
        with sklearn.config_context(transform_output="pandas"):
            inside = inner(number)
        return inside, inner(number)

    assert outer(1) == ("pandas", "default")


@pytest.mark.slow
def test_the_configuration_reaches_an_awaited_call():
    with sklearn.config_context(transform_output="pandas"):
        assert asyncio.run(cached(output_kind_later)(1)) == "pandas"


async def kinds_while_another_runs(_, barrier):
    await barrier.wait()
    return output_kind(_), await asyncio.create_task(output_kind_later(_))


def test_concurrent_async_calls_keep_their_own_configurations():
    fn = partial(kinds_while_another_runs, barrier=asyncio.Barrier(2))

    def call_with(kind):
        with sklearn.config_context(transform_output=kind):
            return cached_map(fn, [kind], ignore="barrier", timeout=PATIENCE)

    with ThreadPoolExecutor(2) as threads:
        found = list(threads.map(call_with, ["default", "pandas"]))
    assert found == [[("default", "default")], [("pandas", "pandas")]]


def test_an_async_item_does_not_see_what_another_has_configured():
    async def configure(kind, barrier):
        with sklearn.config_context(transform_output=kind):
            kinds = await kinds_while_another_runs(kind, barrier)
            await barrier.wait()
        return kinds

    fn = partial(configure, barrier=asyncio.Barrier(2))
    found = cached_map(fn, ["default", "pandas"], ignore="barrier", timeout=PATIENCE)
    assert found == [("default", "default"), ("pandas", "pandas")]


def test_a_program_that_does_not_use_scikit_learn_does_not_import_it():
    done = python(
        "-c",
        "import sys, durable_local\n"
        "print(durable_local.cached_map(lambda name: name in sys.modules, ['sklearn']))\n"
        "print('sklearn' in sys.modules)",
    )
    assert done.stdout.split() == ["[False]", "False"]
