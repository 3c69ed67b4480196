"""The kinds of branch. Each module holds the parent's half and the half that a worker runs."""
