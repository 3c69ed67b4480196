"""A self-contained page that shows what ran when. It has no script, and loads nothing."""

import heapq
import html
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
_GAP = 0.06  # the width given to each pause between invocations, as a share of the busy time
_TICKS = 8
_ROOM_FOR_TEXT = 7  # percent; a narrower bar would cut its text off


class _Axis:
    """Time, with pauses squeezed: three days of waiting would hide everything else."""

    def __init__(self, invocations: list[tuple[float, float]], start: float, end: float) -> None:
        busy = sum(stop - begin for begin, stop in invocations) or 1
        gap = busy * min(_GAP, 1 / (len(invocations) + 1))
        self._times, self._places = [start], [0.0]
        for begin, stop in (*invocations, (end, end)):
            for time, is_pause in ((begin, True), (stop, False)):
                if (length := time - self._times[-1]) > 0:
                    self._times.append(time)
                    self._places.append(
                        self._places[-1] + (min(length, gap) if is_pause else length)
                    )

    def percent(self, time: float) -> float:
        index = max(1, bisect_right(self._times, time))
        if index == len(self._times):
            return 100 if len(self._times) > 1 else 0
        (early, late), (left, right) = self._segment(index)
        return 100 * (left + (right - left) * (time - early) / (late - early)) / self._places[-1]

    def ticks(self) -> str:
        """Evenly spaced on the page, each with the time since the start."""
        marks = ""
        for number in range(_TICKS if len(self._times) > 1 else 0):
            place = self._places[-1] * number / _TICKS
            index = bisect_right(self._places, place)
            (early, late), (left, right) = self._segment(index)
            time = early + (late - early) * (place - left) / (right - left)
            label = duration_text(time - self._times[0]) if number else "0"
            marks += f'<div class="tick" style="left:{100 * number / _TICKS:g}%">{label}</div>'
        return marks

    def _segment(self, index: int) -> tuple[list[float], list[float]]:
        return self._times[index - 1 : index + 1], self._places[index - 1 : index + 1]

    def bar(self, start: float, end: float, kind: str, title: str, text: str = "") -> str:
        left = self.percent(start)
        width = self.percent(end) - left
        place = f"left:{left:.3f}%;width:{width:.3f}%"
        text = text if width >= _ROOM_FOR_TEXT else ""
        return f'<div class="bar {kind}" style="{place}" title="{_text(title)}">{text}</div>'


def timeline_page(name: str, execution: Execution, state: str) -> str:
    start = execution.events[0]["EventTimestamp"] / 1000
    end = max(event["EventTimestamp"] for event in execution.events) / 1000
    invocations = [(begin / 1000, stop / 1000) for begin, stop in execution.invocation_times()]
    if execution.invocation:
        invocations.append((execution.invocation["EventTimestamp"] / 1000, end))
    axis, outline = _Axis(invocations, start, end), Outline(execution)

    def span(operation: Operation) -> tuple[float, float]:
        return _seconds(operation.started, start), _seconds(operation.ended, end)

    def bar(operation: Operation) -> str:
        begin, stop = span(operation)
        title = f"{operation.path}: {operation.status.lower()}, {duration_text(stop - begin)}"
        kind = "failed" if outline.failed_items(operation) else _kind(operation)
        return axis.bar(begin, stop, kind, title)

    def rows(parent: str | None, depth: int) -> Iterator[str]:
        for operation in outline.children[parent]:
            begin, stop = span(operation)
            label = _text(outline.label(operation))
            label += f" <small>{tally}</small>" if (tally := outline.tally(operation)) else ""
            yield _row(label, depth, bar(operation), duration_text(stop - begin))
            if not outline.is_folded(operation):
                yield from rows(operation.id, depth + 1)
                continue
            for lane in _lanes(outline.children[operation.id], end):
                yield _row("", depth + 1, "".join(map(bar, lane)), "", "lane")
            for took, slow in outline.slowest(operation):
                label = f"<small>slowest</small> {_text(outline.label(slow))}"
                yield _row(label, depth + 1, bar(slow), duration_text(took))

    bars = ""
    for number, (begin, stop) in enumerate(invocations, 1):
        took = duration_text(stop - begin)
        bars += axis.bar(begin, stop, "invocation", f"Invocation {number}: {took}", took)
    keys = " ".join(
        f'<span class="key {k}">{k}</span>' for k in ("done", "waited", "open", "failed")
    )
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f"<title>{_text(name)}</title><style>{_STYLE}</style>"
        f"<h1>{_text(name)}: {state.lower()}</h1>"
        f"<p>{keys} &nbsp; Pauses between invocations are squeezed. Point at a bar for more.</p>"
        + _row("<small>time since the start</small>", 0, axis.ticks(), "", "axis")
        + _row("<b>invocations</b>", 0, bars, duration_text(end - start))
        + "".join(rows(None, 0))
        + "</html>\n"
    )


def _lanes(operations: list[Operation], end: float) -> list[list[Operation]]:
    """Pack a large batch's items into as few rows as ran at once."""
    lanes: list[list[Operation]] = []
    free_at: list[tuple[float, int]] = []
    for operation in operations:
        if free_at and free_at[0][0] <= _seconds(operation.started, end):
            lane = heapq.heappop(free_at)[1]
        else:
            lane = len(lanes)
            lanes.append([])
        lanes[lane].append(operation)
        heapq.heappush(free_at, (_seconds(operation.ended, end), lane))
    return lanes


def _row(label: str, depth: int, bars: str, time: str, kind: str = "") -> str:
    return (
        f'<div class="row {kind}">'
        f'<div class="name" style="padding-left:{1.2 * depth:.1f}em">{label}</div>'
        f'<div class="track">{bars}</div><div class="time">{time}</div></div>\n'
    )


def _kind(operation: Operation) -> str:
    if operation.status == "SUCCEEDED":
        return "done" if operation.type in ("STEP", "CONTEXT") else "waited"
    return "failed" if operation.ended else "open"


def _seconds(when: datetime | None, default: float) -> float:
    return when.timestamp() if when else default


def _text(text: str) -> str:
    return html.escape(brief(text, 300))
