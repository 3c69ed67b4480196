"""For what must know a function's code and data. Importing this imports dis and pickle."""

from durable_core._history.fingerprints import (
    Fingerprinter,
    Place,
    is_standard_or_ours,
    is_users_own,
)

__all__ = ["Fingerprinter", "Place", "is_standard_or_ours", "is_users_own"]
