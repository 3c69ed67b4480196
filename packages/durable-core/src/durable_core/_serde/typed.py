"""Untagged JSON that is checked against a type."""

from typing import Any, Generic, TypeVar, overload

from durable_core._basics.errors import SerializationError, UsageError

T = TypeVar("T")


class Json(Generic[T]):
    """A serde that reads and writes plain JSON, and validates it against a type.

    Args:
        kind: Any type that pydantic can validate, such as a dataclass, a model or `list[int]`.

    Raises:
        UsageError: pydantic is not installed.
    """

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
        """Return a value as JSON.

        Args:
            value: A value of this serde's type.

        Raises:
            SerializationError: The value is of another type, or holds a secret that pydantic would
                write as asterisks.
        """
        from durable_core._serde.attributes import refuse_masked_secrets

        try:
            data = self._adapter.dump_json(value, by_alias=True, round_trip=True, warnings="error")
        except ValueError as error:
            raise SerializationError(f"the value is not a valid {self._name}: {error}") from error
        text = data.decode()
        refuse_masked_secrets(value, text)
        return text

    def loads(self, text: str) -> T:
        """Return the value of this serde's type that a JSON text describes.

        Args:
            text: The JSON to validate.

        Raises:
            SerializationError: The text is not valid for the type. The message lists each problem.
        """
        from pydantic import ValidationError

        try:
            return self._adapter.validate_json(text)
        except ValidationError as error:
            problems = []
            for problem in error.errors():
                location = ".".join(map(str, problem["loc"])) or "the value"
                problems.append(f"{location}: {problem['msg']}")
            message = f"the JSON is not a valid {self._name}: {'; '.join(problems)}"
            raise SerializationError(message) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return Json, (self._kind,)
