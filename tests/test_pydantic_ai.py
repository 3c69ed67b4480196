"""docs/examples/chat.py: its adapter under pydantic-ai's own suite, and the chat under a kill."""

import json
import runpy
import signal

import anyio.to_thread
import pytest
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun

from durable_local import Faults, LocalRunner
from durable_runtime import durable
from support import EXAMPLES
from support.command_line import cli
from support.processes import write

chat = runpy.run_path(str(EXAMPLES / "chat.py"))


class Engine:
    name = "durable"

    def __init__(self, faults):
        self._faults, self._outputs = faults, []

    def durability(self):
        return chat["Durable"]()

    async def run(self, agent, prompt):
        @durable
        async def handler(event, ctx):
            try:
                self._outputs.append((await chat["run_durably"](ctx, agent, prompt)).output)
            except Exception as error:
                self._outputs.append(error)
            inbox = await ctx.inbox("replay")
            while True:  # so that each message has the whole record replayed
                await inbox.receive()

        self._run, self._prefix = LocalRunner(handler, faults=self._faults).open(), agent.name
        return await self._report(self._run.resume)

    async def recover(self, run, *, after=None):
        def replay():
            self._run.send("replay", "again")
            self._run.resume()

        def cut():
            self._run.stop()
            self._run.retry(self._steps("SUCCEEDED")[after].id)

        return await self._report(replay if after is None else cut)

    def _steps(self, status):
        return [e for e in self._run.operations if e.type == "STEP" and e.status == status]

    async def _report(self, move):
        self._outputs.clear()
        await anyio.to_thread.run_sync(move)
        assert self._run.status == "RUNNING", self._run.tree()
        units, failed = (
            [each.name.removeprefix(self._prefix) for each in self._steps(status)]
            for status in ("SUCCEEDED", "FAILED")
        )
        return EngineRun(self._run.name, self._outputs[-1], units, failed=failed)


@pytest.mark.slow
class TestTheAdapter(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture(params=[False, True], ids=["plainly", "replay_always"])
    def engine(self, request):
        return Engine(Faults(replay_always=request.param))


KILLED = """
    import os, signal, sys
    from pydantic_ai.models.test import TestModel
    from support import Tally

    sys.path.insert(0, {examples!r})
    import chat
    from chat import handler

    tally, request = Tally("tally"), TestModel.request

    async def counted(self, messages, *rest):
        tally(len(messages))
        return await request(self, messages, *rest)

    async def killing(*arguments, run=chat.run_durably, **options):
        result = await run(*arguments, **options)
        if arguments[2] == "second" and tally("end of the second turn") == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    TestModel.request, chat.run_durably = counted, killing
"""


@pytest.mark.usefixtures("in_an_empty_folder")
@pytest.mark.slow
def test_the_chat_survives_a_kill_and_asks_the_model_nothing_twice(tmp_path, tally):
    write(tmp_path / "killed.py", KILLED.format(examples=str(EXAMPLES)))
    cli("run", "killed.py:handler", "--name", "chat", code=3)
    for text in ("first", "second", "third", "bye"):
        cli("send", "chat", "messages", text)
    cli("resume", "chat", code=-signal.SIGKILL)
    assert len(json.loads(cli("resume", "chat").stdout)) == 3
    # The first turn calls the tool, and so asks twice. The end of a turn lies outside any step. It
    # is passed by the killed run, two replays that look for edited steps, and the resumed run.
    assert tally.counts == dict.fromkeys("1357", 1) | {"end of the second turn": 4}
