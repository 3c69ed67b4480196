"""Parse every Python file under a folder, on all cores, and find the most complex functions.

    durable run docs/examples/code_stats.py --name stats

That takes Python's standard library. For another folder, pass `--input '{"root": "packages"}'`.
Kill it halfway, and the same command carries on with the files that are left. Mend a file that
would not parse, and `durable retry stats --failed` parses only that one again.
"""

import ast
import os
import sysconfig
import warnings
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import durable_parallel as dp
from durable_core import Context, Retry
from durable_runtime import durable

STANDARD_LIBRARY = sysconfig.get_path("stdlib")
NOT_THE_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DECISIONS = (ast.If, ast.IfExp, ast.For, ast.AsyncFor, ast.While, ast.BoolOp)
DECISIONS += (ast.ExceptHandler, ast.match_case, ast.comprehension)


@dataclass
class Function:
    complexity: int
    name: str
    file: str
    line: int


@durable
def handler(event: dict, ctx: Context) -> dict:
    root = event.get("root", STANDARD_LIBRARY)
    skip = set() if "root" in event else NOT_THE_LIBRARY

    # A step's result is stored. After a crash it is read back, so the list cannot change.
    files = ctx.step(partial(find_files, root, skip), name="find", retry=Retry.never())

    # Each batch of files is a step too, and the batches are spread over one process per core.
    parsed = dp.map_steps(
        ctx,
        partial(measure, root),
        files,
        name="parse",
        workers=dp.Processes(),
        batch_size=8,
        timeout=60,  # for each file: a worker that is stuck on one is killed
        retry=Retry.never(),
        completion=dp.Completion.all_completed(),  # a file that fails does not stop the rest
    )

    results = parsed.results(skip_failed=True)
    return {
        "files": len(files),
        "functions": sum(count for count, _ in results),
        "most_complex": top_ten([function for _, best in results for function in best]),
        "unreadable": [files[item.index] for item in parsed.items if item.error],
    }


def find_files(root: str, skip: set[str]) -> list[str]:
    if not os.path.isdir(root):
        raise NotADirectoryError(f"{root} is not a folder")
    found = []
    for folder, subfolders, names in os.walk(root):
        subfolders[:] = set(subfolders) - skip
        found += [os.path.relpath(Path(folder, n), root) for n in names if n.endswith(".py")]
    return sorted(found)


def measure(root: str, file: str) -> tuple[int, list[Function]]:
    """How many functions the file has, and its most complex ones."""
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(Path(root, file).read_bytes(), file)
    functions = [
        Function(complexity(node), node.name, file, node.lineno)
        for node in ast.walk(tree)
        if isinstance(node, FUNCTIONS)
    ]
    return len(functions), top_ten(functions)


def complexity(function: ast.AST) -> int:
    return 1 + sum(isinstance(node, DECISIONS) for node in ast.walk(function))


def top_ten(functions: list[Function]) -> list[Function]:
    return sorted(functions, key=lambda function: -function.complexity)[:10]
