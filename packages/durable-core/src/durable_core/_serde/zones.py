"""Time zones, by library and name. dateutil and pytz are imported only when they are met."""

import os
from datetime import timedelta, timezone, tzinfo
from importlib import import_module
from typing import Any
from zoneinfo import ZoneInfo

from durable_core._basics.errors import SerializationError


def describe_named(zone: Any) -> list[Any] | None:
    """Return the arguments from which `find` rebuilds a zone, or None if it has no name."""
    if isinstance(zone, ZoneInfo):
        return [zone.key] if zone.key else None
    if type(zone) is timezone:
        offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
        return [*name, "fixed", offset.total_seconds()] if name else None
    library = type(zone).__module__.partition(".")[0]
    if library == "pytz" and zone.zone:
        # A pytz zone is bound to one of its place's offsets, which only its pickled form tells.
        pickled_arguments = zone.__reduce__()[1]
        return [zone.zone, "pytz", *pickled_arguments[1:]]
    if library != "dateutil":
        return None
    rule = getattr(zone, "_s", None)
    if rule:
        return [rule, "rule"]
    file = str(getattr(zone, "_filename", ""))
    for path in (file, os.path.realpath(file)):  # /etc/localtime is a link
        name = path.rpartition("zoneinfo/")[2]
        if name and not os.path.isabs(name) and import_module("dateutil.tz").gettz(name) == zone:
            return [name, "dateutil"]
    return None


def describe(zone: tzinfo) -> list[Any] | None:
    """Return the arguments for `find`, or None if a zone has neither a name nor a fixed offset."""
    description = describe_named(zone)
    if description:
        return description
    offset = zone.utcoffset(None)
    if offset is None:
        return None
    library = type(zone).__module__.partition(".")[0]
    kind = f"fixed {library}" if library in ("dateutil", "pytz") else "fixed"
    return [None, kind, offset.total_seconds()]


def find(name: Any, kind: str = "zoneinfo", *details: Any) -> tzinfo:
    """Return the zone that `describe` has described. Raise if this machine does not know it."""
    zone: tzinfo | None = None
    match kind:
        case "zoneinfo":
            zone = ZoneInfo(name)
        case "fixed":
            offset = timedelta(seconds=details[0])
            zone = timezone(offset) if name is None else timezone(offset, name)
        case "fixed dateutil":
            tz = import_module("dateutil.tz")
            zone = tz.tzoffset(None, details[0]) if details[0] else tz.UTC
        case "fixed pytz":
            zone = import_module("pytz").FixedOffset(int(details[0]) // 60)
        case "pytz":
            zone = import_module("pytz.tzinfo").unpickler(name, *details)
        case "rule":
            zone = import_module("dateutil.tz").tzstr(name)
        case "dateutil" if not os.path.isabs(name) and ".." not in name:
            # Without that check, a stored name could make dateutil open any file.
            zone = import_module("dateutil.tz").gettz(name)
    if zone is None:
        raise SerializationError(f"the time zone {name!r} is unknown here. Install tzdata.")
    return zone
