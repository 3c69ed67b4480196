"""A SQLite store, looked at without the SDK."""

import sqlite3
from contextlib import closing


def query(store, sql, *values):
    with closing(sqlite3.connect(store)) as connection, connection:
        return connection.execute(sql, values).fetchall()
