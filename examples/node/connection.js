// Calls to $DDPM_PREP_ADDRESS, with a deadline, the token and retries.

import { readdirSync } from "node:fs";
import { Readable } from "node:stream";
import { setTimeout as sleep } from "node:timers/promises";
import { fileURLToPath } from "node:url";

import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const TIMEOUT_MS = 60_000;
const { DDPM_PREP_ADDRESS = "127.0.0.1:50051", DDPM_PREP_TOKEN } = process.env;

const root = fileURLToPath(new URL("../../proto", import.meta.url));
const files = readdirSync(root, { recursive: true }).filter((name) => name.endsWith(".proto"));
// 64-bit integers come as strings, because seeds and positions outgrow a Number.
const options = { includeDirs: [root], keepCase: true, longs: String, enums: String };
const { PrepService } = grpc.loadPackageDefinition(loadSync(files, options)).ddpm_prep.v1;
const stub = new PrepService(DDPM_PREP_ADDRESS, grpc.credentials.createInsecure());

/** The response to `requests`: one message, or the pieces of a client-streaming call. */
export async function call(method, requests) {
  const deadline = Date.now() + TIMEOUT_MS;
  for (let pauseMs = 20; ; pauseMs = Math.min(2 * pauseMs, 500)) {
    try {
      return await attempt(method, [requests].flat(), deadline);
    } catch (error) {
      if (!isPassing(error) || Date.now() + pauseMs >= deadline) throw error;
    }
    await sleep((pauseMs * (1 + Math.random())) / 2);
  }
}

function attempt(method, requests, deadline) {
  const { requestSerialize, requestStream } = PrepService.service[method];
  const largest = requests.reduce((most, one) => Math.max(most, requestSerialize(one).length), 0);
  const metadata = new grpc.Metadata();
  metadata.set("ddpm-prep-bytes", String(largest));
  if (DDPM_PREP_TOKEN) metadata.set("authorization", `Bearer ${DDPM_PREP_TOKEN}`);
  return new Promise((resolve, reject) => {
    const settle = (error, response) => (error ? reject(error) : resolve(response));
    if (requestStream) Readable.from(requests).pipe(stub[method](metadata, { deadline }, settle));
    else stub[method](requests[0], metadata, { deadline }, settle);
  });
}

/** Whether the server is busy or away. A broken connection's status has no error id. */
function isPassing({ code, details, metadata }) {
  const has = (trailer) => metadata?.get(trailer).length > 0;
  const { UNAVAILABLE, CANCELLED, INTERNAL } = grpc.status;
  return (
    has("grpc-retry-pushback-ms") ||
    details === "Concurrent RPC limit exceeded!" ||
    ([UNAVAILABLE, CANCELLED, INTERNAL].includes(code) && !has("ddpm-prep-error-id"))
  );
}
