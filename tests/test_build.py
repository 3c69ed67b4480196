"""`durable build`, in a user's own project, with no index."""

import os
import platform
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import boto3
import pytest
from click.testing import CliRunner

from durable_core.extend.hosts import distribution_of, is_own_file
from durable_local import Run
from durable_local._cli import main
from durable_local._cloud.deployment import Deployment
from durable_local._zip import archive, libraries, trimming
from support import ROOT
from support.command_line import cli
from support.emulator import MAIN, emulating
from support.http_servers import serving
from support.installing import uv
from support.manual_pages import blocks
from support.processes import python, write
from support.runtime_client import lambda_runtime, on_linux

ARCH = "x86_64" if platform.machine() == "x86_64" else "arm64"
HANDLER = "from durable_runtime import durable\nhandler = durable(lambda event, ctx: 1)\n"


def lay_out(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write(folder / name, text)
    return folder


def project_file(name, *dependencies):
    backend = '[build-system]\nrequires = ["uv_build"]\nbuild-backend = "uv_build"\n'
    return (
        f'{backend}[project]\nname = "{name}"\nversion = "1"\ndependencies = {list(dependencies)}\n'
    )


def library(folder, name, requires="", version=1, tag="py3-none-any", files=()):
    about = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(wheel := folder / f"{name}-{version}-{tag}.whl", "w") as made:
        for path, text in {f"{name}.py": "", **dict(files)}.items():
            made.writestr(path, text)
        made.writestr(
            f"{about}/METADATA",
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{requires}",
        )
        made.writestr(f"{about}/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
        made.writestr(f"{about}/RECORD", "".join(f"{path},,\n" for path in made.namelist()))
    return wheel


@pytest.mark.slow
def test_the_zip_has_the_package_its_neighbours_and_its_libraries_and_no_secret(offline, tmp_path):
    project = {
        "pyproject.toml": '\ufeff[project]\r\nname = "shop"\r\nversion = "1.2"\r\n'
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
    assert f"Runtime: python{libraries.PYTHON}" in done.stdout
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
    assert "shop-1.2.dist-info" in top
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
            {
                "app.py": HANDLER,
                "pyproject.toml": project_file("a", "no-such-library"),
            },
            "The libraries cannot be installed",
        ),
        (
            {
                "app.py": HANDLER,
                "pyproject.toml": '[project]\nname = "a"\nversion = "1"\ndependencies = ["mine"]\n'
                '[tool.uv.sources]\nmine = { path = "../mine" }',
            },
            "/mine",
        ),
    ],
)
def test_a_failed_build_says_why_and_keeps_the_last_zip(offline, tmp_path, files, cause):
    lay_out(tmp_path, files | {"dist/function.zip": "the last"})
    assert cause in cli("build", "app.py", cwd=tmp_path, env=offline, code=2).stderr
    assert (tmp_path / "dist/function.zip").read_text() == "the last"


@pytest.fixture
def build(offline, tmp_path, monkeypatch):
    """Builds here, against an index of stand-ins. Returns the files, and what it said."""
    (index := tmp_path / "index").mkdir()
    for name, version in [("boto3", 99), ("cloudpickle", 99), ("greenlet", 99), ("pydantic", 99)]:
        library(index, name, version=version)
    for name, value in (offline | {"UV_FIND_LINKS": str(index)}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("UV_NO_CONFIG")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(index))
    (project := tmp_path / "my project").mkdir()
    monkeypatch.chdir(project)

    def build(*arguments, code=0):
        done = CliRunner().invoke(main, ["build", *arguments])
        assert done.exit_code == code, (done.output, done.exception)
        if code:
            return done.stderr
        with zipfile.ZipFile("dist/function.zip") as built:
            return {name: built.read(name) for name in built.namelist()}, done.stderr

    build.index = index
    return build


WORKSPACE = {
    "pyproject.toml": '[tool.uv.workspace]\nmembers = ["members/*"]\n'
    "[tool.uv.sources]\npricing = { workspace = true }",
    "members/app/pyproject.toml": project_file(
        "app",
        "pricing",
        "on_arm; platform_machine == 'aarch64'",
        "on_mac; sys_platform == 'darwin'",
    )
    + '[dependency-groups]\ndev = ["for_tests", "boto3"]',
    "members/app/src/app/__init__.py": "import pricing\n" + HANDLER,
    "members/pricing/pyproject.toml": project_file("pricing", "rates"),
    "members/pricing/src/pricing/__init__.py": "OURS = True",
    "members/pricing/src/pricing/id_rsa": "a key",
}


@pytest.mark.slow
@pytest.mark.parametrize("is_locked", [True, False])
def test_uv_decides_by_the_lock_the_workspace_and_lambdas_markers(build, is_locked):
    lay_out(Path(), WORKSPACE)
    for name in ("rates", "pricing", "on_arm", "on_mac", "for_tests"):
        library(build.index, name)
    if is_locked:
        uv(os.environ, "lock", cwd=".")
    library(build.index, "rates", version=2)
    library(build.index, "boto3", version=100)
    files, said = build("members/app/src/app/__init__.py")
    versions = {name.partition(".dist-info")[0] for name in files if "durable" not in name}
    assert versions >= ({"rates-1", "boto3-99"} if is_locked else {"rates-2", "boto3-100"})
    assert (files["pricing/__init__.py"], "on_arm.py" in files) == (b"OURS = True", True)
    assert not files.keys() & {"pricing.py", "on_mac.py", "for_tests.py", "pricing/id_rsa"}
    assert "id_rsa: it may hold a secret" in said
    if is_locked:
        write(Path("members/pricing/pyproject.toml"), project_file("pricing", "for_tests"))
        assert "run: uv lock" in build("members/app/src/app/__init__.py", code=2)


@pytest.mark.slow
@pytest.mark.parametrize("has_repository", [True, False])
def test_secrets_stay_out_are_named_and_go_in_only_on_purpose(build, tmp_path, has_repository):
    secrets = {
        "shop/notes.txt": "ignored",
        "shop/cache/a.bin": "ignored",
        "shop/local_settings.py": "",
        "shop/größe/ID_RSA": "",
        "shop/terraform.tfstate.backup": "",
        "shop/account.json": '{"private_key": "-----BEGIN PRIVATE KEY-----\\nabc"}',
    }
    data = {"shop/ca.pem": "-----BEGIN CERTIFICATE-----", "shop/secrets.py": "", "shop/a/b.txt": ""}
    ignore = {".gitignore": "\ufeffnotes.txt\r\ncache/\r\n", "shop/.gitignore": "local_*"}
    lay_out(
        Path(), secrets | data | ignore | {"shop/__init__.py": HANDLER, ".env": "", "../out": ""}
    )
    Path("shop/outside").symlink_to(tmp_path / "out")
    Path("shop/inside").symlink_to("../.env")
    if has_repository:
        subprocess.run(["git", "init", "-q"], check=True)
    files, said = build("shop")
    shipped = {name for name in files if name.startswith("shop/") and not name.endswith(".pyc")}
    assert shipped == {"shop/__init__.py", *data}
    assert all(name.removesuffix("/a.bin") in said for name in (*secrets, "outside", "inside"))
    wanted = "shop/cache", "shop/account.json", "shop/outside"
    files, said = build("shop", *(f"--include={each}" for each in wanted))
    assert files.keys() >= {"shop/cache/a.bin", *wanted[1:]}
    assert ("account.json" in said, "shop/notes.txt" in files) == (False, False)


@pytest.mark.slow
def test_files_beside_a_handler_are_named_an_edit_takes_effect_and_each_zip_has_a_key(build):
    code = "import durable_parallel\nFILE = 'data/rates.json'\nhandler = 'old'"
    lay_out(Path(), {"app.py": code, "data/rates.json": "{}", "model.bin": "", "README.md": ""})
    first, said = build("app.py")
    assert re.findall(r"(?m)^  (\S+): ", said) == ["data", "model.bin"]
    second, _ = build("app.py", "--include", "data", "--with", "durable-core[pydantic]")
    assert second.keys() >= {"data/rates.json", "pydantic.py"}
    assert first["durable_core/part.key"] != second["durable_core/part.key"]
    shutil.unpack_archive("dist/function.zip", "task")
    write(Path("task/app.py"), "handler = 'new'")
    assert python("-c", "import app; print(app.handler)", cwd="task").stdout == "new\n"


@pytest.mark.slow
def test_libraries_lose_only_what_it_takes_to_fit_and_a_zip_that_cannot_is_refused(
    build, monkeypatch
):
    files = {"big/__init__.py": f"A = '{'a' * 2**20}'", "big/tests/data": "t" * 2**20}
    library(build.index, "large", files=files)
    write(Path("app.py"), HANDLER)
    monkeypatch.setattr(archive, "_MAX_UPLOAD_BYTES", 10)
    whole, said = build("app.py", "--with", "large")
    assert "through S3" in said
    for kept in (2, 1, 0):
        size = sum(map(len, whole.values()))
        monkeypatch.setattr(trimming, "_MAX_UNZIPPED_BYTES", size - 2**19)
        if kept:
            whole, _ = build("app.py", "--with", "large")
            assert sum(name.startswith("big/") for name in whole) == kept
    assert distribution_of(f"{unzip()}/big/__init__.py") == ("large", "1")
    assert "It unzips to" in build("app.py", "--with", "large", code=2)


def unzip():
    shutil.unpack_archive("dist/function.zip", "../task")
    return Path("../task").resolve()


@pytest.mark.parametrize("is_locked", [True, False])
def test_workspace_members_stay_the_users_own_in_the_zip(build, tmp_path, is_locked):
    lay_out(Path(), WORKSPACE)
    for name in ("rates", "on_arm", "on_mac", "for_tests"):
        library(build.index, name)
    if is_locked:
        uv(os.environ, "lock", cwd=".")
    files, _ = build("members/app/src/app/__init__.py")
    task = unzip()
    assert is_own_file(f"{task}/app/__init__.py")
    assert is_own_file(f"{task}/pricing/__init__.py")
    assert distribution_of(f"{task}/rates.py") == ("rates", "1")
    assert distribution_of(f"{task}/durable_core/limits.py").name == "durable-core"
    assert not [name for name, content in files.items() if bytes(tmp_path) in content]


@pytest.mark.slow
@pytest.mark.parametrize("is_editable", [True, False])
def test_a_library_from_a_folder_is_the_users_own_if_it_is_editable_at_home(
    build, tmp_path, monkeypatch, is_editable
):
    lay_out(
        tmp_path, {"fork/pyproject.toml": project_file("fork"), "fork/src/fork/__init__.py": ""}
    )
    source = "--editable=fork" if is_editable else "./fork"
    uv(os.environ, "pip", "install", "--target=home", source, cwd=tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "home")
    write(Path("app.py"), HANDLER)
    build("app.py", "--with", "../fork")
    assert is_own_file(f"{unzip()}/fork/__init__.py") == is_editable


@pytest.mark.slow
def test_a_file_that_is_copied_from_the_project_keeps_its_owner(build):
    library(build.index, "helpers")
    shutil.unpack_archive(library(build.index, "vendored", version=3), ".", "zip")
    lay_out(Path(), {"app.py": "import helpers, vendored\n" + HANDLER, "helpers.py": ""})
    build("app.py", "--with", "helpers")
    task = unzip()
    assert is_own_file(f"{task}/helpers.py")
    assert distribution_of(f"{task}/vendored.py") == ("vendored", "3")


def run_from_the_zip(source):
    """As on Lambda, the folder is on the search path but is no site folder."""
    done = python("-SEB", "-c", source, cwd=unzip())
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_what_a_path_file_adds_can_be_imported_from_the_zip(build):
    files = {
        "viewer.pth": "# Its modules lie apart.\nviewer_sdk\n/nowhere\n",
        "viewer_sdk/viewer/__init__.py": "from viewer.parts import NAME",
        "viewer_sdk/viewer/parts.py": "NAME = 'package'",
        "viewer_sdk/single.py": "NAME = 'module'",
        "viewer_sdk/spread/part.py": "NAME = 'namespace'",
        "viewer_sdk/app.py": "",
    }
    library(build.index, "apart", files=files)
    write(Path("app.py"), "import viewer\n" + HANDLER)
    built, said = build("app.py", "--with", "apart")
    assert "imports viewer" not in said
    assert "/nowhere, which is not in the zip" in said
    assert b"handler" in built["app.py"]
    source = "import viewer, single, spread.part; print(viewer.NAME, single.NAME, spread.part.NAME)"
    assert run_from_the_zip(source) == "package module namespace\n"


@pytest.mark.slow
def test_the_code_in_a_path_file_runs_from_the_zip(build):
    files = {
        "broken.pth": "import absent\n",
        "hook.pth": "import hooked; sys._getframe(1).f_locals['sitedir']; "
        "sys.modules['alias'] = hooked",
        "weights.pth": b"PK\x03\x04\x80\xff",
    }
    library(build.index, "hooked", files=files)
    write(Path("app.py"), HANDLER)
    _, said = build("app.py", "--with", "hooked")
    assert "hook.pth runs code" in said
    assert run_from_the_zip("import app, alias; print(alias.__name__)") == "hooked\n"


@pytest.mark.parametrize(
    ("version", "blamed"), [("0.9.30", "is 0.9.30"), ("0.11.12", "The libraries cannot")]
)
def test_a_failure_of_an_old_uv_names_its_version(build, monkeypatch, tmp_path, version, blamed):
    failing_uv = tmp_path / "uv"
    failing_uv.write_text(f'#!/bin/sh\n[ "$1" = --version ] && echo "uv {version} (linux)"\n')
    failing_uv.chmod(0o755)
    monkeypatch.setenv("UV", str(failing_uv))
    write(Path("app.py"), HANDLER)
    assert blamed in build("app.py", code=2)


def test_what_would_not_fit_lambda_is_refused(build, monkeypatch):
    write(Path("app.py"), HANDLER)
    here = library(build.index, "here", tag="py3-none-linux_x86_64", files={"fast.so": ""})
    refusal = build("app.py", "--with", str(here), "--arch", "x86_64", code=2)
    assert "compiled for this machine" in refusal
    monkeypatch.delenv("UV", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name, **_: None)
    assert "pip install uv" in build("app.py", code=2)
    monkeypatch.setattr(libraries.sysconfig, "get_config_var", lambda name: 1)
    assert "ordinary CPython" in build("app.py", code=2)


@pytest.mark.slow
@on_linux
def test_the_manual_leads_from_an_empty_folder_to_a_running_function(
    repository, offline, tmp_path, monkeypatch
):
    page = ROOT / "docs" / "deploying.md"
    project = tmp_path / "orders"
    (setup,) = (each for each in blocks(page, "sh") if "uv init" in each)
    setup = setup.replace("3.13", sys.executable)
    subprocess.run(
        ["sh", "-ec", setup], cwd=tmp_path, env=offline | {"CLONE": repository}, check=True
    )
    for code in blocks(page, "python"):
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
