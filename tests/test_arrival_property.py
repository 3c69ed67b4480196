"""A race ends alike whether the run is resumed after each event, at the end, or at random.

Each script answers the callbacks a, b and c and sends some messages, at random times around a
deadline. Some answers follow each other within a millisecond. It also draws the length of a wait,
and the callback d, which ends an invoked function.
"""

import asyncio
import inspect
import random
from functools import partial

import pytest

import durable_parallel as dp
from durable_core import CallbackTimeoutError, Retry
from durable_local import LocalRunner
from durable_runtime import durable
from support import swept

NAMES = ("a", "b", "c")
CALLBACKS = (*NAMES, "d")
HOUR = 3600
DEADLINE = 9000  # Events come on the hour, and so never tie with this.


def ask(ctx, name):
    return ctx.wait_for_callback(int, name=name)


def plain_wait_any(event, ctx):
    inbox = ctx.inbox("edits")
    waiting = [ctx.create_callback(name=name) for name in NAMES]
    seen = []
    while waiting:
        winner = ctx.wait_any([inbox, *waiting])
        seen.append(winner.result())
        if winner is not inbox:
            waiting.remove(winner)
    return seen


def plain_wait_any_with_timeout(event, ctx):
    contenders = [ctx.inbox("edits"), *(ctx.create_callback(name=name) for name in NAMES)]
    winner = ctx.wait_any(contenders, timeout=DEADLINE)
    return winner and winner.result()


def plain_receive(event, ctx):
    try:
        return ctx.inbox("edits").receive(timeout=DEADLINE)
    except CallbackTimeoutError:
        return "expired"


def outline(batch):
    return [[item.status, item.result] for item in batch.items]


def first_two_of_a_map(event, ctx):
    return outline(dp.map(ctx, ask, NAMES, completion=dp.Completion(min_successful=2)))


def map_that_fails_early(event, ctx):
    def ask_or_fail(ctx, name):
        answer = ask(ctx, name)
        if name == "b":
            raise ValueError(answer)
        return answer

    return outline(dp.map(ctx, ask_or_fail, NAMES))


def either_side_of_a_flow(event, ctx):
    graph = dp.Flow()
    a, b, c = (graph.node(f"ask {name}", partial(ask, name=name)) for name in NAMES)

    def first_answer(ctx):
        return [ctx.value(node) for node in (a, b, c) if ctx.matched(node)]

    choice = graph.node("choice", first_answer, after=a | b | c)
    return dp.flow(ctx, graph, outputs=[choice]).outputs


async def ask_in_child(ctx, name):
    async def body(child):
        return await ask(child, name)

    return await ctx.run_in_child_context(body)


async def ask_in_plain_child(ctx, name):
    return await ctx.run_in_child_context(lambda child: ask(child, name))


async def three_kinds(ctx):
    callback = await ctx.create_callback(name="a")
    in_child = asyncio.create_task(ask_in_child(ctx, "b"))
    return [callback.result(), in_child, ask(ctx, "c")]


async def async_wait(event, ctx):
    contenders = await three_kinds(ctx)
    done, _ = await asyncio.wait(contenders, timeout=DEADLINE, return_when=asyncio.FIRST_COMPLETED)
    return [contender.result() for contender in done]


async def async_wait_any(event, ctx):
    callback = await ctx.create_callback(name="a")
    in_child = ctx.run_in_child_context(lambda child: ask(child, "b"))
    winner = await ctx.wait_any([callback, in_child, ask(ctx, "c")], timeout=DEADLINE)
    return winner and await winner


async def async_wait_for_with_a_step(event, ctx):
    async def approve():
        answer = await ask_in_plain_child(ctx, "a")
        return await ctx.step(lambda: answer.upper())

    try:
        return await asyncio.wait_for(approve(), DEADLINE)
    except TimeoutError:
        return "expired"


async def async_map_under_timeout(event, ctx):
    policy = dp.Completion(min_successful=2)
    try:
        async with asyncio.timeout(DEADLINE):
            return outline(await dp.map(ctx, ask, NAMES, completion=policy))
    except TimeoutError:
        return "expired"


async def async_everything_in_order(event, ctx):
    seen = []
    inbox = await ctx.inbox("edits")

    async def collect():
        while True:
            seen.append(await inbox.receive())

    collector = asyncio.create_task(collect())
    try:
        async with asyncio.timeout(DEADLINE):
            for answer in asyncio.as_completed(await three_kinds(ctx)):
                seen.append(await answer)
    except TimeoutError:
        seen.append("expired")
    collector.cancel()
    return seen


def plain_receive_until_quiet(event, ctx):
    inbox = ctx.inbox("edits")
    seen = [ask(ctx, "a")]
    try:
        while True:
            seen.append(inbox.receive(timeout=event["wait"]))
    except CallbackTimeoutError:
        return seen


def plain_timeouts_in_a_row(event, ctx):
    contenders = [ctx.create_callback(name=name) for name in NAMES]
    winners = [ctx.wait_any([contender], timeout=event["wait"]) for contender in contenders]
    return [winner and winner.result() for winner in winners]


async def async_receive_until_quiet(event, ctx):
    inbox = await ctx.inbox("edits")
    seen = [await ask_in_child(ctx, "a")]
    try:
        while True:
            seen.append(await inbox.receive(timeout=event["wait"]))
    except CallbackTimeoutError:
        return seen


async def async_wait_for_until_quiet(event, ctx):
    inbox = await ctx.inbox("edits")
    seen = [await ask(ctx, "a")]
    try:
        while True:
            seen.append(await asyncio.wait_for(inbox.receive(), event["wait"]))
    except TimeoutError:
        return seen


async def async_timeouts_in_a_row(event, ctx):
    callbacks = [await ctx.create_callback(name=name) for name in NAMES]
    seen = []
    for callback in callbacks:
        try:
            seen.append(await asyncio.wait_for(callback.result(), event["wait"]))
        except TimeoutError:
            seen.append("expired")
    return seen


async def async_wait_any_in_a_row(event, ctx):
    callbacks = [await ctx.create_callback(name=name) for name in NAMES]
    winners = [await ctx.wait_any([callback], timeout=event["wait"]) for callback in callbacks]
    return [winner is not None for winner in winners]


def remote(event, ctx):
    return ask(ctx, "d")


def invoke(ctx):
    return ctx.invoke("remote:live", None)


def plain_wait_any_with_invoke(event, ctx):
    contenders = [ctx.start_invoke("remote:live", None), ctx.create_callback(name="a")]
    winner = ctx.wait_any(contenders, timeout=event["wait"])
    return winner and winner.result()


def first_two_of_three_kinds(event, ctx):
    branches = [invoke, lambda ctx: ctx.wait(event["wait"]), partial(ask, name="a")]
    return outline(dp.parallel(ctx, branches, completion=dp.Completion(min_successful=2)))


def flow_of_three_kinds(event, ctx):
    graph = dp.Flow()
    a = graph.node("invoke", invoke)
    b = graph.node("wait", lambda ctx: ctx.wait(event["wait"]))
    c = graph.node("ask", partial(ask, name="a"))
    choice = graph.node("choice", lambda ctx: list(map(ctx.matched, (a, b, c))), after=a | b | c)
    return dp.flow(ctx, graph, outputs=[choice]).outputs


async def async_invoke_and_wait_in_order(event, ctx):
    seen = []
    contenders = [invoke(ctx), ctx.wait(event["wait"]), ask(ctx, "a")]
    try:
        async with asyncio.timeout(DEADLINE):
            for answer in asyncio.as_completed(contenders):
                seen.append(await answer)
    except TimeoutError:
        seen.append("expired")
    return seen


async def async_wait_any_of_children(event, ctx):
    async def pause(child):
        await child.wait(event["wait"])
        return await child.step(lambda: "waited")

    contenders = [ctx.run_in_child_context(pause), ctx.run_in_child_context(invoke), ask(ctx, "a")]
    winner = await ctx.wait_any(contenders, timeout=DEADLINE)
    return winner and await winner


async def async_batch_against_a_wait(event, ctx):
    batch = dp.parallel(ctx, [invoke, partial(ask, name="a")])
    pause = ctx.wait(event["wait"])
    done, _ = await asyncio.wait([batch, pause], return_when=asyncio.FIRST_COMPLETED)
    return [batch in done, pause in done]


async def async_invoke_under_timeout(event, ctx):
    try:
        return await asyncio.wait_for(invoke(ctx), DEADLINE)
    except TimeoutError:
        return "expired"


async def short_sleep(ctx):
    await asyncio.sleep(0.02)


async def long_sleep(ctx):
    await asyncio.sleep(2500)


async def two_waits_and_a_step(ctx):
    await ctx.wait(100)
    await ctx.step(int)
    await ctx.wait(1000)


def echo(event, ctx):
    return event


def slow_echo(event, ctx):
    ctx.wait(2500)
    return event


async def quick_invoke(ctx):
    await ctx.invoke("echo:live", None)


async def slow_invoke(ctx):
    await ctx.invoke("slow_echo:live", None)


async def started_invoke(ctx):
    invoked = await ctx.start_invoke("echo:live", None)
    await invoked.result()


async def wait_that_is_timed_out(ctx):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ctx.wait(500), 100)


async def child_that_is_timed_out(ctx):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ctx.run_in_child_context(lambda child: child.wait(500)), 100)


async def batch_that_is_timed_out(ctx):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(dp.parallel(ctx, [lambda branch: branch.wait(500)]), 100)


async def timeout_after_a_step(ctx):
    await ctx.step(int)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(asyncio.Event().wait(), 2500)


async def long_wait_that_is_timed_out(ctx):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(ctx.wait(50_000), 2500)


SEQUELS = [
    timeout_after_a_step,
    long_wait_that_is_timed_out,
    short_sleep,
    long_sleep,
    two_waits_and_a_step,
    quick_invoke,
    slow_invoke,
    started_invoke,
    wait_that_is_timed_out,
    child_that_is_timed_out,
    batch_that_is_timed_out,
]


def sequel_under_timeout(sequel):
    async def handler(event, ctx):
        try:
            async with asyncio.timeout(DEADLINE):
                answer = await ask(ctx, "a")
                await sequel(ctx)
        except TimeoutError:
            return "expired"
        return answer

    return pytest.param(handler, id=f"{sequel.__name__}_under_timeout")


def sequel_in_wait_any(sequel):
    async def approve(child):
        answer = await ask(child, "a")
        await sequel(child)
        return answer

    async def handler(event, ctx):
        winner = await ctx.wait_any([ctx.run_in_child_context(approve)], timeout=DEADLINE)
        return winner and await winner

    return pytest.param(handler, id=f"{sequel.__name__}_in_wait_any")


async def async_second_answer_after_a_wait(event, ctx):
    second = await ctx.create_callback(name="b")
    try:
        async with asyncio.timeout(DEADLINE):
            await ask(ctx, "a")
            await ctx.wait(100)
            return await second.result()
    except TimeoutError:
        return "expired"


def plain_wait(ctx):
    ctx.wait(2500)


def plain_waits_and_a_step(ctx):
    ctx.wait(100)
    ctx.step(int)
    ctx.wait(1000)


def plain_quick_invoke(ctx):
    ctx.invoke("echo:live", None)


def plain_slow_invoke(ctx):
    ctx.invoke("slow_echo:live", None)


def fail_twice(info):
    if info.attempt < 3:
        raise ConnectionError


def retried_step(ctx):
    return ctx.step(fail_twice, retry=lambda error, attempt: 1250)


def polled_condition(ctx):
    def poll(count, attempt):
        return 1250 if count < 3 else None

    return ctx.wait_for_condition(lambda count: count + 1, initial=0, poll=poll)


def plain_timeout_after_a_step(ctx):
    unanswered = ctx.create_callback(name="never")
    ctx.step(int)
    ctx.wait_any([unanswered], timeout=2500)


def batch_of_waits(ctx):
    return dp.parallel(ctx, [plain_wait, plain_waits_and_a_step])


def retried_items(ctx, **options):
    def attempt(item, info):
        fail_twice(info)

    return dp.map_steps(ctx, attempt, range(3), retry=lambda error, attempt: 1250, **options)


def retried_chunks(ctx):
    return retried_items(ctx, batch_size="auto")


@dp.remote
def retried_remotely(item, info):
    fail_twice(info)


def parts_on_lambdas(ctx):
    retry = Retry(initial_delay=600, max_delay=600, jitter="none")
    workers = dp.Lambdas(2, part_size=1)
    return dp.map_steps(ctx, retried_remotely, range(3), retry=retry, workers=workers)


MAP_SEQUELS = [retried_items, retried_chunks]

PLAIN_SEQUELS = [
    *MAP_SEQUELS,
    plain_wait,
    plain_waits_and_a_step,
    plain_quick_invoke,
    plain_slow_invoke,
    retried_step,
    polled_condition,
    plain_timeout_after_a_step,
    batch_of_waits,
]


def approval_with(sequel):
    """Return a plain or an async function that awaits the answer a, and then runs `sequel`."""

    def approve(ctx):
        answer = ask(ctx, "a")
        sequel(ctx)
        return answer

    async def approve_in_async_code(ctx):
        answer = await ask(ctx, "a")
        await sequel(ctx)
        return answer

    if inspect.iscoroutinefunction(sequel):
        return approve_in_async_code
    return approve


def child_under_timeout(sequel):
    async def handler(event, ctx):
        try:
            return await asyncio.wait_for(ctx.run_in_child_context(approval_with(sequel)), DEADLINE)
        except TimeoutError:
            return "expired"

    return pytest.param(handler, id=f"{sequel.__name__}_in_child_under_timeout")


def branch_under_timeout(sequel):
    async def handler(event, ctx):
        branches = [approval_with(sequel), partial(ask, name="b")]
        try:
            return outline(await asyncio.wait_for(dp.parallel(ctx, branches), DEADLINE))
        except TimeoutError:
            return "expired"

    return pytest.param(handler, id=f"{sequel.__name__}_in_branch_under_timeout")


def handler_for(sequel, run, read):
    """Return a handler that gives `read(run(ctx))`, and is async if `sequel` needs that."""

    def handler(event, ctx):
        return read(run(ctx))

    async def async_handler(event, ctx):
        return read(await run(ctx))

    if inspect.iscoroutinefunction(sequel):
        return async_handler
    return handler


def branch_in_a_race(sequel):
    def run(ctx):
        branches = [approval_with(sequel), partial(ask, name="b"), lambda ctx: ctx.wait(DEADLINE)]
        return dp.parallel(ctx, branches, completion=dp.Completion(min_successful=2))

    handler = handler_for(sequel, run, outline)
    return pytest.param(handler, id=f"{sequel.__name__}_in_racing_branch")


def node_in_a_race(sequel):
    def run(ctx):
        graph = dp.Flow()
        a = graph.node("approve", approval_with(sequel))
        b = graph.node("ask", partial(ask, name="b"))
        c = graph.node("wait", lambda ctx: ctx.wait(DEADLINE))

        def matches(ctx):
            return [ctx.matched(node) for node in (a, b, c)]

        choice = graph.node("choice", matches, after=a | b | c)
        return dp.flow(ctx, graph, outputs=[choice])

    handler = handler_for(sequel, run, lambda result: result.outputs)
    return pytest.param(handler, id=f"{sequel.__name__}_in_racing_node")


def branch_beside_a_failure(sequel, fails_first):
    """Race in a batch that ends only on a failure, which follows either `sequel` or a rival."""

    def fail_after(body):
        def branch(ctx):
            body(ctx)
            raise ValueError

        return branch

    def handler(event, ctx):
        approve = approval_with(sequel)
        rivals = [partial(ask, name="b"), lambda ctx: ctx.wait(DEADLINE)]
        if fails_first:
            return outline(dp.parallel(ctx, [fail_after(approve), *rivals]))
        return outline(dp.parallel(ctx, [approve, *map(fail_after, rivals)]))

    place = "before" if fails_first else "beside"
    return pytest.param(handler, id=f"{sequel.__name__}_{place}_a_failure")


def task_against_an_answer(sequel):
    async def handler(event, ctx):
        approval = asyncio.create_task(approval_with(sequel)(ctx))
        rival = ask(ctx, "b")
        done, _ = await asyncio.wait([approval, rival], return_when=asyncio.FIRST_COMPLETED)
        approval.cancel()
        return approval in done

    return pytest.param(handler, id=f"{sequel.__name__}_against_an_answer")


def callee_in_a_race(sequel):
    """Race an invoked function that awaits the answer a, and then runs `sequel`."""
    approve = approval_with(sequel)

    def handler(event, ctx):
        contenders = [ctx.start_invoke("approve:live", None), ctx.create_callback(name="b")]
        winner = ctx.wait_any(contenders, timeout=DEADLINE)
        return winner and winner.result()

    handler.functions = {"approve": durable(handler_for(sequel, approve, str))}
    return pytest.param(handler, id=f"{sequel.__name__}_in_invoked_function")


def items_that_race(completion, succeeds):
    """Race an item with several short retry delays against one with a single longer delay."""

    def attempt(delays, info):
        if info.attempt <= len(delays):
            raise ConnectionError(delays[info.attempt - 1])
        if not succeeds:
            raise ValueError

    def retry(error, attempt):
        if isinstance(error, ConnectionError):
            return error.args[0]
        return None

    def handler(event, ctx):
        items = [[event["wait"]], [1000, 1000, 1000]]
        return outline(dp.map_steps(ctx, attempt, items, retry=retry, completion=completion))

    return pytest.param(handler, id=f"items_race_to_{'succeed' if succeeds else 'fail'}")


def plain_late_invoke_in_wait_any(event, ctx):
    rival = ctx.create_callback(name="b")
    ask(ctx, "a")
    invoked = ctx.start_invoke("slow_echo:live", "echo")
    winner = ctx.wait_any([invoked, rival], timeout=event["wait"])
    return winner and winner.result()


def plain_late_invokes_in_a_row(event, ctx):
    rival = ctx.create_callback(name="b")
    ask(ctx, "a")
    for count in range(3):
        invoked = ctx.start_invoke("slow_echo:live", None)
        if ctx.wait_any([rival, invoked]) is rival:
            return count
        invoked.result()
    return "all"


def racing_processes(event, ctx):
    branches = [approve_and_wait, partial(ask, name="b")]
    policy = dp.Completion(min_successful=1)
    return outline(dp.parallel(ctx, branches, completion=policy, workers=dp.Processes(2)))


def approve_and_wait(ctx):
    ask(ctx, "a")
    plain_waits_and_a_step(ctx)


def draw_script(generator):
    """Return pairs of the seconds that pass first, and the callback or message that comes then."""
    events = [*CALLBACKS, *(f"edit {number}" for number in range(generator.randrange(4)))]
    generator.shuffle(events)
    return [(HOUR * generator.choice([0, 0, 1, 1, 3]), event) for event in events]


def play(handler, script, wait, should_resume, is_served=False):
    """Return the result. If it `is_served`, the run is also resumed as each of its timers ends."""
    functions = {function.__name__: durable(function) for function in (remote, echo, slow_echo)}
    functions.update(getattr(handler, "functions", {}))
    runner = LocalRunner(durable(handler), functions=functions)
    run = runner.open({"wait": wait})
    run.advance(0)
    service = run.__durable__.service

    def skip(seconds):
        """Let time pass. Unlike `advance`, this invokes nothing."""
        if is_served:
            run.advance(seconds)
            return
        service.transact(partial(service.skip, 1000 * seconds))
        if should_resume():
            run.advance(0)

    for seconds, event in script:
        skip(seconds)
        if run.status != "RUNNING":
            break
        if event not in CALLBACKS:
            run.send("edits", event)
        for callback in run.callbacks:
            if callback.name.split()[0] == event:
                callback.succeed(event)
        skip(0)
    skip(12 * HOUR)
    run.advance(12 * HOUR)  # What starts only now needs time too.
    assert run.status == "SUCCEEDED", f"{run.tree()}\n{run.error}"
    return run.result


@pytest.mark.slow
@pytest.mark.parametrize(
    "handler",
    [
        plain_wait_any,
        plain_wait_any_with_timeout,
        plain_receive,
        first_two_of_a_map,
        map_that_fails_early,
        either_side_of_a_flow,
        async_wait,
        async_wait_any,
        async_wait_for_with_a_step,
        async_map_under_timeout,
        async_everything_in_order,
        plain_receive_until_quiet,
        plain_timeouts_in_a_row,
        async_receive_until_quiet,
        async_wait_for_until_quiet,
        async_timeouts_in_a_row,
        async_wait_any_in_a_row,
        plain_wait_any_with_invoke,
        first_two_of_three_kinds,
        flow_of_three_kinds,
        async_invoke_and_wait_in_order,
        async_wait_any_of_children,
        async_batch_against_a_wait,
        async_invoke_under_timeout,
        async_second_answer_after_a_wait,
        *map(sequel_under_timeout, [*SEQUELS, retried_step, polled_condition, batch_of_waits]),
        *map(sequel_in_wait_any, [*SEQUELS, retried_step, polled_condition, batch_of_waits]),
        *map(sequel_under_timeout, [*MAP_SEQUELS, parts_on_lambdas]),
        *(branch_beside_a_failure(sequel, True) for sequel in (plain_wait, plain_slow_invoke)),
        *(branch_beside_a_failure(sequel, False) for sequel in (plain_wait, retried_step)),
        *map(child_under_timeout, PLAIN_SEQUELS),
        *map(branch_under_timeout, PLAIN_SEQUELS + SEQUELS),
        *map(branch_in_a_race, PLAIN_SEQUELS + SEQUELS),
        *map(node_in_a_race, PLAIN_SEQUELS + SEQUELS),
    ],
)
def test_the_outcome_does_not_depend_on_when_the_run_is_resumed(handler):
    for seed in swept(range(200)):
        generator = random.Random(seed)
        script = draw_script(generator)
        # No small multiple of this ties with an event or with the deadline.
        wait = HOUR * generator.randrange(4) + 700
        at_once = play(handler, script, wait, lambda: True)
        at_the_end = play(handler, script, wait, lambda: False)
        at_random = play(handler, script, wait, partial(generator.choice, [True, False, False]))
        assert at_the_end == at_once, (script, wait)
        assert at_random == at_once, (script, wait)


@pytest.mark.slow
@pytest.mark.parametrize(
    "handler",
    [
        plain_late_invoke_in_wait_any,
        plain_late_invokes_in_a_row,
        *map(task_against_an_answer, [timeout_after_a_step, long_wait_that_is_timed_out]),
        *map(callee_in_a_race, [plain_wait, plain_slow_invoke, retried_step, batch_of_waits]),
        *map(callee_in_a_race, [long_sleep, two_waits_and_a_step, timeout_after_a_step]),
        node_in_a_race(parts_on_lambdas),
        branch_in_a_race(parts_on_lambdas),
        branch_under_timeout(parts_on_lambdas),
        items_that_race(dp.Completion(min_successful=1), succeeds=True),
        items_that_race(dp.Completion(tolerated_failures=0), succeeds=False),
    ],
)
def test_what_starts_late_counts_by_its_duration_against_the_answers_that_were_waiting(handler):
    for seed in swept(range(200)):
        generator = random.Random(seed)
        script = draw_script(generator)
        wait = HOUR * generator.randrange(4) + 700
        served = play(handler, script, wait, lambda: True, is_served=True)
        assert play(handler, script, wait, lambda: False) == served, (script, wait)


def succeed(run, name):
    [callback] = [callback for callback in run.callbacks if callback.name.split()[0] == name]
    callback.succeed(name)


def resumed_late(handler, names):
    """Return a run whose callbacks were answered an hour apart, and that has yet to see them."""
    runner = LocalRunner(durable(handler), functions={"slow_echo": durable(slow_echo)})
    run = runner.open(None)
    run.advance(0)
    service = run.__durable__.service
    for name in names:
        succeed(run, name)
        service.transact(partial(service.skip, 1000 * HOUR))
    return run


def test_a_late_timeout_gives_a_request_that_has_only_just_gone_out_its_whole_time():
    async def handler(event, ctx):
        async def confirm():
            await ask(ctx, "a")
            return await asyncio.wait_for(ask(ctx, "c"), 300)

        return await asyncio.gather(confirm(), ask(ctx, "b"))

    run = resumed_late(handler, "ab")
    run.advance(100)
    succeed(run, "c")
    assert run.advance(HOUR).result == ["c", "b"]


def test_a_timeout_beside_a_late_invoke_does_not_beat_the_reply_to_a_late_step():
    def handler(event, ctx):
        reply = ctx.create_callback(name="b")
        ask(ctx, "a")
        ctx.step(lambda: succeed(run, "b"))
        invoked = ctx.start_invoke("slow_echo:live", None)
        winner = ctx.wait_any([invoked, reply], timeout=300)
        return winner and winner.result()

    run = resumed_late(handler, "a")
    assert run.advance(HOUR).result == "b"


def test_a_late_run_with_no_race_stores_no_lateness():
    def handler(event, ctx):
        ask(ctx, "a")
        ctx.start_invoke("slow_echo:live", None).result()
        retried_items(ctx)
        dp.parallel(ctx, [plain_wait, plain_waits_and_a_step])

    run = resumed_late(handler, "a")
    assert run.advance(12 * HOUR).status == "SUCCEEDED"
    assert "Lateness" not in {entry.get("SubType") for entry in run.history}


def test_a_late_wait_in_a_worker_process_counts_by_its_duration():
    script = [(HOUR, "a"), (HOUR, "b")]
    result = play(racing_processes, script, 0, lambda: False)
    assert result == [["SUCCEEDED", None], ["STARTED", None]]
