/** Rows of 8-bit RGBA whose alpha is not premultiplied, such as an ImageData. */
export interface Pixels {
  readonly data: Uint8ClampedArray | Uint8Array;
  readonly width: number;
  readonly height: number;
}

export interface Output {
  data: Float32Array;
  /** For one image, without a batch axis. */
  shape: number[];
}

export interface Prediction {
  index: number;
  name: string;
  probability: number;
}

export interface Model {
  /** They are text from the model's author. Show them with `textContent`. */
  readonly classes: readonly string[];
  /** "wasm-relaxed" or "portable". Both give the same bits. */
  readonly kernels: string;
  /** Resizes, crops and normalises a photo of any size, and runs the model on the calling thread. */
  run(photo: ImageBitmap | ImageData | Pixels): Record<string, Output>;
  /** A classifier's likeliest classes, five by default. For another kind of model there are none. */
  top(outputs: Record<string, Output>, count?: number): Prediction[];
}

/** `folder` is the URL of the exported folder. Default: the one that model.js is in. */
export function load(folder?: string | URL): Promise<Model>;
