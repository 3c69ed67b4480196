"""Ctrl-C while a loop is running, and another thread does the work."""

from pathlib import Path

import pytest

from support.processes import python, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

PROGRAM = """
import asyncio, signal, threading
import durable_local, durable_parallel
from durable_runtime import durable

signal.signal(signal.SIGINT, signal.default_int_handler)
signal.siginterrupt(signal.SIGINT, False)  # Importing Polars has this effect.
attempts = []

async def hang_once():
    attempts.append(1)
    if len(attempts) == 1:
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await asyncio.Event().wait()
    return "done"

@durable
def plain(event, ctx):
    return ctx.step(hang_once, name="hang")

@durable
async def awaiting(event, ctx):
    return await ctx.step(hang_once, name="hang")

async def cell():
    try:
        durable_local.run(HANDLER, name="job")
    except KeyboardInterrupt:
        print("interrupted")
    print(durable_local.run(HANDLER, name="job"))

asyncio.new_event_loop().run_until_complete(cell())
"""


@pytest.mark.parametrize("handler", ["plain", "awaiting"])
def test_ctrl_c_cancels_an_async_step_and_the_run_can_go_on(handler):
    write(Path("program.py"), PROGRAM.replace("HANDLER", handler))
    done = python("program.py")
    assert done.stdout == "interrupted\ndone\n", done.stderr


AWAITED_CALL = """
import asyncio, os, signal
from durable_local import cached

signal.signal(signal.SIGINT, signal.default_int_handler)

@cached
async def hang(caller):
    os.kill(caller, signal.SIGINT)
    await asyncio.Event().wait()

try:
    asyncio.run(hang(os.getpid()))
except KeyboardInterrupt:
    print("interrupted")
"""


def test_ctrl_c_ends_a_program_that_awaits_a_cached_function():
    done = python("-c", AWAITED_CALL)
    assert done.stdout == "interrupted\n", done.stderr
