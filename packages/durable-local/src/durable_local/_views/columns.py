"""Aligns text in columns. rich's own table takes half a millisecond for each row."""

from rich.cells import cell_len
from rich.segment import Segment, Segments
from rich.style import Style

Cell = tuple[str, str]
"""One line of text, and its style, which may be empty."""

_GAP = 2


def draw_columns(rows: list[list[Cell]]) -> Segments:
    """Return the rows for a console to print. Each column is as wide as its widest cell."""
    widths = [max(cell_len(text) for text, _ in column) for column in zip(*rows, strict=True)]
    segments = []
    for row in rows:
        for (text, style), width in zip(row, widths, strict=True):
            segments.append(Segment(text, Style.parse(style) if style else None))
            segments.append(Segment(" " * (width - cell_len(text) + _GAP)))
        segments.append(Segment.line())
    return Segments(segments)
