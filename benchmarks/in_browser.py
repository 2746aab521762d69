"""A WebAssembly export beside onnxruntime-web's per-channel int8, in Chromium on one thread.

npm install onnxruntime-web
python benchmarks/in_browser.py RUN node_modules/onnxruntime-web [--rounds 15]

lowvit's time includes its resizing and normalising, and the other's does not.
"""

import argparse
import gzip
import statistics
import sys
import tempfile
from pathlib import Path

from peers import speedup
from runtime import peers_of

import lowvit
from lowvit.export.c.folder import write_folder

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from browser import in_chromium

THEIRS = ["ort/ort.wasm.bundle.min.mjs", "ort/ort-wasm-simd-threaded.wasm", "int8.onnx"]
OURS = ["ours/model.js", "ours/lowvit-relaxed.wasm", "ours/card.json", "ours/weights.bin"]
SCRIPT = """
const [rounds, height, width] = %s;
const ort = await import("/ort/ort.wasm.bundle.min.mjs");
ort.env.wasm.numThreads = 1;
const session = await ort.InferenceSession.create("/int8.onnx");
const images = new ort.Tensor(new Float32Array(3 * height * width).map(Math.random), [1, 3, height, width]);
const photo = new ImageData(width, height);
photo.data.forEach((_, i) => (photo.data[i] = i %% 4 === 3 ? 255 : 256 * Math.random()));
const { load } = await import("/ours/model.js");
const fastest = await load();
WebAssembly.validate = () => false;
const portable = await load();
const calls = {
  int8: () => session.run({ images }),
  [fastest.kernels]: () => fastest.run(photo),
  portable: () => portable.run(photo),
};
const times = {};
for (let round = -3; round < rounds; round++) {
  for (const [name, call] of Object.entries(calls)) {
    const start = performance.now();
    await call();
    if (round >= 0) (times[name] ??= []).push(performance.now() - start);
  }
}
return times;
"""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run")
    parser.add_argument("package", type=Path)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--cache", type=Path, default=Path("runs/runtime"))
    args = parser.parse_args()
    model = lowvit.load(args.run)
    with tempfile.TemporaryDirectory() as name:
        write_folder(model, model.card, (folder := Path(name)) / "ours", "wasm")
        (folder / "ort").symlink_to(args.package.resolve() / "dist")
        (folder / "int8.onnx").symlink_to(peers_of(model.card, args.cache).resolve() / "int8.onnx")
        times = in_chromium(folder, SCRIPT % [args.rounds, *model.card.preprocessing.size], 600)
        for title, names in ("int8", THEIRS), ("lowvit", OURS):
            contents = [(folder / name).read_bytes() for name in names]
            plain, zipped = (sum(len(pack(content)) for content in contents) / 1e6 for pack in (bytes, gzip.compress))
            print(f"{title}: {plain:.2f} MB to download, {zipped:.2f} with gzip")
    for name, own in times.items():
        print(f"{name}: {statistics.median(own):.0f} ms, {speedup(times['int8'], own)} times int8's speed")


if __name__ == "__main__":
    main()
