#!/usr/bin/env bash
# `call.sh METHOD` sends the JSON messages on standard input to $DDPM_PREP_ADDRESS.
#
# grpcurl learns the contract by reflection. It expands the token itself, which keeps it out of the
# process list. A failed call exits with 64 plus its status code.
export DDPM_PREP_TOKEN=${DDPM_PREP_TOKEN:-}
exec grpcurl -plaintext -max-time 60 -d @ \
  -expand-headers -H 'authorization: Bearer ${DDPM_PREP_TOKEN}' \
  "${DDPM_PREP_ADDRESS:-127.0.0.1:50051}" "ddpm_prep.v1.PrepService/${1:?name a method}"
