"""A resumed map builds only the branches that can go on, and ends as if it had built them all."""

import threading

import pytest

import durable_parallel as dp
from support import PATIENCE, runner_for


def wait_and_square(ctx, number):
    ctx.wait(60 * (number + 1))
    return ctx.step(lambda: number * number)


@pytest.mark.slow
@pytest.mark.parametrize("max_concurrency", [None, 5])
def test_branches_that_still_wait_or_have_succeeded_are_not_built_again(max_concurrency):
    named = []

    def name(number):
        named.append(number)
        return f"number {number}"

    def body(ctx):
        options = {"item_name": name, "max_concurrency": max_concurrency}
        return dp.map(ctx, wait_and_square, range(200), **options).results()

    run = runner_for(body).run()

    assert run.result == [number * number for number in range(200)]
    assert len(named) < 200 * run.invocations / 4


def test_a_limit_counts_the_branches_that_rest():
    def body(ctx):
        return dp.map(ctx, wait_and_square, range(100), max_concurrency=3).results()

    run = runner_for(body).start()
    run.advance(61)

    begun = [operation for operation in run.operations if operation.subtype == "MapIteration"]
    assert [operation.status for operation in begun] == ["SUCCEEDED", *["STARTED"] * 3]


def test_a_failure_reports_the_resting_and_the_succeeded_branches():
    def branch(ctx, number):
        return 1 / (wait_and_square(ctx, number) - 1)

    def body(ctx):
        return [item.status for item in dp.map(ctx, branch, range(6), max_concurrency=3).items]

    statuses = runner_for(body).run().result

    assert statuses == ["SUCCEEDED", "FAILED", "STARTED", "STARTED", "CANCELLED", "CANCELLED"]


@pytest.mark.slow
def test_a_resting_branch_goes_on_while_another_is_still_at_work():
    second_has_run = threading.Event()

    def answer_second_and_wait_for_it():
        run.callback("answer 1").succeed("yes")
        return second_has_run.wait(PATIENCE)

    def branch(ctx, number):
        ctx.wait_for_callback(lambda id: None, name=f"answer {number}")
        return ctx.step(second_has_run.set if number else answer_second_and_wait_for_it)

    run = runner_for(lambda ctx: dp.map(ctx, branch, range(2)).results()).run()
    run.callback("answer 0").succeed("yes")

    assert run.resume().result == [True, None]
