"""pydantic models are rebuilt from their state, without validators or `model_post_init`."""

import copy
from typing import Any

from durable_core._basics.errors import SerializationError
from durable_core._serde.attributes import (
    Encode,
    attributes,
    contents,
    encode_fields,
    is_model,
    lacks,
)


def write(value: Any, encode: Encode) -> dict[str, Any]:
    """Return the encoded state of a model, or its own JSON if a field has no tag."""
    try:
        return {
            "fields": encode_fields(attributes(value), encode),
            "set": sorted(value.model_fields_set),
            "extra": encode(value.model_extra),
            "private": encode(value.__pydantic_private__),
        }
    except SerializationError:
        # Types such as URLs have no tag, but the model knows how to write them.
        data = _write_json(value)
        if data:
            return data
        raise


def read(cls: Any, data: dict[str, Any]) -> Any:
    """Rebuild a model. A field that the class has gained since gets its default."""
    if "json" in data:
        return _read_json(cls, data)
    stored = data["fields"]
    fields = {
        name: stored[name] if name in stored else _default(cls, name, stored)
        for name in cls.model_fields
    }
    extra = data["extra"]
    if extra is None and cls.model_config.get("extra") == "allow":
        extra = {}
    value = cls.__new__(cls)
    value.__setstate__(
        {
            "__dict__": fields | stored,
            "__pydantic_fields_set__": set(data["set"]),
            "__pydantic_extra__": extra,
            "__pydantic_private__": data["private"],
        }
    )
    if cls.__private_attributes__:
        _restore_private(value, data["private"])
    return value


def _default(cls: Any, name: str, stored: dict[str, Any]) -> Any:
    field = cls.model_fields[name]
    if field.is_required():
        raise lacks(cls, name)
    if getattr(field, "default_factory_takes_validated_data", False):
        return field.default_factory(stored)
    return field.get_default(call_default_factory=True)


def _restore_private(value: Any, stored: dict[str, Any] | None) -> None:
    """Set a model's private attributes. One that the class has gained gets its initial value."""
    cls = type(value)
    private = stored or {}
    missing = cls.__private_attributes__.keys() - private.keys()
    if missing:
        # This runs `model_post_init`, which may change the fields, so it gets a copy of them.
        fresh = cls.model_construct(**copy.deepcopy(vars(value))).__pydantic_private__
        private |= {name: fresh[name] for name in missing & fresh.keys()}
        unset = missing - fresh.keys()
        if stored is None and unset:
            raise lacks(cls, min(unset))
    object.__setattr__(value, "__pydantic_private__", private)


def _write_json(value: Any) -> dict[str, Any] | None:
    """Return a model's own JSON as data to store, or None if it would not come back as it is."""
    try:
        text = value.model_dump_json(by_alias=True, round_trip=True)
        rebuilt = type(value).model_validate_json(text)
        if rebuilt != value or attributes(rebuilt).keys() != attributes(value).keys():
            return None
    except ValueError:
        return None
    if _fields_set(rebuilt) == _fields_set(value):
        return {"json": text}
    return {"json": text, "sets": _fields_set(value)}


def _read_json(cls: Any, data: dict[str, Any]) -> Any:
    value = cls.model_validate_json(data["json"])
    for model, names in zip(_models_in(value), data.get("sets", ()), strict=False):
        object.__setattr__(model, "__pydantic_fields_set__", set(names))
    return value


def _fields_set(value: Any) -> list[list[str]]:
    return [sorted(model.model_fields_set) for model in _models_in(value)]


def _models_in(value: Any) -> list[Any]:
    return [part for part in contents(value) if is_model(type(part))]
