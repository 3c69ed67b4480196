import pickle

import cloudpickle
import pytest

import durable_parallel as dp
from support import error_of, result_of, run, throw


def fail():
    raise OSError("down")


def test_a_diamond_passes_values_along(workers):
    def body(ctx):
        graph = dp.Flow()
        load = graph.node("load", lambda: [1, 2])
        total = graph.node("total", lambda node: sum(node.value(load)), after=load)
        emptied = graph.node("emptied", lambda node: node.value(load).clear(), after=load)
        report = graph.node("report", lambda node: (node.value(load), node.value(total)))
        report.depends_on(total & emptied).depends_on(load.succeeded())
        done = dp.flow(ctx, graph, outputs=[report, total], workers=workers)
        ctx.wait(1)
        return done.outputs, done.value(report) == ([1, 2], 3), done.result(emptied).status

    assert result_of(body) == [[[[1, 2], 3], 3], True, "SUCCEEDED"]


def test_a_node_starts_without_waiting_for_its_wave(workers, new_flag):
    second_ran = new_flag()
    graph = dp.Flow()
    slow = graph.node("slow", lambda: second_ran.wait())
    second = graph.node("second", second_ran.set, after=graph.node("first", lambda: 1))
    assert result_of(lambda c: dp.flow(c, graph, outputs=[slow, second], workers=workers).outputs)


def test_a_failure_route_handles_the_failure(workers):
    def body(ctx):
        graph = dp.Flow()
        fetch = graph.node("fetch", fail)
        use = graph.node("use", lambda: "used", after=fetch)
        rescue = graph.node(
            "rescue", lambda n: n.error(fetch).caused_by(OSError), after=fetch.failed()
        )
        end = graph.node("end", lambda n: n.result(use).status, after=use.completed() & rescue)
        outputs = [rescue, end, fetch.as_error(), use.as_result()]
        rescued, ended, error, unused = dp.flow(
            ctx, graph, outputs=outputs, workers=workers
        ).outputs
        return rescued, ended, error.path, unused.status

    assert result_of(body) == [True, "SKIPPED", "flow#1/fetch", "SKIPPED"]


def test_progress_leaves_out_skipped_nodes():
    graph = dp.Flow()
    fetch = graph.node("fetch", fail)
    use = graph.node("use", lambda: "used", after=fetch)
    rescue = graph.node("rescue", lambda: "rescued", after=fetch.failed())
    finished = run(lambda ctx: dp.flow(ctx, graph, outputs=[use.as_result(), rescue]).value(rescue))
    assert "1/2 done, 1 failed" in finished.tree()


def test_an_unhandled_failure_raises_once_the_result_is_stored(workers):
    graph, seen = dp.Flow(), []
    broken = graph.node("broken", fail)
    after = graph.node("after", lambda: "ran", after=broken.completed())

    def body(ctx):
        try:
            dp.flow(ctx, graph, outputs=[after], name="f", workers=workers)
        except dp.FlowError as error:
            seen.append((error, error.caused_by(OSError), error.result.value(after)))
        ctx.wait(1)

    assert run(body).operation("f").status == "SUCCEEDED"
    assert seen[0] == seen[1] == (seen[0][0], True, "ran")


def test_the_value_of_a_skipped_output_is_an_error():
    graph = dp.Flow()
    rescue = graph.node("rescue", int, after=graph.node("fine", int).failed())
    assert "it was skipped" in error_of(lambda ctx: dp.flow(ctx, graph, outputs=[rescue])).message


def test_unneeded_nodes_are_skipped_and_take_no_id(tally):
    def body(with_spare, ctx):
        graph = dp.Flow()
        spare = graph.node("spare", tally) if with_spare else None
        done = dp.flow(ctx, graph, outputs=[graph.node("needed", int)])
        return with_spare and done.result(spare).status

    lean, padded = run(lambda ctx: body(False, ctx)), run(lambda ctx: body(True, ctx))
    assert [each.id for each in lean.operations] == [each.id for each in padded.operations]
    assert (padded.result, tally.marks) == ("SKIPPED", [])


def test_the_side_of_an_or_that_matched_stays_matched(workers):
    def pick(node):
        node.create_callback(name="go on").result()
        with pytest.raises(LookupError, match="matched"):
            node.value(a)
        return node.matched(a), node.value(b)

    graph = dp.Flow()
    a = graph.node("a", lambda node: node.create_callback(name="slow").result())
    b = graph.node("b", lambda: "b")
    picked = graph.node("pick", pick, after=a | b)
    waiting = run(lambda ctx: dp.flow(ctx, graph, outputs=[picked], workers=workers).outputs)
    waiting.callback("slow").succeed("a")
    waiting.resume().callback("go on").succeed()
    assert waiting.resume().result == [[False, "b"]]


def test_a_flow_waits_for_the_losing_side_of_an_or():
    graph = dp.Flow()
    slow = graph.node("slow", lambda node: node.wait(60))
    end = graph.node("end", int, after=slow | graph.node("quick", int))
    assert result_of(lambda c: dp.flow(c, graph, outputs=[end]).result(slow).status) == "SUCCEEDED"


def test_a_large_flow_is_rebuilt(workers, tally):
    def body(ctx):
        graph = dp.Flow()
        big = graph.node("big", lambda node: "x" * 300_000 * node.step(tally))
        skipped = graph.node("skipped", int, after=big.failed())
        size = graph.node("size", lambda node: len(node.value(big)), after=skipped | big)
        done = dp.flow(ctx, graph, outputs=[size], workers=workers)
        ctx.wait(1)
        return done.outputs, len(done.value(big))

    assert result_of(body) == [[300_000], 300_000]


def cycle(graph):
    a = graph.node("a", int)
    a.depends_on(graph.node("c", int, after=graph.node("b", int, after=a)))
    return graph.node("elsewhere", int)


@pytest.mark.parametrize(
    ("define", "reason"),
    [
        (lambda g: g.node(" ", int), "not blank"),
        (lambda g: [g.node("a", int), g.node("a", int)][0], "duplicate nodes"),
        (lambda g: (a := g.node("a", int)).depends_on(a), "depends on itself"),
        (lambda g: g.node("b", int, after=(a := g.node("a", int)) & a), "duplicate dependency"),
        (lambda g: g.node("b", int, after=dp.Flow().node("a", int)), "another Flow"),
        (lambda g: dp.Flow().node("a", int), "another Flow"),
        (cycle, "a -> b -> c -> a"),
        (lambda g: g.node("c", int, after=g.node("a", int) or g.node("b", int)), "& and |"),
        (lambda g: g.node("a", int).succeeded(), "outputs must list"),
    ],
)
def test_a_bad_graph_is_refused_before_any_checkpoint(define, reason):
    finished = run(lambda ctx: dp.flow(ctx, graph := dp.Flow(), outputs=[define(graph)]))
    assert reason in finished.error.message
    assert finished.operations == []


def test_a_flow_that_has_run_is_frozen():
    graph = dp.Flow()
    a, b = graph.node("a", int), graph.node("b", int)
    result_of(lambda ctx: dp.flow(ctx, graph, outputs=[a]).outputs)
    for change in (lambda: graph.node("c", int), lambda: b.depends_on(a)):
        with pytest.raises(dp.FlowDefinitionError, match="frozen"):
            change()


def test_a_handle_pickles_without_its_graph():
    graph = dp.Flow()
    ballast = "x" * 100_000
    heavy = graph.node("heavy", lambda: ballast)
    pickled = cloudpickle.dumps(lambda: heavy)
    assert len(pickled) < 2000
    assert pickle.loads(pickled)().name == "heavy"


@pytest.mark.slow
def test_a_chain_of_2000_nodes_runs_and_replays(workers):
    def body(ctx):
        graph = dp.Flow()
        last = graph.node("0", int)
        for n in range(1, 2000):
            last = graph.node(str(n), lambda node, before=last: node.value(before) + 1, after=last)
        pause = graph.node("pause", lambda node: node.wait(1), after=last)
        return dp.flow(ctx, graph, outputs=[last, pause], workers=workers).outputs

    assert result_of(body) == [1999, None]


def test_mermaid_shows_edges_and_statuses_and_keeps_names_as_text():
    graph, drawn = dp.Flow(), []
    a, b = graph.node('a"]<b>', lambda: throw(OSError())), graph.node("b", int)
    end = graph.node("end", int, after=a.failed() | b.failed())
    result_of(lambda ctx: drawn.append(graph.to_mermaid(dp.flow(ctx, graph, outputs=[end]))))
    assert graph.to_mermaid().splitlines()[1:] == [
        '    n0["a#34;#93;#60;b#62;"]',
        '    n1["b"]',
        '    n2["end"]',
        "    n0 -.->|failed| n2",
        "    n1 -.->|failed| n2",
    ]
    assert 'n1["b<br>SUCCEEDED"]:::succeeded' in drawn[0]
