"""The checkpoint service, in memory. Its whole state is a fold over a log of events."""
