"""Async handlers. On replay, tasks see operations and timers end in the order they first saw.

There is one copy of each operation, core's blocking one. An `AsyncContext` runs it in a fiber: a
greenlet that yields to the event loop wherever a thread would block.

    a task:  await ctx.step(fn)                     asyncio.sleep, wait_for, timeout
               | calls     ^ its future is set            | sets     ^ fires
               v           |                              v          |
            OperationFuture <------- Dispatcher ---------------> Timer
               |               Once every task is blocked,         |
               | in a fiber    it delivers one event.              | a WAIT, if the
               |                         | a marker, if replay     | invocation suspends
               v                         v would choose another    v
            ------------------------- the journal -------------------------

An *event* is the end of an operation, the firing of a timer, or the start of a child context's
function. A *marker* is a small step that stores the order of events. A *signal* is one of the
`BaseException`s by which core ends an invocation, such as `Suspend`.

An operation is *held* while it may not yet act, and *parked* while it waits for the service. A
*nursery* owns the tasks of one async function. A task's *provenance* is the outcomes it has seen.
`identity.closed` says that a context has finished, and runs again only to rebuild its result.

The rules:

- An id depends on the code alone, and never on timing.
- Between two events, the tasks run until all are blocked. So the events decide all that they do.
- Nothing new starts until replay has delivered every recorded event, and has read every record.
- Nothing is written, and no step runs, before the order that led to it is stored.
- No signal but `ContinueAsNew` is raised into users' tasks, which are cancelled instead.

The modules, from the top down. Start with dispatcher.py, and then read operation.py.

    What users call
        context, futures, inbox, compensation    AsyncContext, and what it returns
        calls, races, given                      what a call says of its operation
    One async function
        bridge, bodies                           how core's blocking code starts it
        nursery, cancelling                      its tasks and operations, and how they end
        tasks, numbering                         what each task has seen, and its ids
        winding_up                               how `Cancelled` reaches the tasks
    One operation
        operation, states, operation_gate        its future, its states, and its journal
        operation_fiber, operation_time          its fiber, and where it stands in time
    One handler or branch
        dispatcher, callbacks, blocked           running tasks until all are blocked
        wakers                                   whether I/O may wake a blocked task
        continuing                               how `continue_as_new` unwinds the tasks
        pure_results                             which pure steps are not stored yet
        wakeups                                  which task wakes which, for a retry
        order, markers, timers                   which event comes next, and storing that
        arrivals, polling                        answers go by when they arrived
        unvisited, suspending                    when to refuse a replay, and when to suspend
        format1, format2                         allowances for old histories
    The event loop
        shared_loop, routing, fibers, endings    threads, the loop's methods, and greenlets
        collector                                fewer garbage collections in a wide gather
        internals                                private names of asyncio and anyio

Plain programs load bridge, context, futures, inbox, compensation, calls and given. Those must not
import asyncio, or any other module here, at their top.

Modules import only downwards. Where a lower one calls back, a `Protocol` lists what it needs.
"""
