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
from durable_local._runner.settings import Handler, is_durable

_RELATIVE_IMPORT = re.compile(rb"(?m)^\s*from\s+\.")


def split_target(target: str) -> tuple[Path, str]:
    """Return the file and the handler's name in a target. The default name is `handler`."""
    location, colon, name = target.rpartition(":")
    if not colon or not name.isidentifier():
        location = target
        name = "handler"
    is_dotted_name = all(part.isidentifier() for part in location.split("."))
    is_module = is_dotted_name and not location.endswith(".py")
    if is_module and not Path(location).is_file():
        return _file_of_module(location), name
    return Path(location), name


def absolute_target(target: str) -> str:
    """Return a target as `/path/to/file.py:handler`, which is valid from any folder."""
    file, name = split_target(target)
    return f"{file.resolve()}:{name}"


def locate_module(file: Path) -> tuple[Path, str]:
    """Return the folder that must be on the import path, and the file's module name from there."""
    path = file.resolve()
    root = path.parent
    while (root / "__init__.py").exists() and root.name.isidentifier():
        root = root.parent
    if root == path.parent and _is_in_namespace_package(path):
        root = Path.cwd()
    parts = [*path.parent.relative_to(root).parts, path.stem.replace(".", "_")]
    module_name = ".".join(parts).removesuffix(".__init__")
    return root, module_name


def load_handler(target: str, *, may_be_plain: bool = False) -> Handler:
    """Import a target's module, and return its handler. Raise `BadUsage` if that fails.

    `may_be_plain` also accepts a function without `@durable`, as an invoke may call one.
    """
    file, name = split_target(target)
    members = vars(_load_module(file))
    handler = members.get(name)
    if not callable(handler):
        others = [key for key, value in members.items() if callable(value) and is_durable(value)]
        hint = f" Try {file}:{others[0]}" if others else ""
        raise BadUsage(f"{file} has no handler named {name!r}.{hint}")
    if not may_be_plain and not is_durable(handler):
        raise BadUsage(f"{name} in {file} is not a durable handler. Decorate it with @durable.")
    return handler  # type: ignore[no-any-return]


def _file_of_module(name: str) -> Path:
    """Return a module's file. Nothing is imported, since that would run the user's code."""
    for folder in (".", "src", *sys.path):
        base = Path(folder, *name.split("."))
        for file in (base.with_suffix(".py"), base / "__init__.py"):
            if file.is_file():
                return file
    raise BadUsage(f"Cannot read {name}: there is no such file or module.")


def _is_in_namespace_package(path: Path) -> bool:
    """Return whether a file below the working directory is in a package without an __init__.py.

    Only its imports show that: `shop/app.py` is in one if it imports `shop.prices` or `.prices`.
    """
    working_directory = Path.cwd()
    if not path.parent.is_relative_to(working_directory) or path.parent == working_directory:
        return False
    folders = path.parent.relative_to(working_directory).parts
    source = path.read_bytes()
    if not all(folder.isidentifier() for folder in folders):
        return False
    package = re.escape(os.fsencode(folders[0]))
    imports_its_package = re.search(rb"(?m)^\s*(from|import)\s+%b\." % package, source)
    return bool(imports_its_package or _RELATIVE_IMPORT.search(source))


def _load_module(file: Path) -> ModuleType:
    """Import a file under its own name, as Lambda would, so that workers can import it too."""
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
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        where = f", line {line_numbers[-1]}" if line_numbers else ""
        raise BadUsage(f"Cannot load {file}{where}: {type(error).__name__}: {error}") from None


def _import_from_package(name: str, path: Path) -> ModuleType:
    """Import a file that lies in a package, after the packages around it."""
    # It may import its neighbours by their bare names, as a script would.
    sys.path.append(str(path.parent))
    package, _, stem = name.rpartition(".")
    if path.stem == "__init__":
        return import_module(name)
    package_folders = getattr(import_module(package), "__path__", ())
    if str(path.parent) not in package_folders:
        # Another package has that name, so the file is loaded as a module by itself.
        sys.path.insert(0, str(path.parent))
        return _run_as_module(stem, path, path.read_bytes())
    module = _run_as_module(name, path, path.read_bytes())
    vars(sys.modules[package]).setdefault(stem, module)
    # Earlier releases loaded it under its bare name, and their histories know its classes so.
    with suppress(ValueError):
        bare_spec = find_spec(stem)
        if bare_spec and bare_spec.origin == str(path):
            sys.modules.setdefault(stem, module)
    return module


def _run_as_module(name: str, path: Path, source: bytes) -> ModuleType:
    """Run a file as a module, unless it is loaded already. A name that is taken gets a suffix."""
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec
    module = module_from_spec(spec)
    sys.modules[name] = module
    # It is compiled afresh, like a script, since cached bytecode can miss an edit within a second.
    exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    return module
