"""Has uv install the project's libraries for Lambda: by its lock, its sources and its indexes."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from importlib.metadata import Distribution, distributions
from pathlib import Path

from durable_local._errors import RunnerError
from durable_local._zip.ours import OURS, copy_ours, find_needs, name_of
from durable_local._zip.project import Project

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PROCESSORS = {"arm64": "aarch64", "x86_64": "x86_64"}

# Lambda's Python 3.11 runs on Amazon Linux 2, and later ones on Amazon Linux 2023.
_IS_AMAZON_LINUX_2 = sys.version_info < (3, 12)
_MANYLINUX = "manylinux_2_17" if _IS_AMAZON_LINUX_2 else "manylinux_2_34"

_OLDEST_UV = (0, 11, 12)

# What was compiled here would not fit Lambda, so an attempt to compile should fail at once.
_NO_COMPILERS = dict.fromkeys(("CC", "CXX", "FC", "RUSTC"), "false")


class Installer:
    """Installs libraries into `root`. The files that it writes for uv go in `scratch`."""

    def __init__(self, project: Project | None, arch: str, root: Path, scratch: Path) -> None:
        _check_python()
        self._uv = _find_uv()
        self._project = project
        self._arch = arch
        self._root = root
        self._scratch = scratch

    def install(self, our_packages: Sequence[str], extra_requirements: Sequence[str]) -> None:
        """Install the project's libraries, those given with --with, and our packages.

        `our_packages` are the ones that the user's code imports. Libraries may need more of them.
        """
        # This refuses if one of ours is missing, which is best done before any download.
        find_needs(our_packages)

        options = []
        project = self._project
        if project and (project.workspace / "uv.lock").is_file():
            self._install_locked()
            options.append(f"--constraints={self._export_locked_versions()}")
        elif project and project.has_dependencies:
            options.append("--requirements=pyproject.toml")

        excludes = self._scratch / "ours.txt"
        excludes.write_text("\n".join(OURS), encoding="utf-8")
        options += [f"--excludes={excludes}", "--only-binary=greenlet"]
        extra_libraries = [text for text in extra_requirements if name_of(text) not in OURS]

        # A library may require more of our packages, and those may require more libraries.
        # So we install until a round adds nothing.
        installed = None
        while True:
            needs = find_needs([*our_packages, *extra_requirements, *self._declared_requirements()])
            if needs.libraries == installed:
                break
            self._pip_install(*options, "--", *extra_libraries, *needs.libraries)
            installed = needs.libraries

        for library in self.distributions():
            _check_fits_lambda(library)
        copy_ours(needs.ours, self._root)

    def distributions(self) -> list[Distribution]:
        """Return what has been installed so far."""
        return list(distributions(path=[str(self._root)]))

    def _declared_requirements(self) -> list[str]:
        """Return what the project, and the libraries installed so far, need on Lambda."""
        requirements = []
        if self._project:
            requirements += self._project.dependencies
        for library in self.distributions():
            for requirement in library.requires or ():
                marker = requirement.partition(";")[2]
                if "extra" not in marker:
                    requirements.append(requirement)
        # A project depends on durable-local to be run here. Lambda needs it only if it is imported.
        return [text for text in requirements if name_of(text) != "durable-local"]

    def _install_locked(self) -> None:
        # Unlike requirements.txt, this format says which index each library comes from.
        lock = self._scratch / "pylock.toml"
        without_ours = [f"--prune={name}" for name in OURS]
        self._export(lock, *without_ours, "--no-default-groups")
        self._pip_install(f"--requirements={lock}")

    def _export_locked_versions(self) -> Path:
        """Write the constraints that hold whatever is installed later to the lock's versions."""
        constraints = self._scratch / "pins.txt"
        without_ours = [f"--no-emit-package={name}" for name in OURS]
        self._export(constraints, *without_ours, "--no-emit-local", "--no-hashes")
        return constraints

    def _export(self, output: Path, *options: str) -> None:
        self._run_uv(
            "export",
            "--locked",
            "--no-header",
            "--no-emit-project",
            "--no-editable",
            *options,
            f"--output-file={output}",
            failure="uv.lock cannot be used, as it says above. If it is out of date, run: uv lock",
        )

    def _pip_install(self, *options: str) -> None:
        failure = (
            f"The libraries cannot be installed for Python {PYTHON} on {self._arch}, "
            "as it says above."
        )
        if _IS_AMAZON_LINUX_2:
            failure += " Many have no wheels for Lambda's Python 3.11. Build with 3.13 or 3.14."
        self._run_uv(
            "pip",
            "install",
            f"--python={sys.executable}",
            f"--python-platform={PROCESSORS[self._arch]}-{_MANYLINUX}",
            f"--target={self._root}",
            "--link-mode=copy",
            "--no-editable",
            *options,
            failure=failure,
        )

    def _run_uv(self, *arguments: str, failure: str) -> None:
        """Run uv in the project's folder. It prints its own errors, and `failure` follows them."""
        process = subprocess.run(
            [self._uv, "--quiet", *arguments],
            cwd=self._project.folder if self._project else None,
            env=os.environ | _NO_COMPILERS,
            stdout=subprocess.DEVNULL,
            check=False,
        )
        if process.returncode != 0:
            _check_uv_version(self._uv)
            raise RunnerError(failure)


def _check_uv_version(uv: str) -> None:
    """Refuse an old uv, whose errors read as if the libraries or the lock were at fault."""
    process = subprocess.run([uv, "--version"], capture_output=True, text=True, check=False)
    version = re.search(r"(\d+)\.(\d+)\.(\d+)", process.stdout)
    if version and tuple(map(int, version.groups())) < _OLDEST_UV:
        oldest = ".".join(map(str, _OLDEST_UV))
        raise RunnerError(
            f"The build needs uv {oldest} or newer, but {uv} is {version[0]}. "
            "Run: uv self update, or pip install --upgrade uv"
        )


def _check_python() -> None:
    if sys.implementation.name != "cpython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise RunnerError(
            "Lambda runs ordinary CPython, which this Python's wheels do not fit. Build with "
            f"that, as in: uv run --python {PYTHON}+gil durable build"
        )


def _find_uv() -> str:
    # The environment's own scripts are not on the search path unless it has been activated.
    search_path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    uv = os.environ.get("UV") or shutil.which("uv", path=search_path)
    if not uv:
        raise RunnerError("Choosing Lambda's libraries needs uv. Run: pip install uv")
    return uv


def _check_fits_lambda(library: Distribution) -> None:
    """Refuse a library whose compiled code was built for this machine alone."""
    lines = (library.read_text("WHEEL") or "").splitlines()
    tags = [line for line in lines if line.startswith("Tag:")]
    if not tags or any("manylinux" in tag or "-any" in tag for tag in tags):
        return
    if any(".so" in file.suffixes for file in library.files or ()):
        raise RunnerError(
            f"{library.name} was compiled for this machine, and not for Lambda. Build a "
            "manylinux wheel of it, and depend on that."
        )
