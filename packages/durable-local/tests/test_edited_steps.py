"""A retry or a resume refuses code in which an unnamed step has taken a stored one's place."""

import itertools
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest

import durable_local
import durable_parallel as dp
from durable_core import StepError
from durable_core._history import bound_data
from durable_local import LocalRunner, RunnerError
from durable_runtime import durable
from support import NEVER, run, runner_for
from support.command_line import cli
from support.sqlite_inspection import query

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def effect(name):
    with open("effects", "a") as log:
        log.write(f"{name}\n")
    return name


def effects():
    return Path("effects").read_text().split()


def charge():
    return effect("charge")


def look_up():
    return effect("look_up")


def ship():
    return Path("fixed").read_text()


def fix():
    Path("fixed").write_text("shipped")


def in_order(functions, ctx):
    return [ctx.step(fn, retry=NEVER) for fn in functions]


def test_an_inserted_step_is_refused_by_name_and_nothing_changes():
    functions = [charge, ship]
    failed = run(partial(in_order, functions))
    history = failed.history
    functions.insert(0, look_up)
    with pytest.raises(RunnerError, match=r"succeeded at: step#1\..*--keep.*--from 'step#1'"):
        failed.retry()
    assert effects() == ["charge"]
    assert failed.history == history


def test_from_runs_an_edited_step_again():
    functions = [charge, ship]
    failed = run(partial(in_order, functions))
    functions[0] = look_up
    fix()
    assert failed.retry("step#1").result == ["look_up", "shipped"]


def test_keep_accepts_an_edit_once_and_for_all():
    functions = [charge, ship]
    failed = run(partial(in_order, functions))
    functions[0] = look_up
    assert failed.retry(keep=True).status == "FAILED"
    fix()
    assert failed.retry().result == ["charge", "shipped"]


def test_named_steps_and_failed_ones_can_be_edited():
    functions = [charge, ship]
    failed = run(lambda ctx: [ctx.step(functions[0], name="first"), *in_order(functions[1:], ctx)])
    functions[:] = [ship, look_up]
    assert failed.retry().result == ["charge", "look_up"]


def test_comments_lines_and_docstrings_are_no_edit():
    before = "def step():\n    if len(''): return 1\n    return 2"
    after = '\n\ndef step():\n    "Doc."\n    if len(""):\n        return 1  # why\n    return 2'
    namespace = {}
    exec(before, namespace)
    failed = run(lambda ctx: in_order([namespace["step"], ship], ctx))
    exec(after, namespace)
    fix()
    assert failed.retry().result == [2, "shipped"]


def test_an_edit_inside_a_function_of_the_same_name_is_refused():
    functions = [lambda: effect("a"), ship]
    failed = run(partial(in_order, functions))
    functions[0] = lambda: effect("b")
    with pytest.raises(RunnerError, match="step#1"):
        failed.retry()


@dataclass
class Order:
    id: int


@pytest.mark.parametrize(
    ("before", "after"),
    [(1, 2), ("a", "b"), ([{"a": 1}], [{"a": 2}]), ({1}, {2}), (Order(1), Order(2)), (min, max)],
)
def test_another_bound_value_is_refused(before, after):
    functions = [partial(callable, before), ship]
    failed = run(partial(in_order, functions))
    functions[0] = partial(callable, after)
    with pytest.raises(RunnerError, match="step#1"):
        failed.retry()


class Account:
    def __init__(self, name):
        self.name = name
        self.is_down = True


@dataclass(slots=True)
class Line:
    count: int


LARGE_VALUES = {
    "list": lambda last: [*range(500), last],
    "rows": lambda last: [{"id": [number]} for number in (*range(500), last)],
    "dict values": lambda last: dict(enumerate([*range(500), last])),
    "dict keys": lambda last: dict.fromkeys([*range(500), last]),
    "set": lambda last: {*range(500), last},
    "set of tuples": lambda last: {(1, number) for number in (*range(500), last)},
    "nested": lambda last: {"a": [[0] * 30] * 30, "b": [Order(last)]},
    "text": lambda last: "a" * 5000 + str(last) + "a" * 5000,
    "object": lambda last: Account(str(last)),
    "lambda": lambda last: (lambda: "a") if last == -1 else (lambda: "b"),
}


@pytest.mark.parametrize("make", LARGE_VALUES.values(), ids=LARGE_VALUES)
def test_all_of_a_bound_value_is_compared(make):
    functions = [partial(callable, make(-1)), ship]
    failed = run(partial(in_order, functions))
    functions[0] = partial(callable, make(-2))
    with pytest.raises(RunnerError, match="step#1"):
        failed.retry()
    functions[0] = partial(callable, make(-1))
    fix()
    assert failed.retry().status == "SUCCEEDED"


@pytest.mark.parametrize("field", ["list", "dict", "order", "line"])
def test_a_change_deep_in_a_list_that_earlier_steps_held_is_seen(field):
    amounts = [1]

    def handler(ctx):
        rows = [[[0], {"a": 0}, Order(0), Line(0)] for _ in range(200)]
        ctx.step(lambda: len(rows))
        row = rows[150]
        if field == "list":
            row[0][0] = amounts[0]
        elif field == "dict":
            row[1]["a"] = amounts[0]
        elif field == "order":
            row[2].id = amounts[0]
        else:
            row[3].count = amounts[0]
        ctx.step(lambda: len(rows))
        ctx.step(ship, retry=NEVER)

    failed = run(handler)
    amounts[0] = 2
    with pytest.raises(RunnerError, match=r"at: step#2\."):
        failed.retry()


def test_a_loop_over_a_growing_list_reads_each_row_only_a_few_times(monkeypatch):
    reads = []

    def describe_and_count(value):
        reads.append(value)
        return describe(value)

    def handler(ctx):
        rows = [{"id": number} for number in range(5000)]
        for number in range(50):
            rows.append({"id": ctx.step(lambda number=number: len(rows) + number)})

    describe = bound_data.describe_scalar
    monkeypatch.setattr(bound_data, "describe_scalar", describe_and_count)
    assert run(handler).status == "SUCCEEDED"
    assert 5000 <= len(reads) < 5 * 5000


def test_a_list_that_holds_itself_and_an_objects_flag_are_no_edit():
    account = Account("a")
    cycle = [account]
    cycle.extend([cycle] * 100)
    failed = run(partial(in_order, [partial(callable, cycle), ship]))
    account.is_down = False
    fix()
    assert failed.retry().status == "SUCCEEDED"


def test_a_step_that_adds_to_one_list_is_still_compared_by_its_others():
    log = []
    skus = ["pen"]
    failed = run(partial(in_order, [lambda: log.append(skus[0]), ship]))
    skus[0] = "ink"
    with pytest.raises(RunnerError, match="step#1"):
        failed.retry()


def test_after_an_upgrade_of_python_a_lambda_is_refused_and_a_function_is_not(monkeypatch):
    failed = run(partial(in_order, [charge, lambda: 1, ship]))
    monkeypatch.setattr("durable_core._history.step_digests.PYTHON", "4.0")
    with pytest.raises(RunnerError, match=r"at: step#2\."):
        failed.retry()


def test_a_list_that_the_step_itself_adds_to_is_no_edit():
    log = []
    failed = run(partial(in_order, [lambda: log.append("ran"), ship]))
    fix()
    failed.retry()
    assert failed.status == "SUCCEEDED"
    assert log == ["ran"]


def test_an_inserted_child_context_is_refused_although_its_steps_have_names():
    names = ["charge"]

    def handler(ctx):
        for name in names:
            ctx.run_in_child_context(lambda c, name=name: c.step(partial(effect, name), name=name))
        ctx.step(ship, retry=NEVER)

    failed = run(handler)
    names.insert(0, "look_up")
    with pytest.raises(RunnerError, match="context#1/charge"):
        failed.retry()


def test_an_inserted_map_is_refused():
    functions = [effect]

    def handler(ctx):
        for fn in functions:
            dp.map_steps(ctx, fn, ["charge"])
        ctx.step(ship, retry=NEVER)

    failed = run(handler)
    functions.insert(0, len)
    with pytest.raises(RunnerError, match="map#1"):
        failed.retry()
    assert effects() == ["charge"]


def branch(names, ctx, item):
    return in_order([*(partial(effect, name) for name in names), ship], ctx)


@pytest.mark.parametrize("workers", [dp.Threads(1), dp.Processes(1)])
def test_an_edit_inside_a_branch_is_refused(workers):
    names = ["charge"]
    failed = run(lambda ctx: dp.map(ctx, partial(branch, names), [0], workers=workers).results())
    names.insert(0, "look_up")
    with pytest.raises(RunnerError, match=re.escape("map#1[0]/step#1")):
        failed.retry()
    assert effects() == ["charge"]


def test_the_search_for_edits_starts_no_branch():
    def work(ctx, item):
        return effect(item + ship())

    def handler(ctx):
        ctx.step(charge)
        return dp.map(ctx, work, ["a-", "b-"], workers=dp.Threads(1)).results()

    failed = run(handler)
    fix()
    failed.retry()
    assert effects() == ["charge", "a-shipped", "b-shipped"]


def test_the_search_for_edits_does_not_run_an_interrupted_branch():
    def work(ctx, item):
        if not Path("fixed").exists():
            raise KeyboardInterrupt
        return effect(item)

    def handler(ctx):
        ctx.step(charge)
        return dp.map(ctx, work, ["a"], workers=dp.Threads(1)).results()

    with pytest.raises(KeyboardInterrupt):
        runner_for(handler, store="runs.db").run({}, "r")
    fix()
    runner_for(handler, store="runs.db").run({}, "r")
    assert effects() == ["charge", "a"]


def test_an_edit_in_the_loop_over_a_retried_stream_fails_the_run_and_repeats_nothing():
    functions = [charge]

    def handler(ctx):
        for _ in dp.imap(ctx, lambda n: n and ship(), [0, 1], retry=NEVER):
            in_order(functions, ctx)

    failed = run(handler)
    functions.insert(0, look_up)
    fix()
    assert "step#2 succeeded with other code" in str(failed.retry().error)
    assert effects() == ["charge"]


def test_an_edit_inside_an_invoked_function_is_refused():
    functions = [charge, ship]
    callee = durable(lambda event, ctx: in_order(functions, ctx))
    failed = run(lambda ctx: ctx.invoke("callee", {}), functions={"callee": callee})
    functions.insert(0, look_up)
    with pytest.raises(RunnerError, match=r"step#1 \(in callee\)"):
        failed.retry()


def resume(make_functions, **options):
    def handler(ctx):
        results = in_order(make_functions(), ctx)
        ctx.create_callback(name="go").result()
        return results

    return runner_for(handler, store="runs.db").open({}, "r").resume(**options)


def test_a_resume_with_other_code_is_refused_until_it_is_kept():
    resume(lambda: [charge]).callback("go").succeed("")
    with pytest.raises(RunnerError, match=r"step#1.*resume with --keep"):
        resume(lambda: [look_up])
    assert resume(lambda: [look_up], keep=True).result == ["charge"]


def test_a_resume_is_refused_if_only_the_values_have_moved():
    resume(lambda: [partial(effect, "eu"), partial(effect, "us")])
    with pytest.raises(RunnerError, match="step#1, step#2"):
        resume(lambda: [partial(effect, "us"), partial(effect, "eu")])


def test_a_value_that_differs_in_each_invocation_does_not_block_a_resume():
    numbers = itertools.count()

    def make_functions():
        return [partial(effect, f"folder-{next(numbers)}")]

    resume(make_functions).callback("go").succeed("")
    assert resume(make_functions).result == ["folder-0"]


JOB = """
    @durable
    def handler(event, ctx):
        folder = os.urandom(8).hex()
        ctx.step(lambda: len(folder))
        ctx.create_callback(name="go").result()
        return ctx.step(lambda: 1 // {}, retry=Retry.never())
    """


@pytest.mark.slow
def test_the_commands_compare_values_only_once_the_code_has_changed(job):
    cli("run", job(JOB.format(0)), "--name", "r", code=3)
    cli("callback", "succeed", "r", "go")
    job(JOB.format("(1 - 1 + len(event))"))
    assert "step#1" in cli("resume", "r", code=2).stderr
    cli("resume", "r", "--keep", code=1)
    job(JOB.format(1))
    assert cli("retry", "r", "--keep").stdout == "1\n"


def test_the_command_resumes_unchanged_code_whatever_is_bound(job):
    cli("run", job(JOB.format(1)), "--name", "r", code=3)
    cli("callback", "succeed", "r", "go")
    assert cli("resume", "r").stdout == "1\n"


def test_a_script_is_told_to_keep_by_the_command():
    functions = [charge, ship]

    def handler(event, ctx):
        return in_order(functions, ctx)

    with pytest.raises(StepError):
        durable_local.run(handler, name="r")
    functions[0] = look_up
    fix()
    with pytest.raises(RunnerError, match="--keep"):
        durable_local.run(handler, name="r", retry=True)
    cli("retry", "r", "--keep")
    assert durable_local.run(handler, name="r") == ["charge", "shipped"]


def forget_digests(store):
    """Make the store look as it would if 1476b17 had written it."""
    query(store, """UPDATE log SET entries = replace(entries, '"Step":"3.', '"Unknown":"3.')""")


def stored_without_digests(functions):
    handler = durable(lambda event, ctx: in_order(functions, ctx))
    LocalRunner(handler, store="runs.db").run({}, "r")
    forget_digests("runs.db")
    return LocalRunner(handler, store="runs.db").open({}, "r")


def test_steps_without_digests_are_retried_as_before():
    failed = stored_without_digests([charge, ship])
    fix()
    assert failed.retry().result == ["charge", "shipped"]


def test_steps_without_digests_are_refused_if_another_has_the_failed_ones_place():
    functions = [charge, ship]
    failed = stored_without_digests(functions)
    functions.insert(0, look_up)
    with pytest.raises(RunnerError, match="step#1"):
        failed.retry()


def test_steps_without_digests_are_refused_if_a_jobs_handler_has_changed():
    def handler(event, ctx):
        ctx.step(charge)
        raise KeyError("address")

    with pytest.raises(Exception, match="address"):
        durable_local.run(handler, name="r")
    forget_digests(".durable/runs.db")

    def handler(event, ctx):
        ctx.step(look_up)
        ctx.step(charge)

    with pytest.raises(RunnerError, match="step#1"):
        durable_local.run(handler, name="r", retry=True)
    assert effects() == ["charge"]


def test_steps_without_digests_are_refused_if_a_function_that_a_job_calls_has_changed(job):
    source = """
    def work(ctx):
        for region in {}:
            ctx.step(lambda: region)
        ctx.step(lambda: 1 // 0, name="ship", retry=Retry.never())

    @durable
    def handler(event, ctx):
        work(ctx)
    """
    cli("run", job(source.format(("eu", "us"))), "--name", "r", code=1)
    forget_digests(".durable/runs.db")
    job(source.format(("us", "eu")))
    assert "step#1, step#2" in cli("retry", "r", code=2).stderr


def test_a_librarys_own_cache_does_not_make_a_step_look_edited():
    from pydantic_ai.durable_exec import JSON_CODEC

    is_fixed = []

    def body(ctx):
        codec = JSON_CODEC
        first = ctx.step(lambda: type(codec).__name__)
        ctx.step(lambda: is_fixed[0], name="last", retry=NEVER)
        return first

    failed = run(body)
    assert failed.status == "FAILED"
    JSON_CODEC.dump(tuple[int, bytes, float], (1, b"a", 2.0))  # It keeps an adapter for each type.
    is_fixed.append(True)
    failed.retry()
    assert failed.result == type(JSON_CODEC).__name__
