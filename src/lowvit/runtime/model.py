"""Runs the model in this folder from Python, with numpy and Pillow alone. Run `make` first.

python model.py IMAGE               prints the answer
python model.py IMAGE --ppm FILE    writes the image as ./run takes it
"""

import argparse
import ctypes
import json
import math
import re
import threading
import zlib
from ctypes import c_char_p, c_int, c_size_t, c_ssize_t, c_uint64, c_void_p
from pathlib import Path

import numpy as np
from PIL import Image

from lowvit.data.photos import read_photo

HERE = Path(__file__).resolve().parent
MOST_THREADS = 64


class _Network(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("channels", "height", "width", "output_count", "class_count")),
        *((name, c_void_p) for name in ("outputs", "classes")),
        *((name, c_size_t) for name in ("output_floats", "weights_bytes", "shared_bytes", "thread_bytes")),
        ("checksum", c_uint64 * 2),
        ("room_bytes", c_size_t),
        ("room", c_void_p),
    )


class _Photo(ctypes.Structure):
    _fields_ = (
        ("pixels", c_void_p),
        *((name, c_int) for name in ("width", "height", "channels")),
        *((name, c_ssize_t) for name in ("row_stride", "pixel_stride")),
    )


def pointer(array: np.ndarray) -> c_void_p:
    return array.ctypes.data_as(c_void_p)


class Model:
    """Several threads may call one of these at once."""

    def __init__(self, folder: Path | str = HERE, library: Path | None = None, kernels: str | None = None) -> None:
        self.library = c = ctypes.CDLL(str(library or Path(folder, "libmodel.so").resolve()))
        c.lowvit_message.restype = c.lowvit_kernels_name.restype = c_char_p
        c.lowvit_workspace_bytes.restype = c_size_t
        self.network, self.handle, card = _Network(), (c_void_p * 4)(), read_card(folder)
        self._kept = threading.local()
        self.weights = np.fromfile(Path(folder, "weights.bin"), np.uint8)
        network, size = ctypes.byref(self.network), len(self.weights)
        self._check(c.lowvit_describe(network, pointer(self.weights), c_size_t(size)))
        if self.network.room_bytes:  # coded weights are decoded in place, from the end of their room
            room = np.zeros(self.network.room_bytes + 64, np.uint8)
            room = room[-room.ctypes.data % 64 :][: self.network.room_bytes]
            room[-size:] = self.weights
            self.weights, self.network.room = room[-size:], room.ctypes.data
        self._check(
            c.lowvit_open(self.handle, network, pointer(self.weights), c_size_t(size), kernels and kernels.encode())
        )
        self.kernels, self.shapes = c.lowvit_kernels_name(self.handle).decode(), card["outputs"]
        is_whole = sum(map(math.prod, self.shapes.values())) == self.network.output_floats
        if card["checksum"] != "{:016x}{:016x}".format(*self.network.checksum) or not is_whole:
            raise ValueError("The weights belong to another model than card.json. Copy both from the same export")

    def _check(self, status: int) -> None:
        if status:
            raise ValueError(self.library.lowvit_message(status).decode())

    def workspace(self, threads: int) -> np.ndarray:
        """The calling thread's own. It is kept, since fresh pages are slow."""
        size = self.library.lowvit_workspace_bytes(ctypes.byref(self.network), threads)
        if len(getattr(self._kept, "workspace", ())) <= size:
            self._kept.workspace = np.zeros(size + 1, np.uint8)
        return self._kept.workspace[:size]

    def named(self, floats: np.ndarray) -> dict[str, np.ndarray]:
        parts = np.split(floats, np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1])
        return {name: part.reshape(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def __call__(self, image: np.ndarray, threads: int = 1) -> dict[str, np.ndarray]:
        """``image`` is uint8 RGB (height, width, 3), or normalised floats (channels, height, width)."""
        is_rgb, size = image.dtype == np.uint8, (self.network.height, self.network.width)
        if image.shape != (shape := (*size, 3) if is_rgb else (self.network.channels, *size)):
            raise ValueError(f"The model takes {image.dtype} images of shape {shape}, not {image.shape}.")
        image = np.ascontiguousarray(image, np.uint8 if is_rgb else np.float32)
        return self._run("lowvit_run_rgb" if is_rgb else "lowvit_run_floats", pointer(image), threads)

    def photo(self, pixels: np.ndarray, threads: int = 1) -> dict[str, np.ndarray]:
        """``pixels`` is uint8 RGB or RGBA (height, width, channels) of any size. The library resizes and crops it."""
        if pixels.dtype != np.uint8 or pixels.ndim != 3:
            raise ValueError(f"A photo is uint8 (height, width, channels), not {pixels.dtype} {pixels.shape}.")
        pixels = np.ascontiguousarray(pixels)
        photo = _Photo(pixels.ctypes.data, pixels.shape[1], pixels.shape[0], pixels.shape[2])
        return self._run("lowvit_run_photo", ctypes.byref(photo), threads)

    def _run(self, function: str, image: object, threads: int) -> dict[str, np.ndarray]:
        floats, workspace = np.zeros(self.network.output_floats, np.float32), self.workspace(threads)
        run = getattr(self.library, function)
        self._check(run(self.handle, image, pointer(floats), pointer(workspace), c_size_t(len(workspace)), threads))
        return self.named(floats)


def read_card(folder: Path | str = HERE) -> dict:
    return json.loads(Path(folder, "card.json").read_bytes())


def pixels_of(path: Path | str, folder: Path | str = HERE) -> np.ndarray:
    """A photo as 8-bit RGB, resized and cropped as the model's card says."""
    how = read_card(folder)["preprocessing"]
    height, width = how["size"]
    with Image.open(path) as opened:
        photo = Image.fromarray(read_photo(opened, 3 * max(height, width)))
    rows, columns = (max(int(side / how["crop_pct"] + 1e-6), 1) for side in (height, width))
    if how["crop_mode"] == "center":
        rows, columns = (
            max(rows, columns * photo.height // photo.width),
            max(columns, rows * photo.width // photo.height),
        )
    if pads := how["crop_mode"] == "pad":
        scale = min(rows / photo.height, columns / photo.width)
        rows, columns = (max(int(side * scale + 0.5), 1) for side in (photo.height, photo.width))
    whole, kept = round if how["crop_rounding"] == "even" else int, (min(width, columns), min(height, rows))
    left, top = (0, 0) if pads else (whole((columns - kept[0]) / 2), whole((rows - kept[1]) / 2))
    across, down = photo.width / columns, photo.height / rows
    right, bottom = min((left + kept[0]) * across, photo.width), min((top + kept[1]) * down, photo.height)
    photo = photo.resize(
        kept, Image.Resampling[how["interpolation"].upper()], (left * across, top * down, right, bottom)
    )
    means = how["mean"][:: -1 if how.get("is_bgr") else 1] * (3 // len(how["mean"]))
    view = Image.new("RGB", (width, height), tuple(min(max(round(255 * mean), 0), 255) * pads for mean in means))
    view.paste(photo, (0, 0) if pads else ((width - photo.width) // 2, (height - photo.height) // 2))
    return np.array(view)


def _as_ppm(pixels: bytes, width: int, height: int) -> bytes:
    return b"P6\n# model.py %08x\n%d %d\n255\n%s" % (zlib.crc32(pixels), width, height, pixels)


def write_ppm(path: Path, pixels: np.ndarray) -> None:
    """Only an unchanged file from here is replaced."""
    if path.is_file() and (old := path.read_bytes()):
        parts = re.fullmatch(rb"(?s)P6\n#[^\n]*\n(\d+) (\d+)\n255\n(.*)", old)
        if not parts or old != _as_ppm(parts[3], int(parts[1]), int(parts[2])):
            raise ValueError(f"{path} exists and is not as model.py wrote it, so it is not replaced. Choose another.")
    path.write_bytes(_as_ppm(pixels.tobytes(), pixels.shape[1], pixels.shape[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("--ppm", metavar="FILE", type=Path)
    args = parser.parse_args()
    try:
        pixels, classes = pixels_of(args.image), read_card()["classes"]
        if args.ppm:
            return write_ppm(args.ppm, pixels)
        if not (HERE / "libmodel.so").exists():
            raise OSError(f"The model is not built. Run make in {HERE}.")
        for name, values in Model()(pixels).items():
            is_class = name == "logits" and len(classes) > 1 and values.shape == (len(classes),)
            print(repr(classes[values.argmax()]) if is_class else f"{name} {values.shape}: {values.ravel()[:8]} ...")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
