"""Compares a store of 100,000 waiting runs with one of 100.

    python -m benchmarks.waiting_runs

It prints the median time of each call in both stores. The calls alternate between the stores, so
that a change in the machine's speed affects both alike.
"""

import tempfile
import time
from pathlib import Path
from statistics import median

from durable_local import Client, LocalRunner
from durable_local._cli.places import open_run
from durable_local._service.removing import remove_run
from durable_local._service.store import Store
from durable_runtime import durable

SIZES = (100, 100_000)
SAMPLES = 60
FUNCTION = "orders"


@durable
def handler(event, ctx):
    ctx.step(lambda: "reserved", name="reserve")
    return ctx.create_callback(name="approval").result()


def copy_run(store, name, count):
    """Add copies of a stored run, named copy-1 and so on. It is far quicker than driving them."""
    original = store.find(name).id
    store.query(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < ?) "
        "INSERT INTO runs (name, started, state, function, due) "
        "SELECT 'copy-' || n, started, state, function, due + n FROM numbers, runs WHERE id = ?",
        count,
        original,
    )
    store.query(
        "INSERT INTO log (run, entries) SELECT runs.id, entries FROM runs CROSS JOIN log "
        "WHERE log.run = ? AND runs.name LIKE 'copy-%' ORDER BY runs.id, position",
        original,
    )


def calls_on(path, size):
    """Fill a store, and return the calls to time by their labels. Each takes a sample's number."""
    client = Client(FUNCTION, path)
    client.start(name="stopped").stop()
    client.start(name="first")
    LocalRunner(handler, store=path).run(name="first")
    store = Store(path)
    copy_run(store, "first", size - 1)
    store.shrink()
    return {
        "get": lambda n: client.get(f"copy-{n + 1}").status,
        "list": lambda n: client.list(),
        "list of running": lambda n: client.list("RUNNING"),
        "list of a rare status": lambda n: client.list("STOPPED"),
        "due_runs": lambda n: store.due_runs([FUNCTION], int(1000 * time.time()), 100),
        "next_due": lambda n: store.next_due([FUNCTION]),
        "start": lambda n: client.start(),
        "opening the store": lambda n: Store(path),
        "reading for show": lambda n: open_run(path, f"copy-{n + 1}").run.operations,
        "rm": lambda n: remove_run(store.log_of(f"copy-{n + 1}")),
    }


def main():
    with tempfile.TemporaryDirectory() as folder:
        stores = [calls_on(str(Path(folder, f"{size}.db")), size) for size in SIZES]
        print(f"{'':24}{SIZES[0]:>9,} runs{SIZES[1]:>9,} runs  ratio")
        for label in stores[0]:
            samples = ([], [])
            for number in range(SAMPLES):
                for calls, milliseconds in zip(stores, samples, strict=True):
                    began = time.perf_counter()
                    calls[label](number)
                    milliseconds.append(1000 * (time.perf_counter() - began))
            small, large = map(median, samples)
            print(f"{label:24}{small:11.3f} ms{large:11.3f} ms{large / small:7.2f}")


if __name__ == "__main__":
    main()
