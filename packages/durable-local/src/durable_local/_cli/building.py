"""The command that makes a zip for Lambda."""

from pathlib import Path

import click

from durable_core.limits import MIB
from durable_local._cli.loading import locate_module, split_target
from durable_local._cli.shared import BadUsage, say
from durable_local._views.text import printable


@click.command()
@click.argument("target", metavar="FILE.py|MODULE[:HANDLER]")
@click.option("--with", "extra", multiple=True, metavar="REQUIREMENT", help="Another library.")
@click.option("--arch", type=click.Choice(["arm64", "x86_64"]), default="arm64", show_default=True)
@click.option("--output", default="dist/function.zip", show_default=True, metavar="FILE")
def build(target: str, extra: tuple[str, ...], arch: str, output: str) -> None:
    """Build a zip for Lambda: the handler's package, and the dependencies in pyproject.toml.

    It holds bytecode, so run this with the version of Python that the function will have.
    """
    # Here, since no other command needs what these import.
    from durable_local._build.archive import PYTHON, build_zip
    from durable_local._build.requirements import find_project, read_dependencies
    from durable_local._build.sources import check_handler, find_sources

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
        dependencies = read_dependencies(project, warn) if project else []
        requirements = [*dependencies, *map(_from_here, extra)]
        build_zip(find_sources(root, module), requirements, arch, Path(output), warn, project)
    except OSError as error:
        raise BadUsage(f"Cannot use {error.filename}: {error.strerror}.") from None
    lines = [
        f"{output}: {Path(output).stat().st_size / MIB:.1f} MiB. Give the function these settings:",
        f"  Runtime: python{PYTHON}",
        f"  Architectures: [{arch}]",
        f"  Handler: {module}.{name}",
    ]
    click.echo(printable("\n".join(lines), keep="\n"))
    say(
        "Lambda limits sizes, times and operations. durable run --strict checks a run against them."
    )


def _from_here(requirement: str) -> str:
    """The installer runs in the project's folder, which need not be this one."""
    is_path = requirement.startswith(".") or requirement.endswith(".whl") or "/" in requirement
    if is_path and Path(requirement).exists():
        return str(Path(requirement).resolve())
    return requirement
