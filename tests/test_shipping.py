"""From the source to Lambda: wheels, git URLs, the zip, the runtime client and the template."""

import json
import platform
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from importlib.metadata import PathDistribution

import pytest
from packaging.requirements import Requirement

from support import EXAMPLES, ROOT
from support.command_line import cli
from support.emulator import MAIN, emulating
from support.installing import NEEDS, uv, with_requirements
from support.manual_pages import README, blocks
from support.processes import python, write
from support.runtime_client import lambda_runtime, on_linux


@pytest.mark.slow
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
        durable = partial(
            subprocess.run, capture_output=True, text=True, executable=tmp_path / "env/bin/durable"
        )
        assert "version 0." in durable(["durable", "--version"]).stdout
        assert "needs durable-aws" in durable(["durable", "list", "--aws", "f"]).stderr
        refused = durable(["durable", "build", "job.py"], cwd=tmp_path)
        assert "needs durable-aws, which is not installed" in refused.stderr


@pytest.mark.parametrize("name", NEEDS)
def test_a_wheel_describes_itself_and_pins_its_siblings(name, repository):
    (wheel,) = repository.glob(f"dist/{name.replace('-', '_')}-*.whl")
    about = PathDistribution(
        next(e for e in zipfile.Path(wheel).iterdir() if "dist-info" in e.name)
    )
    assert about.read_text("licenses/LICENSE") == (ROOT / "LICENSE").read_text()
    assert about.metadata["Summary"]
    assert about.metadata["Description"].startswith(f"# {name}")
    assert "Typing :: Typed" in about.metadata.get_all("Classifier")
    for required in map(Requirement, about.requires or ()):
        assert required.name not in NEEDS or str(required.specifier) == f"=={about.version}"


@pytest.mark.slow
def test_the_readmes_install_command_needs_no_index_for_our_names(repository, offline, tmp_path):
    (command,) = (each for each in blocks(README, "sh") if each.startswith("pip install ./"))
    uv(offline, "venv", "--python", sys.executable, tmp_path, cwd=tmp_path)
    # pip knows nothing of uv's workspace, so uv must not use it either.
    uv(offline, *command.split(), "--no-sources", "--python", tmp_path, cwd=repository)
    computation, workflow = blocks(README, "python")

    write(tmp_path / "primes.py", computation)
    run = [tmp_path / "bin/python", "primes.py", "1000"]
    assert subprocess.check_output(run, cwd=tmp_path) == b"[168]\n"

    write(tmp_path / "refund.py", workflow)
    durable = tmp_path / "bin/durable"
    waiting = subprocess.run([durable, "run", "refund.py", "--name", "r1"], cwd=tmp_path)
    assert waiting.returncode == 3
    answer = [durable, "callback", "succeed", "r1", "approval", "--result", "yes"]
    subprocess.run(answer, cwd=tmp_path, check=True)
    assert subprocess.check_output([durable, "resume", "r1"], cwd=tmp_path) == b'"refunded 25"\n'


@pytest.mark.slow
def test_uv_adds_the_packages_of_a_clone(repository, offline, tmp_path):
    uv(offline, "init", "--bare", "--python", sys.executable, cwd=tmp_path)
    uv(offline, "add", *repository.glob("packages/durable-*"), cwd=tmp_path)
    assert "version 0." in uv(offline, "run", "durable", "--version", cwd=tmp_path)


@pytest.fixture(scope="module")
def task(offline, tmp_path_factory):
    """The unpacked zip of an example, and of a job of our own."""
    folder = tmp_path_factory.mktemp("zip")
    write(folder / "job.py", JOB)
    arch = "x86_64" if platform.machine() == "x86_64" else "arm64"
    options = "--include", EXAMPLES / "fan_out.py", "--arch", arch, "--output", "f.zip"
    cli("build", "job.py", *options, cwd=folder, env=offline)
    shutil.unpack_archive(folder / "f.zip", folder / "task")
    return folder / "task"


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


@pytest.mark.slow
@on_linux
def test_a_process_map_runs_cold_and_warm_under_the_runtime_client(task, tmp_path, monkeypatch):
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


@pytest.mark.slow
@on_linux
def test_the_documented_zip_holds_what_it_needs_and_runs(task, tmp_path, monkeypatch):
    assert {path.name for path in task.glob("durable_*") if "-" not in path.name} == {
        *("durable_aws", "durable_core", "durable_parallel", "durable_runtime")
    }
    compiled = list(task.rglob("*.pyc"))
    assert len(compiled) == len(list(task.rglob("*.py")))
    assert {file.read_bytes()[4] for file in compiled} == {3}  # the flag for a checked hash
    with (
        emulating({MAIN: None}, monkeypatch) as emulator,
        lambda_runtime(task, "fan_out.handler", tmp_path / "log") as emulator.functions[MAIN],
    ):
        state, _ = emulator.execute({"stop": 1000, "piece_size": 100, "machines": 3})
    assert state.get("Result") == "168", state.get("Error")


@pytest.mark.slow
def test_the_templates_pass_cfn_lint():
    templates = [EXAMPLES / "template.yaml", EXAMPLES / "queue" / "template.yaml"]
    linted = python("-c", "from cfnlint.runner import main; main()", *templates)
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


@pytest.mark.slow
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
