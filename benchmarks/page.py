"""Writes tables and a picture into docs/performance.md."""

import re

from benchmarks.sampling import ROOT

PAGE = ROOT / "docs" / "performance.md"
PICTURE = ROOT / "docs" / "images" / "performance.svg"


def table(*rows):
    header, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *body))


def write_section(name, content):
    text = PAGE.read_text(encoding="utf-8")
    marks = f"(<!-- {name} -->\n).*?(<!-- end -->)"
    PAGE.write_text(re.sub(marks, rf"\1\n{content}\n\2", text, flags=re.S), encoding="utf-8")


def read_leads():
    """From the page's tables: each workload, its quickest peer, and our lead over that."""
    header = []
    for line in PAGE.read_text(encoding="utf-8").splitlines():
        cells = [cell.strip() for cell in line.split("|")[1:-1]]
        if any(cell.startswith("Against ") for cell in cells):
            header = [cell.removeprefix("Against ") for cell in cells]
        elif leads := [
            (float(cell[:-1]), peer)
            for cell, peer in zip(cells, header, strict=False)
            if re.fullmatch(r"[\d.]+x", cell)
        ]:
            yield cells[0], *reversed(min(leads))


def draw():
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    leads = list(read_leads())
    figure = Figure((8, 0.3 * len(leads) + 1), layout="constrained")
    axes = figure.subplots()
    ratios = [lead for _, _, lead in leads]
    colours = ["#1f6fb2" if lead >= 1 else "#c8553d" for lead in ratios]
    bars = axes.barh(range(len(leads)), [lead - 1 for lead in ratios], 0.7, left=1, color=colours)
    axes.bar_label(
        bars,
        [f"{lead:.2g}x" if lead < 100 else f"{lead:.0f}x" for lead in ratios],
        padding=3,
        fontsize=8,
    )
    axes.set(xscale="log", xlabel="times as fast as the quickest peer (log scale)")
    axes.set_xlim(0.5 * min(ratios), 1.6 * max(ratios))
    axes.set_xticks(ticks := [0.5, 1, 2, 5, 10, 20, 50], labels=map(str, ticks))
    axes.set_yticks(range(len(leads)), [f"{title} ({peer})" for title, peer, _ in leads])
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "fixed"}):
        figure.savefig(PICTURE, metadata={"Date": None, "Creator": None})
