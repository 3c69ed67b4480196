"""A wide gather makes full garbage collections rarer, and only for as long as it lasts."""

import asyncio
import gc

import pytest

from support import result_of

pytestmark = pytest.mark.skipif(
    gc.get_threshold()[2] == 0, reason="An incremental collector has no such threshold."
)


@pytest.fixture(autouse=True)
def own_thresholds():
    before = gc.get_threshold()
    gc.set_threshold(700, 10, 3)
    yield
    gc.set_threshold(*before)


async def read_threshold():
    return gc.get_threshold()[2]


def test_a_wide_gather_raises_the_threshold_and_then_restores_it():
    async def body(ctx):
        return max(await asyncio.gather(*[ctx.step(read_threshold) for _ in range(400)]))

    assert result_of(body) > 3
    assert gc.get_threshold() == (700, 10, 3)


def test_a_threshold_that_the_program_sets_meanwhile_is_kept():
    async def body(ctx):
        await asyncio.gather(*[ctx.step(read_threshold) for _ in range(400)])
        gc.set_threshold(900, 11, 77)

    result_of(body)

    assert gc.get_threshold() == (900, 11, 77)
