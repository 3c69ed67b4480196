"""Random workflows, as plain data that hypothesis can shrink, and their interpreter."""

from functools import partial

from hypothesis import strategies as st

import durable_parallel as dp
from durable_core import DurableError, Poll, Retry
from support import NEVER, throw

FUNCTIONS = {"echo": lambda event, context: event}
POLICIES = {
    "all": dp.Completion.all_completed(),
    "strict": dp.Completion.all_successful(),
    "first": dp.Completion.first_successful(),
}
TWICE = Retry(max_attempts=3)  # one more than a flaky step needs, since a crash may spend one

leaves = st.sampled_from(
    [
        *("step", "once", "flaky", "failing", "raise", "large", "wait"),
        *("callback", "submit", "invoke", "condition", "steps", "batches"),
    ]
).map(lambda kind: (kind,))


def composites(inner):
    several = st.lists(inner, max_size=3).map(tuple)
    return st.one_of(
        st.tuples(st.just("sequence"), several),
        st.tuples(st.sampled_from(["child", "virtual", "retry", "undo", "catch"]), inner),
        st.tuples(
            st.sampled_from(["map", "parallel"]),
            several,
            st.booleans(),
            st.sampled_from([*POLICIES]),
        ),
        st.tuples(st.just("flow"), inner, inner, inner),
    )


parts = st.recursive(leaves, composites, max_leaves=6)
programs = st.lists(parts, min_size=1, max_size=3).map(
    lambda parts: ("sequence", tuple(("catch", part) for part in parts))
)


def interpret(workers, tally, program, ctx):
    """Run `program`. Each run of a step's function is noted as: kind, key, attempt."""
    run = partial(interpret, workers, tally)

    def step(kind, fn, **options):
        def attempt(info):
            tally(f"{kind} {info.idempotency_key} {info.attempt}")
            return fn(info.attempt)

        return ctx.step(attempt, **{"retry": TWICE} | options)

    match program:
        case ("step",):
            return step("step", lambda _: (1, {2}))
        case ("once",):
            return step("at most once", lambda _: "once", at_most_once=True)
        case ("flaky",):
            return step("flaky", lambda attempt: attempt > 1 or throw(OSError("again")))
        case ("failing",):
            return step("failing", lambda _: throw(KeyError("never")), retry=NEVER)
        case ("raise",):
            raise ValueError("raised")
        case ("large",):
            return len(ctx.run_in_child_context(lambda c: str(run(("step",), c)) * 40_000))
        case ("wait",):
            return ctx.wait(60)
        case ("callback",):
            return ctx.create_callback().result()
        case ("submit",):
            return ctx.wait_for_callback(lambda id: None)
        case ("invoke",):
            return ctx.invoke("echo", [1])
        case ("condition",):
            return ctx.wait_for_condition(lambda n: n + 1, initial=0, poll=Poll(lambda n: n == 2))
        case (("steps" | "batches") as kind,):
            options = {"batch_size": 1 + (kind == "batches"), "completion": POLICIES["all"]}
            batch = dp.map_steps(
                ctx, (6).__floordiv__, [1, 0, 2], workers=workers, retry=TWICE, **options
            )
            return batch.results(skip_failed=True), len(batch.errors())
        case "sequence", parts:
            return [run(part, ctx) for part in parts]
        case (("child" | "virtual") as kind, part):
            return ctx.run_in_child_context(partial(run, part), virtual=kind == "virtual")
        case "retry", part:
            return ctx.with_retry(partial(run, part), retry=Retry(max_attempts=2))
        case "undo", part:
            with ctx.compensating() as undo:
                undo.add(int)
                return run(part, ctx)
        case "catch", part:
            try:
                return run(part, ctx)
            except (DurableError, ValueError) as error:
                return repr(error)
        case kind, parts, bool(flat), policy:
            # Which items an early end catches is a race, unless they run one at a time.
            options = {
                "completion": POLICIES[policy],
                "max_concurrency": None if policy == "all" else 1,
            }
            options |= {"workers": workers, "flat": flat}
            if kind == "map":
                return dp.map(ctx, lambda inner, part: run(part, inner), parts, **options)
            return dp.parallel(ctx, [partial(run, part) for part in parts], **options)
        case "flow", first, on_success, on_failure:
            graph = dp.Flow()
            root = graph.node("root", partial(run, first))
            good = graph.node("good", partial(run, on_success), after=root)
            bad = graph.node("bad", partial(run, on_failure), after=root.failed())
            end = graph.node("end", lambda node: node.matched(good), after=good | bad)
            outputs = [each.as_result() for each in (good, bad, end)]
            return dp.flow(ctx, graph, outputs=outputs, workers=workers).outputs
    raise AssertionError(program)
