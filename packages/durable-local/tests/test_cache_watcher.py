"""The kernel's watcher: which events a worker gets, and that watching changes nothing else."""

import ctypes
import errno
import importlib
import importlib.util
import mmap
import multiprocessing
import os
import pkgutil
import platform
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import pytest

from durable_core import StepError, StepTimeoutError
from durable_core.extend.hosts import DEFAULT_SERDE
from durable_core.extend.operations import DEFAULT_STORAGE
from durable_local import cached_map
from durable_local._cache.dependencies import CallInfo
from durable_local._cache.events import Action, Identity
from durable_local._cache.results import dumps, loads
from durable_local._cache.watch import open_reader
from durable_local._cache.watch.launch import launcher_for
from durable_local._cache.watch.watcher import calls, seccomp
from durable_parallel._workers.processes.pool import MAX_WARM_GROUPS, Borrower, Pool
from durable_parallel._workers.processes.process import plan_launch
from durable_parallel.extend.batches import Unrecorded
from support import ONE, PATIENCE
from support.processes import has_ended, python, started, write

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="Only Linux has a watcher."),
    pytest.mark.usefixtures("in_an_empty_folder"),
]
only_x86_64 = pytest.mark.skipif(platform.machine() != "x86_64", reason="It uses x86-64's calls.")


def new_reader(call_id="a test"):
    return open_reader(CallInfo(call_id, "", "", "", "processes", ()))


def watched(action):
    """Return what `action` returns in a watched worker. The tests share that worker."""
    return in_worker(action, "tests")


def in_worker(action, group):
    # This goes below `cached_map`, so that no observer's own calls are among the events.
    def run(_):
        return dumps(action())

    runner = Unrecorded(group, run, ONE, None, DEFAULT_STORAGE, group, launcher_for(group))
    items = iter([(0, [None])])
    ends = []
    runner.run(lambda: items, ends.extend)
    [(_, text, error)] = ends
    if error is not None:
        raise error
    return loads(DEFAULT_STORAGE.read(DEFAULT_SERDE, text))


def events_of(action):
    def observe():
        reader = new_reader()
        reader.take()
        action()
        return reader.take()

    return watched(observe)


def local(events):
    """Return the action and the relative path of each event in the working directory."""
    here = os.getcwd()
    inside = [event for event in events if event.path.startswith(here)]
    return [(event.action.name, os.path.relpath(event.path)) for event in inside]


def phrases(events, action):
    return [event.path for event in events if event.action is action]


def touch(path, flags):
    os.close(os.open(path, flags))


def in_folder(function, *arguments):
    function(*arguments, dir_fd=os.open("sub", os.O_PATH))


FILE_CALLS = {
    "read": (lambda: touch("file", os.O_RDONLY), "READ", "file"),
    "missing": (lambda: touch("absent", os.O_RDONLY), "READ", "absent"),
    "truncating": (lambda: open("file", "w").close(), "REPLACE", "file"),
    "exclusive": (lambda: open("new", "x").close(), "REPLACE", "new"),
    "update": (lambda: open("file", "r+").close(), "UPDATE", "file"),
    "append": (lambda: open("file", "a").close(), "APPEND", "file"),
    "append and read": (lambda: open("file", "a+").close(), "UPDATE", "file"),
    "truncate": (lambda: os.truncate("file", 0), "UPDATE", "file"),
    "open a folder": (lambda: touch("sub", os.O_RDONLY), "STAT", "sub"),
    "stat": (lambda: os.stat("link"), "STAT", "link"),
    "access": (lambda: os.access("file", os.R_OK), "STAT", "file"),
    "statvfs": (lambda: os.statvfs("sub"), "STAT", "sub"),
    "chdir": (lambda: os.chdir("sub"), "STAT", "sub"),
    "getxattr": (lambda: os.getxattr("file", "user.a"), "STAT", "file"),
    "lstat": (lambda: os.lstat("link"), "STAT_LINK", "link"),
    "readlink": (lambda: os.readlink("link"), "STAT_LINK", "link"),
    "list": (lambda: os.listdir("sub"), "LIST", "sub"),
    "mkdir": (lambda: os.mkdir("new"), "MAKE_FOLDER", "new"),
    "rmdir": (lambda: os.rmdir("sub"), "REMOVE", "sub"),
    "unlink": (lambda: os.unlink("link"), "REMOVE", "link"),
    "rename": (lambda: os.rename("file", "new"), "RENAME", "file"),
    "link": (lambda: os.link("file", "new"), "HARD_LINK", "file"),
    "symlink": (lambda: os.symlink("file", "new"), "MAKE_SPECIAL", "new"),
    "mkfifo": (lambda: os.mkfifo("new"), "MAKE_SPECIAL", "new"),
    "chmod": (lambda: os.chmod("file", 0o600), "SET_METADATA", "file"),
    "chown": (lambda: os.chown("file", -1, -1), "SET_METADATA", "file"),
    "utime": (lambda: os.utime("file"), "SET_METADATA", "file"),
    "setxattr": (lambda: os.setxattr("file", "user.a", b"1"), "SET_METADATA", "file"),
    "openat": (lambda: in_folder(os.open, "new", os.O_RDONLY), "READ", "sub/new"),
    "mkdirat": (lambda: in_folder(os.mkdir, "new"), "MAKE_FOLDER", "sub/new"),
    "unlinkat": (lambda: in_folder(os.unlink, "new"), "REMOVE", "sub/new"),
    "symlinkat": (lambda: in_folder(os.symlink, "a", "new"), "MAKE_SPECIAL", "sub/new"),
    "through /proc": (lambda: os.stat("/proc/self/cwd/file"), "STAT", "file"),
    "through /dev": (lambda: os.stat(f"/dev/fd/{os.open('file', os.O_RDONLY)}"), "STAT", "file"),
    "not UTF-8": (lambda: os.stat(b"\xff\n"), "STAT", "\udcff\n"),
    "long": (lambda: os.stat("sub/../" * 400 + "file"), "STAT", "file"),
}


@pytest.mark.parametrize("name", FILE_CALLS)
def test_a_call_is_reported_with_what_was_there_before(name):
    call, action, path = FILE_CALLS[name]
    Path("file").write_text("content")
    os.mkdir("sub")
    os.symlink("file", "link")
    before = Identity.of(path, follow_links=action not in ("STAT_LINK", "REMOVE"))

    def try_call():
        with suppress(OSError):
            call()

    events = events_of(try_call)
    assert local(events)[-1] == (action, path)
    assert events[-1].before == before


def test_a_rename_resolves_each_end_against_its_own_folder():
    os.mkdir("sub")
    Path("old").touch()
    event = events_of(lambda: os.rename("old", "new", dst_dir_fd=os.open("sub", os.O_PATH)))[-1]
    assert event.path == os.path.abspath("old")
    assert event.target == os.path.abspath("sub/new")
    assert event.is_relative


def test_threads_and_children_are_watched_each_in_its_own_folder():
    os.mkdir("sub")
    write(Path("sub/tool"), "#!/bin/sh\ntest -e by-child").chmod(0o755)

    def work():
        thread = threading.Thread(target=os.path.exists, args=["by-thread"])
        thread.start()
        thread.join()
        subprocess.run(["./tool"], cwd="sub")

    events = events_of(work)
    assert ("STAT", "by-thread") in local(events)
    assert ("START_PROGRAM", "sub/tool") in local(events)
    assert ("STAT", "sub/by-child") in local(events)
    assert os.path.realpath("/bin/sh") in phrases(events, Action.READ)


def test_what_can_never_count_is_dropped():
    counting = ["/dev/shm/data", "/dev/../etc", "/procession"]
    paths = ["/proc/self/status", "/sys", "/dev/null", "/dev/shm/sem.lock", os.__file__, *counting]
    events = events_of(lambda: [os.path.exists(path) for path in paths])
    assert [event.path for event in events] == counting


def test_a_repeat_is_dropped_only_until_a_write_or_a_take():
    def work():
        reader = new_reader()
        reader.take()
        for _ in range(3):
            os.path.exists("a")
        os.mkdir("b")
        os.path.exists("a")
        first = reader.take()
        os.path.exists("a")
        return local(first), local(reader.take()), reader.take()

    first, second, third = watched(work)
    assert first == [("STAT", "a"), ("MAKE_FOLDER", "b"), ("STAT", "a")]
    assert second == [("STAT", "a")]
    assert third == []


def test_every_reader_of_a_call_gets_what_happened_since_the_last_call():
    def work():
        early, late = new_reader("first"), new_reader("first")
        early.take()
        os.path.exists("between")
        late.take()
        os.path.exists("loading")
        one = new_reader("second")
        taken = one.take()
        other = new_reader("second")
        os.path.exists("item")
        return local(taken + one.take()), local(other.take())

    one, other = watched(work)
    assert one == [("STAT", "between"), ("STAT", "loading"), ("STAT", "item")]
    assert other == one


def test_a_long_log_is_complete_and_its_memory_is_given_back():
    def work():
        reader = new_reader()
        reader.take()
        for number in range(3000):
            os.path.exists(f"{'long/' * 200}{number}")
        count = len(reader.take())
        os.path.exists("one more")
        links = [f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")]
        channel = next(link for link in links if "durable-watcher" in os.path.realpath(link))
        return count, os.stat(channel).st_blocks * 512

    count, bytes_in_use = watched(work)
    assert count == 3000
    assert bytes_in_use < 2**20


def test_a_log_that_cannot_be_written_is_reported_as_unseen():
    def work():
        reader = new_reader()
        reader.take()
        resource.prlimit(os.getppid(), resource.RLIMIT_FSIZE, (0, 0))
        os.path.exists("lost")
        return reader.take(), reader.take()

    for events in in_worker(work, "with a broken log"):
        assert [event.action for event in events] == [Action.UNSEEN]


def test_a_forked_child_cannot_take_the_workers_events():
    def work():
        reader = new_reader()
        reader.take()
        child = os.fork()
        if child == 0:
            os.path.exists("in-child")
            os._exit(len(reader.take()))
        _, status = os.waitpid(child, 0)
        return status, local(reader.take())

    status, events = watched(work)
    assert status == 0
    assert events == [("STAT", "in-child")]


def import_here(name):
    sys.path.insert(0, os.getcwd())
    sys.dont_write_bytecode = False
    sys.pycache_prefix = None
    try:
        return importlib.import_module(name)
    finally:
        del sys.path[0]


def test_only_the_import_systems_own_calls_are_dropped():
    os.mkdir("shop")
    Path("shop/prices.txt").touch()
    write(Path("shop/inner.py"), "")
    source = """
        import os, pkgutil, threading
        from shop import inner
        pkgutil.get_data("shop", "prices.txt")
        thread = threading.Thread(target=os.path.exists, args=["on-another-thread"])
        thread.start()
        thread.join()
        os.listdir("shop")
    """
    write(Path("shop/__init__.py"), source)

    def work():
        import_here("shop")
        with suppress(ImportError):
            import_here("not_there")
        pkgutil.get_data("shop", "inner.py")

    events = events_of(work)
    while_importing = [event for event in events if event.is_importing]
    others = [event for event in events if not event.is_importing]
    assert os.listdir("shop/__pycache__")
    assert local(while_importing) == [
        ("READ", "shop/prices.txt"),
        ("STAT", "shop"),
        ("LIST", "shop"),
    ]
    assert local(others) == [("STAT", "on-another-thread"), ("READ", "shop/inner.py")]


def test_a_modules_warning_still_names_its_importer():
    write(Path("outdated.py"), "import warnings; warnings.warn('old', stacklevel=2)")
    write(Path("importer.py"), "import outdated")

    def work():
        with warnings.catch_warnings(record=True, action="always") as caught:
            import_here("importer")
        return caught[0].filename

    assert watched(work) == os.path.abspath("importer.py")


def load_by_hand():
    spec = importlib.util.spec_from_file_location("plugin", os.path.abspath("plugin.py"))
    spec.loader.exec_module(importlib.util.module_from_spec(spec))


def import_in_a_fork():
    child = multiprocessing.get_context("fork").Process(target=import_here, args=["plugin"])
    child.start()
    child.join()


def test_a_module_that_the_worker_does_not_import_is_an_ordinary_read():
    write(Path("plugin.py"), "")
    in_a_child = partial(subprocess.run, [sys.executable, "-BSc", "import plugin"])
    assert ("READ", "plugin.py") in local(events_of(in_a_child))
    assert ("READ", "plugin.py") in local(events_of(import_in_a_fork))
    assert os.listdir("__pycache__")  # So the next load has no need of the source.
    assert ("READ", "plugin.py") in local(events_of(load_by_hand))


def test_talking_to_another_program_is_network():
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
    ):
        udp.bind(("127.0.0.1", 0))
        tcp_address, udp_address = tcp.getsockname(), udp.getsockname()

        def send(method, *arguments):
            with socket.socket(type=socket.SOCK_DGRAM) as sender:
                getattr(sender, method)(*arguments, udp_address)

        def connect():
            with socket.create_server(("127.0.0.1", 0)):  # Its own listener is no excuse.
                socket.create_connection(tcp_address).close()

        for action, (host, port) in [
            (connect, tcp_address),
            (partial(send, "sendto", b"x"), udp_address),
            (partial(send, "sendmsg", [b"x"], [], 0), udp_address),
        ]:
            assert phrases(events_of(action), Action.NETWORK) == [f"{host}:{port}"]


def test_a_name_that_could_not_be_bound_is_not_the_workers_own():
    def work():
        with socket.socket(socket.AF_UNIX) as loser, socket.socket(socket.AF_UNIX) as client:
            with suppress(OSError):
                loser.bind("server")
            client.connect("server")

    with socket.create_server("server", family=socket.AF_UNIX):
        assert phrases(events_of(work), Action.NETWORK) == [os.path.abspath("server")]


def test_talking_to_itself_is_not_network():
    def work():
        for family, address in [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "own")]:
            server = socket.create_server(address, family=family)
            with server, socket.socket(family) as client:
                client.connect(server.getsockname())
                server.accept()[0].close()
        with socket.create_server(("127.0.0.1", 0)) as server:
            host = socket.gethostbyname("localhost")  # The C library asks nscd first.
            socket.create_connection((host, server.getsockname()[1])).close()
            server.accept()[0].close()
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind(("127.0.0.1", 0))
            udp.sendto(b"x", udp.getsockname())

    events = events_of(work)
    assert phrases(events, Action.NETWORK) == []
    assert phrases(events, Action.UNSEEN) == []


def test_accepting_a_client_from_outside_is_network():
    os.mkfifo("port")

    def serve():
        with socket.create_server(("127.0.0.1", 0)) as server:
            Path("port").write_text(str(server.getsockname()[1]))
            server.accept()[0].close()

    def connect():
        socket.create_connection(("127.0.0.1", int(Path("port").read_text()))).close()

    threading.Thread(target=connect, daemon=True).start()
    assert phrases(events_of(serve), Action.NETWORK) == ["a client that connected"]


def test_io_uring_is_refused():
    def set_up_ring():
        ctypes.CDLL(None, use_errno=True).syscall(425, 1, ctypes.create_string_buffer(120))
        return ctypes.get_errno()

    assert watched(set_up_ring) == errno.ENOSYS


def test_a_path_that_cannot_be_read_is_unseen():
    events = events_of(lambda: ctypes.CDLL(None).access(ctypes.c_void_p(8), 0))
    assert phrases(events, Action.UNSEEN) == ["makes a system call that could not be read"]


@only_x86_64
def test_a_call_of_another_abi_is_unseen():
    def call_as_i386():
        if os.fork() == 0:  # A kernel without that ABI kills the caller.
            code = mmap.mmap(-1, 16, prot=mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC)
            code.write(bytes.fromhex("b814000000 cd80 c3"))  # getpid, by `int 0x80`
            ctypes.CFUNCTYPE(None)(ctypes.addressof(ctypes.c_char.from_buffer(code)))()
            os._exit(0)
        if os.wait()[1] != 0:
            Path("no-i386").touch()

    as_x32 = events_of(lambda: ctypes.CDLL(None).syscall(0x40000000 + 39))
    assert "unknown system call" in phrases(as_x32, Action.UNSEEN)[0]
    as_i386 = events_of(call_as_i386)
    if os.path.exists("no-i386"):
        pytest.skip("This kernel does not run 32-bit code.")
    assert "another architecture" in phrases(as_i386, Action.UNSEEN)[0]


def verdict_of(program, architecture, number):
    """Run a filter as the kernel does, on a call whose arguments are all 1."""
    data = struct.pack("II7Q", number, architecture, 0, *[1] * 6)
    instructions = list(struct.iter_unpack("HBBI", program))
    position = loaded = 0
    while True:
        code, if_true, if_false, value = instructions[position]
        position += 1
        if code == 0x06:
            return {0x7FFF: "allow", 0x7FF0: "stop", 0x0005: "refuse"}[value >> 16]
        if code == 0x20:
            [loaded] = struct.unpack_from("I", data, value)
        else:
            holds = {0x15: loaded == value, 0x25: loaded > value, 0x45: loaded & value}[code]
            position += if_true if holds else if_false


@pytest.mark.parametrize("architecture", [calls.X86_64, calls.ARM64])
def test_each_architectures_filter_stops_exactly_its_table(architecture):
    program = seccomp.build_filter(architecture)
    table = calls.calls_by_number(architecture)
    assert len(table) == sum(call.numbers[architecture] is not None for call in calls.CALLS)
    for number in range(calls.HIGHEST_KNOWN_NUMBER + 1):
        expected = "allow"
        if number in table:
            expected = "refuse" if table[number].kind == "refused" else "stop"
        assert verdict_of(program, architecture, number) == expected
        assert verdict_of(program, architecture ^ 1, number) == "stop"


def test_a_fast_timer_disturbs_no_call():
    Path("file").touch()

    def work():
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        wrong_answers = 0
        while len(ticks) < 300:
            wrong_answers += not os.path.exists("file")
        signal.setitimer(signal.ITIMER_REAL, 0)
        return wrong_answers

    assert watched(work) == 0


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_works_and_is_watched(method):
    Path("file").write_text("abc")

    def work():
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.map(os.path.getsize, ["file"]) == [3]

    events = events_of(work)
    assert ("STAT", "file") in local(events)
    assert phrases(events, Action.NETWORK) == []
    assert phrases(events, Action.UNSEEN) == []


def test_job_control_stops_and_continues_a_child():
    def work():
        child = subprocess.Popen(["sh", "-c", "kill -STOP $$; exit 7"])
        _, stopped = os.waitpid(child.pid, os.WUNTRACED)
        with pytest.raises(subprocess.TimeoutExpired):
            child.wait(0.1)
        child.send_signal(signal.SIGCONT)
        return os.WSTOPSIG(stopped), child.wait()

    assert watched(work) == (signal.SIGSTOP, 7)


def test_children_that_are_killed_in_a_call_leave_nothing_unseen():
    def work():
        for _ in range(60):
            child = os.fork()
            while child == 0:
                os.path.exists("x" * 4096)  # The watcher spends most of its time reading this.
            time.sleep(0.003)
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)

    assert phrases(events_of(work), Action.UNSEEN) == []


def end_with(way):
    if way == "crash":
        ctypes.string_at(0)
    if way == "hang":
        Path("watcher").write_text(str(os.getppid()))
        time.sleep(PATIENCE)
    os._exit(way)


@pytest.mark.slow
def test_a_workers_death_is_told_as_without_a_watcher():
    with pytest.raises(StepError, match="exit code 7"):
        cached_map(end_with, [7], workers=ONE)
    with pytest.raises(StepError, match=r"(?s)SIGSEGV.*end_with"):
        cached_map(end_with, ["crash"], workers=ONE)


def test_a_timeout_leaves_no_watcher():
    with pytest.raises(StepTimeoutError):
        cached_map(end_with, ["hang"], workers=ONE, timeout=0.5)
    assert has_ended(Path("watcher").read_text())


def test_a_worker_does_not_outlive_its_watcher():
    def work():
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(PATIENCE)

    with pytest.raises(StepError, match="SIGKILL"):
        in_worker(work, "without its watcher")


PROGRAM = """
    import os, subprocess, sys
    from durable_local import cached_map

    def item(_):
        child = subprocess.Popen(["sleep", "600"], stdout=subprocess.DEVNULL)
        print(os.getppid(), os.getpid(), child.pid, flush=True)
        open("may-end").read()

    cached_map(item, [0])
"""


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT, None])
def test_no_watcher_is_left_when_the_caller_ends(ending):
    os.mkfifo("may-end")
    with started(write(Path("program.py"), PROGRAM)) as caller:
        watcher, worker, child = map(int, caller.stdout.readline().split())
        assert psutil.Process(watcher).ppid() == caller.pid
        assert "TracerPid:\t0\n" in Path(f"/proc/{caller.pid}/status").read_text()
        assert f"TracerPid:\t{watcher}\n" in Path(f"/proc/{child}/status").read_text()
        if ending is None:
            Path("may-end").write_text("")
        else:
            caller.send_signal(ending)
        caller.wait(PATIENCE)
    assert has_ended(worker)
    assert has_ended(child)
    assert has_ended(watcher)


@pytest.mark.slow
def test_a_daemon_outlives_the_caller_and_can_still_use_files():
    os.mkfifo("go")
    source = """
        import os, subprocess
        from durable_local import cached_map

        def item(_):
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            subprocess.run("(cat go > copy) &", shell=True, start_new_session=True, **quiet)
            return os.getppid()

        print(*cached_map(item, [0]))
    """
    watcher = int(python(write(Path("program.py"), source)).stdout)
    assert psutil.Process(watcher).status() != psutil.STATUS_ZOMBIE
    Path("go").write_text("still here")
    assert has_ended(watcher)
    assert Path("copy").read_text() == "still here"


def test_under_another_tracer_a_worker_runs_unwatched():
    source = """
        from durable_local import cached_map
        from durable_local._cache.watch.reader import open_kernel_reader

        def item(number):
            return number, open_kernel_reader("a test")

        print(cached_map(item, [1]))
    """
    write(Path("program.py"), source)
    run_program = partial(subprocess.check_output, [sys.executable, "program.py"], text=True)
    assert watched(run_program) == "[(1, None)]\n"


@pytest.fixture
def pool():
    made = Pool()
    made.reserve(Borrower(1, int))
    yield made
    made.shut_down()


def use(pool, group, purpose=""):
    launcher = None if group is None else launcher_for(group)
    process = pool.borrow(plan_launch(1, purpose, launcher), 1)
    pool.take_back(process)
    return process


def test_the_pool_knows_a_worker_by_its_own_id(pool):
    assert psutil.Process(use(pool, "stage").pid).parent().ppid() == os.getpid()


@pytest.mark.slow
def test_a_few_functions_stay_warm_beside_the_ordinary_workers(pool):
    groups = [None, *map(str, range(MAX_WARM_GROUPS))]
    processes = [use(pool, group) for group in groups]
    assert [use(pool, group) for group in groups] == processes
    use(pool, "one too many")
    assert has_ended(processes.pop(1).pid)
    assert all(process.is_alive() for process in processes)


def test_a_functions_stale_workers_are_retired(pool):
    pool.reserve(Borrower(4, int))
    stale = use(pool, "stage", "first")
    use(pool, "stage", "second")
    assert has_ended(stale.pid)
