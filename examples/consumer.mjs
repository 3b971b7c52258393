// A blocking consumer that sees each particle once, across restarts of the service (docs/protocol.md).
//
//     npm install
//     node consumer.mjs ADDRESS [PARTICLES] [--nearest K]
//
// Prints a line of JSON for each block or gap, until a clean shutdown or until PARTICLES have arrived.
// With --nearest, the service sends each particle's K nearest matrices in place of its projections.

import { randomUUID } from "node:crypto";
import { parseArgs } from "node:util";
import { decode, encode } from "@msgpack/msgpack";
import { Dealer } from "zeromq";

const VERSION = 1;
const KEEPALIVE_MS = 250;
const LEAVE_TIMEOUT_MS = 5000;
const ARRAY_TYPES = { float64: Float64Array, float32: Float32Array };

const getPayloadOffset = (headerBytes) => Math.ceil((4 + headerBytes) / 8) * 8;

function encodeFrame(...fields) {
  const header = encode([VERSION, ...fields]);
  const frame = Buffer.alloc(getPayloadOffset(header.length));
  frame.writeUInt32LE(header.length);
  frame.set(header, 4);
  return frame;
}

function decodeFrame(frame) {
  const headerBytes = frame.readUInt32LE(0);
  const [version, kind, ...fields] = decode(frame.subarray(4, 4 + headerBytes));
  if (version !== VERSION) throw new Error(`the service speaks version ${version}, not ${VERSION}`);
  return { kind, fields, payload: frame.subarray(getPayloadOffset(headerBytes)) };
}

/** Returns rows `start` to `stop` of the array at `offset`: a copy, since a frame need not be aligned for it. */
function copyRows(ArrayType, payload, offset, rowLength, start, stop) {
  const rowBytes = rowLength * ArrayType.BYTES_PER_ELEMENT;
  return new ArrayType(new Uint8Array(payload.subarray(offset + start * rowBytes, offset + stop * rowBytes)).buffer);
}

/** The position in each producer's stream. Methods yield the gaps that they find; a null count is unknown. */
class GapTracker {
  #expected = new Map();
  #open = new Set();
  #missing = new Set();
  #hasBeenWelcomed = false;
  #wasForgotten = false;

  *handleWelcome(streams, resumed, forgot) {
    if (this.#hasBeenWelcomed && !resumed) this.#wasForgotten = true;
    this.#hasBeenWelcomed = true;
    this.#missing = new Set(this.#open);
    if (forgot) yield { gap: true, producer: null, first: null, count: null };
    for (const [producer, position, state] of streams) {
      if (state === "open") yield* this.advancePosition(producer, position);
      else yield* this.endStream(producer, position, state === "finished");
    }
  }

  getPosition(producer) {
    return this.#expected.get(producer);
  }

  setPosition(producer, position) {
    this.#expected.set(producer, position);
  }

  *advancePosition(producer, position) {
    if (!this.#expected.has(producer)) {
      this.#expected.set(producer, this.#wasForgotten ? 0 : position);
      this.#open.add(producer);
    }
    this.#missing.delete(producer);
    const first = this.#expected.get(producer);
    if (position <= first) return;
    this.#expected.set(producer, position);
    yield { gap: true, producer, first, count: position - first };
  }

  *endStream(producer, position, clean) {
    yield* this.advancePosition(producer, position);
    if (this.#open.delete(producer) && !clean) {
      yield { gap: true, producer, first: this.#expected.get(producer), count: null };
    }
  }

  *endMissingStreams() {
    for (const producer of this.#missing) yield* this.endStream(producer, this.#expected.get(producer), false);
  }
}

class Consumer {
  #socket = new Dealer({ linger: 0, receiveTimeout: KEEPALIVE_MS, sendTimeout: 0, tcpKeepalive: 1 });
  #id = randomUUID();
  #attempt = 1;
  #epoch = "";
  #taken = 0;
  #tracker = new GapTracker();
  #k;

  /** With `k`, blocks have the `indices` and `squaredDistances` of the reduction Nearest, and no `projections`. */
  constructor(address, k) {
    this.#k = k;
    this.#socket.connect(address);
  }

  /** Yields blocks and gaps. A block is taken when the next one is asked for, or at `close()`. */
  async *[Symbol.asyncIterator]() {
    let isHandshaking = true;
    let lastKeepaliveAt = -Infinity;
    for (;;) {
      if (performance.now() - lastKeepaliveAt >= KEEPALIVE_MS) {
        lastKeepaliveAt = performance.now();
        await (isHandshaking ? this.#sendHandshake() : this.#sendAcknowledgement());
      }
      const { kind, fields, payload } = await this.#receive();
      if (kind === "refusal" || kind === "fault") throw new Error(fields[0]);
      if (kind === "shutdown") {
        for (const [producer, position] of fields[0]) yield* this.#tracker.advancePosition(producer, position);
        this.#epoch = "";
        return;
      }
      if (isHandshaking) {
        if (kind !== "welcome" || fields[0] !== this.#attempt) continue;
        const [, epoch, , , , sequence, resumed, forgot, streams] = fields;
        isHandshaking = false;
        this.#epoch = epoch;
        this.#taken = sequence;
        yield* this.#tracker.handleWelcome(streams, resumed, forgot);
      } else if (kind === "reset") {
        isHandshaking = true;
        lastKeepaliveAt = -Infinity;
        this.#attempt += 1;
      } else if (kind === "block") {
        yield* this.#handleBlock(fields, payload);
        await this.#sendAcknowledgement();
      } else if (kind === "ended") {
        const [sequence, producer, position, clean] = fields;
        yield* this.#tracker.endStream(producer, position, clean);
        this.#taken = sequence + 1;
        await this.#sendAcknowledgement();
      } else if (kind === "opened") {
        yield* this.#tracker.advancePosition(fields[0], fields[1]);
      } else if (kind === "beat" && fields[1]) {
        yield* this.#tracker.endMissingStreams();
      }
    }
  }

  /** Leaves, so that the service does not wait for this consumer through its grace period. */
  async close() {
    const deadline = performance.now() + LEAVE_TIMEOUT_MS;
    let kind;
    while (this.#epoch && kind !== "done" && performance.now() < deadline) {
      if (kind === undefined) await this.#send("leave", this.#id, this.#epoch, this.#taken);
      ({ kind } = await this.#receive());
    }
    this.#socket.close();
  }

  *#handleBlock([sequence, producer, first, count, matrices, dtype, bank], payload) {
    yield* this.#tracker.advancePosition(producer, first);
    this.#taken = sequence + count;
    const replayedCount = this.#tracker.getPosition(producer) - first;
    if (replayedCount >= count) return;
    this.#tracker.setPosition(producer, first + count);
    const metadata = { producer, first: first + replayedCount, count: count - replayedCount, matrices, bank };
    const FloatArray = ARRAY_TYPES[dtype];
    if (this.#k === undefined) {
      yield { ...metadata, projections: copyRows(FloatArray, payload, 0, matrices * 3, replayedCount, count) };
      return;
    }
    const indicesOffset = count * this.#k * FloatArray.BYTES_PER_ELEMENT;
    yield {
      ...metadata,
      squaredDistances: copyRows(FloatArray, payload, 0, this.#k, replayedCount, count),
      indices: copyRows(Int32Array, payload, indicesOffset, this.#k, replayedCount, count),
    };
  }

  #sendHandshake() {
    const transforms = this.#k === undefined ? null : { kind: "nearest", k: this.#k };
    return this.#send("consume", this.#id, this.#attempt, this.#epoch, this.#taken, false, transforms, false);
  }

  #sendAcknowledgement() {
    return this.#send("taken", this.#epoch, this.#taken);
  }

  // Everything that we send is repeated, so a message that finds the queue full can be dropped.
  #send(...fields) {
    return this.#socket.send(encodeFrame(...fields)).catch(ignoreTimeout);
  }

  async #receive() {
    const frames = await this.#socket.receive().catch(ignoreTimeout);
    return frames ? decodeFrame(frames[0]) : {};
  }
}

function ignoreTimeout(error) {
  if (error.code !== "EAGAIN") throw error;
}

const { values, positionals } = parseArgs({ options: { nearest: { type: "string" } }, allowPositionals: true });
const [address, maxParticleCount = Infinity] = positionals;
if (!address) {
  console.error("usage: node consumer.mjs ADDRESS [PARTICLES] [--nearest K]");
  process.exit(2);
}
const consumer = new Consumer(address, values.nearest && Number(values.nearest));
let receivedCount = 0;
try {
  for await (const { projections, indices, squaredDistances, ...metadata } of consumer) {
    // Particle n's projection by matrix m is the three numbers from (n * matrices + m) * 3.
    const sum = projections?.reduce((a, b) => a + b, 0);
    // Its nearest matrices are the K indices from n * K, best first.
    const nearest = indices && { indices: [...indices], squaredDistances: [...squaredDistances] };
    console.log(JSON.stringify({ ...metadata, sum, ...nearest }));
    if (metadata.gap) continue;
    receivedCount += metadata.count;
    if (receivedCount >= Number(maxParticleCount)) break;
  }
} finally {
  await consumer.close();
}
