#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/venv.sh dev
PATH="$PWD/.venv/bin:$PATH" exec python -m pytest "$@"
