"""Callbacks and invokes: the operations that something outside the execution ends."""

import json
from dataclasses import dataclass
from datetime import timedelta

import pytest

from durable_core import (
    CallbackError,
    CallbackFailedError,
    CallbackHeartbeatError,
    CallbackTimeoutError,
    InvokeError,
    Json,
)
from durable_local import LocalRunner
from durable_runtime import durable
from support import answer_all, error_of, result_of, run, throw

LOOKS_TAGGED = {"$t": "tuple", "v": [1]}


@dataclass
class Verdict:
    approved: bool


def created(ctx, **options):
    return ctx.create_callback(name="approval", **options).result()


def submitted(ctx, **options):
    return ctx.wait_for_callback(lambda id: None, name="approval", **options)


both_forms = pytest.mark.parametrize("ask", [created, submitted])


@both_forms
@pytest.mark.parametrize("answer", ["yes", None, json.dumps(LOOKS_TAGGED), "null", "größe"])
def test_an_answer_arrives_as_it_was_sent(ask, answer):
    def body(ctx):
        got = ask(ctx)
        ctx.wait(1)
        return got

    waiting = run(body)
    waiting.callback("approval").succeed(answer)
    assert (waiting.resume().status, waiting.result) == ("SUCCEEDED", answer)


@both_forms
def test_a_serde_gives_the_answer_a_type(ask):
    waiting = run(lambda ctx: repr(ask(ctx, serde=Json(Verdict))))
    waiting.callback("approval").succeed('{"approved": true}')
    assert waiting.resume().result == "Verdict(approved=True)"


@both_forms
@pytest.mark.parametrize(
    ("act", "kind", "error_type"),
    [
        (lambda r: r.callback("approval").fail("No", "never"), CallbackFailedError, "No"),
        (lambda r: r.advance(3600), CallbackHeartbeatError, "Callback.Heartbeat"),
        (
            lambda r: [r.advance(3000).callback("approval").heartbeat(), r.advance(3000)],
            CallbackTimeoutError,
            "Callback.Timeout",
        ),
    ],
)
def test_a_callbacks_error_is_raised_as_it_is(ask, act, kind, error_type):
    seen = []

    def body(ctx):
        try:
            ask(ctx, timeout=5000, heartbeat_timeout=timedelta(hours=1))
        except CallbackError as error:
            seen.append((type(error), error.error_type, error.path))
        ctx.wait(86400)

    act(waiting := run(body))
    assert waiting.resume().status == "SUCCEEDED"
    assert seen == [(kind, error_type, "approval")] * 2


def test_a_failure_is_deferred_until_result():
    def body(ctx):
        callback = ctx.create_callback(name="late", timeout=1)
        ctx.wait(5)
        ctx.step(lambda: 1, name="between")
        callback.result()

    finished = run(body)
    assert isinstance(finished.error, CallbackTimeoutError)
    assert finished.operation("between").status == "SUCCEEDED"


def test_an_answer_that_a_reply_has_shown_is_not_waited_for():
    def body(ctx):
        callback = ctx.create_callback(name="quick")
        ctx.step(lambda: started.callback("quick").succeed("already"))
        return callback.result()

    started = LocalRunner(durable(lambda event, ctx: body(ctx))).open()
    assert (started.resume().result, started.invocations) == ("already", 1)


def test_submit_gets_the_id_whenever_it_accepts_one():
    ids = []
    for submit in (ids.append, lambda id=None: ids.append(id), lambda *all: ids.extend(all)):
        waiting = run(lambda ctx, submit=submit: ctx.wait_for_callback(submit))
        assert ids.pop() == waiting.callbacks[0].id
    assert run(lambda ctx: ctx.wait_for_callback(lambda: object())).callbacks


def test_invoke_reaches_plain_and_durable_functions():
    @durable
    def slow(event, ctx):
        ctx.wait(3600)
        return [event, ctx.lambda_context.tenant_id]

    def body(ctx):
        return [
            ctx.invoke("echo", LOOKS_TAGGED),
            ctx.invoke("arn:aws:lambda:eu-west-1:1:function:slow:7", (1, 2), tenant_id="acme"),
            repr(ctx.invoke("echo", Verdict(False), result_serde=Json(Verdict))),
        ]

    assert result_of(body, functions={"echo": lambda event, _: event, "slow": slow}) == [
        *(LOOKS_TAGGED, [[1, 2], "acme"], "Verdict(approved=False)")
    ]


@pytest.mark.parametrize("decorate", [durable, lambda plain: plain])
def test_a_failed_invoke_names_the_original_error(decorate):
    broken = decorate(lambda event, context: throw(KeyError("k")))
    error = error_of(lambda ctx: ctx.invoke("f", name="call"), functions={"f": broken})
    assert (type(error), error.path, error.caused_by(LookupError)) == (InvokeError, "call", True)


def test_an_unknown_function_fails_without_a_second_invocation():
    finished = run(lambda ctx: ctx.invoke("missing"))
    assert (finished.error.error_type, finished.invocations) == ("ResourceNotFoundException", 1)


def test_an_oversize_payload_is_refused():
    assert "1,024 KiB" in error_of(lambda ctx: ctx.invoke("f", "x" * 1_100_000)).message


def test_recurse_counts_levels_and_passes_on_the_tenant():
    @durable
    def countdown(event, ctx):
        mine = [[ctx.recursive_level, ctx.lambda_context.tenant_id]]
        if not event["left"]:
            return mine
        tenant = "acme" if event["left"] == 2 else None
        return mine + ctx.recurse({"left": event["left"] - 1}, with_level=True, tenant_id=tenant)

    finished = LocalRunner(countdown).run({"left": 2})
    assert finished.result == [[0, None], [1, "acme"], [2, "acme"]]
    target = finished.history[1]["ChainedInvokeStartedDetails"]["FunctionName"]
    assert target.endswith(":function:countdown:$LATEST")


@pytest.mark.parametrize(
    ("context", "target"),
    [
        (
            {"invoked_function_arn": "arn:aws:lambda:r:1:function:f"},
            "arn:aws:lambda:r:1:function:f:3",
        ),
        ({"invoked_function_arn": "arn:aws:lambda:r:1:function:f:live"}, "function:f:3"),
        ({"function_name": "f"}, "f:3"),
    ],
)
def test_recurse_qualifies_its_own_name(context, target):
    handler = durable(lambda event, ctx: ctx.recurse(1))

    def with_context(event, real):
        fields = {"durable_host": real.durable_host, "function_version": "3"} | context
        return handler(event, type("Context", (), fields))

    started = LocalRunner(with_context).start().history[1]["ChainedInvokeStartedDetails"]
    assert started["FunctionName"].endswith(target)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda event, ctx: ctx.recurse({"b": 2, "a": 1}), "same payload"),
        (lambda event, ctx: ctx.recurse([1], with_level=True), "JSON object"),
    ],
)
def test_a_recursion_that_cannot_work_is_refused(call, reason):
    finished = LocalRunner(durable(call)).run({"a": 1, "b": 2})
    assert reason in finished.error.message
    assert finished.operations == []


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


@pytest.mark.parametrize(
    "options", [{"function": "my function"}, {"function": "f:1:2"}, {"tenant_id": "größe"}], ids=str
)
def test_a_name_that_the_service_would_refuse_is_an_ordinary_error(options):
    def body(ctx):
        with pytest.raises(ValueError, match="ASCII"):
            ctx.invoke(**{"function": "f"} | options)
        return ctx.invoke("arn:aws:lambda:eu-west-1:210987654321:function:f:$LATEST")

    assert result_of(body, functions={"f": lambda event, context: 1}) == 1
