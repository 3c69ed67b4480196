"""The store's tables, and how those of an older format become today's.

A new store is made as format 2 and then upgraded, so every store has the same tables whatever its
age. An older store is upgraded only inside the first transaction that writes to a run.
"""

from durable_local._errors import StoreError
from durable_local._service.database import Database

FORMAT = 3
APPLICATION_ID = 0x44555241  # "DURA"

# Formats 1 and 2 have the same tables. They differ in what a log entry holds.
_FORMAT_2 = (
    """CREATE TABLE runs (
        id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT NOT NULL UNIQUE,
        started INTEGER NOT NULL, state TEXT NOT NULL, source TEXT)""",
    """CREATE TABLE log (
        position INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, entries TEXT NOT NULL)""",
    "CREATE INDEX log_by_run ON log (run, position)",
    f"PRAGMA application_id = {APPLICATION_ID}",
)
_ORPHANS = "SELECT DISTINCT run FROM log WHERE run NOT IN (SELECT id FROM runs)"
# Only the runs that a client has started are indexed, so other runs pay nothing.
_FORMAT_3 = (
    "ALTER TABLE runs ADD COLUMN function TEXT",
    "ALTER TABLE runs ADD COLUMN due INTEGER",
    "ALTER TABLE runs ADD COLUMN blocked TEXT",
    "ALTER TABLE runs ADD COLUMN begins INTEGER NOT NULL DEFAULT 0",
    "ALTER TABLE runs ADD COLUMN parent INTEGER",
    "ALTER TABLE runs ADD COLUMN chain INTEGER",
    "CREATE INDEX runs_by_start ON runs (function, started) WHERE function IS NOT NULL",
    "CREATE INDEX runs_by_state ON runs (function, state, started) WHERE function IS NOT NULL",
    """CREATE INDEX runs_by_due ON runs (function, due)
        WHERE function IS NOT NULL AND due IS NOT NULL AND blocked IS NULL""",
    "CREATE INDEX blocked_runs ON runs (function) WHERE blocked IS NOT NULL",
    # This lists the runs that are gone, until their entries and blobs are gone too.
    "CREATE TABLE removed (id INTEGER PRIMARY KEY)",
    f"INSERT INTO removed {_ORPHANS}",
    """CREATE TRIGGER removal AFTER DELETE ON runs BEGIN
        INSERT OR IGNORE INTO removed VALUES (old.id);
    END""",
    "PRAGMA user_version = 3",
)
# A store gets these with its first spawned run or successor, so other stores pay nothing.
_RELATIVES = (
    "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
    "CREATE INDEX runs_by_chain ON runs (chain) WHERE chain IS NOT NULL",
    # This has a row for each execution of a chain. `Link` in tables.py explains the columns.
    """CREATE TABLE links (
        run INTEGER NOT NULL, number INTEGER NOT NULL, name TEXT NOT NULL,
        begins INTEGER NOT NULL, ends INTEGER, ended INTEGER,
        PRIMARY KEY (run, number)) WITHOUT ROWID""",
    "CREATE INDEX links_by_name ON links (name)",
    """CREATE TRIGGER removal_of_links AFTER DELETE ON runs BEGIN
        DELETE FROM links WHERE run = old.id;
    END""",
)


def is_blank(database: Database) -> bool:
    """Return whether the file has no tables yet. Raise if it is no store that we can read."""
    ((application, version, tables),) = database.query(
        "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_master) "
        "FROM pragma_application_id, pragma_user_version"
    )
    # SQLite takes a file of one byte for an empty database.
    if not (application or version or tables) and database.path.stat().st_size != 1:
        return True
    if application != APPLICATION_ID:
        raise StoreError(f"{database.path} is not a store of durable runs. Choose another path.")
    _refuse_newer(database, version)
    return False


def create_tables(database: Database) -> None:
    """Give a blank file its tables. Call this inside a transaction."""
    if is_blank(database):  # Another process may have been first.
        for statement in (*_FORMAT_2, *_FORMAT_3):
            database.query(statement)


def is_current(database: Database) -> bool:
    """Return whether the store has today's format. Another process may upgrade it at any time."""
    ((version,),) = database.query("PRAGMA user_version")
    _refuse_newer(database, version)
    if version == FORMAT:
        return True
    # A runner of format 2 that had the store open during its upgrade sets the number back.
    return bool(database.query("SELECT 1 FROM sqlite_master WHERE name = 'removed'"))


def upgrade(database: Database) -> None:
    """Bring the store to today's format. Call this inside a transaction, before writing."""
    if not is_current(database):
        for statement in _FORMAT_3:
            database.query(statement)


def has_relatives(database: Database) -> bool:
    """Return whether any run has ever spawned another, or continued as new."""
    return bool(database.query("SELECT 1 FROM sqlite_master WHERE name = 'links'"))


def allow_relatives(database: Database) -> None:
    """Add what chains and spawned runs need. Call this inside a transaction, after `upgrade`."""
    if not has_relatives(database):
        for statement in _RELATIVES:
            database.query(statement)


def removed_runs(database: Database) -> list[int]:
    """Return the ids of the removed runs that may have left something behind."""
    # An upgrade needs room, and a run may be being removed because the disk is full.
    sql = "SELECT id FROM removed" if is_current(database) else _ORPHANS
    return [run_id for (run_id,) in database.query(sql)]


def _refuse_newer(database: Database, version: int) -> None:
    if version > FORMAT:
        raise StoreError(
            f"{database.path} has the newer format {version}, and this version reads up to "
            f"{FORMAT}. Upgrade durable-local."
        )
