"""The limits of the service and of this SDK. docs/limits.md says what happens past each."""

from typing import Final

KIB: Final = 1024
MIB: Final = 1024 * KIB

# Where AWS's sources disagree, these take the lowest value that has been seen enforced.
PAYLOAD_BYTES: Final = MIB
# A context with a larger result stores a summary instead, as in AWS's own SDKs.
CONTEXT_BYTES: Final = 256 * KIB
ERROR_BYTES: Final = 32 * KIB
INVOKE_BYTES: Final = MIB
ANSWER_BYTES: Final = MIB
MESSAGE_BYTES: Final = ANSWER_BYTES - 64  # The rest is for the message's envelope.
STATE_BYTES: Final = 64 * KIB  # Every value of `ctx.set_state` stays in the history.
# This is the room for the arguments and attributes of an exception that `raises` keeps.
KEPT_ERROR_BYTES: Final = ERROR_BYTES // 2
# `continue_as_new` remembers this many message ids, so that it can drop duplicates.
CARRIED_MESSAGE_IDS: Final = 500
EXECUTION_BYTES: Final = 6 * MIB
STORED_BYTES: Final = 100 * MIB
OPERATIONS: Final = 30_000
CALL_UPDATES: Final = 250
CALL_BYTES: Final = 750 * KIB  # An operation with a larger payload gets a call to itself.
NAME_LENGTH: Final = 256
# The fact `After` counts how many items of an outcome the code has seen. This count means all.
ALL_SEEN: Final = 2**31
# This many characters of an id come from its position. A map's id ends in a digest of its items.
ID_STEM: Final = 48
INVOCATION_SECONDS: Final = 1800
DELAY_SECONDS: Final = 31_622_400
CALLBACK_SECONDS: Final = 99_999_999

# A stored item takes at least four bytes, so no more than these could ever be stored.
BATCH_ITEMS: Final = STORED_BYTES // 4

# Together these stay within Python's default recursion limit.
CONTEXT_DEPTH: Final = 64
VALUE_DEPTH: Final = 100
