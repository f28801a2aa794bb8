#!/usr/bin/env bash
# Lints proto/, checks its formatting, and fails if it breaks clients of the baseline contract.
# With --refresh, a contract that passes becomes the new baseline.
#
# The baseline is a committed buf image, so the check needs no network, remote or history.
set -euo pipefail
cd "$(dirname "$0")/.."
PATH="$PATH:.venv/bin"

baseline=proto/baseline.binpb
buf lint
buf format --diff --exit-code
buf breaking --against $baseline
if [ "${1:-}" = --refresh ]; then
  buf build --exclude-source-info --output $baseline
fi
