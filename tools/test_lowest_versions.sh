#!/usr/bin/env bash
# Run the tests that use our dependencies, with the lowest version of each that we allow.
# Those versions are laid over the project's environment, which stays as it is.
# Arguments replace the list of tests. UV_PYTHON and UV_PROJECT_ENVIRONMENT choose the Python.
set -euo pipefail
cd "$(dirname "$0")/.."

pins="$(mktemp)"
trap 'rm -f "$pins"' EXIT
python="$(uv run --quiet python -c 'import sys; print(sys.executable)')"

# Our own names are left out, so that no index is ever asked for them.
"$python" - <<'PYTHON' |
import tomllib
from pathlib import Path

for file in Path("packages").glob("*/pyproject.toml"):
    project = tomllib.loads(file.read_text())["project"]
    for group in [project["dependencies"], *project.get("optional-dependencies", {}).values()]:
        for requirement in group:
            if not requirement.startswith("durable-"):
                print(requirement)
PYTHON
    uv pip compile --quiet --python "$python" --resolution lowest-direct - --output-file "$pins"

if [ $# = 0 ]; then
    tests=(
        packages/durable-aws/tests/test_lambda_client.py  # boto3
        packages/durable-core/tests/test_tracing.py  # OpenTelemetry
        packages/durable-runtime/tests/test_handler.py  # pydantic
        packages/durable-parallel/tests/test_pickling.py  # cloudpickle
        packages/durable-parallel/tests/test_async_misuse.py  # greenlet
        packages/durable-parallel/tests/test_wire_internals.py  # private names, Dask's among them
        tests/test_dask.py::test_results_errors_and_retries_are_as_on_threads
        tests/test_joblib.py::test_generators_batches_nesting_and_equal_tasks
        packages/durable-local/tests/test_command_line.py::test_users_text_stays_text  # click, rich
    )
    set -- -n2 --dist loadfile "${tests[@]}"
fi
uv run --quiet --with-requirements "$pins" python -m pytest -m "" "$@"
