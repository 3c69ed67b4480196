"""Classes by name, as histories refer to them. Looking one up never imports anything."""

import sys
from collections.abc import Callable

_SDK_PACKAGES = ("durable_core", "durable_parallel")


def class_name(cls: type) -> str:
    package = str(cls.__module__).partition(".")[0]
    # The SDK's private modules may be renamed, so histories name only its packages.
    return f"{package if package in _SDK_PACKAGES else cls.__module__}:{cls.__qualname__}"


class ClassRegistry:
    """Finds classes in `sys.modules`, then among those that this process has been shown."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, fetch: Callable[[str], type | None] = lambda name: None) -> None:
        """Forget what was shown. `fetch` is the last resort: a worker asks its parent."""
        self._shown: dict[str, type] = {}
        self._fetched: set[str] = set()
        self._fetch = fetch

    def remember(self, cls: type) -> str:
        name = class_name(cls)
        self._shown[name] = cls
        return name

    def find(self, name: str) -> type | None:
        if (found := _in_module(name)) is not None:
            return found
        if name not in self._shown:
            found = _under_alias(name)
            if found is None and (found := self._ask(name)) is None:
                return None
            self._shown[name] = found
        return self._shown[name]

    def is_lasting(self, cls: type) -> bool:
        """Whether another process that has imported the same code would find it."""
        name = class_name(cls)
        if cls.__module__ not in sys.modules or name in self._fetched:
            return True
        return any(look(name) is not None for look in (_in_module, _under_alias, self._ask))

    def _ask(self, name: str) -> type | None:
        if (found := self._fetch(name)) is not None:
            self._fetched.add(name)
        return found


def _in_module(name: str) -> type | None:
    module, _, qualname = name.partition(":")
    found: object = sys.modules.get(module)
    for part in [qualname] if "[" in qualname else qualname.split("."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _under_alias(name: str) -> type | None:
    """As in `Row = namedtuple("Record", ...)`."""
    members = getattr(sys.modules.get(name.partition(":")[0]), "__dict__", {})
    found = (each for each in list(members.values()) if issubclass(type(each), type))
    return next((each for each in found if class_name(each) == name), None)


classes = ClassRegistry()
