from functools import partial

import pytest

import durable_parallel as dp
from durable_core import CallbackFailedError, Future, InvokeError, Json
from durable_local import Faults
from durable_local._runner.replay import find_difference
from durable_local._runs.saved import read_history
from durable_runtime import durable
from support import error_of, result_of, run, runner_for, throw

DAY = 86400


def approval(ctx):
    approve, cancel = (ctx.create_callback(name=name) for name in ("approve", "cancel"))
    winner = ctx.wait_any([approve, cancel], timeout=3 * DAY, name="race")
    ctx.wait_for_callback(int, name="later")  # so that the race is replayed
    return winner and ["approve" if winner is approve else "cancel", winner.result()]


def finish(waiting):
    waiting.resume().callback("later").succeed()
    return waiting.resume().result


@pytest.mark.parametrize("order", [("approve", "cancel"), ("cancel", "approve")])
def test_of_two_answers_in_one_suspension_the_earlier_wins(order):
    waiting = run(approval)
    for name in order:
        waiting.callback(name).succeed(name.upper())
    assert finish(waiting) == [order[0], order[0].upper()]
    assert waiting.operation("race/timeout").status != "CANCELLED"  # AWS might refuse that


def test_of_two_that_end_together_the_first_given_wins():
    def body(ctx):
        missing = [ctx.start_invoke("nowhere") for _ in range(2)]
        records = ctx.__durable__.routine.journal.history
        for record in records.values():
            record["EndTimestamp"] = 1
        return missing.index(ctx.wait_any(missing[::-1]))

    assert result_of(body) == 1


def test_resume_stops_at_the_timeout_and_advance_fires_it():
    waiting = run(approval)
    assert waiting.advance(3 * DAY - 60).operation("race").status == "STARTED"
    assert waiting.advance(60).operation("race").status == "SUCCEEDED"
    waiting.callback("approve").succeed("too late")
    assert finish(waiting) is None


@pytest.mark.parametrize(("delay", "expected"), [(5, "yes"), (20, None)])
def test_an_answer_and_the_timeout_in_one_suspension_go_by_their_times(delay, expected):
    def body(ctx):
        callback = ctx.create_callback(name="answer")
        winner = ctx.wait_any([callback], timeout=10)
        return winner and winner.result()

    waiting = run(body)
    service = waiting.__durable__.service
    service.transact(partial(service.skip, 1000 * delay))  # unlike advance, it invokes nothing
    waiting.callback("answer").succeed("yes")
    service.transact(partial(service.skip, 60_000))
    assert waiting.resume().status == "SUCCEEDED"
    assert waiting.result == expected


def test_the_timeout_of_a_race_that_is_won_runs_out_and_changes_nothing():
    def body(ctx):
        won = ctx.wait_any([ctx.create_callback(name="first")], timeout=60, name="race").result()
        return won, ctx.create_callback(name="second").result()

    waiting = run(body)
    waiting.callback("first").succeed("a")
    assert "timeout  abandoned" in waiting.resume().tree()
    waiting.advance(120).callback("second").succeed("b")
    assert waiting.resume().result == ["a", "b"]


def test_a_winner_that_failed_is_returned_and_raises_when_asked():
    def body(ctx):
        futures = [ctx.create_callback(name="slow"), ctx.start_invoke("broken")]
        assert all(isinstance(each, Future) for each in futures)
        winner = ctx.wait_any(futures)
        with pytest.raises(InvokeError, match="no good"):
            winner.result()
        with pytest.raises(CallbackFailedError):
            futures[0].result()
        return futures.index(winner)

    waiting = run(body, functions={"broken": lambda event, context: throw(OSError("no good"))})
    waiting.callback("slow").fail()
    assert waiting.resume().result == 1


def test_invokes_run_side_by_side_and_the_loser_stays_usable():
    @durable
    def sleepy(seconds, ctx):
        ctx.wait(seconds)
        return seconds

    def body(ctx):
        futures = [ctx.start_invoke("sleepy:1", n, result_serde=Json(int)) for n in (50, 10)]
        return ctx.wait_any(futures).result(), [each.result() for each in futures]

    assert result_of(body, functions={"sleepy": sleepy}) == [10, [50, 10]]


def rounds(ctx):
    cancel, answers = ctx.create_callback(name="cancel"), []
    while True:
        question = ctx.create_callback(name="question")
        winner = ctx.wait_any([question, cancel], timeout=DAY)
        if winner is cancel:
            return answers
        answers.append(winner and winner.result())


def play_rounds(waiting):
    waiting.callback("question").succeed("one")
    waiting.resume().advance(DAY)  # that question stays open, but is awaited no more
    waiting.callback("question").succeed("three")
    waiting.resume().callback("cancel").succeed()
    return waiting.resume()


def test_one_callback_is_raced_in_many_rounds_whichever_call_fails():
    clean = play_rounds(run(rounds))
    assert clean.result == ["one", None, "three"]
    sweep = [{"replay_always": True}]
    for call in range(1, clean.checkpoint_calls + 1):
        sweep += [{"fail_before_write": call}, {"fail_after_write": call}]
    for faults in sweep:
        assert play_rounds(run(rounds, faults=Faults(**faults))).result == clean.result, faults


def test_a_branch_may_race(workers):
    def body(ctx):
        return dp.parallel(ctx, [rounds], workers=workers).results()

    assert play_rounds(run(body)).result == [["one", None, "three"]]


def test_the_stored_winner_holds_if_the_futures_come_in_another_order():
    def body(ctx):
        futures = {name: ctx.create_callback(name=name) for name in "ab"}
        winner = ctx.wait_any([futures[name] for name in order])
        ctx.wait_for_callback(int, name="later")
        return winner.result()

    order = "ab"
    waiting = run(body)
    waiting.callback("b").succeed("b")
    waiting.resume()
    order = "ba"
    assert finish(waiting) == "b"


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (lambda ctx: ctx.wait_any([]), "at least one"),
        (lambda ctx: ctx.wait_any([ctx.create_callback().id]), "not a str"),
        (lambda ctx: ctx.wait_any([ctx.create_callback()], timeout=-1), "negative"),
        (lambda ctx: ctx.step(ctx.start_invoke("f").result), "inside a step"),
        (
            lambda ctx: dp.map(ctx, lambda c, f: c.wait_any([f]), [ctx.create_callback()]),
            "another branch",
        ),
    ],
)
def test_misuse_names_its_cause(body, cause):
    assert cause in error_of(body).message


def test_a_history_with_races_replays(tmp_path):
    history = read_history(play_rounds(runner_for(rounds).run()).history)
    assert find_difference(history, durable(lambda event, ctx: rounds(ctx)), None) is None
