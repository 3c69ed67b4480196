#!/usr/bin/env bash
# The property tests with 30 times as many examples, and fresh ones on each run, and every point
# of the sweeps that the quick tests only sample.
set -euo pipefail
cd "$(dirname "$0")/.."
exec uv run pytest --hypothesis-profile long --timeout 0 -m "hypothesis or sweep" "$@"
