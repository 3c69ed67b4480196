"""What counts beyond content: what the caller has loaded or set, and the status of files."""

import calendar
import io
import os
import subprocess
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

import durable_parallel as dp
from durable_local import cached_map
from support import ONE
from support.processes import python, write

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")
THREAD = dp.Threads(1)


def zipped_time(path):
    with zipfile.ZipFile(io.BytesIO(), "w") as archive:
        archive.write(path)
        return archive.infolist()[0].date_time


def tarred_mode(path):
    with open(path, "rb") as file, tarfile.open(fileobj=io.BytesIO(), mode="w") as archive:
        return archive.gettarinfo(fileobj=file).mode


def own_status(path):
    with open(path) as file:
        return os.fstat(file.fileno())[:1]


def gzipped(path):
    return subprocess.check_output(["gzip", "-c", path])


@pytest.mark.parametrize("fn", [zipped_time, tarred_mode, own_status, gzipped])
def test_the_mode_and_time_of_a_file_that_is_read_count_if_they_may_be_used(fn):
    Path("data").write_text("x")
    before = cached_map(fn, ["data"], workers=ONE)
    os.utime("data", (1e9, 1e9))
    os.chmod("data", 0o400)
    assert fn("data") != before[0]
    assert cached_map(fn, ["data"], workers=ONE) == [fn("data")]


@pytest.mark.slow
def test_print_options_count_on_threads_and_are_not_taken_from_a_worker_process():
    def show(x):
        return np.array2string(np.array([x]))

    assert cached_map(show, [1.2345], workers=THREAD) == ["[1.2345]"]
    with np.printoptions(precision=2):
        cached_map(show, [2.3456], workers=ONE)
        assert cached_map(show, [1.2345, 2.3456], workers=THREAD) == ["[1.23]", "[2.35]"]
    assert cached_map(show, [1.2345], workers=ONE) == ["[1.2345]"]


def test_the_first_weekday_counts_on_threads():
    def header(width):
        return calendar.weekheader(width)[:2]

    assert cached_map(header, [2], workers=THREAD) == ["Mo"]
    calendar.setfirstweekday(calendar.SUNDAY)
    try:
        assert cached_map(header, [2], workers=THREAD) == ["Su"]
    finally:
        calendar.setfirstweekday(calendar.MONDAY)


@pytest.mark.slow
def test_importing_libraries_changes_no_setting():
    done = python(
        "-c",
        "import attr, calendar, csv, reprlib, zoneinfo, xml.etree.ElementTree\n"
        "import numpy.ma, numpy.polynomial, pandas, polars, scipy.special, sklearn\n"
        "from durable_local._cache.surroundings.library_settings import read_library_settings\n"
        "print(read_library_settings())\n"
        "pandas.set_option('display.precision', 2)\n"
        "print(list(read_library_settings()))",
    )
    assert done.stdout == "{}\n['pandas._config.config']\n", done.stderr


def map_on_threads(after_import=""):
    source = (
        "import os, pathlib, sys, time, durable_local, durable_parallel as dp\n"
        "sys.path.append(os.path.abspath('site-packages'))\n"
        f"import main\n{after_import}\n"
        "print(durable_local.cached_map(main.f, [1], workers=dp.Threads(1), inputs=[]))"
    )
    done = python("-B", "-c", source)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_statement_that_is_edited_after_the_import_does_not_misfile_a_result():
    source = "import string\nstring.digits = {!r}\ndef f(n): return vars(string)['dig' + 'its']\n"
    Path("main.py").write_text(source.format("old"))
    edit = f"pathlib.Path('main.py').write_text({source.format('new')!r})"
    assert map_on_threads(edit) == "['old']\n"
    assert map_on_threads() == "['new']\n"


def test_a_library_that_is_upgraded_after_the_import_does_not_misfile_a_result():
    Path("site-packages/rates-1.dist-info").mkdir(parents=True)
    write(Path("site-packages/rates-1.dist-info/RECORD"), "rates.py,,")
    write(Path("site-packages/rates.py"), "def rate(): return 1")
    write(Path("main.py"), "import rates\ndef f(n): return rates.rate()")
    upgrade = (
        "os.rename('site-packages/rates-1.dist-info', 'site-packages/rates-2.dist-info')\n"
        "pathlib.Path('site-packages/rates.py').write_text('def rate(): return 2')"
    )
    assert map_on_threads(upgrade) == "[1]\n"
    assert map_on_threads() == "[2]\n"


def test_a_library_that_is_linked_into_another_environment_has_not_changed():
    Path("site-packages/rates-1.dist-info").mkdir(parents=True)
    write(Path("site-packages/rates-1.dist-info/RECORD"), "rates.py,,")
    write(Path("site-packages/rates.py"), "def rate(): return 1")
    write(Path("main.py"), "import rates, time\ndef f(n): return rates.rate(), time.time_ns()")
    first = map_on_threads("os.link('site-packages/rates.py', 'elsewhere')")
    assert map_on_threads() == first
