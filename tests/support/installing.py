"""Installing our packages with no index. pyproject.toml loads this as a plugin."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distribution

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support import ROOT

NEEDS = {
    "durable-core": set(),
    "durable-runtime": {"durable-core"},
    "durable-aws": {"durable-core", "boto3"},
    "durable-parallel": {"durable-core", "cloudpickle", "greenlet"},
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


@pytest.fixture(scope="session")
def offline(tmp_path_factory):
    """Settings under which uv sees only wheels made from this environment's own libraries."""
    folder = tmp_path_factory.mktemp("libraries")
    wanted = {"pytest"}.union(*NEEDS.values())  # a tutorial installs pytest
    for name in with_requirements(wanted) - NEEDS.keys():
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
        "UV_PYTHON": os.path.realpath(sys.executable),  # it may be on no search path
        "UV_PYTHON_DOWNLOADS": "never",
    }


def uv(env, *arguments, cwd):
    command = [os.environ.get("UV", "uv"), *map(str, arguments)]
    return subprocess.check_output(command, env=env, cwd=cwd, text=True)


@pytest.fixture(scope="session")
def repository(tmp_path_factory, offline):
    """A git repository of the source as it stands, with its wheels in dist/."""
    folder = tmp_path_factory.mktemp("repository")
    unused = shutil.ignore_patterns("__pycache__", "tests")
    shutil.copytree(ROOT / "packages", folder / "packages", ignore=unused)
    shutil.copy(ROOT / "pyproject.toml", folder)
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.com commit -m source"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    for name in NEEDS:
        uv(offline, "build", "--wheel", "--out-dir", "dist", f"packages/{name}", cwd=folder)
    return folder
