"""Operation ids. They equal those of AWS's Python SDK, so two runs can be compared."""

from hashlib import blake2b


def operation_id(prefix: str, position: int | str) -> str:
    text = f"{prefix}-{position}" if prefix else str(position)
    return blake2b(text.encode()).hexdigest()[:64]
