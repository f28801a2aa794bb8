#!/usr/bin/env bash
# Noises one 2x2 image, and reconstructs it from a perfect prediction and from a blank one.
exec "$(dirname "$0")/call.sh" Prepare <<'JSON'
{
  "images":             {"shape": [1, 1, 2, 2], "values": [-1, -0.5, 0.5, 1]},
  "noise":              {"shape": [1, 1, 2, 2], "values": [0.5, -1, 2, 0.25]},
  "source_prediction":  {"shape": [1, 1, 2, 2], "values": [0.5, -1, 2, 0.25]},
  "adapted_prediction": {"shape": [1, 1, 2, 2], "values": [0, 0, 0, 0]},
  "alpha_bar_t": [0.64],
  "reply": {"as_values": true}
}
JSON
