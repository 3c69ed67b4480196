"""A task is one run of a branch: what it is given, and how it reports."""
