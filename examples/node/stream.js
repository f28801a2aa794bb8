// Streams batches, and prints each one's timesteps and the SHA-256 of its tensors as a JSON line.
//
//   node stream.js [--images FILE] [--shape N,C,H,W] [--batch-size B] [--seed S] [--steps K]
//
// FILE holds raw uint8 pixels of that shape. Without it the images are a ramp.

import { createHash } from "node:crypto";
import { readFileSync } from "node:fs";
import { parseArgs } from "node:util";

import { batches } from "./batches.js";

const { values: options } = parseArgs({
  options: {
    images: { type: "string" },
    shape: { type: "string", default: "10,3,256,256" },
    "batch-size": { type: "string", default: "8" },
    seed: { type: "string", default: "0" },
    steps: { type: "string", default: "3" },
  },
});

const shape = options.shape.split(",").map(Number);
const length = shape.reduce((product, size) => product * size);
const data = options.images
  ? readFileSync(options.images)
  : Uint8Array.from({ length }, (_, index) => index % 251);
if (data.length !== length) {
  throw new Error(`--images has ${data.length} bytes but --shape ${shape} needs ${length}`);
}

const images = { dtype: "D_TYPE_UINT8", shape, data };
const settings = {
  seed: options.seed,
  global_batch_size: Number(options["batch-size"]),
  schedule: { preset: "PRESET_LINEAR" },
  flip: true,
};
const sha256 = (bytes) => createHash("sha256").update(bytes).digest("hex");
for await (const batch of batches(images, settings, Number(options.steps))) {
  console.log(JSON.stringify({ ...batch, x_t: sha256(batch.x_t), target: sha256(batch.target) }));
}
