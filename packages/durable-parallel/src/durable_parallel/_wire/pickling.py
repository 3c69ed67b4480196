"""Pickles a batch's function and items, so that they behave in a worker as they do in a loop.

cloudpickle does most of the work. `Pickling.reduce` is asked about each object first, and hands
those that cloudpickle would refuse or change to the module that knows them: `arrays`, `functions`,
`generators`, `lazy_imports`, `sentinels`, `weak` or `native`. On the way it notes which of the
user's code is reached, for `variables` and `relatives`.
"""

import functools
import io
import marshal
import pickle
import sys
import threading
from types import CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle

from durable_core.extend.fingerprints import (
    CACHED_FUNCTION,
    LAZY_IMPORT,
    globals_in_strings_of,
    held_by,
    is_dispatcher,
    is_weak,
)
from durable_core.extend.inspection import module_name_of
from durable_core.extend.operations import classes, is_users_own
from durable_parallel._wire import functions, generators, internals, lazy_imports
from durable_parallel._wire.arrays import MappedArrays, reduce_arrow, reduce_polars
from durable_parallel._wire.buffers import is_large
from durable_parallel._wire.modules import Modules, is_sent_by_name
from durable_parallel._wire.parts import attributes_from_dispatcher
from durable_parallel._wire.relatives import Relatives, WithRelatives
from durable_parallel._wire.sentinels import Sentinels
from durable_parallel._wire.variables import PickledVariable, Variables
from durable_parallel._wire.weak import reduce_weak

PLAIN = (int, float, str, bytes, bool, type(None))
CODE = (type, FunctionType, ModuleType, CACHED_FUNCTION)

# cloudpickle has one list, for the whole process, of the modules that go by value.
_choosing_modules = threading.RLock()


class Pickling:
    """The pickling of one batch for worker processes. Dask's `Shipping` builds on it."""

    is_for_processes = True
    """Whether the workers are our own processes, and not Dask's.

    Only then can the first worker go on from a random generator's state, and only then can a worker
    hold classes until the batch ends.
    """

    def __init__(self, modules: Modules | None = None) -> None:
        self._modules = modules or Modules()
        self.variables = Variables(self._modules.is_imported)
        self.relatives = Relatives()
        self._sentinels = Sentinels(self._modules.is_imported)
        self._mapped_arrays = MappedArrays()
        self._own_classes: dict[type, None] = {}
        self._copied_functions = 0
        self._copied_weak_values = 0
        self._reduced_generators: dict[int, Any] = {}
        # These two hold their objects, so that no id is given to another.
        self._named_generators: dict[int, object] = {}
        self._cached_functions: dict[int, object] = {}

    def dumps(self, value: Any, large: list[memoryview] | None = None) -> bytes:
        """Pickle a value. If `large` is given, large buffers are put there instead."""
        if type(value) in PLAIN:
            return pickle.dumps(value)
        with _choosing_modules:
            self._reduced_generators.clear()
            return self._dump_once(value, large)

    def dumps_with_relatives(self, value: Any, large: list[memoryview] | None = None) -> bytes:
        """Pickle the batch's function or an item, with the relatives of the classes it reaches.

        Only pickling shows which classes those are. So in the rare case that they have relatives,
        the value is pickled again.
        """
        if type(value) in PLAIN:
            return pickle.dumps(value)
        with _choosing_modules:
            self._reduced_generators.clear()
            while True:
                whole = value
                if self.relatives.unsent:
                    whole = WithRelatives(self.relatives.unsent, value, self.is_for_processes)
                pickled = self._dump_once(whole, large)
                if not self._search_for_relatives():
                    return pickled
                if large:
                    large.clear()

    def try_dumps(self, value: Any) -> bytes | None:
        """Pickle a value, or return None if that fails."""
        try:
            return self.dumps(value)
        except Exception:
            return None

    def dumps_variable(self, value: Any) -> PickledVariable:
        """Try to pickle a variable's value. Also say what the pickle holds."""
        self._note_generator(value)
        functions_before = self._copied_functions
        weak_before = self._copied_weak_values
        pickled = self.try_dumps(value)
        return PickledVariable(
            pickled,
            has_copied_code=self._copied_functions > functions_before,
            has_weak_references=self._copied_weak_values > weak_before,
        )

    def write(self, pickler: pickle.Pickler, value: Any) -> None:
        """Write all that a worker will read for one value."""
        pickler.dump(value)
        self.variables.collect()

    def reduce(self, value: Any) -> Any:
        """Return how to pickle a value, or None to leave that to cloudpickle."""
        if id(value) in self._named_generators:
            return self._reduce_generator(value)
        cls = type(value)
        package = str(cls.__module__).partition(".")[0]
        if package == "random":
            return generators.reduce_shared(value)
        if package == "numpy":
            return generators.reduce_shared(value) or self.reduce_array(value)
        if package == "pyarrow":
            return reduce_arrow(value)
        if package == "polars":
            return reduce_polars(value)
        if internals.is_from_ctypes(value):
            from durable_parallel._wire.native import reduce_native

            reduced = reduce_native(value)
            if reduced is not None:
                return reduced
        if isinstance(value, CODE):
            self._note_code(value)
            return self._reduce_code(value)
        if cls is CodeType:
            return functions.load_code, (marshal.dumps(value), self.lines_of(value.co_filename))
        if cls is LAZY_IMPORT:
            return lazy_imports.reduce_placeholder(value)
        if is_weak(value):
            self._copied_weak_values += 1
            return reduce_weak(value)
        if package == "functools":
            return _reduce_descriptor(value)
        return self._sentinels.reduce(value)

    def amend(self, value: Any, reduced: Any) -> Any:
        """Correct the way in which cloudpickle sends a class or a function by value."""
        match value, reduced:
            case type(), (_, _, (dict(attributes), _), *_):
                # cloudpickle drops a nested class's qualified name, by which histories know it.
                attributes["__qualname__"] = value.__qualname__
                if internals.is_from_ctypes(value):
                    from durable_parallel._wire.native import amend_structure

                    return amend_structure(value, reduced)
            case FunctionType(), (_, _, (dict(attributes), slots), *_):
                # cloudpickle sends only the globals that the code itself names.
                slots["__globals__"].update(globals_in_strings_of(value))
                # These hold the dispatcher's cache of weak references.
                for name in attributes_from_dispatcher(value):
                    del attributes[name]
        return reduced

    def reduce_cached(self, cached: Any) -> Any:
        """Return how to pickle a `functools.cache` helper that goes by value."""
        self._cached_functions[id(cached)] = cached
        return functions.load_cached, (id(cached), cached.__wrapped__, cached.cache_parameters())

    def reduce_array(self, array: Any) -> Any:
        """Return how to pickle one of NumPy's objects, or None for the usual way."""
        return self._mapped_arrays.reduce(array)

    def lines_of(self, file: str) -> list[str] | None:
        """Return the source that a worker's tracebacks need and cannot read, such as a cell's."""
        return internals.source_without_file(file)

    def _dump_once(self, value: Any, large: list[memoryview] | None) -> bytes:
        file = io.BytesIO()
        self.write(_Pickler(file, self, large), value)
        return file.getvalue()

    def _search_for_relatives(self) -> bool:
        survey = self.variables.survey
        wants_subclasses = "__subclasses__" in survey.attribute_names
        return self.relatives.search([*self._own_classes, *survey.classes], wants_subclasses)

    def _reduce_generator(self, generator: object) -> Any:
        # A value that is pickled again must not make its generator look as if it had been sent.
        if id(generator) not in self._reduced_generators:
            pickled = cloudpickle.dumps(generator)
            reduced = generators.reduce_own(generator, pickled, self.is_for_processes)
            self._reduced_generators[id(generator)] = reduced
        return self._reduced_generators[id(generator)]

    def _reduce_code(self, code: Any) -> Any:
        if isinstance(code, CACHED_FUNCTION) and not is_sent_by_name(code):
            return self.reduce_cached(code)
        if is_dispatcher(code) and not is_sent_by_name(code):
            return functions.reduce_dispatcher(code)
        return None

    def _note_code(self, code: Any) -> None:
        """Take in a module, a class or a function that is about to be pickled."""
        module_name = module_name_of(code)
        self._modules.note(module_name)
        if isinstance(code, type):
            classes.remember(code)  # A result may hold it, and its module need not be loaded.
        elif isinstance(code, FunctionType):
            _settle_annotations(code)
        if not is_users_own(module_name):
            return

        if isinstance(code, type):
            self._own_classes[code] = None
        is_named = isinstance(code, ModuleType) or is_sent_by_name(code)
        if is_named and self._modules.is_imported(module_name):
            self.variables.note_named(code)
        elif isinstance(code, FunctionType):
            self._copied_functions += 1
            lazy_imports.import_what_is_used(code)
            self.variables.note_copied(code)
            for value in held_by(code).values():
                self._note_generator(value)

    def _note_generator(self, value: Any) -> None:
        """Note a variable's value if it is a random generator, so that its copies are reseeded.

        A generator that lies deeper in a value is taken for a seed, and is copied unchanged.
        """
        generator = generators.generator_of(value)
        if generator is not None:
            self._named_generators[id(generator)] = generator


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(
        self, file: io.BytesIO, pickling: Pickling, large: list[memoryview] | None
    ) -> None:
        def stays_inside(buffer: pickle.PickleBuffer) -> bool:
            if large is None or not is_large(buffer):
                return True
            large.append(buffer.raw())
            return False

        super().__init__(file, buffer_callback=stays_inside)
        self._pickling = pickling

    def reducer_override(self, obj: Any) -> Any:
        reduced = self._pickling.reduce(obj) or super().reducer_override(obj)
        if reduced is NotImplemented:
            return reduced
        return self._pickling.amend(obj, reduced)


def _reduce_descriptor(value: Any) -> Any:
    """Return how to pickle one of the method wrappers of functools that hold a lock or a cache."""
    if type(value) is functools.cached_property:
        return functools.cached_property, (value.func,), {"attrname": value.attrname}
    if type(value) is functools.singledispatchmethod:
        return functools.singledispatchmethod, (value.func,), {"dispatcher": value.dispatcher}
    binding = internals.binding_of_dispatch_method(value)
    if binding is not None:
        return functions.bind, binding
    return None


def _settle_annotations(fn: FunctionType) -> None:
    """Turn annotations into text if one names what only a type checker imports.

    From Python 3.14 they are evaluated on first use, so cloudpickle would be the first to fail.
    """
    if sys.version_info >= (3, 14):
        from annotationlib import Format, get_annotations

        try:
            get_annotations(fn)
        except (NameError, ImportError):
            if not is_sent_by_name(fn):
                fn.__annotations__ = get_annotations(fn, format=Format.STRING)
