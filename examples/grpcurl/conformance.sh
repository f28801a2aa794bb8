#!/usr/bin/env bash
# Makes the calls that conformance/run.py asks for.
set -euo pipefail

while IFS=$'\t' read -r method requests; do
  if response=$("$(dirname "$0")/call.sh" "$method" <<<"$requests"); then
    printf '0\t%s\n' "${response//$'\n'/}"
  else
    printf '%d\t{}\n' $(($? - 64))
  fi
done
