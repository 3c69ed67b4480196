"""The manual's pages, and the examples in them."""

import re

from support import ROOT

README = ROOT / "README.md"
CONTENTS = ROOT / "docs" / "index.md"
PAGES = [README, *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(f"(?ms)^```{language}\n(.*?)^```$", page.read_text(encoding="utf-8"))
