"""The runner under a test framework, an interrupt, a debugger and a damaged store."""

import inspect
import itertools
import json
import sqlite3
import sys
import warnings
from contextlib import closing

import pytest

import durable_parallel as dp
from durable_local import LocalRunner
from durable_runtime import durable
from support import PATIENCE, run, runner_for
from support.commands import HEADER, cli
from support.processes import has_ended, started, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


@pytest.mark.parametrize("outcome", [pytest.fail, pytest.skip])
def test_pytests_own_outcomes_pass_through(workers, outcome, tally):
    once = lambda _: tally() == 1 and outcome("must be seen")  # noqa: E731
    with pytest.raises(outcome.Exception, match="must be seen"):
        run(lambda ctx: dp.map_steps(ctx, once, [0], workers=workers))


def test_pytest_timeout_ends_a_test_whose_branch_is_stuck(pytester):
    pytester.makepyfile("""
        import threading, durable_parallel as dp, durable_runtime
        def test_stuck(durable_runner):
            stuck = lambda event, ctx: dp.parallel(ctx, [lambda c: threading.Event().wait()])
            durable_runner(durable_runtime.durable(stuck)).run()
    """)
    pytester.runpytest_subprocess("--timeout=1", timeout=60).assert_outcomes(failed=1)


@pytest.mark.parametrize("store", [None, "runs.db"])
def test_an_interrupt_at_any_call_leaves_the_run_whole(store):
    def interrupt_at(moment):
        calls = itertools.count()

        def profile(frame, event, _):
            is_ours = frame.f_globals["__name__"].startswith("durable_local._s")
            if frame.f_code.co_flags & inspect.CO_GENERATOR:  # it may be being collected
                return
            if is_ours and event in ("call", "c_return") and next(calls) == moment:
                raise KeyboardInterrupt

        sys.setprofile(profile)
        return calls

    runner = runner_for(lambda ctx: ctx.step(lambda info: 1 // (info.attempt - 1)), store=store)
    for moment in itertools.count(0, 7):
        current = runner.open({}, str(moment))
        calls = interrupt_at(moment)
        try:
            current.resume()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        assert current.resume().result == 1, moment
        assert runner.open({}, str(moment)).history == current.history, moment
        if next(calls) <= moment:
            break
    assert moment > 100


def test_quitting_the_debugger_stops_the_run_as_ctrl_c_does(job, tally):
    source = """
    @durable
    def handler(event, ctx):
        with ctx.compensating() as undo:
            undo.add(lambda: Tally("tally")("undone"))
            ctx.step(lambda: [Tally("tally")(), breakpoint(), int()])
    """
    with started("-m", "durable_local", "run", job(source), stdin=-1) as process:
        _, errors = process.communicate("q\ny\n")
    assert (process.returncode, tally.marks, "durable resume" in errors) == (130, ["ran"], True)


@pytest.mark.parametrize("has_init", [True, False])
@pytest.mark.parametrize("imported", [".prices", "shop.orders.prices"])
def test_a_handler_in_a_package_loads_and_resumes(tmp_path, has_init, imported):
    (folder := tmp_path / "shop" / "orders").mkdir(parents=True)
    for each in (folder, folder.parent) * has_init:
        (each / "__init__.py").touch()
    write(folder / "prices.py", "def price(n): return 7 * n")
    source = f"""
    from {imported} import price
    def work(n): return price(n)
    @durable
    def handler(event, ctx):
        return dp.map_steps(ctx, work, [1], workers=dp.Processes(1)).results()
    """
    write(folder / "app.py", HEADER + source)
    for target in ("shop/orders/app.py", "shop.orders.app:handler"):
        assert json.loads(cli("run", target).stdout) == [7]


def test_a_run_that_knew_a_packages_module_by_its_bare_name_goes_on(tmp_path):
    (tmp_path / "shop").mkdir()
    source = """
    import dataclasses
    @dataclasses.dataclass
    class Order:
        n: int
    class Declined(Exception): pass
    def charge(): raise Declined
    @durable
    def handler(event, ctx):
        order = ctx.step(lambda: Order(7))
        try:
            ctx.step(charge, retry=Retry.never())
        except Exception as error:
            ctx.create_callback(name="ok").result()
            return error.caused_by(Declined) and order.n
    """
    write(tmp_path / "shop" / "app.py", HEADER + source)
    cli("run", "shop/app.py", "--name", "r", code=3)
    (tmp_path / "shop" / "__init__.py").touch()
    cli("callback", "succeed", "r", "ok")
    assert cli("resume", "r").stdout == "7\n"


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE log SET entries = '[{\"Event' WHERE run = 1",
        "UPDATE log SET entries = '[{}]' WHERE run = 1",
        "UPDATE log SET entries = CAST(x'fffe00' AS TEXT) WHERE run = 1",
        "DELETE FROM log WHERE position = 1",
        "UPDATE runs SET source = '{', started = 'x' WHERE id = 1",
    ],
)
def test_a_damaged_run_is_named_and_harms_no_other(damage):
    for name in ("bad", "good"):
        runner_for(lambda ctx: ctx.create_callback().result(), store=".durable/runs.db").run(
            {}, name
        )
    with closing(sqlite3.connect(".durable/runs.db")) as connection, connection:
        connection.execute(damage)
    (line,) = cli("resume", "bad", code=2).stderr.splitlines()
    assert "'bad' is damaged" in line
    assert "good" in cli("list").stdout
    assert "waiting" in cli("show", "good").stdout
    cli("rm", "bad")


@pytest.mark.parametrize("workers", ["Threads", "Processes"])
def test_stop_ends_a_runner_in_the_middle_of_an_item(job, workers):
    source = f"""
    def item(_):
        print("busy", os.getpid(), flush=True)
        time.sleep(1000)
    handler = durable(lambda event, ctx: dp.map_steps(ctx, item, [0], workers=dp.{workers}(1)))
    """
    with started("-m", "durable_local", "run", job(source), "--name", "r") as process:
        pid = next(line for line in process.stderr if line.startswith("busy")).split()[1]
        cli("stop", "r")
        assert (process.wait(PATIENCE), has_ended(pid)) == (1, True)


def test_a_bug_in_every_item_shows_once_and_the_map_does_not_look_well(job):
    target = job("""
    handler = durable(lambda e, ctx: dp.map_steps(ctx, lambda n: nope, range(200), name="m") and 1)
    """)
    output = cli("run", target, "--name", "r", "--skip-waits").stderr
    assert len(output.splitlines()) < 40
    assert output.count("Traceback") == 1
    assert output.index("Traceback") < output.index("The same NameError was raised")
    (last,) = (line for line in output.splitlines() if line.startswith("m: ended"))
    assert "left" not in last
    assert "! m  ended" in cli("show", "r").stdout
    for again in (("run", target, "--name", "r"), ("resume", "r")):
        assert "nothing ran" in cli(*again).stderr


@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda events: {"Events": events[:3], "NextMarker": "3"}, "page of it is missing"),
        (lambda events: events[:1] + events[3:], "page of it is missing"),
        (
            lambda events: json.loads(
                json.dumps(events).replace("[1]", '{\\"t\\":\\"t\\",\\"v\\":[]}')
            ),
            "AWS's SDK wrote",
        ),
    ],
)
def test_replay_says_when_it_cannot_judge(job, tmp_path, alter, reason):
    cli("run", job("\n    handler = durable(lambda e, c: len(c.step(lambda: [1])))"), "--name", "r")
    events = json.loads(cli("history", "r", "--json").stdout)
    (tmp_path / "history.json").write_text(json.dumps(alter(events)))
    assert reason in cli("replay", "history.json", "job.py", code=2).stderr


def test_of_two_callbacks_with_one_name_the_live_one_is_answered():
    def body(ctx):
        ask = lambda c: c.wait_for_callback(str, name="ok")  # noqa: E731
        first = dp.Completion.first_successful()
        dp.parallel(ctx, [ask, lambda c: 1], completion=first, workers=dp.Threads(1))
        return ask(ctx)

    (waiting := run(body)).callback("ok").succeed("x" * 1_000_000)
    assert len(waiting.resume().result) == 1_000_000


@pytest.mark.parametrize(
    ("workflow", "reason"),
    [
        (lambda n, ctx: "x" * 1_100_000, "AWS allows 1 MB"),
        (lambda n, ctx: ctx.invoke("other"), "unqualified"),
        (lambda n, ctx: n == 15 or ctx.recurse(n + 1), "chain of 16"),
    ],
)
def test_what_aws_would_refuse_gets_a_warning_and_still_runs(workflow, reason, caplog):
    runner = LocalRunner(durable(workflow), functions={"other": durable(lambda event, ctx: 1)})
    with pytest.warns(UserWarning, match=reason):
        assert runner.run(0).result
    with warnings.catch_warnings(action="error"):
        assert runner.run(0).result
    assert reason in caplog.text
