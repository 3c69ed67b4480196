"""Which of the user's files go into the zip. They are only read, never run."""

import ast
import os
import symtable
from collections.abc import Iterable, Iterator
from pathlib import Path

from durable_local._errors import RunnerError

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")


def find_sources(root: Path, module: str) -> list[Path]:
    """The module's whole package, and whatever that imports from beside it in `root`."""
    found: dict[str, Path] = {}
    waiting = [module.partition(".")[0]]
    while waiting:
        name = waiting.pop()
        if name not in found and (source := _source_named(root, name)):
            found[name] = source
            for file in python_files(source):
                waiting += imported_names(ast.walk(parse(file)))
    return list(found.values())


def shipped_files(source: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Hidden files, such as .env, .git and .durable, stay out, as do virtual environments."""
    if not source.is_dir():
        yield source
    elif source.resolve() not in above:  # a link may lead back up
        for entry in sorted(source.iterdir()):
            if not _stays_out(entry):
                yield from shipped_files(entry, (*above, source.resolve()))


def python_files(source: Path) -> list[Path]:
    return [file for file in shipped_files(source) if file.suffix == ".py"]


def parse(file: Path) -> ast.Module:
    try:
        return ast.parse(file.read_bytes(), os.fspath(file))
    except (SyntaxError, ValueError) as error:
        raise RunnerError(f"{file} cannot be compiled: {error}") from None


def imported_names(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The top-level packages that these nodes import."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (each.name.partition(".")[0] for each in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            yield node.module.partition(".")[0]


def check_handler(file: Path, name: str) -> None:
    tree = parse(file)
    has_star = any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
    defined = symtable.symtable(ast.unparse(tree), os.fspath(file), "exec").get_identifiers()
    if not (has_star or name in defined):
        raise RunnerError(f"{file} has no handler named {name!r}.")


def _source_named(root: Path, name: str) -> Path | None:
    folder, file = root / name, root / f"{name}.py"
    if (folder / "__init__.py").is_file():
        return folder
    if file.is_file():
        return file
    if folder.is_dir() and not _stays_out(folder) and python_files(folder):
        return folder  # a package need not have an __init__.py
    return None


def _stays_out(entry: Path) -> bool:
    if entry.name.startswith(".") or entry.name == "__pycache__":
        return True
    if entry.is_dir():
        return any((entry / mark).exists() for mark in _ENVIRONMENT_MARKS)
    return entry.suffix in (".pyc", ".env")
