// A stream of training batches: one upload, then a window of Draw calls whose replies fit in 4 MB.

import grpc from "@grpc/grpc-js";

import { call } from "./connection.js";

const PIECE_BYTES = 2 << 20;
const SAMPLE_METADATA_BYTES = 64;
const WINDOW = 4;
const OUTPUTS = { x_t: "OUTPUT_X_T", target: "OUTPUT_TARGET" };

/**
 * Yields { step, timesteps, x_t, target } for each step, the tensors as float32 bytes.
 * `images` is a uint8 tensor, and `settings` holds the DrawRequest fields that define the stream.
 */
export async function* batches(images, settings, steps) {
  const [image_count, ...sampleShape] = images.shape;
  const elements = sampleShape.reduce((product, size) => product * size);
  const [first, ...rest] = cut(image_count, elements).map(([start, count]) => ({
    piece: {
      images: {
        dtype: images.dtype,
        shape: [count, ...sampleShape],
        data: images.data.subarray(start * elements, (start + count) * elements),
      },
    },
  }));
  const upload = (header) => call("UploadPieces", [{ ...first, image_count, ...header }, ...rest]);
  const { image_set_id } = await upload({});

  const requests = draws({ ...settings, image_set_id }, steps, 4 * elements);
  let pieces = [];
  for (const { request, endsStep, step, reply } of inWindow(requests)) {
    const { batch } = await reply.catch((error) => {
      if (error.code !== grpc.status.NOT_FOUND) throw error;
      return upload({ image_set_id, draw: request });
    });
    pieces.push(batch);
    if (endsStep) {
      yield { step, ...join(pieces) };
      pieces = [];
    }
  }
}

/** The [start, count] of each piece. */
function cut(samples, sampleBytes) {
  const size = Math.max(1, Math.floor(PIECE_BYTES / (sampleBytes + SAMPLE_METADATA_BYTES)));
  const starts = Array.from({ length: Math.ceil(samples / size) }, (_, index) => index * size);
  return starts.map((start) => [start, Math.min(size, samples - start)]);
}

function* draws(stream, steps, tensorBytes) {
  // The tensors of a large sample travel one to a call, so only one has to fit in a reply.
  const all = Object.values(OUTPUTS);
  const groups = all.length * tensorBytes <= PIECE_BYTES ? [all] : all.map((output) => [output]);
  const batchSize = stream.global_batch_size;
  for (let step = 0; step < steps; step++) {
    for (const [start, count] of cut(batchSize, groups[0].length * tensorBytes)) {
      const first_position = String(BigInt(step) * BigInt(batchSize) + BigInt(start));
      for (const outputs of groups) {
        const request = { ...stream, first_position, count, reply: { outputs } };
        yield { request, step, endsStep: start + count === batchSize && outputs === groups.at(-1) };
      }
    }
  }
}

/** Yields each draw with the promise of its reply, and the next few already started. */
function* inWindow(draws) {
  const started = [];
  for (const draw of draws) {
    const reply = call("Draw", draw.request);
    reply.catch(() => {}); // A failure is handled when its turn comes.
    started.push({ ...draw, reply });
    if (started.length === WINDOW) yield started.shift();
  }
  yield* started;
}

function join(pieces) {
  const having = (name) => pieces.filter((piece) => piece[name]);
  const bytes = (name) => Buffer.concat(having(name).map((piece) => piece[name].data));
  const timesteps = having("x_t").flatMap((piece) => piece.timesteps.map(Number));
  return { timesteps, x_t: bytes("x_t"), target: bytes("target") };
}
