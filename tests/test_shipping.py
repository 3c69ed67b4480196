"""From the source to Lambda: wheels, git URLs, the zip, the runtime client and the template."""

import json
import os
import platform
import queue
import shutil
import subprocess
import sys
import time
import zipfile
from contextlib import contextmanager
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import EXAMPLES, PATIENCE, ROOT
from support.emulator import MAIN, emulating
from support.pages import README, blocks
from support.processes import AS_ON_LAMBDA, python, started, write
from support.servers import serving

ARN = f"arn:aws:lambda:us-east-1:123456789012:function:{MAIN}"
NEEDS = {
    "durable-core": set(),
    "durable-runtime": {"durable-core"},
    "durable-aws": {"durable-core", "boto3"},
    "durable-parallel": {"durable-core", "cloudpickle"},
    "durable-local": {"durable-core", "durable-runtime", "click", "rich"},
}


def with_requirements(names):
    """`names`, and all that the libraries among them require in turn."""
    found = set(names)
    for name in found - NEEDS.keys():
        required = map(Requirement, distribution(name).requires or ())
        applying = (each for each in required if not each.marker or each.marker.evaluate())
        found |= with_requirements(canonicalize_name(each.name) for each in applying)
    return found


@pytest.fixture(scope="module")
def offline(tmp_path_factory):
    """Settings under which uv sees only wheels made from this environment's own libraries."""
    folder = tmp_path_factory.mktemp("libraries")
    for name in with_requirements(set().union(*NEEDS.values())) - NEEDS.keys():
        library = distribution(name)
        wheel = folder / f"{name.replace('-', '_')}-{library.version}-py3-none-any.whl"
        with zipfile.ZipFile(wheel, "w") as archive:
            for file in library.files:
                if file.parts[0] != ".." and file.suffix != ".pyc":
                    archive.write(file.locate(), str(file))
    index = tmp_path_factory.mktemp("empty-index")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
    return inherited | {
        "UV_DEFAULT_INDEX": index.as_uri(),
        "UV_FIND_LINKS": str(folder),
        "UV_CACHE_DIR": str(tmp_path_factory.mktemp("cache")),
        "UV_NO_CONFIG": "1",
        "UV_PYTHON_DOWNLOADS": "never",
    }


def uv(env, *arguments, cwd):
    command = [os.environ.get("UV", "uv"), *map(str, arguments)]
    return subprocess.check_output(command, env=env, cwd=cwd, text=True)


@pytest.fixture(scope="module")
def repository(tmp_path_factory, offline):
    """A git repository of the source as it stands, with its wheels in dist/."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "packages", folder / "packages")
    shutil.copy(ROOT / "pyproject.toml", folder)
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m source"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    for name in NEEDS:
        uv(offline, "build", "--wheel", "--out-dir", "dist", f"packages/{name}", cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.parametrize("name", NEEDS)
def test_a_package_installs_alone(name, source, repository, offline, tmp_path):
    module = name.replace("-", "_")
    wanted = [f"git+{repository.as_uri()}#subdirectory=packages/{name}"]
    if source == "wheel":
        wanted = [*repository.glob(f"dist/{module}-*.whl"), "--find-links", repository / "dist"]
        wanted += ["--find-links", offline["UV_FIND_LINKS"]]
    uv(offline, "venv", "--python", sys.executable, "env", cwd=tmp_path)
    uv(offline, "pip", "install", "--python", "env", *wanted, cwd=tmp_path)

    listed = uv(offline, "pip", "list", "--python", "env", "--format=json", cwd=tmp_path)
    assert {each["name"] for each in json.loads(listed)} == {name, *with_requirements(NEEDS[name])}
    assert list(tmp_path.glob(f"env/lib/*/site-packages/{module}/py.typed"))
    subprocess.run([tmp_path / "env/bin/python", "-c", f"from {module} import *"], check=True)
    if name == "durable-local":
        write(
            tmp_path / "job.py", "from durable_runtime import *\nhandler = durable(lambda e, c: 7)"
        )
        output = subprocess.check_output(
            [tmp_path / "env/bin/durable", "run", "job.py"], cwd=tmp_path
        )
        assert output == b"7\n"


def test_the_readmes_install_command_needs_no_index_for_our_names(repository, offline, tmp_path):
    (command,) = (each for each in blocks(README, "sh") if each.startswith("pip install ./"))
    uv(offline, "venv", "--python", sys.executable, tmp_path, cwd=tmp_path)
    # pip knows nothing of uv's workspace, so uv must not use it either.
    uv(offline, *command.split(), "--no-sources", "--python", tmp_path, cwd=repository)
    write(tmp_path / "words.py", blocks(README, "python")[0])
    (tmp_path / "notes").mkdir()
    write(tmp_path / "notes" / "a.md", "one two three")
    run = [tmp_path / "bin/durable", "run", "words.py", "--input", '{"root": "notes"}']
    assert subprocess.check_output(run, cwd=tmp_path) == b"3\n"


def build_zip(offline, handler, folder):
    arch = "x86_64" if platform.machine() == "x86_64" else "arm64"
    command = [ROOT / "tools/build_zip.py", handler, "--arch", arch, "--output", folder / "f.zip"]
    subprocess.run([sys.executable, *command], env=offline, check=True)
    shutil.unpack_archive(folder / "f.zip", folder / "task")
    return folder / "task"


@contextmanager
def lambda_runtime(task_root, handler, log):
    """Lambda's real runtime client, and the API that it polls. Yields a function to invoke it."""
    events, responses = queue.Queue(), {}  # by request id, since invocations overlap

    def api(request):
        if not request.path.endswith("/next"):
            *_, request_id, kind = request.path.split("/")
            responses[request_id].put((kind, request.json))
            return 202, {}, {}
        if (waiting := events.get()) is None:
            return None
        event, context = waiting
        headers = {
            "Lambda-Runtime-Aws-Request-Id": context.aws_request_id,
            "Lambda-Runtime-Deadline-Ms": int(1000 * (time.time() + 900)),
            "Lambda-Runtime-Invoked-Function-Arn": ARN,
            "Content-Type": "application/json",
        }
        return 200, event, headers

    def invoke(event, context):
        response = responses[context.aws_request_id] = queue.Queue()
        events.put((event, context))
        kind, body = response.get(timeout=PATIENCE)
        if kind == "error":
            raise RuntimeError(body)
        return body

    with serving(api) as url, log.open("w") as output:
        env = {
            "AWS_LAMBDA_RUNTIME_API": url.removeprefix("http://"),
            "AWS_LAMBDA_FUNCTION_VERSION": "$LATEST",
            "AWS_LAMBDA_FUNCTION_MEMORY_SIZE": "3538",
            "AWS_LAMBDA_LOG_FORMAT": "JSON",
            "AWS_LAMBDA_LOG_LEVEL": "INFO",
            "PYTHONPATH": os.pathsep.join([str(task_root), AS_ON_LAMBDA]),
        }
        with started("-m", "awslambdaric", handler, cwd=task_root, env=env, stdout=output):
            yield invoke
        events.put(None)


on_linux = pytest.mark.skipif(sys.platform != "linux", reason="Lambda's runtime client needs Linux")
JOB = """
    import os

    import durable_parallel as dp
    from durable_runtime import durable

    def item(ctx, label):
        ctx.logger.info("%s in %s", label, ctx.lambda_context.aws_request_id)
        return os.getpid(), dp.__file__

    @durable
    def handler(event, ctx):
        cold = dp.map(ctx, item, ["cold"] * 4, workers=dp.Processes(2)).results()
        ctx.wait(1)
        return os.getpid(), cold, dp.map(ctx, item, ["warm"] * 4, workers=dp.Processes(2)).results()
"""


@on_linux
def test_a_process_map_runs_cold_and_warm_under_the_runtime_client(offline, tmp_path, monkeypatch):
    task = build_zip(offline, write(tmp_path / "job.py", JOB), tmp_path)
    with (
        emulating({MAIN: None}, monkeypatch) as emulator,
        lambda_runtime(task, "job.handler", tmp_path / "log") as emulator.functions[MAIN],
    ):
        state, _ = emulator.execute({})
    parent, cold, warm = json.loads(state["Result"])
    assert {pid for pid, _ in cold} == {pid for pid, _ in warm}
    assert len({pid for pid, _ in cold} - {parent}) == 2
    assert all(file.startswith(str(task)) for _, file in cold)

    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    ours = [line for line in lines if line["logger"] == "durable"]
    assert [line["message"][:4] for line in ours] == ["cold"] * 4 + ["warm"] * 4
    assert all(line["message"].endswith(f" in {line['requestId']}") for line in ours)
    assert len({line["requestId"] for line in ours}) == 2


@on_linux
def test_the_documented_zip_holds_what_it_needs_and_runs(offline, tmp_path, monkeypatch):
    task = build_zip(offline, EXAMPLES / "fan_out.py", tmp_path)
    assert {path.name for path in task.glob("durable_*") if "-" not in path.name} == {
        *("durable_aws", "durable_core", "durable_parallel", "durable_runtime")
    }
    compiled = list(task.rglob("*.pyc"))
    assert len(compiled) == len(list(task.rglob("*.py")))
    assert {file.read_bytes()[4] for file in compiled} == {1}  # the flag for an unchecked hash
    with (
        emulating({MAIN: None}, monkeypatch) as emulator,
        lambda_runtime(task, "fan_out.handler", tmp_path / "log") as emulator.functions[MAIN],
    ):
        state, _ = emulator.execute({"stop": 1000, "leaf_size": 300})
    assert state.get("Result") == "168", state.get("Error")


def test_the_template_passes_cfn_lint():
    linted = python("-c", "from cfnlint.runner import main; main()", EXAMPLES / "template.yaml")
    assert (linted.returncode, linted.stdout.strip()) == (0, "")


def test_the_lock_filter_keeps_versions_and_drops_addresses():
    lock = (ROOT / "uv.lock").read_text()
    command = [sys.executable, ROOT / "tools/neutral_lock.py"]
    neutral = subprocess.check_output(command, input=lock, text=True)
    assert "://" not in neutral
    assert neutral.count("\nversion = ") == lock.count("\nversion = ") > 50


FAILING = """
    import sys

    import durable_parallel as dp
    from durable_runtime import durable

    def has_boto3(_):
        return "boto3" in sys.modules

    @durable
    def handler(event, ctx):
        ctx.step(lambda info: info.logger.info("in a step"), name="s")
        in_worker = dp.map_steps(ctx, has_boto3, [0], workers=dp.Processes(1)).results()
        raise ValueError(at_init, *in_worker)

    at_init = has_boto3(0)
"""


@on_linux
def test_the_console_finds_our_lines_and_a_failure_is_among_them(tmp_path, monkeypatch):
    write(tmp_path / "job.py", FAILING)
    with (
        emulating({MAIN: None}, monkeypatch) as emulator,
        lambda_runtime(tmp_path, "job.handler", tmp_path / "log") as emulator.functions[MAIN],
    ):
        state, _ = emulator.execute({})
    assert state["Error"]["ErrorMessage"] == "(True, False)"  # where boto3 was loaded
    lines = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    step, failure = (line for line in lines if "executionArn" in line)
    assert (step["operationName"], step["attempt"], len(step["operationId"])) == ("s", 1, 64)
    assert (failure["level"], failure["executionArn"]) == ("ERROR", state["DurableExecutionArn"])
    assert "raise ValueError(at_init" in failure["message"]
