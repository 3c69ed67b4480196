"""Async handlers. On replay, tasks see operations and timers end in the order they first saw.

There is one copy of each operation, core's blocking one. An `AsyncContext` runs it in a fiber: a
greenlet that yields to the event loop wherever a thread would block.

    a task: await ctx.step(fn)                       asyncio.sleep, wait_for, timeout
       | calls         ^ its future is set                   | sets        ^ fires
       v               |                                     v             |
    Operation ------- Dispatcher: once every task is blocked, it hands out one event <--- Timer
       | in a fiber       ^ asks which                                                     |
       |               Order: first as the markers list them, then the earliest called     |
       v                  | a marker, before anything acts on another order than that      |
    the journal <---------'-------------------- a WAIT, if the invocation suspends --------'

    context.py      the public face                 dispatcher.py  one for a handler or a branch
    operation.py    one call, and its cancelling    order.py       the order, and its markers
    nursery.py      one async function's tasks      timers.py      timers, and the loop's clock
    tasks.py        ids by task; who awaits whom    fibers.py      blocking code on the loop
    given.py        what a task gives a step        bodies.py      where blocking code awaits it
    compensation.py a block that is undone        inbox.py       messages, for several tasks

What must stay true:

- An id depends on the code alone, and never on timing.
- Between two events, the tasks run until all are blocked. So the events decide all that they do.
- Nothing new starts until replay has handed out every recorded event, and has met every record.
- Nothing is written, and no step runs, before the order that led to it is stored.
- No signal is raised into users' tasks, which are cancelled instead.

Only `bridge`, `context`, `compensation`, `inbox` and `given` may load early, before asyncio.
"""
