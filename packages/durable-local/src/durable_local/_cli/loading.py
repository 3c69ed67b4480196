"""Finds a handler from `FILE.py[:HANDLER]`."""

import sys
import traceback
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType

from durable_local._cli.shared import BadUsage
from durable_local._invoker import Handler, is_durable


def split_target(target: str) -> tuple[Path, str]:
    file, colon, name = target.rpartition(":")
    return (Path(file), name) if colon and name.isidentifier() else (Path(target), "handler")


def absolute_target(target: str) -> str:
    file, name = split_target(target)
    return f"{file.resolve()}:{name}"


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


def _load_module(file: Path) -> ModuleType:
    """Load it under its own name, as Lambda would, so that workers can import it too."""
    try:
        source = file.read_bytes()
    except OSError as error:
        raise BadUsage(f"Cannot read {file}: {error.strerror}.") from None
    path = file.resolve()
    name = path.stem.replace(".", "_")
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    spec = spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec
    sys.path.insert(0, str(path.parent))
    module = sys.modules[name] = module_from_spec(spec)
    try:
        # From source, like a script: cached bytecode can miss an edit made within a second.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == str(path)
        ]
        where = f", line {lines[-1]}" if lines else ""
        raise BadUsage(f"Cannot load {file}{where}: {type(error).__name__}: {error}") from None
    return module
