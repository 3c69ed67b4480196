"""Plans how a run that has ended continues. A plan is a pure function of records and facts.

    Execution
        |  history.py builds a tree of `HistoryNode`s, linked to those that saw their outcomes
        v
    HistoryTree + RetryRequest
        |  search.py chooses what to run again: the failures, or what paths.py finds at a path
        |  impact.py works out which outcomes change with it, and what must be removed
        v
    RetrySearch
        |  checks.py raises a `Refusal` if that is unsafe; advice.py finds options that would do
        |  changes.py turns the rest into one `ExecutionRetried` event for each execution
        v
    Plan

plan.py runs these stages in order. nodes.py and request.py define what they pass on. blocks.py
indexes the compensating blocks, and format1.py guesses the facts that the oldest runs lack.
cancelled.py has the rules for a run that was asked to cancel.

A *plain* retry is one with no options. *Facts* are what the SDK stored beside each record, such as
`After` and `Causes`. The class `Facts` in durable_core's _history/records.py lists them.

These words are used throughout:

- A node is *chosen* if the retry sets out to run it again: it failed, or `--from` names it.
- A node is *removed* if the retry takes it out of the history, so that it runs from its start.
- A node is *changed* if its outcome may differ this time. One that is changed but not removed is
  *reopened*: its code runs again, and replays the children that are left.
- A node's *followers* are the operations that began after their code was handed its outcome.

What must stay true:

- A plain retry never repeats or drops a step that succeeded, unless it is pure.
- Whatever may have seen an outcome that changes is taken out of the history.
- Nothing builds on a block that was undone, and an at-most-once step runs again only on request.
- No user code runs, and a refusal changes nothing.
"""
