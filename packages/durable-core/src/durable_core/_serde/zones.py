"""Time zones, by library and name. dateutil and pytz are imported only when they are met."""

import os
from datetime import timedelta, timezone, tzinfo
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo

from durable_core._basics.errors import SerializationError


def describe_named(zone: Any) -> list[Any] | None:
    """None if it has no name, so that only its offset at some moment can be kept."""
    if isinstance(zone, ZoneInfo):
        return [zone.key] if zone.key else None
    if type(zone) is timezone:
        offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
        return [*name, "fixed", offset.total_seconds()] if name else None
    library = type(zone).__module__.partition(".")[0]
    if library == "pytz" and zone.zone:  # one of its zones is bound to one of the place's offsets
        return [zone.zone, "pytz", *zone.__reduce__()[1][1:]]
    if library != "dateutil":
        return None
    if rule := getattr(zone, "_s", None):
        return [rule, "rule"]
    file = str(getattr(zone, "_filename", ""))
    for path in (file, os.path.realpath(file)):  # /etc/localtime is a link
        name = path.rpartition("zoneinfo/")[2]
        if name and not os.path.isabs(name) and import_module("dateutil.tz").gettz(name) == zone:
            return [name, "dateutil"]
    return None


def describe(zone: tzinfo) -> list[Any] | None:
    """None if it has neither a name nor one offset."""
    if named := describe_named(zone):
        return named
    if (offset := zone.utcoffset(None)) is None:
        return None
    library = type(zone).__module__.partition(".")[0]
    kind = f"fixed {library}" if library in ("dateutil", "pytz") else "fixed"
    return [None, kind, offset.total_seconds()]


def find(name: Any, kind: str = "zoneinfo", *more: Any) -> tzinfo:
    found: tzinfo | None = None
    match kind:
        case "zoneinfo":
            found = ZoneInfo(name)
        case "fixed":
            offset = timedelta(seconds=more[0])
            found = timezone(offset) if name is None else timezone(offset, name)
        case "fixed dateutil":
            tz = import_module("dateutil.tz")
            found = tz.tzoffset(None, more[0]) if more[0] else tz.UTC
        case "fixed pytz":
            found = import_module("pytz").FixedOffset(int(more[0]) // 60)
        case "pytz":
            found = import_module("pytz.tzinfo").unpickler(name, *more)
        case "rule":
            found = import_module("dateutil.tz").tzstr(name)
        case "dateutil" if not os.path.isabs(name) and ".." not in name:  # it would open any file
            found = import_module("dateutil.tz").gettz(name)
    if found is None:
        raise SerializationError(f"the time zone {name!r} is unknown here. Install tzdata.")
    return found
