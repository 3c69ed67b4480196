"""What earlier releases stored must still open. Never change the files in tests/saved/."""

import json
import re
import shutil
import sys
import time
from hashlib import blake2b

import pytest
from click.testing import CliRunner

from durable_core._serde import data, instances, tags
from durable_core.extend.hosts import Outcomes
from durable_local import LocalRunner
from durable_local._cli import main
from support import ROOT, additions, answer_all, everything, formats, swept
from support.processes import python, write
from support.sqlite_inspection import query

SAVED = ROOT / "tests" / "saved"
FORMAT_1 = {"handler": SAVED / "format-1", "rare": SAVED / "format-1"}
FORMAT_1 |= dict.fromkeys(formats.WORKFLOWS, SAVED / "format-1-batches")
FORMAT_1 |= dict.fromkeys(additions.WORKFLOWS, SAVED / "format-1-additions")
WORKFLOWS = formats.WORKFLOWS | additions.WORKFLOWS
JOB = """
    from support.everything import FUNCTIONS, handler, rare
    from support.additions import data, parts, races, stream, tasks
    from support.formats import WORKFLOWS
    double = FUNCTIONS["double"]
    globals().update({name.replace("-", "_"): each for name, each in WORKFLOWS.items()})
"""
# Steps whose results differ by run, or with the version of a library.
CHANCE = {"random", "now", "timestamp", "uuid4", "key", "pandas", "polars", "pyarrow", "pickle"}
STEM = 48  # a map of format 2 has a digest in the rest of its id
KEY_PREFIX = re.compile(r'(?<="key_prefix":")[0-9a-f]{64}')
PRIVATE_MODULE = re.compile(r"(?<=durable_parallel)\._[a-z_.]+(?=\.[A-Z])")

FOLDERS = {}
"""Where each workflow is saved, in the format that is being tested."""

every_workflow = pytest.mark.parametrize("name", FORMAT_1)


@pytest.fixture(params=[1, 2], ids="format-{}".format)
def saved_format(request):
    FOLDERS.update(FORMAT_1 if request.param == 1 else dict.fromkeys(FORMAT_1, SAVED / "format-2"))
    return request.param


pytestmark = pytest.mark.usefixtures("saved_format")


def copy_until(name, position, folder):
    """The saved store, as it was when its log ended at `position`, and the time it was saved."""
    store = shutil.copy(FOLDERS[name] / "runs.db", folder / f"{position}.db")
    query(store, "DELETE FROM log WHERE position > ?", position)
    # Without that time, its runs would pass their timeout a year after they were saved.
    return store, query(store, "SELECT max(started) FROM runs")[0][0] / 1000


def positions(name, folder, run_name=None):
    store = shutil.copy(FOLDERS[name] / "runs.db", folder)
    sql = "SELECT position, entries FROM log JOIN runs ON id = run WHERE name = ? ORDER BY position"
    return dict(query(store, sql, run_name or name))


def runner(name, store=None):
    if name in WORKFLOWS:
        return LocalRunner(WORKFLOWS[name], store=store, **formats.settings(name))
    return LocalRunner(getattr(everything, name), functions=everything.FUNCTIONS, store=store)


def saved_run(name, folder):
    if not (store := folder / "whole.db").exists():
        shutil.copy(FOLDERS[name] / "runs.db", store)
    return runner(name, store).open({}, name)


def idempotency_key(operation, prefix=None):
    return blake2b(f"{prefix or operation.execution_arn}-{operation.id}".encode()).hexdigest()[:64]


def all_keys(run):
    """The keys in a part come from that of the invoke which started it."""
    keys = {idempotency_key(each) for each in run.operations}
    for part in (each for each in run.operations if each.subtype == "MapPart"):
        first, last = map(int, re.findall(r"\d+", part.path))
        steps = (run.operation(f"m[{index}]/share") for index in range(first, last + 1))
        keys |= {idempotency_key(each, idempotency_key(part)) for each in steps}
    return keys


def without_frames(stored):
    """Tracebacks name files, lines and private modules, which move. The rest is compared."""
    match stored:
        case str() if PRIVATE_MODULE.search(stored):
            return without_frames(PRIVATE_MODULE.sub("", stored))
        case str() if stored.startswith("Traceback"):
            return stored.splitlines()[-1]
        case str() if "Traceback" in stored:
            return without_frames(json.loads(stored))
        case [str(first), *_, last] if first.startswith("Traceback"):
            # Where a long trace is cut depends on how long the checkout's path is.
            before, cut, after = last.partition(" [...] ")
            return before[:1000] + cut + after if cut else last
        case list():
            return [without_frames(each) for each in stored]
        case dict():
            return [(key, without_frames(each)) for key, each in stored.items()]
    return stored


def written(run):
    """All that a run has stored, but for what differs between any two runs."""
    stored = {}
    for event in run.history:
        kind = event["EventType"]
        # Which markers there are depends on timing.
        if kind.startswith(("Execution", "Invocation")) or event.get("SubType") == "Order":
            continue
        if event.get("SubType") == "Undo":  # Formats 1 and 2 did not mark undoing that had begun.
            continue
        if kind == "WaitCancelled":  # a race's timeout is now left to run out
            continue
        details = event[f"{kind}Details"]
        facts = {key: event.get(key) for key in ("EventType", "Name", "SubType", "ParentId")}
        facts |= {key: details.get(key) for key in ("Duration", "Timeout", "Input", "FunctionName")}
        if event.get("SubType") == "MapPart" and facts["Input"]:
            facts["Input"] = KEY_PREFIX.sub("", facts["Input"]["Payload"])
        if event.get("Name") not in CHANCE:
            facts["Result"] = without_frames(details.get("Result", {}).get("Payload", ""))
        facts["Outcomes"] = outcomes_in(details.get("Result", {}).get("Payload", ""))
        if error := details.get("Error", {}).get("Payload"):
            facts["Error"] = without_frames(error)
        stored.setdefault(event["Id"], []).append(facts)
    return stored


def but_for_format_2(stored):
    """It changed the ids of maps, and how lists of outcomes are written."""

    def same(facts):
        facts = facts | {"ParentId": (facts["ParentId"] or "")[:STEM]}
        return facts | {"Result": facts.pop("Outcomes") or facts.get("Result")}

    return {id[:STEM]: list(map(same, events)) for id, events in stored.items()}


def as_in_format_2(run):
    """A run's events and facts, without the facts and the digest that format 2 did not have."""
    later_facts = dict.fromkeys(["Given", "Step", "Read", "Recurses", "IsCutShort", "ActedAt"])
    facts = {op.id: op.facts | later_facts for op in run.operations}
    for facts_of_operation in facts.values():
        if facts_of_operation.get("Role") == "backoff":
            del facts_of_operation["Role"]
    parallel_ids = {event["Id"] for event in run.history if event.get("SubType") == "Parallel"}
    for id in parallel_ids & facts.keys():
        for name in ("Seed", "Digest", "Digests"):
            facts[id].pop(name, None)
    text = json.dumps([written(run), facts])
    for id in parallel_ids:
        text = text.replace(id, id[:STEM])
    return json.loads(text)


def outcomes_in(payload):
    if stored := Outcomes.read(payload):
        cells = [each and (each.text or each.error) for each in stored.items or ()]
        return stored.statuses, stored.header, without_frames(cells)


@pytest.fixture
def steps_run(monkeypatch):
    """For each run of a step's function: its path or its idempotency key."""

    def noted(tally, mark, fn, *arguments):
        formats.ran.append((None, mark.rsplit(" ", 2)[1]))
        return fn(*arguments)

    monkeypatch.setattr(everything, "noted", noted)
    monkeypatch.setattr(formats, "ran", [])
    return formats.ran


def check_goes_on(name, run_name, position, folder, monkeypatch, steps_run):
    store, then = copy_until(name, position, folder)
    monkeypatch.setattr(time, "time", lambda: then)
    run = runner(name, store).open({}, run_name)
    stored = [each for each in run.operations if each.type == "STEP" and each.ended]
    steps_run.clear()
    answer_all(run.resume())

    where = f"from {position}\n{run.tree()}"
    saved = saved_run(name, folder)
    assert run.result == saved.result, where
    marks = {mark for marks in steps_run for mark in marks if mark}
    assert not marks & {idempotency_key(each) for each in stored}, where
    assert not marks & {each.path for each in stored}, where
    keys = {mark for mark in marks if re.fullmatch("[0-9a-f]{64}", mark)}
    assert keys <= all_keys(run), where
    if name != "hurried":  # how often it pauses depends on where it is taken up
        open_now = {"CANCELLED": "STARTED"}  # a race's timeout is now left to run out
        ends = [
            {(op.id[:STEM], op.path, open_now.get(op.status, op.status)) for op in each.operations}
            for each in (run, saved)
        ]
        assert ends[0] == ends[1], where


@pytest.mark.sweep
@every_workflow
def test_a_saved_run_goes_on_from_any_point(name, tmp_path, monkeypatch, steps_run):
    for position in swept(positions(name, tmp_path)):
        check_goes_on(name, name, position, tmp_path, monkeypatch, steps_run)


@pytest.mark.parametrize("name", WORKFLOWS)
def test_a_run_that_was_saved_midway_goes_on(name, tmp_path, monkeypatch, steps_run):
    last = max(positions(name, tmp_path, f"{name}-midway"))
    check_goes_on(name, f"{name}-midway", last, tmp_path, monkeypatch, steps_run)


def test_items_that_a_saved_step_carries_do_not_run_again(tmp_path, monkeypatch, steps_run):
    name = "batched-steps"
    last = max(positions(name, tmp_path, f"{name}-midway"))
    check_goes_on(name, f"{name}-midway", last, tmp_path, monkeypatch, steps_run)
    assert sorted(path for path, _ in steps_run) == ["s[1]", "s[4]"]


def test_a_saved_idempotency_key_follows_the_rule(tmp_path):
    step = saved_run("values", tmp_path).operation("key")
    assert step.result == idempotency_key(step)


@every_workflow
def test_a_new_run_writes_what_the_saved_one_holds(name, tmp_path, saved_format):
    new, saved = runs = answer_all(runner(name).run()), saved_run(name, tmp_path)
    if saved_format == 1:
        assert but_for_format_2(written(new)) == but_for_format_2(written(saved))
    else:
        assert as_in_format_2(new) == as_in_format_2(saved)
    paths = [{op.id[:STEM]: op.path for op in each.operations} for each in runs]
    assert paths[0] == paths[1]


@every_workflow
def test_a_saved_history_replays(name, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())  # loading the file adds its folder
    target = f"{write(tmp_path / 'saved_job.py', JOB)}:{name.replace('-', '_')}"
    finished = CliRunner().invoke(main, ["replay", str(FOLDERS[name] / f"{name}.json"), target])
    assert finished.exit_code == 0, finished.stderr


@every_workflow
def test_a_saved_run_opens_whole(name, tmp_path):
    events = json.loads(
        json.dumps(saved_run(name, tmp_path).history, default=lambda t: t.isoformat())
    )
    saved = json.loads((FOLDERS[name] / f"{name}.json").read_bytes())
    assert events == [{key: e[key] for key in e if key != "Facts"} for e in saved]


@pytest.mark.slow
def test_the_command_line_resumes_a_saved_run(tmp_path):
    log = positions("handler", tmp_path)
    answered = max(position for position in log if "CallbackSucceeded" in log[position])
    store, then = copy_until("handler", answered, tmp_path)
    write(tmp_path / "job.py", JOB)
    program = f"import time; time.time = lambda: {then}; import durable_local.__main__"
    finished = python("-c", program, "resume", "handler", "--store", store, cwd=tmp_path)
    assert json.loads(finished.stdout or "null") == everything.RESULT, finished.stderr


def test_a_store_is_marked_with_todays_format_only_once_it_is_written(tmp_path, saved_format):
    runner("names", new := tmp_path / "new.db").open()
    saved = shutil.copy(FOLDERS["names"] / "runs.db", tmp_path)
    assert runner("names", saved).open({}, "names").status == "SUCCEEDED"
    assert query(saved, "PRAGMA user_version") == [(saved_format,)]
    runner("names", saved).open({}, "another")
    for sql in ("SELECT sql FROM sqlite_master", "PRAGMA user_version", "PRAGMA application_id"):
        assert query(new, sql) == query(saved, sql)


def test_every_tag_has_been_saved():
    saved = "".join(file.read_text(encoding="utf-8") for file in SAVED.glob("*/*.json"))
    known = {tag.name for tag in tags.TAGS.values()} | instances.FAMILIES.keys()
    known |= {*data.LIBRARIES, "blob", "bytes"}
    assert set(re.findall(r'"\$t\\":\\"(\w+)', saved)) == known


def test_compressed_statuses_are_still_read_and_written():
    assert Outcomes.expand("zlib:eJwLNnIzDDJ0NgQACSkB9A==") == "SSFRC"
    scattered = Outcomes("SF" * 20_000, None, {})
    assert scattered.runs.startswith("zlib:")
    assert Outcomes.read(scattered.write()) == scattered
