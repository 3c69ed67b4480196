"""Async handlers. Only `bridge` and `context` may be imported early: the rest imports asyncio.

There is one copy of each operation, core's blocking one. An `AsyncContext` runs it in a `Fiber`,
a greenlet that yields to the event loop wherever the operation would block.

    EventLoop     one for an invocation, or for a worker's task
    Dispatcher    one for the handler, and one for each branch: decides when it suspends
    Nursery       one for each async function that has a context: owns its tasks and operations
    Task          asyncio's own, with the numbering of its operations and what it has been handed
    Operation     one call of the context, which runs, parks, and runs again when a record changes

What must stay true: an id depends on the code alone, never on timing; no signal is raised into
users' tasks, which are cancelled instead; and nothing is written under a context that has closed.
"""
