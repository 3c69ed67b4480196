"""A retry never gives one callback's answer to another that has taken its place."""

import textwrap

import pytest

from durable_local import RunnerError
from support import NEVER, run, runner_for

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

# Each program asks FIRST and then SECOND. The edit swaps the two.
PROGRAMS = {
    "variables": """
        FIRST = await ctx.create_callback(name=name)
        SECOND = await ctx.create_callback(name=name)
        """,
    "keys": """
        asked = {}
        asked["FIRST"] = await ctx.create_callback(name=name)
        asked["SECOND"] = await ctx.create_callback(name=name)
        """,
    "loop": """
        asked = {}
        for who in ["FIRST", "SECOND"]:
            asked[who] = await ctx.create_callback(name=name)
        """,
    "loop over rows": """
        asked = []
        for row in [{"who": "FIRST"}, {"who": "SECOND"}]:
            asked.append(await ctx.create_callback(name=name))
        """,
    "helper": """
        async def ask():
            return await ctx.create_callback(name=name)
        FIRST = await ask()
        SECOND = await ask()
        """,
}
IN_TASKS = """
    async def ask(who):
        return await ctx.create_callback(name=name)
    await asyncio.gather(ask("FIRST"), ask("SECOND"))
    """


class Program:
    """A handler whose source can be edited, and whose last step fails until it is fixed."""

    def __init__(self, body, name=None, is_async=True):
        self.is_broken = True
        self._body = textwrap.indent(textwrap.dedent(body), "    ")
        self._is_async = is_async
        self._globals = {"name": name, "ship": self._ship, "NEVER": NEVER}
        self.write("legal", "budget")

    def write(self, first, second):
        source = "import asyncio, time\nasync def handler(ctx):"
        source += self._body.replace("FIRST", first).replace("SECOND", second)
        source += "\n    await ctx.step(ship, name='ship', retry=NEVER)"
        if not self._is_async:
            source = source.replace("async ", "").replace("await ", "")
        exec(source, self._globals)

    def handler(self, ctx):
        return self._globals["handler"](ctx)

    def _ship(self):
        if self.is_broken:
            raise OSError("a bug")


def assert_only_a_swap_is_refused(program):
    failed = run(program.handler)
    program.is_broken = False
    program.write("budget", "legal")
    with pytest.raises(RunnerError, match="other steps"):
        failed.retry()
    program.write("legal", "budget")
    assert failed.retry().status == "SUCCEEDED"


@pytest.mark.parametrize("is_async", [False, True], ids=["plain", "async"])
@pytest.mark.parametrize("name", [None, "approval"])
@pytest.mark.parametrize("body", PROGRAMS.values(), ids=PROGRAMS)
def test_swapped_callbacks_are_refused(body, name, is_async):
    assert_only_a_swap_is_refused(Program(body, name, is_async))


@pytest.mark.parametrize("name", [None, "approval"])
def test_callbacks_of_swapped_tasks_are_refused(name):
    assert_only_a_swap_is_refused(Program(IN_TASKS, name))


def retry_in_another_runner(program):
    runner_for(program.handler, store="runs.db").run({}, "r")
    program.is_broken = False
    program.write("budget", "legal")
    return runner_for(program.handler, store="runs.db").open({}, "r").retry()


def test_variables_that_do_not_tell_callbacks_apart_may_change():
    body = """
        subject = "FIRST"
        for number in range(2):
            started = time.perf_counter_ns()
            await ctx.create_callback()
        """
    assert retry_in_another_runner(Program(body)).status == "SUCCEEDED"


def test_callbacks_that_nothing_tells_apart_are_refused_if_the_code_may_have_changed():
    body = "\nFIRST, SECOND = [\n await ctx.create_callback(),\n await ctx.create_callback(),\n]"
    with pytest.raises(RunnerError, match="callback#1, callback#2"):
        retry_in_another_runner(Program(body))
