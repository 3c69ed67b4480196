"""A self-contained page that shows what ran when. It has no script, and loads nothing."""

import heapq
import html
import math
from bisect import bisect_right
from collections.abc import Iterator
from datetime import datetime

from durable_local._service.execution import Execution
from durable_local._views.operations import Operation
from durable_local._views.outline import Outline
from durable_local._views.text import brief, duration_text

_STYLE = """
body { font: 14px system-ui, sans-serif; margin: 2em; color: #1f2328; background: #fff }
h1 { font-size: 1.3em; margin-bottom: .2em } p, small { color: #59636e }
.row { display: flex; align-items: center; min-height: 22px; border-top: 1px solid #eff1f3 }
.name { flex: 0 0 22em; box-sizing: border-box; overflow: hidden; text-overflow: ellipsis;
        white-space: nowrap }
.track { flex: 1; position: relative; height: 22px }
.bar { position: absolute; top: 4px; height: 14px; min-width: 3px; border-radius: 2px;
       box-shadow: 0 0 0 .5px #fff; font-size: 11px; line-height: 14px; text-align: center;
       overflow: hidden; white-space: nowrap }
.time { flex: 0 0 6em; text-align: right; color: #59636e }
.key { padding: 1px 8px; border-radius: 2px; color: #1f2328 }
.done { background: #6fcf87 } .failed { background: #f47c7c } .open { background: #f2c94c }
.failed { z-index: 1 } .lane, .lane .track { min-height: 0; height: 9px; border: 0 }
.lane .bar { top: 1px; height: 7px; min-width: 1px; border-radius: 0; box-shadow: none }
.lane .bar:nth-child(even).done { background: #46b065 } .lane .bar.failed { min-width: 4px }
.tick { position: absolute; bottom: 0; padding-left: 3px; border-left: 1px solid #59636e;
        font-size: 11px; color: #59636e; white-space: nowrap }
.axis { position: sticky; top: 0; z-index: 2; background: #fff }
.waited { background: #c5d3e8 } .invocation { background: #d9c9f5 }
"""
# The greatest width of a pause between invocations, as a share of the time spent in invocations.
_MAX_PAUSE_SHARE = 0.06
_TICK_COUNT = 8
# A bar that is narrower than this would cut its text off.
_MIN_PERCENT_FOR_TEXT = 7
_BAR_KINDS = ("done", "waited", "open", "failed")


class _Axis:
    """Maps times to places on the page, and squeezes the pauses between invocations.

    Otherwise three days of waiting would hide everything else. The axis is a list of points, with
    straight lines between them. For two invocations of 50 seconds that are an hour apart:

        times    0   50   3650   3700
        places   0   50     56    106
    """

    def __init__(self, invocations: list[tuple[float, float]], start: float, end: float) -> None:
        busy_seconds = sum(stop - begin for begin, stop in invocations) or 1
        # However many pauses there are, together they are no wider than the invocations.
        pause_count = len(invocations) + 1
        max_pause_width = busy_seconds * min(_MAX_PAUSE_SHARE, 1 / pause_count)

        self._times = [start]
        self._places = [0.0]
        for begin, stop in invocations:
            self._extend(begin, max_pause_width)
            self._extend(stop)
        self._extend(end, max_pause_width)

    def _extend(self, time: float, max_width: float = math.inf) -> None:
        """Add a point, unless the axis reaches that time already."""
        seconds = time - self._times[-1]
        if seconds > 0:
            self._times.append(time)
            self._places.append(self._places[-1] + min(seconds, max_width))

    def percent(self, time: float) -> float:
        """Return how far along the axis a time lies, from 0 to 100."""
        if len(self._times) == 1:
            return 0
        if time >= self._times[-1]:
            return 100
        place = _interpolate(time, self._times, self._places)
        return 100 * place / self._places[-1]

    def ticks(self) -> str:
        """Return the HTML of evenly spaced marks, each with its time since the start."""
        if len(self._times) == 1:
            return ""
        marks = ""
        for number in range(_TICK_COUNT):
            place = self._places[-1] * number / _TICK_COUNT
            time = _interpolate(place, self._places, self._times)
            label = duration_text(time - self._times[0]) if number else "0"
            percent = 100 * number / _TICK_COUNT
            marks += f'<div class="tick" style="left:{percent:g}%">{label}</div>'
        return marks

    def bar(self, start: float, end: float, kind: str, title: str, text: str = "") -> str:
        """Return the HTML of a bar. `kind` is its CSS class, and `title` is shown on pointing."""
        left = self.percent(start)
        width = self.percent(end) - left
        if width < _MIN_PERCENT_FOR_TEXT:
            text = ""
        style = f"left:{left:.3f}%;width:{width:.3f}%"
        return f'<div class="bar {kind}" style="{style}" title="{_escape(title)}">{text}</div>'


def _interpolate(x: float, xs: list[float], ys: list[float]) -> float:
    """Return the y for an x on the line through these points. `x` is below the last of `xs`."""
    after = max(1, bisect_right(xs, x))
    before = after - 1
    return ys[before] + (ys[after] - ys[before]) * (x - xs[before]) / (xs[after] - xs[before])


class _Chart:
    """Draws the rows of one execution's timeline, as HTML. Times are in seconds."""

    def __init__(self, execution: Execution) -> None:
        self._start = execution.events[0]["EventTimestamp"] / 1000
        self._end = max(event["EventTimestamp"] for event in execution.events) / 1000
        self._invocations = [
            (begin / 1000, stop / 1000) for begin, stop in execution.invocation_times()
        ]
        if execution.invocation:  # This one is still running.
            self._invocations.append((execution.invocation["EventTimestamp"] / 1000, self._end))
        self._axis = _Axis(self._invocations, self._start, self._end)
        self._outline = Outline(execution)

    def axis_row(self) -> str:
        return _row("<small>time since the start</small>", 0, self._axis.ticks(), "", "axis")

    def invocations_row(self) -> str:
        bars = ""
        for number, (begin, stop) in enumerate(self._invocations, 1):
            duration = duration_text(stop - begin)
            title = f"Invocation {number}: {duration}"
            bars += self._axis.bar(begin, stop, "invocation", title, duration)
        return _row("<b>invocations</b>", 0, bars, duration_text(self._end - self._start))

    def operation_rows(self, parent_id: str | None = None, depth: int = 0) -> Iterator[str]:
        """Yield a row for each operation below a parent, followed by those of its children."""
        for operation in self._outline.children[parent_id]:
            begin, stop = self._span(operation)
            label = _escape(self._outline.label(operation))
            tally = self._outline.tally(operation)
            if tally:
                label += f" <small>{tally}</small>"
            yield _row(label, depth, self._bar(operation), duration_text(stop - begin))
            if self._outline.is_folded(operation):
                yield from self._folded_rows(operation, depth + 1)
            else:
                yield from self.operation_rows(operation.id, depth + 1)

    def _folded_rows(self, batch: Operation, depth: int) -> Iterator[str]:
        """Yield thin rows that hold all of a large batch's items, and then its slowest items."""
        for lane in _lanes(self._outline.children[batch.id], self._end):
            bars = "".join(self._bar(item) for item in lane)
            yield _row("", depth, bars, "", "lane")
        for seconds, item in self._outline.slowest(batch):
            label = f"<small>slowest</small> {_escape(self._outline.label(item))}"
            yield _row(label, depth, self._bar(item), duration_text(seconds))

    def _span(self, operation: Operation) -> tuple[float, float]:
        """Return when an operation began and ended. An open one reaches to the chart's end."""
        return _seconds(operation.started, self._start), _seconds(operation.ended, self._end)

    def _bar(self, operation: Operation) -> str:
        begin, stop = self._span(operation)
        title = f"{operation.path}: {operation.status.lower()}, {duration_text(stop - begin)}"
        kind = _bar_kind(operation)
        if self._outline.failed_items(operation):
            kind = "failed"
        return self._axis.bar(begin, stop, kind, title)


def timeline_page(name: str, execution: Execution, state: str) -> str:
    """Return the HTML of a run's timeline, with its name and its state as the heading."""
    chart = _Chart(execution)
    legend = " ".join(f'<span class="key {kind}">{kind}</span>' for kind in _BAR_KINDS)
    pieces = [
        '<!doctype html><html lang="en"><meta charset="utf-8">',
        f"<title>{_escape(name)}</title><style>{_STYLE}</style>",
        f"<h1>{_escape(name)}: {state.lower()}</h1>",
        f"<p>{legend} &nbsp; Pauses between invocations are squeezed. Point at a bar for more.</p>",
        chart.axis_row(),
        chart.invocations_row(),
        *chart.operation_rows(),
        "</html>\n",
    ]
    return "".join(pieces)


def _lanes(operations: list[Operation], end: float) -> list[list[Operation]]:
    """Pack a large batch's items into as few rows as ran at once."""
    lanes: list[list[Operation]] = []
    # This heap has the time at which each lane becomes free, with the lane's index.
    free_at: list[tuple[float, int]] = []
    for operation in operations:
        started_at = _seconds(operation.started, end)
        has_free_lane = bool(free_at) and free_at[0][0] <= started_at
        if has_free_lane:
            _, index = heapq.heappop(free_at)
        else:
            index = len(lanes)
            lanes.append([])
        lanes[index].append(operation)
        heapq.heappush(free_at, (_seconds(operation.ended, end), index))
    return lanes


def _row(label: str, depth: int, bars: str, time: str, kind: str = "") -> str:
    return (
        f'<div class="row {kind}">'
        f'<div class="name" style="padding-left:{1.2 * depth:.1f}em">{label}</div>'
        f'<div class="track">{bars}</div><div class="time">{time}</div></div>\n'
    )


def _bar_kind(operation: Operation) -> str:
    """Return the CSS class that gives an operation's bar its color."""
    if operation.status != "SUCCEEDED":
        return "failed" if operation.ended else "open"
    if operation.type in ("STEP", "CONTEXT"):
        return "done"
    return "waited"


def _seconds(when: datetime | None, default: float) -> float:
    if when is None:
        return default
    return when.timestamp()


def _escape(text: str) -> str:
    return html.escape(brief(text, 300))
