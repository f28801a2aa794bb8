#!/usr/bin/env bash
# Installs the project as its users do, into empty environments outside the checkout, and checks
# each install. Needs uv (in the dev extra) and Python 3.10: on PATH, in pyenv, or by micromamba.
#
# The wheel is built from the working tree, and the git URL installs the last commit.
source "$(dirname "$0")/installs.sh"

# refuses TEXT COMMAND...: the command fails, and says TEXT without a traceback.
refuses() {
  local said
  said=$("${@:2}" 2>&1) && fail "${*:2} succeeded"
  [[ $said == *"$1"* && $said != *Traceback* ]] || fail "${*:2} said: $said"
  echo "$said"
}

find_python_3_10() {
  PYENV_VERSION=3.10 python3.10 -c 'import sys; print(sys.executable)' 2>/dev/null && return
  micromamba create --quiet --yes --prefix "$work/python" --channel conda-forge python=3.10 >&2 ||
    fail "Python 3.10 is not installed"
  echo "$work/python/bin/python"
}

oldest=$(find_python_3_10)

echo "== a bare Python is told what to install"
uv venv --quiet --python "$current" bare
refuses "pip install '${checkout}[server]'" \
  bare/bin/python "$checkout/scripts/ddpm_protocol.py" --smoke

echo "== the base install is thin, and names the extra that it lacks"
make_venv base "$current" "$wheel"
lacks base torch numba diffusers
refuses "pip install '.[server]'" base/bin/ddpm-prep smoke

echo "== the wheel, with [server]"
make_venv wheel "$current" "${wheel}[server]"
lacks wheel torch diffusers
refuses "pip install '.[models]'" wheel/bin/ddpm-prep info --model source=folder
wheel/bin/ddpm-prep smoke

echo "== the git URL, with [server]"
make_venv git "$current" "ddpm-prep[server] @ git+file://$checkout"
git/bin/ddpm-prep smoke

echo "== both installs record, and the base install replays with no server"
for install in wheel git; do
  $install/bin/python - "$install.recording" <<'PYTHON'
import sys

import numpy as np

import ddpm_prep
import ddpm_prep_server

with ddpm_prep_server.embedded() as client:
    photos = client.upload(np.arange(96, dtype=np.uint8).reshape(2, 3, 4, 4))
    settings = {"batch_size": 2, "seed": 0, "steps": 3, "schedule": ddpm_prep.Schedule.linear()}
    ddpm_prep.record(client.batches(photos, **settings), sys.argv[1])
    np.save("live.npy", [batch.x_t for batch in client.batches(photos, **settings)])
PYTHON
  for reader in $install base; do
    $reader/bin/python -c "import ddpm_prep, numpy as np
assert np.array_equal([b.x_t for b in ddpm_prep.replay('$install.recording')], np.load('live.npy'))"
  done
done

# To uv, a wheel's requirements are not direct ones, so the floors are read from pyproject.toml.
floors=(--resolution lowest-direct --requirements "$checkout/pyproject.toml" "$wheel")

echo "== the client at its floors, against a current server"
make_venv old-client "$oldest" "${floors[@]}"
uv pip freeze --quiet --python old-client | xargs
start_server wheel
old-client/bin/ddpm-prep smoke --address "$address"
old-client/bin/python -c "import ddpm_prep; assert len([*ddpm_prep.replay('wheel.recording')]) == 3"

echo "== [server] at its floors"
make_venv old-server "$oldest" "${floors[@]}" --extra server
uv pip freeze --quiet --python old-server | xargs
old-server/bin/ddpm-prep smoke
old-server/bin/python -c "import ddpm_prep; ddpm_prep.load_images('$checkout/docs/preview.png')"
