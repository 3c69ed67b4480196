"""Build a Lambda zip of exactly these files and folders. `durable build` finds them by itself.

Bytecode fits one version of Python, so run this with the version that the function will have:

    uv run --no-project --python 3.13 tools/build_zip.py docs/examples/fan_out.py
"""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

PACKAGES = sorted((Path(__file__).resolve().parents[1] / "packages").glob("durable-*"))


def main() -> None:
    if not all(find_spec(each.name.replace("-", "_")) for each in PACKAGES):
        uv = os.environ.get("UV", "uv")
        installed = [f"--with-editable={each}" for each in PACKAGES]
        run = uv, "run", "--quiet", "--no-project", f"--python={sys.executable}", *installed
        os.execvp(uv, [*run, "python", *sys.argv])

    from durable_local import RunnerError
    from durable_local._build.archive import PROCESSORS, PYTHON, build_zip

    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("sources", nargs="+", type=Path, help="the handler's files and packages")
    parser.add_argument("--with", dest="extra", action="append", default=[], metavar="REQUIREMENT")
    parser.add_argument("--arch", choices=PROCESSORS, default="arm64")
    parser.add_argument("--output", type=Path, default=Path("dist/function.zip"))
    given = parser.parse_args()
    if missing := [str(source) for source in given.sources if not source.exists()]:
        parser.error(f"there is no {', '.join(missing)}")
    sources = [each.resolve() for each in given.sources]
    try:
        build_zip(sources, given.extra, given.arch, given.output, warn)
    except RunnerError as error:
        sys.exit(str(error))
    megabytes = given.output.stat().st_size / 2**20
    print(f"{given.output}: {megabytes:.1f} MiB, for python{PYTHON} on {given.arch}")


def warn(text: str) -> None:
    print(f"Warning: {text}", file=sys.stderr)


if __name__ == "__main__":
    main()
