"""For what must know a function's code and data. Importing this imports dis and pickle."""

from durable_core._history.fingerprints import Fingerprinter, Place

__all__ = ["Fingerprinter", "Place"]
