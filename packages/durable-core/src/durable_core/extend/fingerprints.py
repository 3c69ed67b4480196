"""For what must know a function's code and data. Importing this imports dis and pickle."""

from durable_core._history.contents import CACHED_FUNCTION
from durable_core._history.fingerprints import Fingerprinter, Place

__all__ = ["CACHED_FUNCTION", "Fingerprinter", "Place"]
