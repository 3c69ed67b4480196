"""An item's exception reaches the caller as itself, from every kind of worker."""

import logging
import pickle
import re
import sys
import threading
import traceback
from functools import partial
from urllib.error import HTTPError

import joblib
import nbclient
import pytest
from nbformat import v4

import durable_local
import durable_parallel as dp
from durable_core import Retry
from durable_local import cached_map
from durable_parallel.extend.errors import receive_error, send_error
from support import ONE, awkward_exceptions, mapped
from support.cluster import local_cluster
from support.http_servers import serving
from support.processes import python, script, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

PLAIN_TYPES = (str, bytes, int, float, type(None), awkward_exceptions.Key)


@pytest.fixture(scope="module", autouse=True)
def no_instance_metadata():
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


@pytest.fixture(scope="module")
def url():
    def respond(request):
        if request.path == "/hang-up":
            return None
        return 503, b"busy", {"Retry-After": "7", "Date": "Thu, 01 Jan 2026 00:00:00 GMT"}

    with serving(respond) as served:
        yield served


@pytest.fixture(scope="module")
def dask_workers():
    with local_cluster() as client:
        yield dp.Dask(client)


def raised_by(fn, *arguments, **options):
    try:
        fn(*arguments, **options)
    except BaseException as error:
        return error
    raise AssertionError("Nothing was raised.")


def carried(error):
    return receive_error(pickle.loads(pickle.dumps(send_error(error))))


def summary(error):
    """Return what a caller can see of an exception, in a form that can be compared."""
    if error is None:
        return None
    public_names = [name for name in dir(error) if not name.startswith("_")]
    values = {name: getattr(error, name, "unset") for name in public_names}
    return {
        "class": type(error),
        "message": str(error),
        "arguments": [shown(argument) for argument in error.args],
        "attributes": {name: value for name, value in values.items() if type(value) in PLAIN_TYPES},
        "members": [summary(member) for member in getattr(error, "exceptions", ())],
        "cause": summary(error.__cause__),
        "context": summary(error.__context__),
        "hides context": error.__suppress_context__,
    }


def shown(argument):
    if isinstance(argument, BaseException):
        return summary(argument)
    return repr(argument)


def raise_named(url, name):
    try:
        awkward_exceptions.RAISERS[name](url)
    except Exception as error:
        vars(error)["_raiser"] = name
        raise


@pytest.fixture(scope="module", params=["threads", "processes", "dask"])
def errors_by_raiser(request, url, tmp_path_factory):
    """What a retry strategy is shown for each raiser, on one kind of worker."""
    workers = ONE
    if request.param == "threads":
        workers = dp.Threads(1)
    elif request.param == "dask":
        workers = request.getfixturevalue("dask_workers")
    errors = {}

    def never(error, attempt):
        errors[vars(error)["_raiser"]] = error

    store = tmp_path_factory.mktemp("errors") / "runs.db"
    fn = partial(raise_named, url)
    with pytest.raises(HTTPError):  # That of the first raiser.
        cached_map(fn, awkward_exceptions.RAISERS, workers=workers, retry=never, store=store)
    return errors


@pytest.mark.parametrize("name", awkward_exceptions.RAISERS)
def test_an_error_arrives_as_a_direct_call_raises_it(name, errors_by_raiser, url):
    expected = raised_by(awkward_exceptions.RAISERS[name], url)
    assert summary(errors_by_raiser[name]) == summary(expected)


@pytest.mark.parametrize("name", ["urllib_status", "object_as_key", "slots", "group", "chained"])
def test_joblib_raises_an_error_as_a_direct_call_does(name, url):
    expected = raised_by(awkward_exceptions.RAISERS[name], url)
    durable_local.register_joblib()
    with joblib.parallel_config(backend="durable", n_jobs=1):
        found = raised_by(
            joblib.Parallel(), [joblib.delayed(awkward_exceptions.RAISERS[name])(url)]
        )
    assert summary(found) == summary(expected)


def test_an_http_error_keeps_its_headers(url):
    error = carried(raised_by(awkward_exceptions.urllib_status, url))
    assert error.headers["Retry-After"] == "7"


@pytest.mark.parametrize("name", ["requests_status", "httpx_status"])
def test_an_error_keeps_its_response(name, url):
    error = carried(raised_by(awkward_exceptions.RAISERS[name], url))
    assert error.response.status_code == 503
    assert error.response.text == "busy"


def test_a_database_error_wraps_the_same_exception_that_caused_it(url):
    error = carried(raised_by(awkward_exceptions.sqlalchemy_syntax, url))
    assert error.orig is error.__cause__
    assert error.orig.sqlite_errorname == "SQLITE_ERROR"


def test_a_validation_error_keeps_its_details(url):
    original = raised_by(awkward_exceptions.pydantic_invalid, url)
    assert carried(original).json() == original.json()


def fail_once(tally, url):
    tally("tried")
    if tally.counts["tried"] == 1:
        awkward_exceptions.urllib_status(url)
    return "done"


@pytest.mark.slow
def test_retry_matches_the_real_class(tally, url):
    retry = Retry(2, on=HTTPError, initial_delay=0)
    assert cached_map(partial(fail_once, tally), [url], workers=ONE, retry=retry) == ["done"]


@pytest.mark.slow
def test_a_clients_own_error_class_catches_a_workers_error(url):
    clients = [awkward_exceptions.s3_client(url), awkward_exceptions.s3_client(url)]
    error = raised_by(cached_map, awkward_exceptions.no_such_key, [url], workers=ONE)
    for client in clients:
        assert isinstance(error, client.exceptions.NoSuchKey)
        assert not isinstance(error, client.exceptions.NoSuchBucket)
    assert error.response["Error"]["Code"] == "NoSuchKey"


def test_notes_arrive_also_on_the_members_of_a_group(url):
    error = raised_by(cached_map, awkward_exceptions.group, [url], workers=ONE)
    assert error.exceptions[0].__notes__ == ["a member's note"]


def test_only_the_value_that_cannot_be_pickled_stays_behind(url):
    original = raised_by(awkward_exceptions.unpicklable_attribute, url)
    details = carried(original).details
    assert details["count"] == 2
    assert repr(details["lock"]) == repr(original.details["lock"])
    with pytest.raises(AttributeError, match="this lock could not be pickled"):
        details["lock"].acquire()


def test_a_key_that_equals_only_itself_arrives_as_one_object():
    original = KeyError(object())
    original.key = original.args[0]
    error = carried(original)
    assert type(error) is KeyError
    assert error.key is error.args[0]


class LockedError(Exception):
    def __str__(self):
        return f"locked: {self.args[0].locked()}"


def test_a_message_that_needs_what_stayed_behind_becomes_a_note():
    error = carried(LockedError(threading.Lock()))
    assert type(error) is LockedError
    assert error.__notes__ == ["In the worker, its message was: locked: False"]


def test_circles_and_long_chains_arrive_whole():
    chain = [ValueError(number) for number in range(2000)]
    for index, link in enumerate(chain):
        link.__cause__ = chain[(index + 1) % len(chain)]
    chain[0].holder = holder = {"error": chain[0]}
    holder["holder"] = holder

    first = link = carried(chain[0])
    for number in range(2000):
        assert link.args == (number,)
        link = link.__cause__
    assert link is first
    assert first.holder["holder"]["error"] is first


@pytest.mark.parametrize("outcome", [pytest.skip, pytest.fail, pytest.xfail])
def test_pytests_outcomes_arrive_as_themselves(outcome):
    error = carried(raised_by(outcome, "why"))
    assert type(error) is outcome.Exception
    assert error.msg == "why"


def test_a_class_that_the_receiver_lacks_derives_from_its_nearest_real_bases(new_module, tmp_path):
    source = """
        from urllib.error import HTTPError
        class Base(HTTPError):
            pass
        class Private(Base, TimeoutError):
            def __str__(self):
                return "in its own words"
    """
    module = new_module("only_in_the_worker", source)
    sent = pickle.dumps(send_error(module.Private("url", 503, "Busy", {}, None)))
    del sys.modules["only_in_the_worker"]
    (tmp_path / "only_in_the_worker.py").unlink()

    error = receive_error(pickle.loads(sent))
    assert type(error).__bases__ == (HTTPError, TimeoutError)
    assert type(error).__qualname__ == "Private"
    assert str(error) == "in its own words"
    assert error.code == 503


def test_a_scripts_own_class_is_raised_and_is_left_as_it_was(tmp_path):
    source = """
        import durable_parallel as dp
        from durable_local import cached_map

        class Declined(Exception):
            def __init__(self, *, code):
                self.code = code

        def charge(code):
            raise ExceptionGroup("all", [Declined(code=code)])

        constructor = Declined.__init__
        try:
            cached_map(charge, [51], workers=dp.Processes(1))
        except* Declined as group:
            print(group.exceptions[0].code, Declined.__init__ is constructor)
    """
    assert python(script(tmp_path, source)).stdout == "51 True\n"


def log_failure(url):
    try:
        awkward_exceptions.urllib_status(url)
    except HTTPError:
        logging.getLogger("mine").exception("failed", extra={"held": [1, threading.Lock()]})


@pytest.mark.parametrize("kind", ["processes", "dask"])
def test_a_logged_error_reaches_the_parents_handlers_as_itself(kind, request, url, caplog):
    workers = ONE if kind == "processes" else request.getfixturevalue("dask_workers")
    mapped(log_failure, [url], workers)
    (record,) = [record for record in caplog.records if record.name == "mine"]
    assert record.exc_info[1].code == 503
    assert record.held[0] == 1
    assert record.held[1].startswith("<unlocked")


def test_a_traceback_is_formatted_as_the_original_is(url):
    original = raised_by(awkward_exceptions.sqlalchemy_syntax, url)
    assert traceback.format_exception(carried(original)) == traceback.format_exception(original)


def test_each_frame_has_one_position_for_each_instruction(url):
    """A longer table of positions corrupts memory under a debugger."""
    error = carried(raised_by(awkward_exceptions.bad_json, url))
    for frame, line in traceback.walk_tb(error.__traceback__):
        lines = [position[0] for position in frame.f_code.co_positions()]
        assert lines == [line] * (len(frame.f_code.co_code) // 2)
        assert frame.f_lineno == line


NOTEBOOK_CELL = """from durable_local import cached_map
import models
def score(x):
    def inner(y):
        y += 1
        return models.Model().fit(y)
    a = x + 1
    return inner(a)
cached_map(score, [1])"""


@pytest.mark.slow
def test_jupyter_shows_each_frames_function_and_line(tmp_path):
    source = """
        class Model:
            def fit(self, y):
                y += 1
                return y / 0
    """
    write(tmp_path / "models.py", source)
    notebook = v4.new_notebook(cells=[v4.new_code_cell(NOTEBOOK_CELL)])
    nbclient.NotebookClient(notebook, allow_errors=True).execute()
    text = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(notebook.cells[0].outputs[-1].traceback))
    functions = re.findall(r", in ([\w<>.]+)\(", text)
    lines = re.findall(r"-> \d+ +(.*)", text)
    assert functions[-3:] == ["score", "score.<locals>.inner", "Model.fit"]
    assert lines[-3:] == ["return inner(a)", "return models.Model().fit(y)", "return y / 0"]
