"""The command that makes a zip for Lambda."""

import os
import shlex
from pathlib import Path
from typing import Any

import click

from durable_core.limits import MIB
from durable_local._cli.loading import locate_module, split_target
from durable_local._cli.shared import BadUsage, say
from durable_local._views.text import printable

_MAX_PATHS_NAMED = 100


@click.command()
@click.argument("target", metavar="FILE.py|MODULE[:HANDLER]")
@click.option(
    "--with",
    "extra",
    multiple=True,
    metavar="REQUIREMENT",
    help="Add a library to the zip. May be repeated.",
)
@click.option(
    "--include",
    multiple=True,
    metavar="PATH",
    help="Add a file or a folder to the zip. May be repeated.",
)
@click.option(
    "--arch",
    type=click.Choice(["arm64", "x86_64"]),
    default="arm64",
    show_default=True,
    help="The architecture of the Lambda function.",
)
@click.option(
    "--output",
    default="dist/function.zip",
    show_default=True,
    metavar="FILE",
    help="Where to write the zip.",
)
def build(
    target: str, extra: tuple[str, ...], include: tuple[str, ...], arch: str, output: str
) -> None:
    """Build a zip for Lambda.

    The zip holds the handler's file or package, and the project's libraries in the versions that
    uv.lock gives. It also holds bytecode, so run this command with the version of Python that the
    function will use.
    """
    # These are imported here so that the other commands start no slower.
    from durable_local._zip.archive import build_zip
    from durable_local._zip.libraries import PYTHON
    from durable_local._zip.project import find_project
    from durable_local._zip.sources import Sources, check_handler

    def warn(text: str) -> None:
        say(f"Warning: {text}")

    file, name = split_target(target)
    if Path(output).is_dir():
        raise BadUsage(f"{output} is a folder. Pass the name of the zip itself.")
    try:
        check_handler(file, name)
        if file.suffix != ".py" or "." in file.stem:
            raise BadUsage(f"Lambda cannot import {file}. Give it a name such as app.py.")
        root, module = locate_module(file)
        project = find_project(file.resolve())
        if project and _has_poetry_dependencies(project.settings):
            warn("Only [project] dependencies are read, and not Poetry's. Pass those with --with.")
        top = root
        if project and root.is_relative_to(project.workspace):
            top = project.workspace
        sources = Sources(root, top, Path(output))
        sources.add_handler(file.resolve(), module)
        for path in include:
            sources.include(path)
        sources.note_unshipped_data()
        extra_requirements = [_with_absolute_path(requirement) for requirement in extra]
        build_zip(sources, project, extra_requirements, arch, Path(output), warn)
    except OSError as error:
        raise BadUsage(f"Cannot use {error.filename}: {error.strerror}.") from None
    _say_left_out(sources.left_out)
    mebibytes = Path(output).stat().st_size / MIB
    lines = [
        f"{output}: {mebibytes:.1f} MiB. Give the function these settings:",
        f"  Runtime: python{PYTHON}",
        f"  Architectures: [{arch}]",
        f"  Handler: {module}.{name}",
    ]
    click.echo(printable("\n".join(lines), keep="\n"))
    say(
        "Lambda limits sizes, times and operations. durable run --strict checks a run against them."
    )


def _has_poetry_dependencies(settings: dict[str, Any]) -> bool:
    poetry = settings.get("tool", {}).get("poetry", ())
    return "dependencies" in poetry


def _say_left_out(reasons: dict[Path, str]) -> None:
    if reasons:
        say("Left out of the zip. To ship one, pass --include PATH:")
    for path, reason in sorted(reasons.items())[:_MAX_PATHS_NAMED]:
        say(f"  {shlex.quote(os.path.relpath(path))}: {reason}")
    if len(reasons) > _MAX_PATHS_NAMED:
        say(f"  and {len(reasons) - _MAX_PATHS_NAMED:,} more")


def _with_absolute_path(requirement: str) -> str:
    """Make a requirement absolute if it is a path, since uv runs in the project's folder."""
    is_path = requirement.startswith(".") or requirement.endswith(".whl") or "/" in requirement
    if is_path and Path(requirement).exists():
        return str(Path(requirement).resolve())
    return requirement
