"""The kinds of input. Each function makes one value from a number, and no two values are equal."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal


@dataclass
class Line:
    product: str
    quantity: int
    price: Decimal


@dataclass
class Order:
    id: int
    placed: date
    lines: list[Line]


def number(n):
    return n


def long_string(n):
    """Return about 50 KB of text, with characters that JSON must escape."""
    return f'Line {n:06} says "café" and goes on for a little while.\n' * 900


def record(n):
    lines = [{"product": f"p{i}", "price": n + i / 4, "tags": ["new", "boxed"]} for i in range(20)]
    return {"id": n, "customer": {"name": f"c{n}", "address": {"city": "Oslo"}}, "lines": lines}


def order(n):
    lines = [Line(f"p{i}", n, Decimal(i) / 4) for i in range(20)]
    return Order(n, date(2026, 1, 1), lines)


def frame(n):
    import pandas as pd

    rows = range(n, n + 1000)
    return pd.DataFrame({"id": rows, "price": n / 4, "name": [f"c{row}" for row in rows]})


def values_of(kind, count):
    return [kind(n) for n in range(count)]


def echo(value):
    return value


async def echo_async(value):
    return value


def check_same(results, values):
    for result, value in zip(results, values, strict=True):
        assert type(result) is type(value)
        if hasattr(value, "equals"):
            assert value.equals(result)
        else:
            assert result == value
