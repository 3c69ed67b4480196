"""What to install: the project's dependencies, and our own packages as they are installed here.

Ours are not in any index, where a stranger may hold their names. So each is packed into a wheel,
and given to the installer by its file.
"""

import json
import re
import tomllib
import zipfile
from collections.abc import Callable, Iterable
from importlib.metadata import PackageNotFoundError, distribution
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from durable_local._build.sources import shipped_files
from durable_local._errors import RunnerError

OURS = ("durable-core", "durable-runtime", "durable-aws", "durable-parallel", "durable-local")

_NAME_AND_EXTRAS = re.compile(r"\s*([\w.-]*)\s*(\[[^]]*\])?")
_WHEEL = "Wheel-Version: 1.0\nGenerator: durable\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def name_of(requirement: str) -> str:
    return re.sub(r"[-_.]+", "-", _split(requirement)[0]).lower()


def find_project(file: Path) -> Path | None:
    """The nearest folder above it that has a pyproject.toml."""
    return next((each for each in file.parents if (each / "pyproject.toml").is_file()), None)


def read_dependencies(project: Path, warn: Callable[[str], None]) -> list[str]:
    file = project / "pyproject.toml"
    try:
        settings = tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise RunnerError(f"{file} cannot be read: {error}") from None
    own, tools = settings.get("project", {}), settings.get("tool", {})
    listed = own.get("dependencies", [])
    if not (isinstance(listed, list) and all(isinstance(each, str) for each in listed)):
        raise RunnerError(f"In {file}, dependencies must be a list of strings.")
    if "dependencies" in (*own.get("dynamic", ()), *tools.get("poetry", ())) and not listed:
        warn(f"Only [project] dependencies are read from {file}. Pass the others with --with.")
    sources = tools.get("uv", {}).get("sources", {})
    unindexed = {name_of(name) for name, each in sources.items() if "index" not in each} - {*OURS}
    return [_from_its_source(each) if name_of(each) in unindexed else each for each in listed]


def pin_ours(requirements: Iterable[str], wheels: Path) -> tuple[list[str], list[str]]:
    """The requirements with ours by file, and constraints that hold any library to the same."""
    files = {name: _pack(name, wheels) for name in OURS}
    pinned = []
    for requirement in requirements:
        if (name := name_of(requirement)) in OURS:
            if not files[name].exists():
                raise RunnerError(
                    f"The zip needs {name}, which is not installed. Install it from where you got "
                    "durable-local, and never by its name alone."
                )
            requirement = f"{name}{_split(requirement)[1]} @ {files[name].as_uri()}"
        pinned.append(requirement)
    return pinned, [f"{name} @ {file.as_uri()}" for name, file in files.items()]


def _split(requirement: str) -> tuple[str, str]:
    found = _NAME_AND_EXTRAS.match(requirement)
    assert found
    return found[1], found[2] or ""


def _pack(name: str, folder: Path) -> Path:
    """If it is not installed, the file does not exist, so whatever needs it fails."""
    module = name.replace("-", "_")
    spec = find_spec(module)
    try:
        installed = distribution(name)
    except PackageNotFoundError:
        spec = None
    if not (spec and spec.origin):
        return folder / f"{module}-0+not.installed-py3-none-any.whl"
    package, about = Path(spec.origin).parent, f"{module}-{installed.version}.dist-info"
    contents = {
        file.relative_to(package.parent).as_posix(): file.read_bytes()
        for file in shipped_files(package)
    }
    for kept in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := installed.read_text(kept):
            contents[f"{about}/{kept}"] = text.encode()
    contents[f"{about}/WHEEL"] = _WHEEL.encode()
    contents[f"{about}/RECORD"] = b""
    contents[f"{about}/RECORD"] = "".join(f"{path},,\n" for path in contents).encode()
    wheel = folder / f"{module}-{installed.version}-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, data in contents.items():
            archive.writestr(path, data)
    return wheel


def _from_its_source(requirement: str) -> str:
    """For one that tool.uv.sources takes from a folder or from git. Its name may be a stranger's."""
    name, extras = _split(requirement)
    try:
        origin: dict[str, Any] = json.loads(distribution(name).read_text("direct_url.json") or "")
    except (PackageNotFoundError, ValueError):
        raise RunnerError(
            f"{name} comes from tool.uv.sources, but is not installed from there. Run: uv sync"
        ) from None
    url = origin["url"]
    if control := origin.get("vcs_info"):
        url = f"{control['vcs']}+{url}@{control['commit_id']}"
    if "subdirectory" in origin:
        url += f"#subdirectory={origin['subdirectory']}"
    _, semicolon, marker = requirement.partition(";")
    return f"{name}{extras} @ {url} {semicolon}{marker}".strip()
