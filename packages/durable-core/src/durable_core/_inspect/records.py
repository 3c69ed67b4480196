"""Reads what installers record about the files that they put in a folder.

Beside each distribution, pip and uv leave a folder NAME-VERSION.dist-info. The file RECORD in it
lists the distribution's files, one to a line:

    pandas/core/frame.py,sha256=Zm9v,447104

importlib.metadata reads the same files, but importing it would slow every worker's start.
"""

import os
from functools import cached_property, lru_cache

_SUFFIX = ".dist-info"


class DistInfo:
    """The dist-info folder of one distribution. Nothing in it is read until it is needed."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        name, _, version = os.path.basename(folder).removesuffix(_SUFFIX).rpartition("-")
        self.name = name.lower().replace("_", "-").replace(".", "-")
        self.version = version

    def may_have(self, top_level_name: str) -> bool:
        """Return whether RECORD may list that file or folder. This spares parsing most of them."""
        name = top_level_name.encode(errors="surrogateescape")
        if name not in self._record:  # This settles most of them in one search.
            return False
        # A path with a comma in it is quoted.
        return b"\n" + name in self._record or b'\n"' + name in self._record

    @cached_property
    def files(self) -> frozenset[str]:
        """The paths that RECORD lists, relative to the folder that was installed into."""
        paths = []
        for line in self._record.decode(errors="surrogateescape").split("\n"):
            path = line.rsplit(",", 2)[0]
            if path.startswith('"'):
                path = path[1:-1].replace('""', '"')
            paths.append(path)
        return frozenset(paths)

    @cached_property
    def folders(self) -> frozenset[str]:
        """Every folder that holds one of `files`, at any depth."""
        found: set[str] = set()
        for path in self.files:
            folder = os.path.dirname(path)
            while folder and folder not in found:
                found.add(folder)
                folder = os.path.dirname(folder)
        return frozenset(found)

    @cached_property
    def is_from_local_folder(self) -> bool:
        """Whether it was built from a source folder, and not taken from an index or a wheel."""
        return b'"dir_info"' in self._read("direct_url.json")

    def installed_at(self) -> int:
        """Return the time at which its RECORD was written, or zero if it has none."""
        return _modified_at(os.path.join(self.folder, "RECORD"))

    @cached_property
    def _record(self) -> bytes:
        return b"\n" + self._read("RECORD")

    def _read(self, name: str) -> bytes:
        path = os.path.join(self.folder, name)
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except OSError:
            return b""


class _InstallFolder:
    """A folder, with the distributions that were installed into it. Most folders have none."""

    def __init__(self, path: str) -> None:
        self.modified_at = _modified_at(path)
        self.dist_infos = [DistInfo(os.path.join(path, name)) for name in _dist_info_names(path)]
        self._by_top_level_name: dict[str, list[DistInfo]] = {}

    def candidates_for(self, relative_path: str) -> list[DistInfo]:
        """Return the distributions that may list this path, the latest installed first."""
        name = relative_path.partition("/")[0]
        if name not in self._by_top_level_name:
            found = [info for info in self.dist_infos if info.may_have(name)]
            # `pip install --target --upgrade` leaves the old version's dist-info behind.
            found.sort(key=DistInfo.installed_at, reverse=True)
            self._by_top_level_name[name] = found
        return self._by_top_level_name[name]


_folders: dict[str, _InstallFolder] = {}


def find_dist_info(path: str) -> DistInfo | None:
    """Return the distribution that installed this file, or something in this folder.

    `path` is absolute and normalized. The nearest folder above it that has a record of it decides.
    """
    is_module = path.endswith(".py")
    folder = path
    while folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
        install_folder = _look_at(folder, is_module)
        if not install_folder.dist_infos:
            continue
        relative_path = path[len(folder) :].lstrip("/")
        candidates = install_folder.candidates_for(relative_path)
        for info in candidates:
            if relative_path in info.files:
                return info
        for info in candidates:
            if not is_module and relative_path in info.folders:
                return info
    return None


def versions_installed_in(folder: str) -> dict[str, str]:
    """Return the version of each distribution that is in a folder now, by its name."""
    latest: dict[str, DistInfo] = {}
    for info in _named_dist_infos(folder, _dist_info_names(folder)):
        rival = latest.get(info.name)
        if rival is None or info.installed_at() > rival.installed_at():
            latest[info.name] = info
    return {name: info.version for name, info in latest.items()}


def _dist_info_names(folder: str) -> tuple[str, ...]:
    try:
        names = os.listdir(folder)
    except (OSError, ValueError):
        return ()
    return tuple(sorted([name for name in names if name.endswith(_SUFFIX)]))


@lru_cache(maxsize=32)
def _named_dist_infos(folder: str, names: tuple[str, ...]) -> list[DistInfo]:
    """Parse the folders' names only once. Their files may change, so do not read those here."""
    return [DistInfo(os.path.join(folder, name)) for name in names]


def _look_at(folder: str, is_for_module: bool) -> _InstallFolder:
    """Return what is installed in a folder. A notebook may install more while it runs."""
    known = _folders.get(folder)
    if known is not None:
        # A job may write thousands of data files, and listing their folder again for each one
        # would take quadratic time.
        if not known.dist_infos and not is_for_module:
            return known
        if known.modified_at == _modified_at(folder):
            return known
    _folders[folder] = _InstallFolder(folder)
    return _folders[folder]


def _modified_at(path: str) -> int:
    try:
        return os.stat(path).st_mtime_ns
    except (OSError, ValueError):
        return 0
