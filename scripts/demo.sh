#!/usr/bin/env bash
# Sets up .venv and runs examples/finetune.py with these arguments.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/venv.sh" examples
exec "$root/.venv/bin/python" "$root/examples/finetune.py" "$@"
