"""MkDocs hooks that add to the site what is not a Markdown page in docs/.

The manual's links are written to work in the repository, where they may lead to the README or to
an example's source. These hooks make a page of each such file, and point the links at that page.
They also make a page of API reference for each package.
"""

import ast
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"

# The files at the top of the repository, and the pages that they become.
TOP_LEVEL_PAGES = {"README.md": "overview.md", "CHANGELOG.md": "changelog.md"}
EXAMPLE_LANGUAGES = {".py": "python", ".yaml": "yaml"}

PACKAGES = ["durable_core", "durable_runtime", "durable_parallel", "durable_local", "durable_aws"]
# The public modules that no package lists in its `__all__`.
FURTHER_MODULES = {"durable_core": ["otel"]}


def on_files(files, config):
    """Add the generated pages to the site."""
    pages = _top_level_pages() | _example_pages() | _api_pages()
    for path, markdown in pages.items():
        files.append(File.generated(config, path, content=markdown))
    return files


def on_page_markdown(markdown, page, config, files):
    """Point a page's links at the generated pages."""
    for name, path in TOP_LEVEL_PAGES.items():
        markdown = markdown.replace(f"](../{name}", f"]({path}")
    markdown = re.sub(r"\]\((examples/[\w/.-]+\.(?:py|yaml))\)", r"](\1.md)", markdown)
    markdown = re.sub(r"(?m)^\|.*", _unescape_bars_in_code, markdown)
    if page.file.src_uri == "api.md":
        markdown = re.sub(r"(?m)^- `(durable_\w+)`", r"- [`\1`](api/\1.md)", markdown)
    return markdown


def _unescape_bars_in_code(table_row):
    """GitHub needs a backslash before a bar in a table's code, but MkDocs would show it."""
    return re.sub(r"`[^`]*`", lambda code: code[0].replace("\\|", "|"), table_row[0])


def _top_level_pages():
    licence = (ROOT / "LICENSE").read_text(encoding="utf-8")
    pages = {"licence.md": f"# Licence\n\n```text\n{licence}```\n"}
    for name, path in TOP_LEVEL_PAGES.items():
        markdown = (ROOT / name).read_text(encoding="utf-8")
        markdown = markdown.replace("](docs/", "](")
        markdown = markdown.replace("](LICENSE)", "](licence.md)")
        for other_name, other_path in TOP_LEVEL_PAGES.items():
            markdown = markdown.replace(f"]({other_name}", f"]({other_path}")
        pages[path] = markdown
    return pages


def _example_pages():
    """Show each example as a page, since a browser would download the file itself."""
    pages = {}
    for file in sorted((DOCS / "examples").rglob("*")):
        if file.suffix not in EXAMPLE_LANGUAGES:
            continue
        path = file.relative_to(DOCS).as_posix()
        language = EXAMPLE_LANGUAGES[file.suffix]
        source = file.read_text(encoding="utf-8")
        pages[f"{path}.md"] = f"# `docs/{path}`\n\n````{language}\n{source}````\n"
    return pages


def _api_pages():
    """Have mkdocstrings describe each name in each package's `__all__`.

    It reads the source without running it, so it finds a lazily exported name by the import under
    `TYPE_CHECKING`.
    """
    pages = {}
    for package in PACKAGES:
        (file,) = ROOT.glob(f"packages/*/src/{package}/__init__.py")
        module = ast.parse(file.read_bytes())
        sections = [f"# {package}", ast.get_docstring(module)]
        errors = []
        for name in _public_names(module) + FURTHER_MODULES.get(package, []):
            if name.endswith("Error"):
                # An error names its base class, so it need not repeat that class's members.
                options = "{heading_level: 3, inherited_members: false, show_bases: true}"
                errors.append(f"::: {package}.{name}\n    options: {options}")
            else:
                sections.append(f"::: {package}.{name}")
        if errors:
            sections += ["## Errors", *errors]
        pages[f"api/{package}.md"] = "\n\n".join(sections)
    return pages


def _public_names(module):
    for statement in module.body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "__all__":
            return ast.literal_eval(statement.value)
    raise ValueError("A package's __init__.py must list its public names in __all__.")
