"""How users' functions are called: through decorators and wrappers, and with odd annotations."""

import functools
import sys

import pytest
from aws_lambda_powertools import Logger, Metrics

from durable_local import LocalRunner
from durable_runtime import durable
from support import NEVER, result_of
from support.processes import output_of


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
