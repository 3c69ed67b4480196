"""Classes by name, as histories refer to them. Looking one up never imports anything."""

import sys
from collections.abc import Callable

_SDK_PACKAGES = ("durable_core", "durable_parallel")


def class_name(cls: type) -> str:
    package = cls.__module__.partition(".")[0]
    # The SDK's private modules may be renamed, so histories name only its packages.
    return f"{package if package in _SDK_PACKAGES else cls.__module__}:{cls.__qualname__}"


class ClassRegistry:
    """Finds classes in `sys.modules`, then among those that this process has been shown."""

    def __init__(self) -> None:
        self.reset()

    def reset(self, fetch: Callable[[str], type | None] = lambda name: None) -> None:
        """Forget what was shown. `fetch` is the last resort: a worker asks its parent."""
        self._shown: dict[str, type] = {}
        self._fetch = fetch

    def remember(self, cls: type) -> str:
        name = class_name(cls)
        self._shown[name] = cls
        return name

    def find(self, name: str) -> type | None:
        module, _, qualname = name.partition(":")
        found: object = sys.modules.get(module)
        for part in qualname.split("."):
            # Not getattr: a module's __getattr__ may import.
            found = getattr(found, "__dict__", {}).get(part)
        if isinstance(found, type):
            return found
        if name not in self._shown and (fetched := self._fetch(name)):
            self._shown[name] = fetched
        return self._shown.get(name)


classes = ClassRegistry()
