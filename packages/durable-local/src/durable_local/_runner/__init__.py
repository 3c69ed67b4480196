"""Runs a handler on this machine: as a test, which skips time, or as a job, which does not."""
