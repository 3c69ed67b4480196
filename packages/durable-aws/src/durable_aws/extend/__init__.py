"""The names that durable_local imports. They are not for users, and may change in any release."""
