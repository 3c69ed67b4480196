"""How a stored value names its class, so that any process can find that class again.

Most classes are described by their `class_name`. A parametrised pydantic model exists only once
somebody has asked for it, so it is described by its origin and its arguments, which the reader
puts together:

    Order                 "app:Order"
    Page[list[Order]]     ["app:Page", ["builtins:list", "app:Order"]]
    Page[int | None]      ["app:Page", ["Union", "builtins:int", "None"]]
"""

import sys
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from durable_core._basics.errors import SerializationError
from durable_core._inspect.classes import classes

_SPECIAL_FORMS: dict[str, Any] = {"None": NoneType, "...": ..., "Any": Any, "Union": Union}


def describe(cls: type) -> Any:
    """Return the JSON value that names a class. Refuse one that replay could not find."""
    if _generic_origin(cls):
        try:
            return _describe_type(cls)
        except TypeError:
            if not classes.is_lasting(cls):
                raise SerializationError(
                    f"a later invocation could not rebuild the class {cls.__name__}. "
                    f"Give it a name at the top of a module: class Mine({cls.__name__}): ..."
                ) from None
    elif "<locals>" in cls.__qualname__ or not classes.is_lasting(cls):
        raise SerializationError(
            f"the class {cls.__qualname__} is defined inside a function, or outside its module "
            f"{cls.__module__}, where a later invocation could not find it. "
            "Move it to the top of its module."
        )
    if classes.is_imported_late(cls):
        raise SerializationError(
            f"the class {cls.__qualname__} is in a module that only a step or a child imports, and "
            f"replay skips those. Add `import {cls.__module__}` to the top of the handler's module."
        )
    return classes.remember(cls)


def find(description: Any) -> Any:
    """Return the class or the type that `describe` has named."""
    match description:
        case ["Literal", *values]:
            return Literal[tuple(values)]
        case [origin, *arguments]:
            generic = find(origin)
            return generic[tuple(map(find, arguments))]
    if description in _SPECIAL_FORMS:
        return _SPECIAL_FORMS[description]
    cls = classes.find(description)
    if cls is not None:
        return cls
    module_name, _, qualified_name = description.partition(":")
    if "[" in qualified_name:
        from durable_core._basics import format1

        cls = format1.find_model(module_name, qualified_name, _SPECIAL_FORMS)
        if cls is not None:
            return cls
    raise _missing_class_error(module_name, qualified_name)


def _missing_class_error(module_name: str, qualified_name: str) -> SerializationError:
    if module_name in sys.modules:
        return SerializationError(
            f"the class {qualified_name} is gone from {module_name}. If it was renamed or moved, "
            f"keep the old name in that module too: `{qualified_name} = NewName`."
        )
    return SerializationError(
        f"the class {qualified_name} is not loaded. Add `import {module_name}` to the top of the "
        "handler's module, or restore the class if it has moved."
    )


def _generic_origin(cls: type) -> Any:
    """Return `Page` for the pydantic model `Page[int]`, and None for any other class."""
    return getattr(cls, "__pydantic_generic_metadata__", {}).get("origin")


def _describe_type(annotation: Any) -> Any:
    """Describe a parametrised model or one of its arguments. Raise TypeError if there is no way."""
    if annotation is None:
        annotation = NoneType
    for name, special_form in _SPECIAL_FORMS.items():
        if annotation is special_form:
            return name

    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Literal and all(type(value) in (str, int, bool) for value in arguments):
        return ["Literal", *arguments]
    if origin in (Union, UnionType):
        return ["Union", *map(_describe_type, arguments)]
    is_annotated = hasattr(annotation, "__metadata__")
    if isinstance(origin, type) and arguments and not is_annotated:
        return [describe(origin), *map(_describe_type, arguments)]
    if origin or not isinstance(annotation, type):
        raise TypeError(annotation)

    generic_model = _generic_origin(annotation)
    if generic_model:
        arguments = vars(annotation)["__pydantic_generic_metadata__"]["args"]
        return [describe(generic_model), *map(_describe_type, arguments)]
    return describe(annotation)
