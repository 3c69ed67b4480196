"""A worker follows its parent's settings, and logs and warns as a thread would."""

import json
import logging
import warnings

import pytest

import durable_parallel as dp
from support import ONE, mapped, run
from support.processes import output_of, write


def test_a_warm_worker_follows_every_setting(tmp_path):
    source = """
        import csv, decimal, gc, locale, logging, resource, socket, sys, tempfile, time

        def look(_):
            mask = os.umask(0)
            os.umask(mask)
            return [
                sys.flags.optimize, sys.flags.utf8_mode, sys.flags.dev_mode, sys.warnoptions,
                sys.argv, sys.getrecursionlimit(), sys.get_int_max_str_digits(), mask,
                resource.getrlimit(resource.RLIMIT_NOFILE), gc.isenabled(), gc.get_threshold(),
                str(decimal.Decimal(1) / 3), csv.field_size_limit(), socket.getdefaulttimeout(),
                tempfile.gettempdir(), time.localtime(0).tm_hour, locale.setlocale(locale.LC_ALL),
                logging.getLogger("a.b").isEnabledFor(logging.ERROR),
            ]

        before = mapped(look)
        sys.argv.append("--fast")
        sys.setrecursionlimit(5000)
        sys.set_int_max_str_digits(0)
        os.umask(0o077)
        resource.setrlimit(resource.RLIMIT_NOFILE, (500, 600))
        gc.disable()
        gc.set_threshold(9000)
        decimal.getcontext().prec = 3
        csv.field_size_limit(5)
        socket.setdefaulttimeout(7)
        tempfile.tempdir = "elsewhere"
        os.environ["TZ"] = "XXX-5"
        time.tzset()
        locale.setlocale(locale.LC_NUMERIC, "C.UTF-8")
        logging.disable(logging.ERROR)
        (after,), (expected,) = mapped(look), mapped(look, workers=dp.Threads(1))
        print(after == expected or (after, expected), sum(a == b for a, b in zip(*before, after)))
    """
    assert (
        output_of(tmp_path, source, "-O", "-Xutf8", "-Xdev", "-Wignore::FutureWarning") == "True 4"
    )


class Odd(UserWarning):
    pass


def warn(_):
    try:
        warnings.warn("odd input", Odd, stacklevel=1)
    except Odd:
        return "raised"
    return "went on"


def test_a_warning_obeys_the_parents_filters_and_shows_there(workers):
    with pytest.warns(Odd, match="odd input"):
        assert mapped(warn, workers=workers) == ["went on"]
    with warnings.catch_warnings(action="error", category=Odd):
        assert mapped(warn, workers=workers) == ["raised"]


class Picky(Exception):
    def __init__(self, code, reason):
        super().__init__(f"{code}: {reason}")


def log_things(_):
    logger = logging.getLogger("mine")
    logger.warning({"order": 7, "tags": ["a"]})
    logger.warning("%d%%", 5, extra={"size": (1, 2)})
    for error in (KeyError("k"), Picky(4, "no"), ExceptionGroup("both", [OSError(), KeyError()])):
        try:
            try:
                int("x")
            except ValueError as cause:
                raise error from cause
        except Exception:
            logger.exception("failed")


def test_lambdas_json_formatter_writes_the_same_lines_as_for_a_thread(caplog):
    formatter = pytest.importorskip("awslambdaric.lambda_runtime_log_utils").JsonFormatter()

    def lines(workers):
        caplog.clear()
        mapped(log_things, workers=workers)
        plain = [logging.Formatter().format(record) for record in caplog.records]
        return [json.loads(formatter.format(r)) | {"timestamp": 0} for r in caplog.records], plain

    structured, plain = lines(ONE)
    assert (structured, plain) == lines(dp.Threads(1))
    assert structured[0]["message"] == {"order": 7, "tags": ["a"]}
    assert (structured[3]["errorType"], structured[3]["errorMessage"]) == ("Picky", "4: no")


def test_handlers_and_filters_act_once_wherever_they_were_added(tmp_path):
    write(
        tmp_path / "job.py",
        """
        import logging, sys
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logger = logging.getLogger("job")
        logger.addFilter(lambda record: setattr(record, "msg", "> " + record.msg) or True)

        def work(_):
            logger.addHandler(own := logging.FileHandler("item.log"))
            logger.warning("hello")
            logger.removeHandler(own)
        """,
    )
    assert output_of(tmp_path, "import job; mapped(job.work)") == "> hello"
    assert (tmp_path / "item.log").read_text() == "> hello\n"


def test_a_broken_filter_in_the_parent_fails_the_run_once(monkeypatch):
    monkeypatch.setattr(logging.getLogger("mine"), "filters", [lambda record: 1 / 0])
    finished = run(lambda ctx: dp.map_steps(ctx, log_things, [0], workers=ONE))
    assert (finished.error.error_type, finished.invocations) == ("ZeroDivisionError", 1)
