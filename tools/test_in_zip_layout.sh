#!/usr/bin/env bash
# Run the tests of workers with the libraries laid out as in a zip: in a plain folder, where only
# their dist-info tells them from the user's code. Arguments replace the list of tests.
set -euo pipefail
cd "$(dirname "$0")/.."

site="$(uv run --quiet python -c 'import sysconfig; print(sysconfig.get_path("purelib"))')"
python="$(uv run --quiet python -c 'import sys; print(sys.executable)')"

# It lies inside the environment so that hard links can stand in for a copy.
scratch="$(mktemp -d "$(dirname "$python")/../zip-layout.XXXXXX")"
trap 'rm -rf "$scratch"' EXIT
scratch="$(cd "$scratch" && pwd)"
cp -al "$site" "$scratch/task"

# Tests set PYTHONPATH for the programs that they start, so a .pth file must add the folder.
uv venv --quiet --python "$python" "$scratch/venv"
empty_site="$(echo "$scratch"/venv/lib/python*/site-packages)"
echo "$scratch/task" >"$empty_site/task.pth"

if [ $# = 0 ]; then
    set -- packages/durable-core/tests/test_origin.py \
        packages/durable-parallel/tests/test_{arrays,pickling,processes,variables}.py
fi
"$scratch/venv/bin/python" -m pytest -m "" "$@"
