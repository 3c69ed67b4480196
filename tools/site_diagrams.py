"""MkDocs hooks that draw the manual's Mermaid diagrams with a script that the site itself serves.

The theme would load Mermaid from another host, unless the page has already loaded it. So the build
takes it from its npm package. Without npm, the site shows the text of each diagram.
"""

import html
import logging
import re
import shutil
import subprocess
import tarfile
from pathlib import Path

from mkdocs.structure.files import File
from mkdocs.utils import get_relative_url

VERSION = "11.17.2"
BUILD = Path(__file__).parents[1] / "build"
ARCHIVE = BUILD / f"mermaid-{VERSION}.tgz"
SCRIPT = "assets/mermaid.min.js"

logger = logging.getLogger("mkdocs.hooks.diagrams")


def on_files(files, config):
    """Add Mermaid's script to the site."""
    if not ARCHIVE.exists():
        if not shutil.which("npm"):
            logger.info("npm is not installed, so diagrams are shown as text.")
            return files
        BUILD.mkdir(exist_ok=True)
        command = ["npm", "pack", "--loglevel=error", f"mermaid@{VERSION}"]
        subprocess.run(command, cwd=BUILD, check=True, stdout=subprocess.DEVNULL)
    with tarfile.open(ARCHIVE) as archive:
        script = archive.extractfile("package/dist/mermaid.min.js").read()
    files.append(File.generated(config, SCRIPT, content=script))
    return files


def on_page_markdown(markdown, page, config, files):
    """Mark a page's diagrams for the theme to draw. Only a page that has one loads the script."""
    if files.get_file_from_path(SCRIPT) is None:
        return markdown
    markdown, count = re.subn(r"(?ms)^```mermaid\n(.*?)^```$", _as_html, markdown)
    if count:
        markdown += f'\n\n<script src="{get_relative_url(SCRIPT, page.url)}"></script>\n'
    return markdown


def _as_html(diagram):
    return f'<pre class="mermaid"><code>{html.escape(diagram[1])}</code></pre>'
