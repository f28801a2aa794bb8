#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/venv.sh dev
# Each worker starts its own servers, so more than two gain little. `-n 0` runs in one process.
export OMP_NUM_THREADS=1 PATH="$PWD/.venv/bin:$PATH"
exec python -m pytest -n 2 --dist loadfile "$@"
