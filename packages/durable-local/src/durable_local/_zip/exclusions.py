"""Says what must not go to AWS by accident: secrets, state, ignored files, and links out."""

import os
import re
import shutil
import subprocess
import tempfile
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path

from durable_local._errors import RunnerError
from durable_local._service.schema import APPLICATION_ID

_ENVIRONMENT_MARKERS = ("pyvenv.cfg", "conda-meta")
_SECRET_NAMES = (
    "*.env",
    "*.env.*",
    "id_rsa*",
    "id_dsa*",
    "id_ecdsa*",
    "id_ed25519*",
    "*.key",
    "*.p12",
    "*.pfx",
    "*.ppk",
    "*.jks",
    "*.keystore",
    "credentials",
    "credentials.*",
    "*.tfvars",
    "secrets.*",
    "*accesskeys.csv",
)
_STATE_NAMES = ("*.tfstate", "*.tfstate.*", "*-wal", "*-shm", "*.db.blobs", "*.db.locks")

_PRIVATE_KEY = re.compile(
    rb"-----BEGIN [A-Z ]*PRIVATE KEY[A-Z ]*-----|(?i:aws_secret_access_key *=)"
)
_MAX_KEY_FILE_BYTES = 2**16

_SQLITE_HEADER = b"SQLite format 3\0"
_SQLITE_APPLICATION_ID = slice(68, 72)


def is_litter(entry: Path) -> bool:
    """Return whether a file or a folder is left out without telling the user."""
    return entry.name in ("__pycache__", ".git", ".DS_Store") or entry.suffix == ".pyc"


class Exclusions:
    """Judges the files below `top`, which is the folder of a project or of its workspace."""

    def __init__(self, top: Path) -> None:
        self._top = top

    def reason(self, entry: Path, heeds_git: bool = True) -> str | None:
        """Return why a file or a folder stays out of the zip, or None if it may go in."""
        if entry.name.startswith("."):
            return "it is hidden"
        if entry.is_symlink():
            reason = self._reason_for_target(entry.resolve(), heeds_git)
            if reason:
                return reason
        if heeds_git and self.is_ignored(entry):
            return "git ignores it"
        if entry.is_dir() and any((entry / name).exists() for name in _ENVIRONMENT_MARKERS):
            return "it is a virtual environment"

        # Code may well have a name such as secrets.py or credentials/.
        if entry.suffix == ".py" or (entry / "__init__.py").is_file():
            return None
        if _has_name_like(entry, _SECRET_NAMES):
            return "it may hold a secret"
        if _has_name_like(entry, _STATE_NAMES):
            return "it holds state"
        if entry.is_file():
            return _reason_in_content(entry)
        return None

    def covers(self, folder: Path) -> bool:
        """Return whether a folder is one that this object can judge."""
        return folder.is_relative_to(self._top)

    def is_ignored(self, entry: Path) -> bool:
        """Return whether git ignores a path, or a folder above it."""
        return not self._ignored_paths.isdisjoint([entry, *entry.parents])

    def _reason_for_target(self, target: Path, heeds_git: bool) -> str | None:
        """Judge a link by its target, and by each of the project's folders above that."""
        if not target.is_relative_to(self._top):
            return "it links out of the project"
        if not target.exists():
            return "it links to nothing"
        for path in (target, *target.parents):
            if path == self._top:
                break
            reason = self.reason(path, heeds_git)
            if reason:
                return reason
        return None

    @cached_property
    def _ignored_paths(self) -> set[Path]:
        if shutil.which("git") is None:
            if any(self._top.rglob(".gitignore")):
                raise RunnerError("Leaving out what .gitignore names needs git. Install it.")
            return set()

        # Exit code 1 means that there is a repository, and that it does not ignore this folder.
        # A repository that ignores the whole project is not the project's own.
        if self._run_git("check-ignore", "--quiet", ".").returncode == 1:
            return self._list_ignored()

        # An empty repository lets git apply the .gitignore files all the same.
        with tempfile.TemporaryDirectory() as repository:
            self._run_git("init", "--quiet", "--bare", repository)
            return self._list_ignored(f"--git-dir={repository}", "--work-tree=.")

    def _list_ignored(self, *options: str) -> set[Path]:
        process = self._run_git(
            *options, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory"
        )
        if process.returncode != 0:
            message = os.fsdecode(process.stderr).strip()
            raise RunnerError(f"git cannot say what it ignores: {message}")
        paths = {self._top / os.fsdecode(name) for name in process.stdout.split(b"\0") if name}

        # git also lists a folder that is not ignored itself, if everything in it is. It then lists
        # the contents too, which is how we recognize such a folder.
        parents: set[Path] = set()
        for path in paths:
            parents.update(path.parents)
        return paths - parents

    def _run_git(self, *arguments: str) -> subprocess.CompletedProcess[bytes]:
        return subprocess.run(["git", *arguments], cwd=self._top, capture_output=True, check=False)


def _has_name_like(entry: Path, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch(entry.name.lower(), pattern) for pattern in patterns)


def _reason_in_content(file: Path) -> str | None:
    """Recognize one of our stores, or a small file with a private key, whatever its name."""
    with file.open("rb") as opened:
        start = opened.read(_MAX_KEY_FILE_BYTES)

    is_database = start.startswith(_SQLITE_HEADER)
    if is_database and start[_SQLITE_APPLICATION_ID] == APPLICATION_ID.to_bytes(4):
        return "it holds state"

    # Without its null bytes, a key in UTF-16 reads like any other.
    text = start.replace(b"\0", b"")
    if len(start) < _MAX_KEY_FILE_BYTES and _PRIVATE_KEY.search(text):
        return "it holds a private key"
    return None
