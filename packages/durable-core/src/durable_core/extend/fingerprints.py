"""Tools that describe a function's code and data. Importing this imports dis and pickle."""

from durable_core._inspect.bytecode import read_code
from durable_core._inspect.contents import METHODS
from durable_core._inspect.definitions import bound_arguments
from durable_core._inspect.fingerprint import (
    fingerprint,
    fingerprint_variable,
    fingerprint_without_closure,
    read_variables,
)
from durable_core._inspect.functions import (
    CACHED_FUNCTION,
    LAZY_IMPORT,
    closure_of,
    defaults_of,
    globals_in_strings_of,
    globals_of,
    held_by,
    import_if_own,
    imported_by,
    is_dispatcher,
    resolve_lazy,
)
from durable_core._inspect.named_in_text import globals_named_in
from durable_core._inspect.survey import Fact, Facts, Policy, Survey, Variable
from durable_core._inspect.weak import (
    HELD_TARGETS,
    added_attributes_of,
    is_weak,
    strong_copy_of,
    weak_base_of,
)

__all__ = [
    "CACHED_FUNCTION",
    "HELD_TARGETS",
    "LAZY_IMPORT",
    "METHODS",
    "Fact",
    "Facts",
    "Policy",
    "Survey",
    "Variable",
    "added_attributes_of",
    "bound_arguments",
    "closure_of",
    "defaults_of",
    "fingerprint",
    "fingerprint_variable",
    "fingerprint_without_closure",
    "globals_in_strings_of",
    "globals_named_in",
    "globals_of",
    "held_by",
    "import_if_own",
    "imported_by",
    "is_dispatcher",
    "is_weak",
    "read_code",
    "read_variables",
    "resolve_lazy",
    "strong_copy_of",
    "weak_base_of",
]
