"""Keeps the zip's dist-info folders true, so that each file has the same owner as it has locally.

On Lambda, libraries lie beside the user's code. `durable_core._inspect.origin` tells them apart by
two files in each dist-info folder:

- RECORD lists the distribution's files. It must list a library's, and none of the user's.
- direct_url.json says that the distribution was built from a local folder. We keep one only for
  the packages that the user edits, such as the members of the workspace.
"""

import csv
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Iterable
from importlib.metadata import Distribution, PackageNotFoundError, distribution
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

from durable_core.extend.hosts import distribution_of
from durable_local._zip.project import Project

TASK_ROOT = "/var/task"
"""The folder into which Lambda unzips a function."""


def source_folder(library: Distribution) -> Path | None:
    """Return the local folder that a library was built from, or None if it came from elsewhere."""
    direct_url = _read_direct_url(library)
    if "dir_info" not in direct_url:
        return None
    url_path = urlsplit(direct_url["url"]).path
    return Path(url2pathname(url_path)).resolve()


def remove_local_paths(root: Path, project: Project | None) -> None:
    """Remove the installer's scripts and notes, which name paths on this machine."""
    shutil.rmtree(root / "bin", ignore_errors=True)
    (root / ".lock").unlink(missing_ok=True)
    for folder in root.glob("*.dist-info"):
        direct_url = folder / "direct_url.json"
        is_users_own = _is_edited_by_user(Distribution.at(folder), project)
        notes = [direct_url, *folder.glob("uv_*.json")]
        for note in notes:
            note.unlink(missing_ok=True)
        _remove_from_record(folder, {note.relative_to(root).as_posix() for note in notes})
        if is_users_own:
            text = json.dumps({"url": f"file://{TASK_ROOT}", "dir_info": {}})
            direct_url.write_text(text, encoding="utf-8")


def record_copies(root: Path, copies: dict[Path, Path]) -> None:
    """Correct the records for files that were copied from the project, by their place in the zip.

    A user's file may have replaced a library's. And a copied file may itself be a library's, which
    `pip install --target` once put in the project.
    """
    replaced = {place.as_posix() for place in copies}
    for folder in root.glob("*.dist-info"):
        _remove_from_record(folder, replaced)

    places_by_owner = defaultdict(list)
    for place, file in copies.items():
        owner = distribution_of(str(file))
        if owner is not None:
            places_by_owner[owner].append(place)
    for owner, places in places_by_owner.items():
        add_to_record(make_folder(root, owner.name, owner.version), places)


def describe_project(root: Path, project: Project) -> None:
    """Let the project's code ask importlib.metadata for its version and its entry points."""
    name = project.table.get("name")
    if not isinstance(name, str):
        return
    version = project.table.get("version")
    entry_points = None
    installed = _find_installed(name)
    if installed is not None:
        version = version or installed.version
        entry_points = installed.read_text("entry_points.txt")
    if not version:
        return
    folder = make_folder(root, name, version)
    if entry_points:
        (folder / "entry_points.txt").write_text(entry_points, encoding="utf-8")


def make_folder(root: Path, name: str, version: str) -> Path:
    """Return a distribution's dist-info folder. A new one gets the least metadata that is valid."""
    escaped_name = re.sub(r"[^a-z0-9]+", "_", name.lower())
    folder = root / f"{escaped_name}-{version}.dist-info"
    folder.mkdir(exist_ok=True)
    metadata = folder / "METADATA"
    if not metadata.exists():
        text = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        metadata.write_text(text, encoding="utf-8")
    return folder


def add_to_record(folder: Path, places: Iterable[Path]) -> None:
    """List more files in the RECORD of a dist-info folder. Their hashes and sizes are optional."""
    rows = _read_record(folder)
    for place in sorted(places):
        rows.append([place.as_posix(), "", ""])
    _write_record(folder, rows)


def _remove_from_record(folder: Path, places: set[str]) -> None:
    rows = _read_record(folder)
    kept_rows = [row for row in rows if row[0] not in places]
    if kept_rows != rows:
        _write_record(folder, kept_rows)


def _read_record(folder: Path) -> list[list[str]]:
    record = folder / "RECORD"
    if not record.exists():
        return []
    with record.open(newline="", encoding="utf-8") as file:
        return [row for row in csv.reader(file) if row]


def _write_record(folder: Path, rows: list[list[str]]) -> None:
    with (folder / "RECORD").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def _is_edited_by_user(library: Distribution, project: Project | None) -> bool:
    """Return whether a library in the zip is a workspace member, or an editable install here."""
    folder = source_folder(library)
    if folder is None:
        return False
    if project is not None and folder in project.members:
        return True
    installed = _find_installed(library.name)
    if installed is None:
        return False
    dir_info = _read_direct_url(installed).get("dir_info", {})
    return bool(dir_info.get("editable"))


def _read_direct_url(library: Distribution) -> dict[str, Any]:
    direct_url: dict[str, Any] = json.loads(library.read_text("direct_url.json") or "{}")
    return direct_url


def _find_installed(name: str) -> Distribution | None:
    """Return a distribution of the environment that runs the build."""
    try:
        return distribution(name)
    except PackageNotFoundError:
        return None
