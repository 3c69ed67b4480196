"""batch_size="auto": chunks follow the items' speed, and all else stays per item."""

import os
import signal
from functools import partial
from itertools import count, islice

import pytest

import durable_parallel as dp
from durable_core import Retry, StepTimeoutError, limits
from durable_local import Faults
from durable_parallel._batch import spec
from durable_parallel._branches import spans
from support import ALL, NEVER, ONE, answer_all, error_of, result_of, run, runner_for, swept


def auto(ctx, fn, items, **options):
    return dp.map_steps(ctx, fn, items, name="m", batch_size="auto", **{"retry": NEVER} | options)


def ends(batch):
    return [each.error.path if each.error else each.result for each in batch.items]


def test_small_items_share_few_steps_and_keep_their_own_paths(workers):
    finished = run(
        lambda c: ends(auto(c, (6).__floordiv__, range(-2, 5000), workers=workers, completion=ALL))
    )
    assert finished.result == [6 // n if n else "m[2]" for n in range(-2, 5000)]
    assert len(finished.operations) < 500
    assert (finished.operation("m[4]").result, finished.operation("m[2]").status) == (3, "FAILED")


def keyed(tally, n, info):
    tally(f"{n} {info.idempotency_key} {info.attempt}")
    if n % 7 == 3 and info.attempt == 1:
        raise OSError("again")
    return n


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("is_stream", [False, True], ids=["map", "stream"])
@pytest.mark.parametrize("fault", ["fail_before_write", "fail_after_write"])
def test_after_a_crash_at_any_call_other_workers_run_only_what_was_not_stored(
    tally, fault, is_stream
):
    def attempt(**faults):
        tally.path.write_text("")
        pools, stored = [dp.Threads(1), dp.Processes(2), dp.Threads(5)] * 99, []

        def body(ctx):
            done = [each for each in current.operations if each.type == "STEP" and each.ended]
            stored.append((len(tally.marks), [each.facts["Items"] for each in done]))
            options = {"batch_size": "auto", "workers": pools.pop(), "retry": Retry(on=OSError)}
            if is_stream:
                return list(dp.imap(ctx, partial(keyed, tally), range(140), **options))
            return dp.map_steps(ctx, partial(keyed, tally), range(140), **options).results()

        current = runner_for(body, faults=Faults(**faults)).open()
        assert current.resume().result == list(range(140))
        runs = [mark.split() for mark in tally.marks]
        assert len({(n, key) for n, key, _ in runs}) == len({key for _, key, _ in runs}) == 140
        for position, ranges in stored:
            later = {int(n) for n, _, _ in runs[position:]}
            assert not [
                n for first, size in ranges for n in range(first, first + size) if n in later
            ]
        return current

    for call in swept(range(1, attempt().checkpoint_calls + 1)):
        attempt(**{fault: call})
    attempt(replay_always=True, page_size=2)


def deadly(tally, n, info):
    tally(n)
    if n in (40, 41) or (n == 60 and info.attempt == 2):
        os.kill(os.getpid(), signal.SIGKILL)
    if n in (59, 60, 61) and info.attempt == 1:
        raise OSError("again")
    return n


@pytest.mark.slow
def test_only_the_items_that_keep_killing_their_worker_fail(tally):
    def body(ctx):
        options = {"workers": ONE, "completion": ALL, "retry": Retry(on=OSError)}
        batch = auto(ctx, partial(deadly, tally), range(80), **options)
        assert all(each.caused_by(dp.WorkerDiedError) for each in batch.errors())
        return ends(batch)

    assert result_of(body) == [f"m[{n}]" if n in (40, 41, 60) else n for n in range(80)]
    assert (tally[40], tally[41]) == (3, 3)
    assert max(tally[n] for n in range(40)) <= 2


def test_an_item_past_its_timeout_fails_alone_and_no_other_runs_again(workers, tally, new_flag):
    never = new_flag()

    def item(n):
        tally(n)
        return never.wait() if n == 20 else n

    def body(ctx):
        batch = auto(ctx, item, range(40), workers=workers, timeout=1, completion=ALL)
        return ends(batch), batch.errors()[0].caused_by(StepTimeoutError)

    assert result_of(body) == [[n if n != 20 else "m[20]" for n in range(40)], True]
    assert set(tally.counts.values()) == {1}
    never.set()


def test_results_of_any_size_that_a_step_may_have_fit(workers):
    sizes = [1] * 300 + [40_000] * 5 + [130_000, 1, 130_000]

    def body(ctx):
        found = auto(ctx, '"'.__mul__, sizes, workers=workers).results()
        ctx.wait(1)
        return list(map(len, found))

    assert result_of(body) == sizes


def test_items_that_turn_slow_are_left_to_other_chunks_as_far_as_the_quota_allows(monkeypatch):
    monkeypatch.setattr(spans, "_MAX_TIME_FACTOR", -1)
    body = lambda ctx: auto(ctx, abs, range(200), workers=dp.Threads(2)).success_count  # noqa: E731
    assert len(run(body).operations) == 201
    for module in (limits, spec):
        monkeypatch.setattr(module, "OPERATIONS", 50)
    assert run(body).result == 200


def test_an_async_function_and_a_misused_context_behave_as_in_a_step():
    async def double(n):
        return 2 * n

    async def awaiting(ctx):
        return (await auto(ctx, double, range(50))).results()

    doubled = list(range(0, 100, 2))
    assert result_of(lambda ctx: auto(ctx, double, range(50)).results()) == doubled
    assert result_of(awaiting) == doubled
    assert error_of(lambda ctx: auto(ctx, lambda n: ctx.step(int), [0])).error_type == "UsageError"


@pytest.mark.parametrize(("before", "after"), [(4, "auto"), ("auto", 4), ("auto", 1)])
def test_a_running_map_cannot_change_to_it_or_from_it(before, after, tally):
    sizes = [before]
    options = {"retry": Retry(on=OSError), "workers": dp.Threads(1)}

    def body(ctx):
        return dp.map_steps(ctx, partial(keyed, tally), range(9), batch_size=sizes[0], **options)

    waiting, marks = runner_for(body).start(), tally.marks
    sizes[0] = after
    assert (waiting.resume().error.error_type, tally.marks) == ("NonDeterminismError", marks)


@pytest.mark.parametrize("size", [1, 2, "auto"])
def test_a_retry_keeps_the_key_of_an_item_that_failed(tally, size):
    def item(n, info):
        tally(f"{n} {info.idempotency_key}")
        return 1 // (n != 1 or tally["mended"])

    failed = run(
        lambda c: dp.map_steps(
            c, item, range(6), name="m", batch_size=size, retry=NEVER, completion=ALL
        ).results()
    )
    tally("mended")
    assert failed.retry("m").status == "SUCCEEDED"
    assert len({mark for mark in tally.marks if mark.startswith("1 ")}) == 1


@pytest.mark.parametrize("size", [1, "auto"])
def test_a_streams_windows_grow_with_its_workers_and_replay_keeps_their_sizes(size, tally):
    pools, drawn = [dp.Threads(1), dp.Threads(16)], count()

    def body(ctx):
        items = (next(drawn) * 0 + n for n in count())
        stream = dp.imap(ctx, tally, items, workers=pools.pop(), batch_size=size)
        return sum(islice(stream, 200)), ctx.create_callback().result()

    waiting = run(body)
    assert next(drawn) >= 128 + 512
    assert answer_all(waiting).result == [200, "yes"]
    assert set(tally.counts.values()) == {1}


def test_a_chunk_is_cut_by_its_bytes_and_not_by_its_characters():
    def body(ctx):
        batch = auto(ctx, lambda n: "語" * 45_000, range(20), workers=dp.Threads(1))
        return batch.success_count

    finished = run(body)
    assert finished.result == 20
    steps = [operation for operation in finished.operations if operation.type == "STEP"]
    assert len(steps) == 20
