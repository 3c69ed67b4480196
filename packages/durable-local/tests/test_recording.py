"""A recording that begins inside another sees all that starts, however old the function is."""

import gc

import pytest

from durable_local._usage.recording import Ran, Recording


def make_closure():
    def closure():
        pass

    return closure


def old_function():
    pass


@pytest.mark.parametrize("collected_generation", [None, 0, 1, 2])
def test_an_inner_recording_sees_functions_that_have_run_before(collected_generation):
    make_closure()()
    gc.collect()
    outer = Recording()
    try:
        closure = make_closure()
        closure()
        old_function()
        if collected_generation is not None:
            gc.collect(collected_generation)
        inner = Recording()
        closure()
        old_function()
        inner.stop()
    finally:
        outer.stop()
    started = {use.code.co_name for use in inner.uses if isinstance(use, Ran)}
    assert {"closure", "old_function"} <= started
