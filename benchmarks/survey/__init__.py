"""Times each feature, through each way that users reach it, beside a peer or a bare loop.

    uv run --group peers python -m benchmarks.survey [--only TEXT] [--wall] [--rounds N]

`rows.py` lists the rows. A row has two *jobs*: ours, and the peer's. A job is a function of a size
and a stopwatch. It prepares what it needs in an empty working directory, does the work inside
`with stopwatch:`, and then checks the result. A job imports its peer itself, so that no other job
has that library in its process.
"""
