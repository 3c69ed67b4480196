"""The cache's entry points, with a Dask client as their workers."""

import asyncio
import time

import pytest

from durable_local import cached, cached_imap, cached_map, explain
from support.cluster import local_cluster

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.fixture(scope="module", params=[pytest.param(True, marks=pytest.mark.slow), False])
def client(request):
    with local_cluster(1, processes=request.param) as client:
        yield client


@pytest.mark.slow
def test_a_cached_function_leaves_its_arguments_unchanged(client):
    @cached(workers=client)
    def extend(numbers, more):
        numbers.append(1)
        more.append(1)
        return len(numbers), time.time_ns()

    numbers = []
    more = []
    first = extend(numbers, more)
    assert first[0] == 1
    assert numbers == []
    assert more == []
    assert extend(numbers, more) == first


def test_a_stream_of_async_batches_is_stored_and_explained(client):
    async def stamp_all(numbers):
        await asyncio.sleep(0)
        return [(number, time.time_ns()) for number in numbers]

    options = {"workers": client, "batched": 2}
    results = list(cached_imap(stamp_all, range(5), **options))
    assert [number for number, _ in results] == list(range(5))
    assert cached_map(stamp_all, range(5), **options) == results
    assert explain(stamp_all, range(7), **options).missing == 2


def test_errors_are_returned_and_not_stored(client):
    number, error = cached_map(int, ["1", "two"], workers=client, errors="return")
    assert number == 1
    assert isinstance(error, ValueError)
    assert explain(int, ["1", "two"], workers=client).missing == 1
