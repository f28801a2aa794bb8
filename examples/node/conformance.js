// Makes the calls that conformance/run.py asks for.

import { createInterface } from "node:readline";

import { call } from "./connection.js";

// proto-loader reads proto3 JSON as it is, and its replies differ from it only in their bytes.
function base64(key, value) {
  return Buffer.isBuffer(this[key]) ? this[key].toString("base64") : value;
}

for await (const line of createInterface({ input: process.stdin })) {
  const [method, ...messages] = line.split("\t");
  const requests = messages.map((json) => JSON.parse(json));
  try {
    console.log(`0\t${JSON.stringify(await call(method, requests), base64)}`);
  } catch (error) {
    if (!error.metadata) throw error; // not a gRPC status
    console.log(`${error.code}\t{}`);
  }
}
