#!/usr/bin/env bash
# Makes .venv if it is missing, and installs this checkout into it with the extras in $1.
set -euo pipefail
cd "$(dirname "$0")/.."

stamp=.venv/.installed-$1
wanted=$(cat pyproject.toml scripts/constraints.txt | cksum)
if [ "$(cat "$stamp" 2>/dev/null)" != "$wanted" ]; then
  [ -x .venv/bin/pip ] || python3 -m venv .venv
  echo "Installing ddpm-prep[$1] into .venv" >&2
  .venv/bin/pip install --quiet --constraint scripts/constraints.txt --editable ".[$1]"
  echo "$wanted" >"$stamp"
fi
