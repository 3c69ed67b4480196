"""The default path of the store. It is kept apart so that naming it imports nothing."""

DEFAULT_STORE = ".durable/runs.db"
