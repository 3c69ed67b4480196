"""Untagged JSON that is checked against a type."""

from typing import Any, Generic, TypeVar, overload

from durable_core._basics.errors import SerializationError, UsageError

T = TypeVar("T")


class Json(Generic[T]):
    """A serde that reads and writes plain JSON for the given type. It needs pydantic."""

    @overload
    def __init__(self, kind: type[T]) -> None: ...
    @overload
    def __init__(self: "Json[Any]", kind: object) -> None: ...
    def __init__(self, kind: Any) -> None:
        self._kind = kind
        self._name = kind.__name__ if isinstance(kind, type) else str(kind)
        try:
            import pydantic
        except ImportError:
            message = f"Reading JSON as {self._name} needs pydantic: pip install pydantic"
            raise UsageError(message) from None
        self._adapter: pydantic.TypeAdapter[T] = pydantic.TypeAdapter(kind)

    def dumps(self, value: T) -> str:
        from durable_core._serde.attributes import refuse_masked_secrets

        try:
            data = self._adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error")
        except ValueError as error:
            raise SerializationError(f"the value is not a valid {self._name}: {error}") from error
        refuse_masked_secrets(value, text := data.decode())
        return text

    def loads(self, text: str) -> T:
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            problems = "; ".join(
                f"{'.'.join(map(str, each['loc'])) or 'the value'}: {each['msg']}"
                for each in error.errors()
            )
            raise SerializationError(f"the JSON is not a valid {self._name}: {problems}") from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Json, (self._kind,)
