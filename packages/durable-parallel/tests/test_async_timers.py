"""`sleep`, `wait_for` and `timeout` in a handler's own code count across suspensions."""

import asyncio

import pytest

import durable_parallel as dp
from durable_local import Faults
from support import answer_all, event_types, result_of, run, runner_for


def test_a_long_sleep_suspends_and_resume_skips_it(tally):
    async def body(ctx):
        await asyncio.sleep(3600)
        await ctx.step(tally)
        await asyncio.sleep(3600)

    waiting = runner_for(body).start()
    assert (waiting.advance(3500).status, tally.marks) == ("RUNNING", [])
    assert (waiting.advance(101).status, tally.marks) == ("RUNNING", ["ran"])
    assert waiting.resume().status == "SUCCEEDED"
    assert [each.type for each in waiting.operations] == ["STEP"]


def test_a_sleep_of_under_a_second_never_suspends():
    async def body(ctx):
        answer = ctx.wait_for_callback(int)
        await asyncio.sleep(0.05)
        await ctx.step(int, name="slept")
        await answer

    waiting = runner_for(body).start()
    assert waiting.operation("slept").status == "SUCCEEDED"
    assert "WaitStarted" not in event_types(waiting)


def test_a_short_sleep_keeps_its_place_in_the_order():
    async def body(ctx):
        seen, has_slept = [], asyncio.Event()

        async def sleep():
            await asyncio.sleep(0.01)
            seen.append("sleep")
            has_slept.set()

        async def work():
            await ctx.step(has_slept.wait)
            seen.append("step")

        await asyncio.gather(work(), sleep())
        await ctx.wait(1)
        return seen

    assert result_of(body) == ["sleep", "step"]


async def by_wait_for(awaitable, seconds):
    return await asyncio.wait_for(awaitable, seconds)


async def by_timeout(awaitable, seconds):
    async with asyncio.timeout(seconds):
        return await awaitable


async def by_deadline(awaitable, seconds):
    async with asyncio.timeout_at(asyncio.get_running_loop().time() + seconds):
        return await awaitable


limits = pytest.mark.parametrize("limit", [by_wait_for, by_timeout, by_deadline])


@limits
@pytest.mark.parametrize("faults", [Faults(), Faults(replay_always=True)])
def test_only_advance_fires_a_timeout_and_a_late_answer_changes_nothing(limit, faults):
    async def body(ctx):
        callback = await ctx.create_callback(name="answer")
        try:
            verdict = await limit(callback.result(), 600)
        except TimeoutError:
            verdict = "expired"
        await ctx.wait_for_callback(int, name="last")
        return verdict

    waiting = run(body, faults=faults).resume()
    assert [each.name for each in waiting.advance(590).callbacks] == ["answer"]
    waiting.advance(11).callback("answer").succeed("late")
    waiting.callback("last").succeed()
    assert waiting.resume().result == "expired"


@limits
def test_an_answer_in_time_stays_in_time(limit):
    async def body(ctx):
        verdict = await limit(ctx.wait_for_callback(int), 600)
        await ctx.wait(3600)
        return verdict

    waiting = run(body)
    waiting.callbacks[0].succeed("yes")
    assert waiting.advance(10_000).result == "yes"


@limits
def test_a_timeout_that_never_expires_stores_nothing(limit):
    async def body(ctx):
        await limit(ctx.step(int), 600)

    assert len({each.get("Id") for each in run(body).history if "SubType" in each}) == 1


def test_a_timeout_counts_across_several_suspensions():
    async def body(ctx):
        rounds = 0
        try:
            async with asyncio.timeout(250):
                while True:
                    await ctx.wait(100)
                    rounds += 1
        except TimeoutError:
            return rounds

    assert runner_for(body).start().advance(1000).result == 2


def test_a_timer_that_is_set_only_when_cold_shifts_nothing(tally):
    is_cold = iter([True])

    async def body(ctx):
        if next(is_cold, False):
            await asyncio.sleep(0.001)
        await ctx.step(tally)
        await asyncio.sleep(100)

    assert run(body).status == "SUCCEEDED"
    assert tally.marks == ["ran"]


def test_a_sleep_in_a_branch_suspends(workers):
    async def branch(ctx, seconds):
        await asyncio.sleep(seconds)
        return await ctx.step(lambda: seconds)

    async def body(ctx):
        return (await dp.map(ctx, branch, [100, 200], workers=workers)).results()

    waiting = runner_for(body).start()
    assert waiting.advance(150).status == "RUNNING"
    assert waiting.advance(51).result == [100, 200]


@dp.remote
async def impatient(ctx, _):
    try:
        await asyncio.wait_for(ctx.wait(500), 5)
    except TimeoutError:
        await asyncio.sleep(1000)
        return "expired"


@pytest.mark.parametrize("workers", [dp.Processes(), dp.Lambdas(part_size=1)])
def test_timers_work_in_workers_and_parts(workers):
    async def body(ctx):
        return (await dp.map(ctx, impatient, range(2), workers=workers)).results()

    waiting = runner_for(body, faults=Faults(replay_always=True)).start()
    assert waiting.advance(1010).result == ["expired"] * 2


def test_a_retry_sets_a_timeout_anew(tally):
    async def child(ctx):
        await ctx.step(tally)
        return await ctx.wait_for_callback(int)

    async def body(ctx):
        return await asyncio.wait_for(ctx.run_in_child_context(child), 10)

    failed = run(body).advance(11)
    assert failed.error.caused_by(TimeoutError)
    assert (answer_all(failed.retry()).result, tally.marks) == ("yes", ["ran"])


def test_a_steps_own_timers_are_not_stored():
    async def body(ctx):
        await ctx.step(lambda: asyncio.wait_for(asyncio.sleep(0.001), 5))

    assert len({each.get("Id") for each in run(body).history if "SubType" in each}) == 1


def test_a_stream_goes_on_after_a_wait_for_its_next_result_times_out(tally, new_flag):
    may_end = new_flag()

    def work(n):
        may_end.wait()
        tally(n)
        return n

    async def body(ctx):
        stream = dp.imap(ctx, work, range(3))
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await anext(stream)
        may_end.set()
        results = [each async for each in stream]
        await ctx.wait(1)
        return len(results)

    assert result_of(body) == 3
    assert sorted(tally.marks) == ["0", "1", "2"]


@pytest.mark.parametrize("later_delay", [10, 5000])
def test_the_stored_delay_of_a_sleep_wins(later_delay):
    delays = iter([600])

    async def body(ctx):
        await asyncio.gather(ctx.wait(100), asyncio.sleep(next(delays, later_delay)))

    waiting = runner_for(body).start()
    assert waiting.advance(590).status == "RUNNING"
    assert waiting.advance(11).status == "SUCCEEDED"


def test_a_sleep_is_not_taken_for_one_that_a_library_made_when_cold():
    is_cold = iter([True])

    async def connect():
        if next(is_cold, False):
            await asyncio.sleep(0.001)

    async def body(ctx):
        alarm = ctx.wait(100)
        await connect()
        await asyncio.sleep(600)
        await alarm

    waiting = runner_for(body).start()
    assert waiting.advance(590).status == "RUNNING"
    assert waiting.advance(11).status == "SUCCEEDED"


def test_a_sleep_does_not_take_over_the_wait_of_a_finished_child():
    async def child(ctx):
        await asyncio.sleep(600)

    async def body(ctx):
        await ctx.run_in_child_context(child)
        await ctx.wait(1)
        await asyncio.sleep(600)

    waiting = runner_for(body).start()
    assert waiting.advance(1190).status == "RUNNING"
    assert waiting.advance(15).status == "SUCCEEDED"


def test_a_sleep_past_the_limit_names_the_limit():
    async def body(ctx):
        await asyncio.sleep(400 * 86_400)

    assert "at most 31,622,400 seconds" in str(run(body).error)


def test_an_endless_sleep_in_the_background_does_no_harm():
    async def body(ctx):
        idle = asyncio.create_task(asyncio.sleep(1e9))
        await ctx.wait(60)
        return idle.done()

    assert result_of(body) is False


@pytest.mark.slow
@pytest.mark.parametrize("interval", [0.05, 1])
def test_a_task_that_polls_an_operation_lets_the_invocation_suspend(interval):
    async def body(ctx):
        callback = await ctx.create_callback(name="approval")
        answer = callback.result()
        for _ in range(int(4 / interval)):
            if answer.done():
                return await answer
            await asyncio.sleep(interval)
        answer.cancel()
        return "never suspended"

    waiting = runner_for(body).start()
    assert waiting.status == "RUNNING"
    waiting.callback("approval").succeed("yes")
    assert waiting.resume().result == "yes"


@pytest.mark.parametrize("renamed_after", [50, 150, 650])
def test_to_rename_the_function_that_sleeps_restarts_no_sleep(renamed_after, tally):
    async def old_name(seconds):
        await asyncio.sleep(seconds)

    async def new_name(seconds):
        await asyncio.sleep(seconds)

    async def body(ctx):
        ticks = [ctx.wait(seconds) for seconds in (60, 160, 660)]
        await pause(100)
        await ctx.step(tally)
        await pause(500)
        await pause(400)
        await asyncio.gather(*ticks)

    pause = old_name
    waiting = runner_for(body).start().advance(renamed_after)
    pause = new_name
    assert waiting.advance(990 - renamed_after).status == "RUNNING"
    assert waiting.advance(15).status == "SUCCEEDED"
    assert tally.marks == ["ran"]


def test_a_timeout_that_has_fired_stays_fired_after_its_function_is_renamed(tally):
    async def hang():
        tally()
        await asyncio.Event().wait()

    async def body(ctx):
        with pytest.raises(TimeoutError):
            await limit(ctx.step(hang), 0.2)
        await ctx.wait(60)

    limit = by_timeout
    waiting = runner_for(body).start()
    limit = by_wait_for
    assert waiting.resume().status == "SUCCEEDED"
    assert tally.marks == ["ran"]
