"""Finds a handler from `FILE.py[:HANDLER]` or `package.module[:HANDLER]`."""

import os
import re
import sys
import traceback
from contextlib import suppress
from importlib import import_module
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from durable_local._cli.shared import BadUsage
from durable_local._runner.invoker import Handler, is_durable

_RELATIVE_IMPORT = re.compile(rb"(?m)^\s*from\s+\.")


def split_target(target: str) -> tuple[Path, str]:
    where, colon, name = target.rpartition(":")
    if not (colon and name.isidentifier()):
        where, name = target, "handler"
    is_module = all(map(str.isidentifier, where.split("."))) and not where.endswith(".py")
    if is_module and not Path(where).is_file():
        return _file_of_module(where), name
    return Path(where), name


def absolute_target(target: str) -> str:
    file, name = split_target(target)
    return f"{file.resolve()}:{name}"


def locate_module(file: Path) -> tuple[Path, str]:
    """The folder that must be on the import path, and the file's name as a module from there."""
    path = file.resolve()
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    if root == path.parent and _is_in_namespace_package(path):
        root = Path.cwd()
    parts = [*path.parent.relative_to(root).parts, path.stem.replace(".", "_")]
    return root, ".".join(parts).removesuffix(".__init__")


def load_handler(target: str, *, may_be_plain: bool = False) -> Handler:
    file, name = split_target(target)
    members = vars(_load_module(file))
    if not callable(handler := members.get(name)):
        others = [key for key, each in members.items() if callable(each) and is_durable(each)]
        hint = f" Try {file}:{others[0]}" if others else ""
        raise BadUsage(f"{file} has no handler named {name!r}.{hint}")
    if not (may_be_plain or is_durable(handler)):
        raise BadUsage(f"{name} in {file} is not a durable handler. Decorate it with @durable.")
    return handler  # type: ignore[no-any-return]


def _file_of_module(name: str) -> Path:
    """Found without importing anything, since that would run the user's code."""
    for folder in (".", "src", *sys.path):
        base = Path(folder, *name.split("."))
        for file in (base.with_suffix(".py"), base / "__init__.py"):
            if file.is_file():
                return file
    raise BadUsage(f"Cannot read {name}: there is no such file or module.")


def _is_in_namespace_package(path: Path) -> bool:
    """A package need not have an __init__.py. Its imports then give it away."""
    if not path.parent.is_relative_to(Path.cwd()) or path.parent == Path.cwd():
        return False
    folders = path.parent.relative_to(Path.cwd()).parts
    source = path.read_bytes()
    own = re.search(rb"(?m)^\s*(from|import)\s+%b\." % re.escape(os.fsencode(folders[0])), source)
    return all(map(str.isidentifier, folders)) and bool(own or _RELATIVE_IMPORT.search(source))


def _load_module(file: Path) -> ModuleType:
    """Load it under its own name, as Lambda would, so that workers can import it too."""
    try:
        source = file.read_bytes()
    except OSError as error:
        raise BadUsage(f"Cannot read {file}: {error.strerror}.") from None
    path = file.resolve()
    root, name = locate_module(path)
    sys.path.insert(0, str(root))
    try:
        if root != path.parent:
            return _import_from_package(name, path)
        return _run_as_module(name, path, source)
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise BadUsage(f"Cannot load {file}{where}: {type(error).__name__}: {error}") from None


def _import_from_package(name: str, path: Path) -> ModuleType:
    # It may import its neighbours by their bare names, as a script would.
    sys.path.append(str(path.parent))
    package, _, stem = name.rpartition(".")
    if path.stem == "__init__":
        return import_module(name)
    if str(path.parent) not in getattr(import_module(package), "__path__", ()):
        sys.path.insert(0, str(path.parent))  # another package of that name is loaded
        return _run_as_module(stem, path, path.read_bytes())
    module = _run_as_module(name, path, path.read_bytes())
    vars(sys.modules[package]).setdefault(stem, module)
    # Earlier releases loaded it under its bare name, and their histories know its classes so.
    with suppress(ValueError):
        if (bare := find_spec(stem)) and bare.origin == str(path):
            sys.modules.setdefault(stem, module)
    return module


def _run_as_module(name: str, path: Path, source: bytes) -> ModuleType:
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec
    module = sys.modules[name] = module_from_spec(spec)
    # From source, like a script: cached bytecode can miss an edit made within a second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module
