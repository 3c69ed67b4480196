"""The three kinds of branch: a context, some steps, and a remote part.

Each module holds the parent's half and the half that a worker runs.
"""
