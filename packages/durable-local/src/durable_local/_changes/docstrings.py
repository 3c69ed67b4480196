"""Decides which docstrings count: those that some code could read, say to use as a prompt."""

from types import FunctionType
from typing import Any

from durable_core.extend.fingerprints import Survey, read_code
from durable_core.extend.hosts import is_standard_or_ours

_READERS = frozenset(
    {"__doc__", "getdoc", "getsource", "getsourcelines", "render_doc"}
    | {"json_schema", "model_json_schema", "models_json_schema", "schema_json"}
)
# Unless code calls one of the readers above, these libraries make no result from a docstring.
_INDIFFERENT_LIBRARIES = frozenset(
    {"PIL", "attr", "attrs", "duckdb", "joblib", "loguru", "numba", "numpy", "pandas", "polars"}
    | {"_duckdb", "annotated_types", "pyarrow", "pydantic", "pydantic_core", "scipy", "sklearn"}
    | {"boto3", "botocore", "httpx", "requests", "sqlalchemy", "tenacity", "torch", "xarray"}
)


def may_read_docstrings(survey: Survey) -> bool:
    """Return whether the surveyed code may read the docstring of something that it is given."""
    return _names_a_reader(survey) or _uses_unknown_library(survey)


def readable_docstrings(root: object, survey: Survey, is_root_read: bool) -> dict[str, list[str]]:
    """Return the docstrings that count, by the qualified name of their function or class."""
    if is_root_read or _names_a_reader(survey):
        readable = list(survey.definitions.values())
    elif _uses_unknown_library(survey):
        readable = _passed_around(root, survey)
    else:
        return {}

    docstrings: dict[str, list[str]] = {}
    for definition in readable:
        for text in _docstrings_of(definition):
            docstrings.setdefault(definition.__qualname__, []).append(text)
    return docstrings


def _names_a_reader(survey: Survey) -> bool:
    return not _READERS.isdisjoint(survey.attribute_names | survey.global_names)


def _uses_unknown_library(survey: Survey) -> bool:
    return not all(map(is_standard_or_ours, survey.libraries - _INDIFFERENT_LIBRARIES))


def _passed_around(root: object, survey: Survey) -> list[Any]:
    """Return the definitions that a library could be given, as a model is given its tools."""
    # Only a function that is called by name, and never used as a value, is sure to stay unread.
    only_called = {id(root)}
    passed = set()
    for variable, value in survey.values.items():
        if variable.owner:
            is_passed = variable.name in survey.attribute_names
        else:
            is_named = variable.name in survey.global_names
            is_passed = variable.name in survey.passed_globals or not is_named
        if is_passed or not isinstance(value, FunctionType):
            passed.add(id(value))
        else:
            only_called.add(id(value))
    unread = only_called - passed
    return [definition for key, definition in survey.definitions.items() if key not in unread]


def _docstrings_of(definition: Any) -> list[str]:
    texts = []
    docstring = definition.__doc__
    # A dataclass without a docstring gets its signature, which may hold addresses in memory.
    if isinstance(docstring, str) and not docstring.startswith(f"{definition.__name__}("):
        texts.append(docstring)
    if isinstance(definition, FunctionType):
        texts += read_code(definition.__code__).nested_docstrings
    return texts
