// Runs the model in this folder, in a browser, a worker or node. model.d.ts describes it.

const PAGE_BYTES = 65536;
const CACHE_LINE = 64;
const MOST_PIXELS = 120_000_000;

// A module of one function, which uses i16x8.relaxed_dot_i8x16_i7x16_s.
const RELAXED_SIMD = Uint8Array.of(
  ...[0, 97, 115, 109, 1, 0, 0, 0, 1, 6, 1, 96, 1, 123, 1, 123, 3, 2, 1, 0],
  ...[10, 11, 1, 9, 0, 32, 0, 32, 0, 253, 146, 2, 11],
);

async function download(url) {
  if (url.protocol === "file:" && globalThis.process?.versions?.node) {
    const files = "node:fs/promises"; // in a variable, so that bundlers leave it alone
    return (await import(files)).readFile(url);
  }
  const response = await fetch(url);
  if (!response.ok) {
    throw new Error(`Could not fetch ${url}: status ${response.status}. Serve the whole exported folder.`);
  }
  return new Uint8Array(await response.arrayBuffer());
}

async function instantiate(read) {
  const from = async (name) => (await WebAssembly.instantiate(await read(name))).instance.exports;
  const relaxed = WebAssembly.validate(RELAXED_SIMD) ? await from("lowvit-relaxed.wasm") : null;
  return relaxed?.kernels() ? relaxed : from("lowvit.wasm");
}

function rgbaOf(photo) {
  if (!(photo?.width > 0 && photo.height > 0)) {
    throw new TypeError("Give the model an ImageBitmap or an ImageData that is not empty.");
  }
  const { width, height } = photo;
  if (width * height > MOST_PIXELS) {
    throw new RangeError("The photo has more than 120,000,000 pixels. Shrink it.");
  }
  if (photo.data === undefined) {
    const context = new OffscreenCanvas(width, height).getContext("2d", { willReadFrequently: true });
    context.fillStyle = "white"; // as lowvit reads a transparent image
    context.fillRect(0, 0, width, height);
    context.drawImage(photo, 0, 0);
    return context.getImageData(0, 0, width, height).data;
  }
  if (photo.data.BYTES_PER_ELEMENT !== 1 || photo.data.length !== 4 * width * height) {
    throw new TypeError(`A photo of ${width} x ${height} must have ${4 * width * height} bytes of RGBA in its data.`);
  }
  return photo.data;
}

class Model {
  #library;
  #card;
  #outputs;
  #workspace;
  #end; // of all but the photo, in the module's memory

  constructor(library, card, weights) {
    this.#library = library;
    this.#card = card;
    this.#end = library.memory.buffer.byteLength;
    this.classes = card.classes;
    this.kernels = this.#text(library.kernels());
    this.#open(weights);
    this.#outputs = this.#take(4 * library.output_floats());
    this.#workspace = this.#take(library.workspace_bytes());
  }

  // Coded weights are decoded in place, from the end of their room.
  #open(weights) {
    const library = this.#library;
    const start = this.#end;
    this.#bytes(start, weights.length).set(weights);
    this.#check(library.describe(start, weights.length));
    const checksum = [0, 1].map((half) => BigInt.asUintN(64, library.checksum(half)).toString(16).padStart(16, "0"));
    if (checksum.join("") !== this.#card.checksum) {
      throw new Error("The weights belong to another model than card.json. Serve both from the same export.");
    }
    const size = Math.max(library.room_bytes() >>> 0, weights.length);
    const room = this.#bytes(this.#take(size), size);
    room.fill(0, 0, weights.length).set(weights, size - weights.length);
    this.#check(library.open(start, start + size - weights.length));
  }

  #bytes(start, count) {
    const { memory } = this.#library;
    memory.grow(Math.max(0, Math.ceil((start + count - memory.buffer.byteLength) / PAGE_BYTES)));
    return new Uint8Array(memory.buffer, start, count);
  }

  #take(count) {
    const start = this.#end;
    this.#end += Math.ceil((count >>> 0) / CACHE_LINE) * CACHE_LINE;
    return start;
  }

  #text(start) {
    const bytes = new Uint8Array(this.#library.memory.buffer, start);
    return new TextDecoder().decode(bytes.subarray(0, bytes.indexOf(0)));
  }

  #check(status) {
    if (status) {
      throw new Error(this.#text(this.#library.message(status)));
    }
  }

  run(photo) {
    const rgba = rgbaOf(photo);
    this.#bytes(this.#end, rgba.length).set(rgba);
    this.#check(this.#library.run(this.#end, photo.width, photo.height, this.#outputs, this.#workspace));
    let start = this.#outputs;
    const named = this.#card.output_names.map((name) => {
      const shape = this.#card.outputs[name];
      const count = shape.reduce((a, b) => a * b, 1);
      const data = new Float32Array(this.#library.memory.buffer, start, count).slice();
      start += 4 * count;
      return [name, { data, shape: [...shape] }];
    });
    return Object.fromEntries(named);
  }

  top(outputs, count = 5) {
    const { probabilities } = this.#card;
    if (!probabilities) {
      return [];
    }
    const logits = [...outputs.logits.data];
    const largest = logits.reduce((a, b) => Math.max(a, b));
    const total = logits.reduce((sum, logit) => sum + Math.exp(logit - largest), 0);
    const share = (logit) =>
      probabilities === "softmax" ? Math.exp(logit - largest) / total : 1 / (1 + Math.exp(-logit));
    const all = logits.map((logit, index) => ({ index, name: this.classes[index], probability: share(logit) }));
    return all.sort((a, b) => logits[b.index] - logits[a.index]).slice(0, count);
  }
}

export async function load(folder = new URL(".", import.meta.url)) {
  const base = new URL(String(folder).replace(/\/?$/, "/"), globalThis.location?.href ?? import.meta.url);
  const read = (name) => download(new URL(name, base));
  const [library, card, weights] = await Promise.all([instantiate(read), read("card.json"), read("weights.bin")]);
  return new Model(library, JSON.parse(new TextDecoder().decode(card)), weights);
}
