"""Takes a run on that has ended. A plan is a pure function of records and facts.

    Execution --history.py--> a tree of Nodes, each with those that have seen its outcome
                                   |  search.py: which failures to reopen, and what follows them
                                   v
    RetryRequest --plan.py--> a Refusal, or a Plan: one `ExecutionRetried` event per execution

What must stay true:

- A plain retry never repeats or drops a step that succeeded, unless it is pure.
- Whatever may have seen an outcome that changes is taken out of the history.
- Nothing builds on a block that was undone, and an at-most-once step runs again only on request.
- No user code runs, and a refusal changes nothing.
"""
