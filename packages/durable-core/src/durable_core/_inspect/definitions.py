"""Takes a function or a class apart for a fingerprint, and notes the variables that it reaches."""

import re
import sys
from collections.abc import Iterable
from functools import partial
from types import FunctionType
from typing import Any

from durable_core._inspect.bytecode import CodeSummary, read_code
from durable_core._inspect.contents import METHODS, members_of
from durable_core._inspect.functions import (
    closure_of,
    defaults_of,
    globals_of,
    is_dispatcher,
    resolve_lazy,
)
from durable_core._inspect.named_in_text import evaluators_in
from durable_core._inspect.names import find_by_name
from durable_core._inspect.origin import is_users_own
from durable_core._inspect.survey import Fact, Survey, Variable

Pieces = tuple[str, Iterable[Any]]
"""A value taken apart: a tag that says what it is, and the values that it holds."""

# Python and libraries derive these from the rest of a class, or keep lines and addresses in them.
_BOOKKEEPING = frozenset(
    {"__abstractmethods__", "__class_vars__", "__classcell__", "__classdictcell__", "__dict__"}
    | {"__doc__", "__firstlineno__", "__module__", "__parameters__", "__qualname__"}
    | {"__signature__", "__slotnames__", "__static_attributes__", "__weakref__"}
    | {"__protocol_attrs__", "__non_callable_proto_members__", "__attrs_own_setattr__"}
)


def take_class_apart(cls: type, survey: Survey) -> Pieces:
    """Return a class's tag and the parts to survey. A library's class has only a tag."""
    tag = f"class {cls.__module__}:{cls.__qualname__}"
    if not is_users_own(cls.__module__):
        survey.note_library(cls.__module__)
        return tag, ()
    # Cython keeps its type of functions in a module without a file, which looks like the user's.
    if survey.policy.sees_definitions and type(cls).__name__ == "_common_types_metatype":
        return f"class {cls.__qualname__}", ()

    survey.own_modules.add(cls.__module__)
    members = dict(members_of(cls))
    if not survey.policy.sees_code:
        members = {name: value for name, value in members.items() if not isinstance(value, METHODS)}
    parts: list[Any] = [type(cls), cls.__bases__]

    if not _has_own_name(cls, survey):
        parts.append(members)
    else:
        if cls not in survey.classes:
            survey.classes.add(cls)
            for name, member in members.items():
                survey.reach(Variable(cls.__module__, cls.__qualname__, name), member)
        parts.append(sorted(members) if survey.policy.sees_code else ())

    if survey.policy.sees_definitions:
        survey.definitions[id(cls)] = cls
        scope = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        parts += [_annotations_of(cls, scope, survey), _declarations_of(cls, members)]
    return tag, parts


def _has_own_name(cls: type, survey: Survey) -> bool:
    """Return whether a class's name stands for it alone, so that its members can be named."""
    found = find_by_name(cls.__module__, cls.__qualname__)
    if found is not None or not _may_be_copied_script(cls.__module__, survey):
        return found is cls
    name = cls.__qualname__
    namesakes = (other for other in survey.classes if other.__qualname__ == name)
    return "<" not in name and all(other is cls for other in namesakes)


def _have_own_names(
    variables: dict[str, Any], scope: dict[str, Any], module_name: str, survey: Survey
) -> bool:
    """Return whether some of a function's globals can be named as variables of its module."""
    if not _may_be_copied_script(module_name, survey):
        return getattr(sys.modules.get(module_name), "__dict__", None) is scope
    # Two copies may hold different values under one name, and then both must count.
    for name, value in variables.items():
        if survey.values.get(Variable(module_name, "", name), value) is not value:
            return False
    return True


def _may_be_copied_script(module_name: str, survey: Survey) -> bool:
    """A worker has only copies of a script's code, which the cache must take for the originals."""
    return module_name == "__main__" and survey.policy.sees_definitions


def _declarations_of(cls: type, members: dict[str, Any]) -> dict[str, Any]:
    """Return what a class's body, decorators and keywords have declared beside its members."""
    declared = {}
    for name, value in sorted(vars(cls).items()):
        is_special = name.startswith("__") and name.endswith("__")
        if not is_special or name in members or name in _BOOKKEEPING:
            continue
        if name.startswith("__pydantic") and name != "__pydantic_decorators__":
            continue
        if not name.startswith("__annotat"):
            declared[name] = value
    # The order of an enum's members, or of a form's fields, shows when they are listed.
    declared["order"] = [name for name, value in members.items() if not isinstance(value, METHODS)]
    declared["enum"] = list(vars(cls).get("_member_map_", ()))
    return declared


def _annotations_of(code: type | FunctionType, scope: dict[str, Any], survey: Survey) -> object:
    """Return the annotations, and reach the globals that those written as strings name."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            annotations = get_annotations(code)
        except Exception:  # One names what only a type checker imports.
            annotations = get_annotations(code, format=Format.STRING)
    elif isinstance(code, type):
        annotations = vars(code).get("__annotations__", {})
    else:
        annotations = code.__annotations__

    for annotation in annotations.values():
        text = getattr(annotation, "__forward_arg__", annotation)
        if isinstance(text, str):
            words = re.findall(r"\w+", text)
            survey.note_attributes(words)
            for name in words:
                if name in scope:
                    survey.reach(Variable(scope.get("__name__", ""), "", name), scope[name])
    return annotations


def take_function_apart(fn: FunctionType, survey: Survey) -> Pieces:
    """Take a function apart. The first of the parts is always the closure, or None."""
    if is_dispatcher(fn):
        return "dispatcher", [None, dict(fn.registry)]
    scope = fn.__globals__
    module_name = scope.get("__name__", "")
    if not is_users_own(module_name):
        return _take_library_function_apart(fn, module_name, survey)
    if fn.__name__ == "__hash__" and fn.__code__.co_filename.startswith("<attrs generated"):
        survey.note(Fact.NEW_RULE)
        return "attrs hash", [None]  # Its code holds a number that differs in each process.

    survey.note_code(fn.__code__, scope.get("__package__"))
    survey.own_modules.add(module_name)
    summary = read_code(fn.__code__)
    held = _held_by(fn, survey)
    if survey.policy.sees_definitions:
        survey.definitions[id(fn)] = fn
        held.append(_annotations_of(fn, scope, survey))
    if survey.policy.is_cautious:
        evaluators = evaluators_in(summary)
        if evaluators:
            survey.evaluating_scopes.append((scope, evaluators))

    if survey.policy.sees_code or fn.__name__ == "<lambda>":
        identity = summary.digest  # Nothing but its code tells one lambda from another.
    else:
        identity = fn.__code__.co_qualname
    used_globals = _globals_used_by(fn, summary, survey)
    if not _have_own_names(used_globals, scope, module_name, survey):
        # Its globals belong to no loaded module, so they have no names of their own.
        return f"function {identity}", [*held, survey.without_ignored(used_globals, module_name)]
    for name, value in used_globals.items():
        survey.reach(Variable(module_name, "", name), value)
    return f"function {module_name} {identity}", held


def _take_library_function_apart(fn: FunctionType, module_name: str, survey: Survey) -> Pieces:
    survey.note_library(module_name)
    tag = f"function {module_name}:{fn.__code__.co_qualname} {fn.__module__}:{fn.__qualname__}"
    # A library's wrapper around the user's function, or its closure, may hold the user's data.
    if not is_users_own(fn.__module__) and "<locals>" not in fn.__qualname__:
        return tag, [None]
    attributes = vars(fn)
    if module_name.startswith("tenacity"):
        survey.note(Fact.NEW_RULE)
        attributes = attributes | {"statistics": None}  # They tell of the latest call.
    return tag, [fn.__closure__, fn.__defaults__, fn.__kwdefaults__, attributes]


def _held_by(fn: FunctionType, survey: Survey) -> list[Any]:
    held: list[Any] = [fn.__closure__, fn.__defaults__, fn.__kwdefaults__, vars(fn)]
    if not survey.policy.ignored:
        return held
    closure = survey.without_ignored(closure_of(fn), fn.__name__)
    defaults = survey.without_ignored(defaults_of(fn), fn.__name__)
    # A function that has none of the ignored names keeps its usual fingerprint.
    if len(closure) < len(closure_of(fn)):
        held[0] = closure
    if len(defaults) < len(defaults_of(fn)):
        held[1:3] = [defaults, None]
    return held


def _globals_used_by(fn: FunctionType, summary: CodeSummary, survey: Survey) -> dict[str, Any]:
    may_use_any = not {"globals", "eval", "exec"}.isdisjoint(summary.globals)
    if not may_use_any and summary.attributes.isdisjoint(("f_globals", "__globals__")):
        return globals_of(fn)

    hidden_prefix = "__" if survey.policy.sees_definitions else "_"
    scope = fn.__globals__
    names = [name for name in scope if not name.startswith(hidden_prefix)]
    return {name: resolve_lazy(scope[name]) for name in names}


def bound_arguments(
    bound: "partial[Any]", survey: Survey
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return a partial's arguments. An ignored one is None by position, and absent by keyword."""
    if not survey.policy.ignored:
        return bound.args, bound.keywords
    from inspect import Parameter, signature

    owner = getattr(bound.func, "__name__", "")
    try:
        parameters = list(signature(bound.func).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    arguments = list(bound.args)
    for position, parameter in enumerate(parameters[: len(arguments)]):
        if parameter.kind > Parameter.POSITIONAL_OR_KEYWORD:
            break
        if survey.ignores(owner, parameter.name):
            arguments[position] = None
    return tuple(arguments), survey.without_ignored(bound.keywords, owner)
