"""Errors, durations, retry rules, and how users' functions are called."""
