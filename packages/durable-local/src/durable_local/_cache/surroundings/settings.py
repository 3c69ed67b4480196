"""The settings that workers take from the caller, as far as they can change a result.

A setting reads the same whether its module is at its defaults or has not been imported. Those that
only decide what is shown, or how much a program may use, are left out: logging, warnings that do
not raise, resource and recursion limits, garbage collection and the temporary folder.
"""

import locale
import sys
import time
import warnings
from operator import itemgetter
from typing import Any

from durable_local._cache.dependencies import States
from durable_local._cache.surroundings import keys
from durable_local._changes.names import digest_of
from durable_parallel.extend.groups import read_sklearn_config

_DEFAULT_TRAPS = ["DivisionByZero", "InvalidOperation", "Overflow"]
_DEFAULT_DECIMAL = (28, "ROUND_HALF_EVEN", -999999, 999999, 1, 0, _DEFAULT_TRAPS)
_DEFAULT_FIELD_LIMIT = 131072


def read_settings() -> States:
    return {f"{keys.SETTING}:{name}": digest_of(value) for name, value in raw_settings().items()}


def raw_settings() -> dict[str, Any]:
    return {
        "the decimal context": _decimal_context(),
        "the time zone": (time.tzname, time.timezone, time.altzone),
        "the locale": locale.setlocale(locale.LC_ALL),
        "Python's UTF-8 mode": sys.flags.utf8_mode,
        "Python's -O option": sys.flags.optimize,
        "the limit on an integer's digits": sys.get_int_max_str_digits(),
        "csv's field size limit": _field_limit(),
        "NumPy's error state": _numpy_errors(),
        "scikit-learn's configuration": read_sklearn_config(),
        "the warning filters": _raising_filters(),
    }


def _decimal_context() -> tuple[Any, ...]:
    """Leave out the flags, which only record what has been computed so far."""
    if "decimal" not in sys.modules:
        return _DEFAULT_DECIMAL
    context = sys.modules["decimal"].getcontext()
    traps = sorted(signal.__name__ for signal, is_set in context.traps.items() if is_set)
    limits = (context.Emin, context.Emax, context.capitals, context.clamp)
    return (context.prec, context.rounding, *limits, traps)


def _field_limit() -> int:
    if "_csv" not in sys.modules:
        return _DEFAULT_FIELD_LIMIT
    return int(sys.modules["_csv"].field_size_limit())


def _numpy_errors() -> list[tuple[str, str]]:
    read_modes = getattr(sys.modules.get("numpy"), "geterr", dict)
    modes: dict[str, str] = read_modes()
    counted = {"raise", "call", "log"}
    if _raising_filters():
        counted.add("ignore")  # It keeps back a warning that would raise.
        if modes.get("under") == "ignore":  # That is the default.
            del modes["under"]
        elif modes:
            modes["under"] = "raise"
    return sorted((error, mode) for error, mode in modes.items() if mode in counted)


def _raising_filters() -> list[tuple[Any, ...]]:
    """Return the filters that raise, and those before them that make exceptions to them."""
    if "error" not in map(itemgetter(0), warnings.filters):
        return []
    found = []
    raising: list[type] = []
    for action, message, given, module, line in reversed(warnings.filters):
        categories: tuple[type, ...] = given if isinstance(given, tuple) else (given,)
        for category in categories:
            if category.__module__.partition(".")[0] in ("pytest", "_pytest"):
                continue
            if action == "error":
                raising.append(category)
            if any(issubclass(category, other) or issubclass(other, category) for other in raising):
                patterns = [getattr(pattern, "pattern", pattern) for pattern in (message, module)]
                found.append((action == "error", category.__name__, patterns, line))
    return found
