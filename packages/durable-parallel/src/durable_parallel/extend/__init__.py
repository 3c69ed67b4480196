"""The seam on which durable-local builds `cached_map`. It may change with any release."""
