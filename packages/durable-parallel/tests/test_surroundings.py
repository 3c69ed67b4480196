"""A worker follows its parent's settings, and logs and warns as a thread would."""

import io
import json
import logging
import os
import sys
import warnings

import pytest

import durable_parallel as dp
from durable_parallel._workers import machine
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


TWO = dp.Processes(2)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_context_variable_reaches_no_other_item(workers, batch_size, new_module):
    job = new_module(
        "tenants",
        """
        import contextvars
        tenant = contextvars.ContextVar("tenant", default=None)
        def swap(name):
            before = tenant.get()
            tenant.set(name)
            return before
        """,
    )
    for _ in range(2):
        assert mapped(job.swap, "abcdef", workers, batch_size=batch_size) == [None] * 6


def test_native_libraries_get_a_share_of_the_cores_unless_the_user_chose(monkeypatch):
    def threads(_):
        return [os.environ.get(f"{name}_THREADS") for name in ("OMP_NUM", "MKL_NUM", "POLARS_MAX")]

    for name in [name for name in os.environ if name.endswith("_THREADS")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(machine, "CGROUPS", os.devnull)
    assert mapped(threads, workers=TWO) == [["4", "4", "4"]]
    assert mapped(threads, workers=dp.Processes()) == [["1", "1", "1"]]
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert mapped(threads, workers=TWO) == [["3", None, "4"]]


def test_blas_really_runs_with_that_share(tmp_path):
    source = """
        for name in [name for name in os.environ if name.endswith("_THREADS")]:
            del os.environ[name]

        def width(_):
            import numpy, threadpoolctl
            return max(pool["num_threads"] for pool in threadpoolctl.threadpool_info())

        print(mapped(width, workers=dp.Processes()))
    """
    assert output_of(tmp_path, source) == "[1]"


def test_a_map_runs_though_the_working_directory_is_gone(tmp_path, monkeypatch):
    (tmp_path / "doomed").mkdir()
    monkeypatch.chdir(tmp_path / "doomed")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    (tmp_path / "doomed").rmdir()
    assert mapped(lambda _: os.path.exists("pyproject.toml") or os.listdir()) == [[]]


@pytest.mark.parametrize(
    ("cgroup", "files", "cores"),
    [
        ("0::/a/b", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("3:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "300", "cpu/cpu.cfs_period_us": "100"}, 3),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_the_default_count_follows_a_quota(monkeypatch, tmp_path, cgroup, files, cores):
    for name, text in {"self/cgroup": cgroup, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", str(tmp_path))
    assert machine.usable_cores() == cores
    monkeypatch.setenv("AWS_LAMBDA_MAX_CONCURRENCY", "4")
    assert machine.usable_cores() == -(-cores // 4)


def log_to_own_handler(n):
    logger = logging.getLogger("items")
    logger.addHandler(handler := logging.StreamHandler(io.StringIO()))
    logger.warning("item %s", n)
    logger.removeHandler(handler)
    return handler.stream.getvalue()


def test_a_handler_that_an_item_adds_gets_its_records_though_the_parent_has_its_like(workers):
    logging.getLogger("items").addHandler(parents := logging.StreamHandler(io.StringIO()))
    try:
        assert mapped(log_to_own_handler, [1], workers) == ["item 1\n"]
    finally:
        logging.getLogger("items").removeHandler(parents)
    assert parents.stream.getvalue() == "item 1\n"


def test_a_setup_that_guards_against_a_second_handler_adds_none_in_a_worker(tmp_path):
    source = """
        import logging, sys

        def log(text):
            if not (logger := logging.getLogger("job")).handlers:
                logger.addHandler(logging.StreamHandler(sys.stdout))
            logger.warning(text)

        log("parent")
        mapped(log, ["item"])
    """
    assert output_of(tmp_path, source) == "parent\nitem"


@pytest.mark.slow
def test_a_warm_worker_follows_the_configuration_of_scikit_learn():
    import sklearn

    def output_kind(_):
        return sklearn.get_config()["transform_output"]

    with sklearn.config_context(transform_output="pandas"):
        assert mapped(output_kind, workers=ONE) == ["pandas"]
    assert mapped(output_kind, workers=ONE) == ["default"]
