"""Whatever users' code raises, or the outside sends, is an ordinary failure, and undo steps run."""

import asyncio
import dataclasses
import functools
import json
import sys

import pytest
from aws_lambda_powertools import Logger, Metrics

import durable_parallel as dp
from durable_core import CallbackError, DurableError, InvokeError, Json, Retry
from durable_local import LocalRunner
from durable_runtime import durable
from support import NEVER, answer_all, error_of, mapped, result_of, run, throw
from support.processes import output_of


@pytest.mark.parametrize(
    ("ask", "kind"),
    [
        (lambda ctx: ctx.wait_for_callback(str, serde=Json(int)), CallbackError),
        (lambda ctx: ctx.create_callback(serde=Json(int)).result(), CallbackError),
        (lambda ctx: ctx.create_callback(serde=json).result(), CallbackError),
        (lambda ctx: ctx.invoke("f", result_serde=Json(int)), InvokeError),
    ],
)
def test_an_answer_that_fails_its_serde_can_be_caught_and_undone(ask, kind):
    def body(ctx):
        try:
            with ctx.compensating() as undo:
                undo.add(int, name="refund")
                ask(ctx)
        except kind as error:
            return bool(error.path and error.message)

    finished = answer_all(run(body, functions={"f": lambda event, context: "yes"}))
    assert (finished.result, finished.operation("refund").status) == (True, "SUCCEEDED")


def test_async_steps_on_one_thread_or_worker_share_a_loop():
    async def uses(*_):
        (seen := vars(asyncio.get_running_loop()).setdefault("uses", [])).append(1)
        return len(seen)

    first, second = result_of(lambda ctx: [ctx.step(uses), ctx.wait(1), ctx.step(uses)][::2])
    assert second == first + 1
    first, second = mapped(uses, range(2))
    assert second == first + 1


async def cancelled(*_):
    (task := asyncio.ensure_future(asyncio.sleep(9))).cancel()
    await task


@pytest.mark.parametrize("fn", [cancelled, lambda: asyncio.run(cancelled())])
def test_a_step_that_ends_cancelled_has_failed_by_itself(fn):
    finished = run(lambda ctx: ctx.step(fn, retry=Retry(max_attempts=2)))
    assert finished.error.caused_by(asyncio.CancelledError)
    assert (finished.error.error_type, finished.operations[0].attempts) == ("CancelledError", 2)


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    reason: str = "no"


class Forgetful(DurableError):
    def __init__(self):
        pass


def odd(name, **members):
    return type(name, (Exception,), members)


def refuse(*_):
    raise KeyError("refused")


ODD = [
    Frozen,
    Forgetful,
    odd("Falsy", __len__=lambda self: 0),
    odd("Nosy", __getattr__=refuse),
    odd("Unprintable", __repr__=refuse, __str__=refuse),
    odd("Incomparable", __eq__=refuse, __bool__=refuse),
    odd("Noted", __notes__=5),
    type("Syntax", (SyntaxError,), {"text": 5, "offset": "x", "lineno": 1}),
]


@pytest.mark.parametrize("kind", ODD, ids=lambda kind: kind.__name__)
def test_an_odd_exception_is_recorded_and_every_undo_runs(kind, workers):
    def branch(ctx):
        with ctx.compensating() as undo:
            undo.add(int, name="release")
            undo.add(lambda: throw(kind()), name="refund", retry=Retry(max_attempts=2, on=kind))
            raise kind()

    finished = run(lambda ctx: dp.parallel(ctx, [branch], workers=workers).errors()[0].error_type)
    assert finished.result == kind.__name__
    refund, release = finished.operation("refund"), finished.operation("release")
    assert (refund.error.error_type, refund.attempts) == (kind.__name__, 2)
    assert release.status == "SUCCEEDED"
    assert error_of(lambda ctx: throw(kind())).error_type == kind.__name__


def test_caused_by_and_retry_look_inside_a_group():
    group = ExceptionGroup("outer", [KeyError(), ExceptionGroup("inner", [ConnectionResetError()])])
    retry = Retry(max_attempts=2, on=ConnectionError)
    finished = run(lambda ctx: ctx.step(lambda: throw(group), retry=retry))
    assert finished.operations[0].attempts == 2
    assert [finished.error.caused_by(each) for each in (OSError, ValueError)] == [True, False]


def test_powertools_decorators_work_under_durable(capsys):
    logger, metrics = Logger("orders", stream=sys.stdout), Metrics(namespace="shop")

    @durable
    @logger.inject_lambda_context
    @metrics.log_metrics(capture_cold_start_metric=True)
    def handler(event, ctx):
        metrics.add_metric("orders", "Count", 1)
        ctx.wait(1)
        logger.info("done")
        return hasattr(ctx, "no_such_thing")

    assert LocalRunner(handler).run().result is False
    assert '"function_name":"handler"' in capsys.readouterr().out


def supplying(fn):
    return functools.wraps(fn)(lambda: fn("connection"))


def passing_on(fn):
    return functools.wraps(fn)(lambda *arguments, **options: fn(*arguments, **options))


def wanting_info(fn):
    return functools.wraps(fn)(lambda info: fn() + info.attempt)


@pytest.mark.parametrize(
    ("fn", "result"),
    [
        (supplying(lambda connection: connection), "connection"),
        (passing_on(supplying(lambda connection: connection)), "connection"),
        (functools.partial(supplying(lambda connection: connection)), "connection"),
        (wanting_info(lambda: 10), 11),
        (passing_on(lambda info: info.attempt), 1),
        (functools.cache(lambda: 5), 5),
    ],
)
def test_a_wrappers_own_signature_decides_about_info(fn, result):
    assert result_of(lambda ctx: ctx.step(fn, retry=NEVER)) == result


def test_a_handlers_wrapper_may_supply_an_argument():
    inner = lambda event, ctx, database: database  # noqa: E731
    handler = durable(functools.wraps(inner)(lambda event, ctx: inner(event, ctx, "db")))
    assert LocalRunner(handler).run().result == "db"


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy since Python 3.14")
def test_annotations_may_name_what_is_not_there(tmp_path):
    source = """
        import dataclasses, functools

        @functools.wraps(abs)
        def item(n: Missing, info: Missing) -> Missing:
            return Later(n).n

        def submit(id: Missing):
            pass

        @durable
        def handler(event: Later, ctx: Missing) -> Missing:
            ctx.step(functools.partial(item, n=1, info=None))
            ctx.wait_for_callback(submit)
            return dp.map_steps(ctx, item, [event.n], workers=ONE).results()

        @dataclasses.dataclass
        class Later:
            n: int

        print(answer_all(LocalRunner(handler).run({"n": "7"})).result)
    """
    assert output_of(tmp_path, source) == "[7]"


@pytest.mark.parametrize(
    "options", [{"function": "my function"}, {"function": "f:1:2"}, {"tenant_id": "größe"}], ids=str
)
def test_a_name_that_the_service_would_refuse_is_an_ordinary_error(options):
    def body(ctx):
        with pytest.raises(ValueError, match="ASCII"):
            ctx.invoke(**{"function": "f"} | options)
        return ctx.invoke("arn:aws:lambda:eu-west-1:210987654321:function:f:$LATEST")

    assert result_of(body, functions={"f": lambda event, context: 1}) == 1
