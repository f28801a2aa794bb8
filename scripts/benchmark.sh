#!/usr/bin/env bash
# Sets up .venv and runs benchmarks/NAME.py: scripts/benchmark.sh [NAME [ARGUMENTS]].
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/venv.sh bench
exec .venv/bin/python -m "benchmarks.${1:-race}" "${@:2}"
