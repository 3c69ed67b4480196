"""Makes a function fit Lambda's limit on its unzipped size."""

import shutil
from collections.abc import Callable
from pathlib import Path

from durable_core.limits import MIB
from durable_local._errors import RunnerError

_MAX_UNZIPPED_BYTES = 250 * MIB

# The folders that a library can lose, in order, each with its words for the warning. A dist-info
# folder must never be one: without it, a library would be taken for the user's own code.
_EXPENDABLE_FOLDERS = {"tests": "tests", "__pycache__": "bytecode, so they load more slowly"}


def trim_to_fit(root: Path, libraries: list[Path], warn: Callable[[str], None]) -> None:
    """Drop only as much as it takes to fit, from the largest library first, or else refuse."""
    size = _size_of(root)
    for folder_name, description in _EXPENDABLE_FOLDERS.items():
        if size < _MAX_UNZIPPED_BYTES:
            return
        trimmed = []
        for library in sorted(libraries, key=_size_of, reverse=True):
            if size < _MAX_UNZIPPED_BYTES:
                break
            folders = [path for path in library.rglob(folder_name) if path.is_dir()]
            if folders:
                trimmed.append(library.name)
            for folder in folders:
                size -= _size_of(folder)
                # It is already gone if it lay inside an earlier one.
                shutil.rmtree(folder, ignore_errors=True)
        if trimmed:
            names = ", ".join(trimmed)
            warn(f"To fit Lambda, these are shipped without their {description}: {names}.")

    if size >= _MAX_UNZIPPED_BYTES:
        raise RunnerError(
            f"It unzips to {size // MIB} MiB, and Lambda allows {_MAX_UNZIPPED_BYTES // MIB}. The "
            f"largest are {_describe_largest(root)}. Drop a dependency, or use a container image."
        )


def _describe_largest(root: Path) -> str:
    sizes = [(_size_of(entry), entry.name) for entry in root.iterdir()]
    sizes.sort(reverse=True)
    largest = sizes[:3]
    return ", ".join(f"{name} ({size // MIB} MiB)" for size, name in largest)


def _size_of(path: Path) -> int:
    """Return the bytes in a file, or in all the files below a folder."""
    if path.is_file():
        return path.stat().st_size
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
