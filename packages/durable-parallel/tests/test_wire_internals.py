"""Each private name of another library that workers rely on is still there, and does its job."""

import abc
import contextlib
import csv
import ctypes
import functools
import importlib
import linecache
import locale
import logging
import os
import pickle
import random
import socket
import sys
import warnings

import cloudpickle
import numpy as np
import pytest

from durable_parallel._wire import internals
from support.cluster import local_cluster
from support.processes import output_of


def test_csvs_limit_is_set_through_its_private_module():
    module = importlib.import_module(internals.CSV_SETTINGS_MODULE)
    assert module.field_size_limit is csv.field_size_limit


def test_a_bare_socket_receives_descriptors_and_shares_the_default_timeout():
    module = importlib.import_module(internals.SOCKET_SETTINGS_MODULE)
    assert module.setdefaulttimeout is socket.setdefaulttimeout
    sender, receiver = socket.socketpair()
    reading_end, writing_end = os.pipe()
    bare = internals.BareSocket(fileno=receiver.detach())
    with sender, contextlib.closing(bare):
        socket.send_fds(sender, [b"hello"], [reading_end, writing_end])
        data, copies = internals.receive_with_descriptors(bare, 100, 8)
    os.write(copies[1], data)
    assert os.read(reading_end, 100) == b"hello"
    for descriptor in (reading_end, writing_end, *copies):
        os.close(descriptor)


def test_the_locale_is_read_through_its_private_module():
    module = importlib.import_module(internals.LOCALE_SETTINGS_MODULE)
    assert module.setlocale(module.LC_ALL) == locale.setlocale(locale.LC_ALL)


def test_the_interpreters_x_options_can_be_read(tmp_path):
    source = """
        from durable_parallel._wire import internals
        print(internals.interpreter_x_options()["colour"])
    """
    assert output_of(tmp_path, source, "-Xcolour=red") == "red"


def test_the_warning_filters_are_those_in_force():
    with warnings.catch_warnings(action="error", category=BytesWarning):
        assert internals.warning_filters()[0] == ("error", None, BytesWarning, None, 0)


def test_remembered_source_survives_a_check_against_the_disk(monkeypatch):
    monkeypatch.setattr(linecache, "cache", {})
    internals.remember_source("no-such-cell.py", ["x = 1\n"])
    linecache.checkcache()
    assert linecache.getline("no-such-cell.py", 1) == "x = 1\n"
    assert internals.source_without_file("no-such-cell.py") == ["x = 1\n"]


def test_every_named_logger_can_be_listed():
    assert logging.getLogger("listed") in internals.named_loggers()


def test_the_level_that_is_disabled_everywhere_can_be_read():
    logging.disable(logging.INFO)
    try:
        assert internals.level_disabled_everywhere() == logging.INFO
    finally:
        logging.disable(logging.NOTSET)


def test_an_abstract_class_tells_what_was_registered_with_it():
    abstract = abc.ABCMeta("Abstract", (), {})
    abstract.register(int)
    assert internals.registered_classes(abstract) == [int]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="it is a plain function before that")
def test_a_bound_dispatch_method_tells_what_it_is_bound_to():
    class Printer:
        show = functools.singledispatchmethod(lambda self, value: value)

    printer = Printer()
    expected = vars(Printer)["show"], printer, Printer
    assert internals.binding_of_dispatch_method(printer.show) == expected


def test_a_c_library_tells_how_it_was_opened():
    library = ctypes.CDLL(None, use_errno=True)
    assert internals.how_library_was_opened(library) == (None, True)
    assert internals.library_attributes(library) == {}


def test_a_c_function_tells_its_library():
    library = ctypes.CDLL(None)
    assert isinstance(library.abs, internals.c_function_class())
    assert internals.library_of(library.abs) is library
    assert internals.is_plain_lookup(library.abs, library)
    assert internals.callback_of(library.abs) is None


def test_a_c_callback_tells_its_function_and_its_prototype():
    prototype = ctypes.CFUNCTYPE(ctypes.c_long, ctypes.c_int)
    assert internals.callback_of(prototype(abs)) is abs
    assert internals.prototype_of(prototype) == (ctypes.c_long, (ctypes.c_int,), False)


def test_c_types_tell_what_they_are_made_of():
    class Pair(ctypes.Structure):
        _fields_ = (("first", ctypes.c_int),)

    assert type(Pair).__module__ == internals.CTYPES_MODULE
    assert internals.is_c_field(Pair.first)
    assert internals.array_shape(Pair * 3) == (Pair, 3)
    assert internals.pointer_target(ctypes.POINTER(Pair)) is Pair


def test_the_shared_generators_are_those_behind_the_modules_functions():
    expected = [random.random.__self__, np.random.rand.__self__]
    assert [internals.shared_generator(name) for name in internals.SHARED_GENERATORS] == expected


def test_a_tracked_copy_of_a_class_is_loaded_as_its_original():
    original = type("Original", (), {})
    _, (*_, tracking_id, _), *_ = cloudpickle.Pickler.reducer_override(None, original)
    copy = type("Original", (), {})
    internals.track_class(copy, tracking_id)
    assert pickle.loads(cloudpickle.dumps(copy)) is original


@pytest.fixture(scope="module")
def client():
    with local_cluster(1, processes=False) as client:
        yield client


def test_a_topics_events_can_be_dropped(client):
    client.log_event("topic", "news")
    assert client.get_events("topic")
    internals.forget_events(client.cluster.scheduler, "topic")
    assert not client.get_events("topic")


def test_a_task_can_be_put_one_death_from_failing(client):
    future = client.submit(abs, -1)
    future.result()
    scheduler = client.cluster.scheduler
    internals.forbid_rerun(scheduler, future.key)
    assert scheduler.tasks[future.key].suspicious == scheduler.allowed_failures > 0
