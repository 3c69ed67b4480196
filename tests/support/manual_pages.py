"""The manual's pages, and the examples in them."""

import re

from support import ROOT

README = ROOT / "README.md"
CONTENTS = ROOT / "docs" / "index.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"(?ms)^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"))


def blocks_in_order(page):
    """Return the language and the text of each block of code."""
    return re.findall(r"(?ms)^```(\w+)\n(.*?)^```$", page.read_text(encoding="utf-8"))


def file_named_in(block):
    """Return the name of the file in a block's first line, or None if there is none."""
    comment = re.match(r"# (\w+\.py)\n", block)
    return comment[1] if comment else None


def apply_diff(block, file):
    """Make the edit that a `diff` block shows. It must fit in exactly one place."""
    before = "\n"
    after = "\n"
    for line in block.splitlines()[1:]:
        sign = line[:1]
        if sign != "+":
            before += f"{line[1:]}\n"
        if sign != "-":
            after += f"{line[1:]}\n"
    source = file.read_text(encoding="utf-8")
    assert source.count(before) == 1, f"This edit does not fit {file.name}:\n{block}"
    file.write_text(source.replace(before, after), encoding="utf-8")
