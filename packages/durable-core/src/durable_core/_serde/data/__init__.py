"""Tags for NumPy, pandas, Polars and Arrow. Each library is imported only when it is met.

A module here has `write(value, encode)`, which gives None for what it cannot store, and `read`.
"""

from importlib import import_module
from typing import Any

from durable_core._basics.errors import SerializationError
from durable_core._serde.attributes import Encode

LIBRARIES = ("numpy", "pandas", "polars", "pyarrow")


def encode(value: Any, encode_inner: Encode) -> tuple[str, Any] | None:
    """Return the tag and the data for a value of one of these libraries, or else None."""
    library = type(value).__module__.partition(".")[0]
    if library not in LIBRARIES:
        return None
    try:
        data = import_module(f"{__name__}.of_{library}").write(value, encode_inner)
    except ImportError as error:
        raise _missing_library_error(error) from error
    return None if data is None else (library, data)


def decode(library: str, data: Any) -> Any:
    """Rebuild the value for which `encode` returned this tag and data."""
    try:
        return import_module(f"{__name__}.of_{library}").read(*data)
    except ImportError as error:
        raise _missing_library_error(error) from error


def _missing_library_error(error: ImportError) -> SerializationError:
    return SerializationError(f"this value needs {error.name}: pip install {error.name}")
