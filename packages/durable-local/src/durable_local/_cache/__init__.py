"""The cache: `@cached`, `cached_map`, `cached_imap`, `explain` and the joblib backend.

A stored result is reused only if everything that it was seen to depend on is unchanged. If it may
depend on something that cannot be checked, it is not reused unless the user says so.

    the caller's process                                a worker
    mapping.py, decorator/
    collecting.py, intake.py
    call.py, backend/
         | windows of tasks        groups of misses
    session.py ---------------------------------------> attempt.py runs the items
    lookup.py, storing.py <---------------------------      | asks each observer
         |        the results, and what was observed        v
    validity.py asks each checker                       files/  surroundings/  code/
         |                                              randomness/  memory/
         |                                                  ^ events
    table.py                                            watch/: the kernel, or audit events

What a function's code and data are is worked out before it runs, by `durable_local._changes`. That
gives a result's *version*. All else is observed as the item runs, and is stored beside the result
as its *dependencies*. `dependencies.py` defines those, and the two interfaces that deal in them.

These modules are not in the picture:

    options.py                        checks the options of every entry point
    functions/                        turns a call of a `@cached` function into an item of a map
    explanation.py                    looks items up for `explain`, and runs nothing
    head_start.py                     starts the first workers while the rest is being imported
    misses.py                         orders and numbers the items that must run
    batching.py, awaiting.py          run batches of items, and async items
    messages.py, tally.py, meter.py   print a call's summary, warnings and progress
    upkeep.py, writers.py             list and remove results for the commands

What must stay true:

- In doubt, compute again. A miss costs time, and a false hit costs trust.
- A result is stored before its worker gets another group, with all that it may depend on. An item
  that has had an effect ends its group.
- Only the store's owner can write the table, which is why it may hold pickles.
"""
