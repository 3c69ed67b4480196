"""`cached_map` and the joblib backend. A result is reused only if all that led to it is the same.

    mapping.py, backend.py --tasks--> session.py --misses--> durable_parallel's workers
                                       |  ^   '<---a result, and the files it touched--- attempt.py
                              stored   v  |  found by its key, and checked against its files
                                      table.py

What must stay true:

- In doubt, compute again. A miss costs time, and a false hit costs trust.
- A result is stored before its worker gets another item.
- Only the store's owner can write the table, which is why it may hold pickles.
"""
