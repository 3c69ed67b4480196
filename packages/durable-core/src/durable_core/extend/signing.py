"""Signs input that a function sends to itself, so that it can tell it from anyone else's."""

from durable_core._basics.signing import KEY_VARIABLE, has_key, is_signed, sign

__all__ = ["KEY_VARIABLE", "has_key", "is_signed", "sign"]
