"""Compress a file three ways at once, on all cores, and report the best. A flow is a graph.

    durable run docs/examples/pipeline.py --input '{"file": "uv.lock"}'
    durable run docs/examples/pipeline.py --input '{"file": "missing"}'

The second command takes the failure route.
"""

import bz2
import lzma
import os
import sys
import zlib
from functools import partial
from pathlib import Path

import durable_parallel as dp
from durable_core import Context
from durable_runtime import durable

CODECS = {"zlib": zlib.compress, "bz2": bz2.compress, "lzma": lzma.compress}


@durable
def handler(event: dict, ctx: Context) -> dict:
    file = event.get("file", sys.executable)

    # Defining the graph runs nothing. A node's result is stored when its function returns.
    graph = dp.Flow()
    size = graph.node("size", partial(os.path.getsize, file))
    trials = [graph.node(name, partial(compressed_size, name, file), after=size) for name in CODECS]

    def summarize(node: dp.NodeContext) -> dict:
        sizes = {trial.name: node.value(trial) for trial in trials}
        return {"bytes": node.value(size), "compressed": sizes, "best": min(sizes, key=sizes.get)}

    report = graph.node("report", summarize, after=size & trials[0] & trials[1] & trials[2])
    # This route runs only if `size` fails, and by running it handles that failure.
    excuse = graph.node("excuse", lambda node: node.error(size).message, after=size.failed())

    outputs = [report.as_result(), excuse.as_result()]
    done = dp.flow(ctx, graph, outputs=outputs, name="compress", workers=dp.Processes())
    return done.result(report).value or {"error": done.value(excuse)}


def compressed_size(codec: str, file: str) -> int:
    return len(CODECS[codec](Path(file).read_bytes()))
