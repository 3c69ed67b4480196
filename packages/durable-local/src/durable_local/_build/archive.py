"""Lays the function out as Lambda will see it, compiles it, and writes the zip."""

import ast
import compileall
import os
import shutil
import stat
import subprocess
import sys
import tempfile
import warnings
import zipfile
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path
from py_compile import PycInvalidationMode

from durable_core.limits import MIB
from durable_local._build.requirements import name_of, pin_ours
from durable_local._build.sources import imported_names, parse, python_files, shipped_files
from durable_local._errors import RunnerError

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
PROCESSORS = {"arm64": "aarch64", "x86_64": "x86_64"}

_MANAGED_PYTHONS = ("3.13", "3.14")
# Lambda's Python 3.11 runs on Amazon Linux 2, and later ones on Amazon Linux 2023.
_GLIBC = 34 if sys.version_info >= (3, 12) else 17
_UPLOAD_BYTES = 50 * MIB
_UNZIPPED_BYTES = 250 * MIB


def build_zip(
    sources: Sequence[Path],
    requirements: Sequence[str],
    arch: str,
    output: Path,
    warn: Callable[[str], None],
    project: Path | None = None,
) -> None:
    """The installer runs in `project`, whose settings may name an index."""
    own_code = {file: parse(file) for source in sources for file in python_files(source)}
    with tempfile.TemporaryDirectory() as folder:
        scratch, root = Path(folder), Path(folder, "task")
        _install(_with_ours(requirements, own_code), arch, root, scratch, project)
        _copy(sources, root, output)
        _check_imports(own_code, root, warn)
        _compile(root)
        size = _write(root, scratch / "function.zip")
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(scratch / "function.zip", output)
    if PYTHON not in _MANAGED_PYTHONS:
        warn(
            f"Lambda manages only Python {' and '.join(_MANAGED_PYTHONS)} for durable functions, "
            f"and this zip fits {PYTHON}. Build with one of those, or use a container image."
        )
    if size > _UNZIPPED_BYTES:
        warn(
            f"It unzips to {size // MIB} MiB, and Lambda allows {_UNZIPPED_BYTES // MIB}. "
            "Drop a dependency, or use a container image."
        )
    elif output.stat().st_size > _UPLOAD_BYTES:
        warn(f"Past {_UPLOAD_BYTES // MIB} MiB, a zip must be uploaded through S3, as SAM does.")


def _with_ours(requirements: Sequence[str], own_code: dict[Path, ast.Module]) -> list[str]:
    """A project depends on durable-local to be run here. Lambda needs it only if it is imported."""
    wanted = [each for each in requirements if name_of(each) != "durable-local"]
    wanted += ["durable-core", "durable-runtime", "durable-aws"]
    for tree in own_code.values():
        is_async = any(isinstance(node, ast.AsyncFunctionDef) for node in tree.body)
        may_need_it = is_async and find_spec("durable_parallel")  # for an async handler
        if may_need_it or "durable_parallel" in imported_names(ast.walk(tree)):
            wanted.append("durable-parallel")
        if "durable_local" in imported_names(tree.body):
            wanted.append("durable-local")
    return list(dict.fromkeys(wanted))


def _install(
    requirements: list[str], arch: str, root: Path, scratch: Path, project: Path | None
) -> None:
    pinned, constraints = pin_ours(requirements, scratch)
    (scratch / "constraints.txt").write_text("\n".join(constraints), encoding="utf-8")
    processor = PROCESSORS[arch]
    if uv := os.environ.get("UV") or shutil.which("uv"):
        command = [uv, "pip", "install", "--no-sources", "--link-mode=copy"]
        command += [f"--python={sys.executable}", f"--python-platform={processor}-manylinux_2_{_GLIBC}"]
    else:
        command = [sys.executable, "-m", "pip", "install", "--only-binary=:all:", "--no-compile"]
        command += [f"--platform=manylinux_2_{n}_{processor}" for n in range(17, _GLIBC + 1)]
        command += [f"--platform=manylinux2014_{processor}", "--no-warn-conflicts"]
    command += ["--quiet", f"--target={root}", f"--constraint={scratch / 'constraints.txt'}"]
    done = subprocess.run([*command, "--", *pinned], cwd=project, stdout=sys.stderr, check=False)
    if done.returncode:
        raise RunnerError(
            f"The libraries cannot be installed for Python {PYTHON} on {arch}, as it says above."
        )
    # Scripts, and the installer's notes of where things came from, name paths on this machine.
    shutil.rmtree(root / "bin", ignore_errors=True)
    for note in (*root.glob("*.dist-info/direct_url.json"), *root.glob("*.dist-info/uv_*.json")):
        note.unlink()


def _copy(sources: Sequence[Path], root: Path, output: Path) -> None:
    for source in sources:
        for file in shipped_files(source):
            if file.resolve() != output.resolve():
                target = root / file.relative_to(source.parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(file, target)


def _check_imports(own_code: dict[Path, ast.Module], root: Path, warn: Callable[[str], None]) -> None:
    known = {*sys.stdlib_module_names, *(each.name.partition(".")[0] for each in root.iterdir())}
    for file, tree in own_code.items():
        if not file.name.startswith(("test_", "conftest")):
            for name in sorted(set(imported_names(tree.body)) - known):
                known.add(name)
                warn(
                    f"{file.name} imports {name}, which is not in the zip. Add it to the "
                    "dependencies in pyproject.toml, or pass --with."
                )


def _compile(root: Path) -> None:
    """A library may hold files that are not meant to compile, so failures are passed over."""
    # A zip keeps times only to two seconds, so bytecode that checks them would look stale.
    unchecked = PycInvalidationMode.UNCHECKED_HASH
    elsewhere, sys.pycache_prefix = sys.pycache_prefix, None
    try:
        with warnings.catch_warnings(action="ignore"):
            compileall.compile_dir(
                root, quiet=2, force=True, optimize=0, invalidation_mode=unchecked, ddir="/var/task"
            )
    finally:
        sys.pycache_prefix = elsewhere


def _write(root: Path, target: Path) -> int:
    """Returns its size unzipped. Lambda runs as another user, so all may read, whatever the umask."""
    with zipfile.ZipFile(target, "w") as archive:
        for file in sorted(root.rglob("*")):
            if file.is_file() and file != root / ".lock":
                entry = zipfile.ZipInfo(file.relative_to(root).as_posix())
                mode = 0o755 if file.stat().st_mode & 0o100 else 0o644
                entry.external_attr = (stat.S_IFREG | mode) << 16
                archive.writestr(entry, file.read_bytes(), zipfile.ZIP_DEFLATED)
        return sum(each.file_size for each in archive.infolist())
