"""The two ways in: a host serves an invocation, and a handler calls its context."""
