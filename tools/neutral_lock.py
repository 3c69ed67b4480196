"""A git clean filter that keeps uv.lock's versions and drops its download addresses.

    python3 tools/neutral_lock.py --install   # once in each checkout
    python3 tools/neutral_lock.py --check     # fail if the committed lock holds an address
    python3 tools/neutral_lock.py < uv.lock   # what git runs

uv fills the addresses in again, from whichever index its user has configured.
"""

import re
import subprocess
import sys

REWRITES = [
    (r'registry = "[^"]*"', 'registry = "index"'),
    (r"^sdist = .*\n", ""),
    (r"^wheels = \[\n(?: .*\n)*\]\n", ""),
    (r"^\n\[package\.metadata[^\]\n]*\]\n(?:.+\n)*", ""),
]


def neutral(lock: str) -> str:
    for pattern, replacement in REWRITES:
        lock = re.sub(pattern, replacement, lock, flags=re.MULTILINE)
    return lock


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], text=True)


def main() -> None:
    match sys.argv[1:]:
        case []:
            sys.stdout.write(neutral(sys.stdin.read()))
        case ["--install"]:
            git("config", "filter.neutral-lock.clean", "python3 tools/neutral_lock.py")
            git("config", "filter.neutral-lock.smudge", "cat")
            git("config", "filter.neutral-lock.required", "true")
        case ["--check"]:
            lock = git("show", "HEAD:uv.lock")
            if "://" in lock or neutral(lock) != lock:
                sys.exit("The committed uv.lock holds addresses. See docs/contributing.md.")
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
