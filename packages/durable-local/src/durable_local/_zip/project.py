"""Finds the pyproject.toml above a handler, and the uv workspace around that."""

import glob
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from durable_local._errors import RunnerError


class Project(NamedTuple):
    """The project that a handler belongs to."""

    folder: Path
    settings: dict[str, Any]
    """The content of its pyproject.toml."""
    workspace: Path
    """The folder where its lock would be: the root of its workspace, or else its own folder."""
    members: set[Path]
    """The folders of all the projects in its workspace, the root included."""

    @property
    def table(self) -> dict[str, Any]:
        """The [project] table."""
        table: dict[str, Any] = self.settings.get("project", {})
        return table

    @property
    def dependencies(self) -> list[str]:
        """The requirements that the [project] table lists."""
        dependencies: list[str] = self.table.get("dependencies", [])
        return dependencies

    @property
    def has_dependencies(self) -> bool:
        """Whether it lists dependencies, or leaves them for its build backend to supply."""
        return bool(self.dependencies) or "dependencies" in self.table.get("dynamic", ())


def find_project(file: Path) -> Project | None:
    """Return the project of the nearest pyproject.toml above a file, or None if there is none."""
    folders = [folder for folder in file.parents if (folder / "pyproject.toml").is_file()]
    if not folders:
        return None

    folder = folders[0]
    settings = _read_settings(folder)
    project = Project(folder, settings, folder, _members_of(folder, settings))
    if not _is_list_of_strings(project.dependencies):
        raise RunnerError(
            f"In {folder / 'pyproject.toml'}, dependencies must be a list of strings."
        )

    # Like uv, we look for a workspace only in the next pyproject.toml up.
    if len(folders) > 1:
        outer_folder = folders[1]
        members = _members_of(outer_folder, _read_settings(outer_folder))
        if folder in members:
            return Project(folder, settings, outer_folder, members)
    return project


def _is_list_of_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _read_settings(folder: Path) -> dict[str, Any]:
    file = folder / "pyproject.toml"
    try:
        return tomllib.loads(file.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise RunnerError(f"{file} cannot be read: {error}") from None


def _members_of(root: Path, settings: dict[str, Any]) -> set[Path]:
    """Return `root`, and the members of the workspace that its settings define, if any."""
    workspace = settings.get("tool", {}).get("uv", {}).get("workspace", {})
    listed = _paths_matching(root, workspace.get("members", []))
    excluded = _paths_matching(root, workspace.get("exclude", []))
    return {root} | (listed - excluded)


def _paths_matching(root: Path, patterns: list[str]) -> set[Path]:
    paths = set()
    for pattern in patterns:
        for match in glob.glob(pattern, root_dir=root, recursive=True):
            paths.add((root / match).resolve())
    return paths
