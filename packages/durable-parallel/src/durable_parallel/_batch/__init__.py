"""Decides which branch runs when, and when a batch has ended."""
