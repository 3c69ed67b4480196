"""`durable build`, in a user's own project, with no index."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile

import boto3
import pytest

from durable_local import Run
from durable_local._build import archive
from durable_local._runs.deployment import Deployment
from support import ROOT
from support.commands import cli
from support.emulator import MAIN, emulating
from support.installing import NEEDS, uv
from support.pages import blocks
from support.processes import write
from support.runtime_client import lambda_runtime, on_linux
from support.servers import serving

ARCH = "x86_64" if platform.machine() == "x86_64" else "arm64"
HANDLER = "from durable_runtime import durable\nhandler = durable(lambda event, ctx: 1)\n"


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder / name, text)
    return folder


def library(folder, name, requires=""):
    about = f"{name}-1.dist-info"
    with zipfile.ZipFile(wheel := folder / f"{name}-1-py3-none-any.whl", "w") as files:
        files.writestr(f"{name}.py", "")
        files.writestr(
            f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n{requires}"
        )
        files.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
        files.writestr(f"{about}/RECORD", "")
    return wheel


def test_the_zip_has_the_package_its_neighbours_and_its_libraries_and_no_secret(offline, tmp_path):
    project = {
        "pyproject.toml": '\ufeff[project]\r\nname = "shop"\r\n'
        'dependencies = ["Durable_Local @ git+https://127.0.0.1:1/x", "click>=8"]\r\n',
        "src/shop/__init__.py": "",
        "src/shop/jobs/__init__.py": "",
        "src/shop/jobs/nightly.py": "import helpers, absent\n" + HANDLER.replace("handler", "main"),
        "src/shop/prices.csv": "1,2",
        "src/shop/.env": "SECRET=1",
        "src/shop/prod.env": "SECRET=1",
        "src/shop/.git/config": "",
        "src/shop/.durable/runs.db": "",
        "src/shop/env/pyvenv.cfg": "",
        "src/helpers.py": "def f():\n    import deeper",
        "src/deeper.py": "",
        "src/unrelated.py": "",
    }
    lay_out(tmp_path, project)
    (tmp_path / "src/shop/loop").symlink_to(tmp_path / "src/shop")
    (tmp_path / "src/shop/prices.csv").chmod(0o600)
    shared = library(tmp_path, "shared", "Requires-Dist: durable-parallel\n")
    asked = []
    with serving(lambda request: asked.append(request.path) or (404, b"", {})) as index:
        env = offline | {"UV_DEFAULT_INDEX": index, "PYTHONPYCACHEPREFIX": str(tmp_path / "pyc")}
        options = "--arch", ARCH, "--with", f"./{shared.name}"
        done = cli("build", "shop.jobs.nightly:main", *options, cwd=tmp_path, env=env, umask=0o077)
    assert "/click/" in asked
    assert not [path for path in asked if "durable" in path]
    assert "Handler: shop.jobs.nightly.main" in done.stdout
    assert f"Runtime: python{archive.PYTHON}" in done.stdout
    assert "nightly.py imports absent" in done.stderr
    assert ("Lambda manages only" in done.stderr) == (sys.version_info < (3, 13))

    with zipfile.ZipFile(tmp_path / "dist/function.zip") as built:
        entries = built.infolist()
    assert all(each.external_attr >> 16 & 0o044 == 0o044 for each in entries)
    names = [each.filename for each in entries]
    assert sum(name.endswith(".pyc") for name in names) == sum(n.endswith(".py") for n in names)
    assert [name for name in names if name.startswith("shop/") and "__pycache__" not in name] == [
        *("shop/__init__.py", "shop/jobs/__init__.py", "shop/jobs/nightly.py", "shop/prices.csv")
    ]
    top = {name.partition("/")[0] for name in names}
    assert top >= {"helpers.py", "deeper.py", "click", "boto3", "shared.py", "durable_parallel"}
    assert not top & {"unrelated.py", "durable_local", "rich", "bin"}
    assert not [name for name in names if name.endswith("direct_url.json")]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "Cannot use app.py"),
        ({"app.py": "x = 1"}, "no handler named 'handler'"),
        (
            {"app.py": "import other\n" + HANDLER, "other.py": "def ("},
            "other.py cannot be compiled",
        ),
        ({"app.py": HANDLER, "pyproject.toml": "[project"}, "pyproject.toml cannot be read"),
        (
            {"app.py": HANDLER, "pyproject.toml": '[project]\ndependencies = ["no-such-library"]'},
            "The libraries cannot be installed",
        ),
        (
            {
                "app.py": HANDLER,
                "pyproject.toml": '[project]\ndependencies = ["mine"]\n'
                '[tool.uv.sources]\nmine = { path = "../mine" }',
            },
            "mine comes from tool.uv.sources",
        ),
    ],
)
def test_a_failed_build_says_why_and_keeps_the_last_zip(offline, tmp_path, files, cause):
    lay_out(tmp_path, files | {"dist/function.zip": "the last"})
    assert cause in cli("build", "app.py", cwd=tmp_path, env=offline, code=2).stderr
    assert (tmp_path / "dist/function.zip").read_text() == "the last"


@pytest.mark.parametrize(
    ("limit", "warning"), [("_UPLOAD_BYTES", "through S3"), ("_UNZIPPED_BYTES", "It unzips to")]
)
def test_a_zip_past_a_limit_is_warned_of(tmp_path, monkeypatch, limit, warning):
    monkeypatch.setattr(archive, limit, 10)
    monkeypatch.setattr(archive, "_install", lambda *given: None)
    warnings = []
    source = write(tmp_path / "app.py", "x = 'more than ten bytes'")
    archive.build_zip([source], [], ARCH, tmp_path / "f.zip", warnings.append)
    assert warning in warnings[-1]


@on_linux
def test_the_manual_leads_from_an_empty_folder_to_a_running_function(
    repository, offline, tmp_path, monkeypatch
):
    page = ROOT / "docs" / "deploying.md"
    project = tmp_path / "orders"
    project.mkdir()
    uv(offline, "venv", "--python", sys.executable, cwd=project)
    urls = [f"git+{repository.as_uri()}#subdirectory=packages/{name}" for name in NEEDS]
    uv(offline, "pip", "install", "--python", ".venv", *urls, cwd=project)
    for code in (*blocks(page, "toml"), *blocks(page, "python")):
        write(project / re.match(r"# (\S+)\n", code)[1], code)
    path = f"{project / '.venv/bin'}{os.pathsep}{os.environ['PATH']}"

    def follow(step, **env):
        (block,) = (each for each in blocks(page, "sh") if step in each)
        script = block.replace("orders:live", f"'{MAIN}:$LATEST'").replace("arm64", ARCH)
        script = re.sub(r"--aws orders\b", f"--aws {MAIN}", script)
        # Exit code 3 means that a run is waiting.
        script = "".join(f"{line} || [ $? = 3 ]\n" for line in script.splitlines())
        options = {"cwd": project, "env": offline | {"PATH": path} | env, "text": True}
        done = subprocess.run(["sh", "-ec", script], capture_output=True, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout + done.stderr

    assert "Handler: orders.handler" in follow("durable build")
    shutil.unpack_archive(project / "dist/function.zip", task := tmp_path / "task")
    with (
        emulating({MAIN: None}, monkeypatch) as emulator,
        lambda_runtime(task, "orders.handler", tmp_path / "log") as emulator.functions[MAIN],
        serving(emulator.front) as url,
    ):
        assert "It is waiting for a callback" in follow("run --aws", AWS_ENDPOINT_URL=url)
        assert "The code matches" in follow("durable replay", AWS_ENDPOINT_URL=url)
        assert "Sent to approval" in follow("callback succeed o1", AWS_ENDPOINT_URL=url)
        source = Deployment(MAIN, boto3.client("lambda", endpoint_url=url)).find("o1")
        finished = Run("o1", source).resume()
    assert finished.result == {"total": 30, "approved_by": "ann"}
