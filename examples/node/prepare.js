// Noises one 2x2 image, and reconstructs it from a perfect prediction and from a blank one.

import { call } from "./connection.js";

// Typed arrays have the machine's byte order, which on x86 and Arm is the wire's.
function tensor(elements) {
  const data = Buffer.from(Float32Array.from(elements).buffer);
  return { dtype: "D_TYPE_FLOAT32", shape: [1, 1, 2, 2], data };
}

// A copy, because received bytes need not be aligned for floats.
const elements = ({ data }) => new Float32Array(Uint8Array.from(data).buffer);

const noise = tensor([0.5, -1, 2, 0.25]);
const { batch } = await call("Prepare", {
  images: tensor([-1, -0.5, 0.5, 1]),
  noise,
  alpha_bar_t: [0.64],
  source_prediction: noise,
  adapted_prediction: tensor([0, 0, 0, 0]),
});
console.log("x_t", ...elements(batch.x_t));
console.log("source_x0_hat", ...elements(batch.source_x0_hat));
console.log("adapted_x0_hat", ...elements(batch.adapted_x0_hat));
