"""The names that Lambda accepts for an execution."""

import re

MAX_RUN_NAME_LENGTH = 64
NAME_RULE = f"1 to {MAX_RUN_NAME_LENGTH} of a-z, A-Z, 0-9, _ and -"


def is_valid_run_name(name: str) -> bool:
    """Return whether Lambda accepts this as the name of an execution."""
    return len(name) <= MAX_RUN_NAME_LENGTH and re.fullmatch("[a-zA-Z0-9_-]+", name) is not None
