"""Jobs on long histories and large stores: retries, messages, the client and the command line.

No peer has these commands. The floor for each is a loop or a script that reads or writes as many
rows of SQLite.
"""

import json
import subprocess
import sys
from pathlib import Path

import durable_local
from benchmarks.survey import handlers
from benchmarks.survey.echoing import bare_database, cached_map, commit_loop
from benchmarks.survey.inputs import record, values_of

STORE = ".durable/runs.db"
NAME = "job"

CONNECT = "import json, sqlite3; database = sqlite3.connect('bare.db', isolation_level=None)\n"
PRINT_ROWS = "for (text,) in database.execute('SELECT * FROM results'): print(json.loads(text))"
DELETE_ROWS = "print(database.execute('DELETE FROM results').rowcount); database.execute('VACUUM')"


def runner_of(handler, **options):
    Path(STORE).parent.mkdir(exist_ok=True)
    return durable_local.LocalRunner(handler, store=STORE, **options)


def python(*arguments):
    """Run Python, and return all that it printed."""
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


def durable(*arguments):
    return python("-m", "durable_local", *arguments)


def store_run(handler, size):
    assert durable_local.run(handler, size, name=NAME) == sum(range(size))


def store_runs(count):
    from benchmarks.waiting_runs import copy_run
    from durable_local._service.store import Store

    store_run(handlers.steps, 3)
    copy_run(Store(STORE), NAME, count - 1)


def retry(handler, size, stopwatch):
    run = runner_of(handler).run(size)
    assert run.status == "FAILED"
    handlers.FIXED.touch()
    with stopwatch:
        result = run.retry().result
    assert result == sum(range(size))


def known_name(size, stopwatch):
    store_run(handlers.steps, size)
    with stopwatch:
        store_run(handlers.steps, size)


def messages(handler, size, stopwatch):
    run = runner_of(handler).open(size)
    with stopwatch:
        for n in range(size):
            run.send("numbers", str(n))
        result = run.resume().result
    assert result == sum(range(size))


def spawns(size, stopwatch):
    runner = runner_of(handlers.spawning, functions={"child": handlers.child})
    with stopwatch:
        names = runner.run(size).result
    assert [runner.get(name).result for name in names] == list(range(size))


def successors(size, stopwatch):
    runner = runner_of(handlers.continuing)
    with stopwatch:
        result = runner.run({"left": size, "total": 0}).result
    assert result == sum(range(size))


def client_starts(size, stopwatch):
    client = durable_local.Client("orders")
    with stopwatch:
        for n in range(size):
            client.start(n)
        statuses = [run.status for run in client.list(limit=size)]
    assert statuses == ["RUNNING"] * size


def client_sends(size, stopwatch):
    client = durable_local.Client("orders")
    client.start(size, name=NAME)
    with stopwatch:
        # Each request of an application finds its run anew.
        for n in range(size):
            client.get(NAME).send("numbers", str(n), id=f"message-{n}")
    assert runner_of(handlers.receiving).run(size, name=NAME).result == sum(range(size))


def client_reads(size, stopwatch):
    client = durable_local.Client("orders")
    client.start(size, name=NAME)
    runner_of(handlers.steps).run(size, name=NAME)
    with stopwatch:
        run = client.get(NAME)
        found = (run.state, run.result)
    assert found == ({"count": size}, sum(range(size)))


def run_command(size, stopwatch):
    with stopwatch:
        output = durable("run", f"{handlers.__file__}:steps", "--input", str(size))
    assert output.split()[-1] == str(sum(range(size)))


def show_command(handler, size, stopwatch):
    store_run(handler, size)
    with stopwatch:
        output = durable("show", NAME, "--all")
    assert output.count("succeeded") > size


def history_command(size, stopwatch):
    store_run(handlers.steps, size)
    with stopwatch:
        output = durable("history", NAME)
    assert output.count("StepSucceeded") >= size


def replay_command(size, stopwatch):
    store_run(handlers.steps, size)
    Path("history.json").write_text(durable("history", NAME, "--json"))
    with stopwatch:
        output = durable("replay", "history.json", f"{handlers.__file__}:steps")
    assert "The code matches" in output


def list_command(size, stopwatch):
    store_runs(size)
    with stopwatch:
        output = durable("list")
    assert output.count("succeeded") == size


def prune_command(size, stopwatch):
    store_runs(size)
    with stopwatch:
        output = durable("prune")
    assert f"Removed {size:,} runs" in output


def prune_cache_command(size, stopwatch):
    cached_map(range(size))
    with stopwatch:
        output = durable("prune", "--cache")
    assert f"Removed {size:,} " in output


def store_rows(count):
    with bare_database() as database:
        database.execute("BEGIN")
        rows = [(json.dumps(value),) for value in values_of(record, count)]
        database.executemany("INSERT INTO results VALUES (?)", rows)
        database.execute("COMMIT")


def reading_loop(size, stopwatch):
    store_rows(size)
    with stopwatch, bare_database() as database:
        ids = [json.loads(text)["id"] for (text,) in database.execute("SELECT * FROM results")]
    assert ids == list(range(size))


def writing_loop(size, stopwatch):
    with stopwatch:
        results = commit_loop(range(size))
    assert results == list(range(size))


def reading_script(size, stopwatch):
    store_rows(size)
    with stopwatch:
        output = python("-c", CONNECT + PRINT_ROWS)
    assert len(output.splitlines()) == size


def deleting_script(size, stopwatch):
    store_rows(size)
    with stopwatch:
        output = python("-c", CONNECT + DELETE_ROWS)
    assert int(output) == size


def writing_script(size, stopwatch):
    script = (
        "from benchmarks.survey.inputs import record\n"
        "database.execute('PRAGMA journal_mode = WAL')\n"
        "database.execute('CREATE TABLE results (value)')\n"
        f"for n in range({size}):\n"
        "    database.execute('INSERT INTO results VALUES (?)', [json.dumps(record(n))])\n"
        "print(database.total_changes)"
    )
    with stopwatch:
        output = python("-c", CONNECT + script)
    assert int(output) == size
