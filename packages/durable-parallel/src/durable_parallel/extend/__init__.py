"""The internals on which durable-local builds `cached_map`. They may change with any release."""
