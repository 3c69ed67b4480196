"""Runs async code for operations that need an event loop. Importing this imports asyncio."""

from durable_core._basics.loops import run_to_end, within

__all__ = ["run_to_end", "within"]
