#!/usr/bin/env bash
# Regenerates client/ddpm_prep/v1 from proto/. With --check, fails if the committed stubs differ.
#
# Generated code refuses a protobuf runtime older than its generator, so the generator is an old
# one. It pins protobuf below 5 and therefore gets an environment of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

venv=.venvs/stubs
if [ ! -x $venv/bin/protoc-gen-mypy ]; then
  python3 -m venv $venv
  $venv/bin/pip install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<80'
fi

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
PATH="$venv/bin:$PATH" $venv/bin/python -W ignore -m grpc_tools.protoc -I proto \
  --python_out="$out" --mypy_out=quiet:"$out" proto/ddpm_prep/v1/*.proto
$venv/bin/python -W ignore -m grpc_tools.protoc -I proto \
  --grpc_python_out="$out" proto/ddpm_prep/v1/prep.proto
touch "$out/ddpm_prep/v1/__init__.py"

if [ "${1:-}" = --check ]; then
  diff -r -x __pycache__ "$out/ddpm_prep/v1" client/ddpm_prep/v1
else
  rm -rf client/ddpm_prep/v1
  cp -r "$out/ddpm_prep/v1" client/ddpm_prep/v1
fi
