import json
import os
import pty
import re
import signal
from contextlib import suppress
from html.parser import HTMLParser

import pytest

from support import EXAMPLES, PATIENCE
from support.command_line import HEADER, cli, suggested
from support.command_line import cli as durable
from support.processes import has_ended, started, write

ORDER = EXAMPLES / "order_approval.py", "--input", '{"id": "A7", "total": "250.00"}'
# Items from the 20th on wait for the flag, so the job is halfway when two of them say so.
HALFWAY_JOB = """
    def item(n):
        Tally("tally")(n)
        if n >= 20:
            print("waiting", os.getpid(), flush=True)
            Flag("flag-0").wait()
        return n

    @durable
    def handler(event, ctx):
        return sum(dp.map_steps(ctx, item, range(40), name="m", workers=dp.Processes(2)).results())
"""


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def job(tmp_path):
    return lambda source, name="job.py": write(tmp_path / name, HEADER + source).name


@pytest.fixture
def echo(job):
    return job(
        "\n    handler = durable(lambda event, ctx: print('noise') or ctx.step(lambda: event))"
    )


def as_json(*arguments):
    return json.loads(durable(*arguments, "--json").stdout)


def busy_workers(process):
    lines = (line for line in process.stderr if line.startswith("waiting"))
    return [next(lines).split()[1] for _ in range(2)]


def test_the_result_alone_goes_to_stdout(echo):
    done = durable("run", echo, "--input", '{"a": "größe"}')
    assert json.loads(done.stdout) == {"a": "größe"}
    assert "noise" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_an_input_file_may_be_saved_by_any_editor(echo, tmp_path, encoding):
    (tmp_path / "in.json").write_bytes('{\r\n"a": "größe"}\r\n'.encode(encoding))
    assert json.loads(durable("run", echo, "--input", "@in.json").stdout) == {"a": "größe"}


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        ("run missing.py", "Cannot read missing.py"),
        ("run job.py:other", "no handler named 'other'"),
        ("run job.py:Retry", "not a durable handler"),
        ("run broken.py", "line 1: ModuleNotFoundError"),
        ("run job.py --input {", "--input is not valid JSON"),
        ("run job.py --input @missing.json", "Cannot read missing.json"),
        ("run job.py --store job.py", "is not a store"),
        ("show nobody", "no run named 'nobody'"),
        ("advance nobody soon", "not a duration"),
        ("replay list.json job.py", "not an execution's history"),
    ],
)
def test_bad_usage_gets_one_line(echo, tmp_path, command, reason):
    write(tmp_path / "broken.py", "import nothing_of_this_name")
    write(tmp_path / "list.json", "[1]")
    (line,) = durable(*command.split(), code=2).stderr.splitlines()
    assert reason in line


def test_a_known_name_with_another_input_is_refused(echo):
    durable("run", echo, "--name", "j", "--input", "1")
    assert "different input" in durable("run", echo, "--name", "j", "--input", "2", code=2).stderr


@pytest.mark.slow
def test_a_killed_run_leaves_no_worker_and_goes_on_where_it_was(job, new_flag, tally):
    flag, command = new_flag(), ("run", job(HALFWAY_JOB), "--name", "j")
    with started("-m", "durable_local", *command) as process:
        workers = busy_workers(process)
        assert as_json("show", "j")["state"] == "running"
        assert any("20/40 done" in durable("show", "j").stdout for _ in range(PATIENCE))
        assert "in use" in durable(*command, code=2).stderr
        process.kill()
        assert all(map(has_ended, workers))
    assert [run["state"] for run in as_json("list")] == ["interrupted"]
    assert "20/40 done" in durable("show", "j").stdout
    flag.set()
    assert durable(*command).stdout == "780\n"
    assert len(tally.marks) == 42


@pytest.mark.slow
def test_ctrl_c_stops_the_workers_and_says_how_to_resume(job, new_flag):
    flag, command = new_flag(), ("run", job(HALFWAY_JOB), "--store", "my runs.db")
    hear_ctrl_c = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with started("-m", "durable_local", *command, preexec_fn=hear_ctrl_c) as process:
        workers = busy_workers(process)
        process.send_signal(signal.SIGINT)
        said = process.stderr.read()
        assert (process.wait(), "Traceback" in said) == (130, False)
    assert all(map(has_ended, workers))
    flag.set()
    assert durable(*suggested(said)[0]).stdout == "780\n"


def test_a_run_can_be_stopped_from_a_second_terminal(job, new_flag):
    flag = new_flag()
    with started("-m", "durable_local", "run", job(HALFWAY_JOB), "--name", "j") as process:
        busy_workers(process)
        durable("rm", "j", code=2)
        durable("stop", "j")
        flag.set()
        process.communicate()
        assert process.returncode == 1
    assert as_json("show", "j")["status"] == "STOPPED"
    durable("rm", "j")
    assert as_json("list") == []


@pytest.mark.slow
def test_a_waiting_run_prints_the_commands_that_answer_it(tmp_path):
    answer, resume = suggested(durable("run", *ORDER, "--name", "-my order", code=3).stderr)
    durable(*resume, code=3)
    durable(*(word.replace("TEXT", '{"approved": true, "by": "me"}') for word in answer))
    assert json.loads(durable(*resume).stdout)["by"] == "me"


@pytest.mark.slow
def test_callbacks_can_fail_and_time_out():
    for name in "ab":
        durable("run", *ORDER, "--name", name, code=3)
    durable("callback", "heartbeat", "a", "approval")
    assert "'approval'" in durable("callback", "fail", "a", "other", code=2).stderr
    durable("callback", "fail", "a", "approval", "--result", "out of stock")
    assert (
        "approval: failed (CallbackFailed: out of stock)" in durable("resume", "a", code=1).stderr
    )
    durable("advance", "b", "2d 23h", code=3)
    assert json.loads(durable("advance", "b", "1h").stdout) == {"status": "expired"}


def test_an_invoked_function_is_remembered(job):
    other = job("\n    def plain(event, context): return event * 2", "other.py")
    body = """
    @durable
    def handler(event, ctx):
        return ctx.invoke("f", ctx.create_callback(name="c").result())
    """
    durable("run", job(body), "--function", f"f={other}:plain", "--name", "j", code=3)
    durable("callback", "succeed", "j", "c", "--result", "ab")
    assert durable("resume", "j").stdout == '"abab"\n'


HOSTILE = "\x1b[31m[bold]<script>alert(1)</script>"
FAILING_MAP = f"""
    @durable
    def handler(event, ctx):
        ctx.step(lambda: {HOSTILE!r}, name={HOSTILE!r})
        options = dict(name="m", retry=Retry(2), completion=dp.Completion())
        dp.map_steps(ctx, lambda n: 1 / (n - 7), range(40), **options).results()
"""


@pytest.mark.slow
def test_show_folds_a_map_and_prints_one_operation(job):
    assert "ZeroDivisionError" in durable("run", job(FAILING_MAP), "--name", "j", code=1).stderr
    tree = durable("show", "j").stdout
    assert "39/40 done, 1 failed" in tree
    assert re.search(r"\[7\]  failed  step, 2 attempts, .*ZeroDivisionError", tree)
    assert len(tree.splitlines()) < 8 < 40 < len(durable("show", "j", "--all").stdout.splitlines())
    assert durable("show", "j", "m[8]").stdout == "1.0\n"
    assert "1 / (n - 7)" in durable("show", "j", "m[7]").stdout
    assert as_json("show", "j", "m[7]")["error"]["error_type"] == "ZeroDivisionError"


@pytest.mark.slow
def test_users_text_stays_text(job, tmp_path):
    outputs = [durable("run", job(FAILING_MAP), "--name", "<b>j", code=1).stderr]
    for command in (["show", "--timeline", "t.html"], ["history"]):
        outputs.append(durable(*command, "<b>j").stdout)
    for output in outputs:
        assert "\x1b" not in output
        assert "[bold]<script>" in output

    tags = set()
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.add(tag)
    parser.feed(page := (tmp_path / "t.html").read_text(encoding="utf-8"))
    assert "script" not in tags
    assert "&lt;b&gt;j" in page
    assert "http" not in page


@pytest.mark.slow
def test_a_terminal_gets_a_live_bar_and_a_log_gets_plain_lines(job):
    body = "\n    handler = durable(lambda e, c: dp.map_steps(c, time.sleep, [0.1] * 12, name='m', "
    command = "run", job(body + "workers=dp.Threads(1)).success_count)")
    plain = durable(*command).stderr
    assert "\x1b" not in plain
    assert re.search(r"m: succeeded, 12/12, [\d.]+/s", plain)

    screen, terminal = pty.openpty()
    with started("-m", "durable_local", *command, stderr=terminal, env={"TERM": "xterm"}):
        os.close(terminal)
        drawn = b""
        with suppress(OSError):  # how Linux says that the other side has closed
            while data := os.read(screen, 4096):
                drawn += data
    os.close(screen)
    assert re.search(r"━.*\d+/12, [\d.]+/s, [\d.]+ s left", drawn.decode())


REPLAYED = """
    @durable
    def handler(event, ctx):
        ctx.step(Tally("tally"), name="first")
        ctx.run_in_child_context(lambda child: child.step(Tally("tally"), name="inner"), name="c")
        dp.map_steps(ctx, Tally("tally"), "ab", name="m")
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("", "", None),
        ('"inner"', '"renamed"', "c/renamed"),
        ("dp.map_steps(", "# dp.map_steps(", "m: the history has this operation"),
        ('"ab"', '"abc"', "2 items"),
    ],
)
def test_replay_checks_the_code_and_runs_no_step(job, tmp_path, tally, old, new, complaint):
    durable("run", job(REPLAYED), "--name", "j")
    (tmp_path / "h.json").write_text(durable("history", "j", "--json").stdout, encoding="utf-16")
    today = job(REPLAYED.replace(old, new))
    said = durable("replay", "h.json", today, code=1 if complaint else 0).stderr
    assert (complaint or "matches") in said
    assert len(tally.marks) == 4


@pytest.mark.slow
def test_a_bug_in_every_item_shows_once_and_the_map_does_not_look_well(job):
    target = job("""
    handler = durable(lambda e, ctx: dp.map_steps(ctx, lambda n: nope, range(200), name="m") and 1)
    """)
    output = cli("run", target, "--name", "r", "--skip-waits").stderr
    assert len(output.splitlines()) < 40
    assert output.count("Traceback") == 1
    assert output.index("Traceback") < output.index("The same NameError was raised")
    (last,) = (line for line in output.splitlines() if line.startswith("m: ended"))
    assert "left" not in last
    assert "! m  ended" in cli("show", "r").stdout
    for again in (("run", target, "--name", "r"), ("resume", "r")):
        assert "nothing ran" in cli(*again).stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("alter", "reason"),
    [
        (lambda events: {"Events": events[:3], "NextMarker": "3"}, "page of it is missing"),
        (lambda events: events[:1] + events[3:], "page of it is missing"),
        (
            lambda events: json.loads(
                json.dumps(events).replace("[1]", '{\\"t\\":\\"t\\",\\"v\\":[]}')
            ),
            "AWS's SDK wrote",
        ),
    ],
)
def test_replay_says_when_it_cannot_judge(job, tmp_path, alter, reason):
    cli("run", job("\n    handler = durable(lambda e, c: len(c.step(lambda: [1])))"), "--name", "r")
    events = json.loads(cli("history", "r", "--json").stdout)
    (tmp_path / "history.json").write_text(json.dumps(alter(events)))
    assert reason in cli("replay", "history.json", "job.py", code=2).stderr
