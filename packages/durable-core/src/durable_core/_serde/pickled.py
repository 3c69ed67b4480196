"""The one way for a pickle to enter a history."""

import io
import pickle
from typing import Any

from durable_core._basics.errors import SerializationError
from durable_core._inspect.copies import find_original, name_if_copy
from durable_core._serde.default import DEFAULT, Buffers, BufferSerde, Fetch

_PREFIX = "pickle:"
_PROTOCOL = 5

# What this process has pickled by name. A worker reads its own results back, but has no module
# in which to find its copies.
_pickled_by_name: dict[str, object] = {}


class Pickle(BufferSerde):
    """A serde for any object that can be pickled, such as a fitted model.

    Reading runs code. Whoever can write to the history or to the blob store can run code in the
    function, so never use it for an answer from outside.
    """

    def dump_with(self, value: Any, buffers: Buffers | None) -> str:
        """Return the text of a value's pickle. A large pickle is set aside in `buffers`."""
        file = io.BytesIO()
        _Pickler(file, _PROTOCOL).dump(value)
        return _PREFIX + DEFAULT.dump_with(file.getvalue(), buffers)

    def load_with(self, text: str, fetch: Fetch | None) -> Any:
        """Unpickle a text. A pickle that was set aside comes from `fetch`."""
        if not text.startswith(_PREFIX):
            # What was stored before a handler chose this serde is read as it was written.
            return DEFAULT.load_with(text, fetch)
        pickled = DEFAULT.load_with(text.removeprefix(_PREFIX), fetch)
        return _Unpickler(io.BytesIO(pickled)).load()


class _Pickler(pickle.Pickler):
    """Stores a script's class or function as the persistent id `module:qualified name`."""

    def persistent_id(self, obj: object) -> str | None:
        name = name_if_copy(obj)
        if name is None:
            return None
        stored_name = ":".join(name)
        _pickled_by_name[stored_name] = obj
        return stored_name


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, stored_name: str) -> object:
        module_name, _, qualified_name = stored_name.partition(":")
        try:
            return find_original(module_name, qualified_name, _pickled_by_name.get(stored_name))
        except LookupError as error:
            raise SerializationError(str(error)) from None
