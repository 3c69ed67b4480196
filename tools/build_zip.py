"""Build a Lambda zip of a handler, with the packages that it needs, compiled to bytecode.

Bytecode fits one version of Python, so run this with the version that the function will have:

    uv run --no-project --python 3.13 tools/build_zip.py docs/examples/fan_out.py
"""

import argparse
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from py_compile import PycInvalidationMode

PACKAGES = Path(__file__).resolve().parents[1] / "packages"
PLATFORMS = {"arm64": "aarch64", "x86_64": "x86_64"}
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
# Lambda's Python 3.11 runs on Amazon Linux 2, and later ones on Amazon Linux 2023.
GLIBC = "manylinux_2_34" if sys.version_info >= (3, 12) else "manylinux_2_17"


def uv(*arguments: object) -> None:
    if subprocess.call([os.environ.get("UV", "uv"), "--quiet", *map(str, arguments)]):
        sys.exit(1)


def build(sources: list[Path], requirements: list[str], arch: str, output: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        root, wheels = Path(scratch, "root"), Path(scratch, "wheels")
        root.mkdir()
        for source in sources:
            (shutil.copytree if source.is_dir() else shutil.copy)(source, root / source.name)

        names = ["core", "runtime", "aws"]
        if any(b"durable_parallel" in file.read_bytes() for file in root.rglob("*.py")):
            names.append("parallel")
        for name in names:
            uv("build", "--wheel", "--out-dir", wheels, PACKAGES / f"durable-{name}")
        target = "--python", sys.executable, "--python-platform", f"{PLATFORMS[arch]}-{GLIBC}"
        # By file, so that our names are never looked up in an index.
        wanted = *wheels.glob("*.whl"), *requirements
        uv("pip", "install", "--no-config", "--link-mode=copy", "--target", root, *target, *wanted)
        shutil.rmtree(root / "bin", ignore_errors=True)

        # A zip keeps times only to two seconds, so bytecode that checks them would look stale.
        unchecked = PycInvalidationMode.UNCHECKED_HASH
        options = {"quiet": 1, "force": True, "invalidation_mode": unchecked, "ddir": "/var/task"}
        if not compileall.compile_dir(root, **options):
            sys.exit(1)
        output.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(shutil.make_archive(f"{scratch}/function", "zip", root), output)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sources", nargs="+", type=Path, help="the handler's files and packages")
    parser.add_argument(
        "--with", dest="requirements", action="append", default=[], metavar="REQUIREMENT"
    )
    parser.add_argument("--arch", choices=PLATFORMS, default="arm64")
    parser.add_argument("--output", type=Path, default=Path("dist/function.zip"))
    arguments = parser.parse_args()
    if missing := [str(source) for source in arguments.sources if not source.exists()]:
        parser.error(f"there is no {', '.join(missing)}")
    build(
        [each.resolve() for each in arguments.sources],
        arguments.requirements,
        arguments.arch,
        arguments.output,
    )
    megabytes = arguments.output.stat().st_size / 2**20
    print(f"{arguments.output}: {megabytes:.1f} MiB, for python{PYTHON} on {arguments.arch}")


if __name__ == "__main__":
    main()
