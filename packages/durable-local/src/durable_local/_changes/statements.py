"""The top-level statements that count for a function, since no value shows what they did.

A bare statement, such as `decimal.getcontext().prec = 5`, may change a library's state. And where
an object's state cannot be read, the statements that made it stand in for it.
"""

import ast
from importlib.util import resolve_name
from types import BuiltinFunctionType, FunctionType, ModuleType

from durable_core.extend.fingerprints import Survey, Variable
from durable_core.extend.hosts import is_users_own
from durable_local._changes.source import Statement, scope_of, source_of

# These only decide what is shown.
_DISPLAY_PACKAGES = frozenset({"logging", "loguru", "warnings"})
# A script uses these to do its own work, and what they set for an item is observed.
_SCRIPT_PACKAGES = frozenset({"os", "shutil", "subprocess", "sys", "time"})
_OUTSIDE_VALUES = frozenset({"argv", "environ", "getenv", "input"})
_CONTAINERS = (dict, list, set)
_SCALARS = (bool, bytes, float, int, str, tuple, type(None))


def bare_statements_of(module_name: str, survey: Survey) -> list[str]:
    """Return the bare statements of a module that count, and reach what they depend on."""
    scope = scope_of(module_name)
    texts = []
    for statement in source_of(module_name).statements:
        subject = statement.subject
        if subject is None or subject == "print" or survey.ignores(module_name, subject):
            continue
        value = scope.get(subject)
        package = _package_of(value)
        # A container counts by its value, if the function reaches it.
        if type(value) in _CONTAINERS or package in _DISPLAY_PACKAGES:
            continue
        if module_name == "__main__" and not _is_setting(statement, package, survey):
            continue

        texts.append(statement.text())
        for name in statement.used & scope.keys():
            is_called = name == subject and isinstance(value, FunctionType)
            if is_called or type(scope[name]) in _SCALARS:
                _reach(module_name, name, survey)
    return texts


def _is_setting(statement: Statement, package: str, survey: Survey) -> bool:
    """Return whether a script's statement gives constants to a library that the function uses.

    The rest of a script is the program that calls the function and uses its results.
    """
    if package not in survey.libraries or package in _SCRIPT_PACKAGES:
        return False
    if package.startswith("durable_"):
        return False
    scope = scope_of("__main__")
    for name in statement.used - {statement.subject}:
        is_constant = name.isupper() and type(scope.get(name)) in _SCALARS
        if not is_constant and not isinstance(scope.get(name), ModuleType):
            return False
    return True


def _package_of(value: object) -> str:
    """Return the top-level package that a module, a function, a class or an instance is from."""
    if isinstance(value, ModuleType):
        module_name = value.__name__
    elif isinstance(value, FunctionType | type) or type(value) is BuiltinFunctionType:
        module_name = str(value.__module__)
    else:
        module_name = str(type(value).__module__)
    # A compiled module such as `_decimal` belongs to the package without the underscore.
    return module_name.partition(".")[0].lstrip("_")


def statements_that_made(variable: Variable, survey: Survey) -> list[str] | None:
    """Return the statements that made a variable's value, and reach the variables that they use.

    Return None if they are unknown, or if they would not show every change.
    """
    module_name = variable.module
    name = variable.owner.partition(".")[0] or variable.name
    source = source_of(module_name)
    if name in source.rebound:
        return None
    if not any(name in statement.bound for statement in source.statements):
        return None

    texts = []
    has_maker = False
    for statement in source.statements:
        is_changed = statement.subject not in (None, "print") and name in statement.used
        if name not in statement.bound and not is_changed:
            continue
        words = _words_in(statement)
        # What an imported module reads is observed in the worker, but a script does not run there.
        if module_name == "__main__" and not _OUTSIDE_VALUES.isdisjoint(words):
            return None
        texts.append(statement.text())
        if _may_make_object(statement, name):
            has_maker = True
        survey.note_attributes(words)
        for used in statement.used:
            _reach(module_name, used, survey)
        if isinstance(statement.node, ast.ImportFrom):
            _reach_imported(statement.node, name, module_name, survey)
    if not has_maker:
        return None
    for other_module in sorted((survey.own_modules | {"__main__"}) - {module_name}):
        texts += _changes_from(other_module, name, survey)
    return texts


def _changes_from(module_name: str, name: str, survey: Survey) -> list[str]:
    """Return the statements by which a module may change another's variable of this name."""
    scope = scope_of(module_name)
    texts = []
    for statement in source_of(module_name).statements:
        subject = scope.get(statement.subject or "")
        is_own_module = isinstance(subject, ModuleType) and is_users_own(subject.__name__)
        if statement.subject == name or (is_own_module and name in _words_in(statement)):
            texts.append(statement.text())
            for used in statement.used:
                _reach(module_name, used, survey)
    return texts


def _words_in(statement: Statement) -> set[str]:
    """Return the names of the variables and the attributes that a statement uses."""
    words = set(statement.used)
    for node in (statement.node, *statement.conditions):
        words.update(part.attr for part in ast.walk(node) if isinstance(part, ast.Attribute))
    return words


def _may_make_object(statement: Statement, name: str) -> bool:
    """Return whether a statement may be what has put an unreadable object in a variable.

    An assignment that uses no other variable cannot be. After `CLIENTS = {}` or `CLIENT = None`,
    something else has put the object there.
    """
    if not isinstance(statement.node, ast.Assign | ast.AnnAssign):
        return True
    other_variables = statement.used - {name}
    return bool(other_variables)


def _reach_imported(node: ast.ImportFrom, name: str, importer: str, survey: Survey) -> None:
    """Reach the variable that `from ... import` has brought in as `name`, if it is the user's."""
    package = scope_of(importer).get("__package__")
    if node.level and not package:
        return
    module_name = resolve_name("." * node.level + (node.module or ""), package)
    for alias in node.names:
        if (alias.asname or alias.name) == name and is_users_own(module_name):
            _reach(module_name, alias.name, survey)


def _reach(module_name: str, name: str, survey: Survey) -> None:
    scope = scope_of(module_name)
    if name in scope and not name.startswith("__"):
        survey.reach(Variable(module_name, "", name), scope[name])
