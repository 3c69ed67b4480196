"""The functions that describe a batch."""
