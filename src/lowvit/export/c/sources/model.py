"""Runs the model in this folder from Python, with numpy and Pillow alone. Run `make` first.

python model.py IMAGE               prints the answer
python model.py IMAGE --ppm FILE    writes the image as ./run takes it
"""

import argparse
import ctypes
import json
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

HERE = Path(__file__).resolve().parent
MOST_THREADS = 64


class _Output(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("start", c_size_t), ("count", c_size_t), ("axes", c_int), ("shape", c_int * 4))


class _Network(ctypes.Structure):
    _fields_ = (
        *((name, c_int) for name in ("height", "width", "output_count", "class_count", "step_count")),
        ("outputs", POINTER(_Output)),
        ("classes", POINTER(c_char_p)),
        ("output_floats", c_size_t),
    )


def pointer(array: np.ndarray) -> c_void_p:
    return array.ctypes.data_as(c_void_p)


class Model:
    """Several threads may call one of these at once."""

    def __init__(self, folder: Path | str = HERE, library: Path | None = None, kernels: str | None = None) -> None:
        self.library = c = ctypes.CDLL(str(library or Path(folder, "libmodel.so").resolve()))
        c.lowvit_message.restype = c.lowvit_kernels_name.restype = c_char_p
        c.lowvit_workspace_bytes.restype = c_size_t
        self.network, self.handle = _Network.in_dll(c, "model_network"), (c_void_p * 3)()
        self.weights = np.fromfile(Path(folder, "weights.bin"), np.uint8)
        weights = pointer(self.weights), c_size_t(len(self.weights))
        self._check(c.lowvit_open(self.handle, ctypes.byref(self.network), *weights, kernels and kernels.encode()))
        self.kernels = c.lowvit_kernels_name(self.handle).decode()
        self.channels = len(read_card(folder)["preprocessing"]["mean"])

    def _check(self, status: int) -> None:
        if status:
            raise ValueError(self.library.lowvit_message(status).decode())

    def workspace(self, threads: int) -> np.ndarray:
        return np.empty(self.library.lowvit_workspace_bytes(ctypes.byref(self.network), threads), np.uint8)

    def named(self, floats: np.ndarray) -> dict[str, np.ndarray]:
        outputs = self.network.outputs[: self.network.output_count]
        return {o.name.decode(): floats[o.start : o.start + o.count].reshape(o.shape[: o.axes]) for o in outputs}

    def __call__(self, image: np.ndarray, threads: int = 1) -> dict[str, np.ndarray]:
        """``image`` is uint8 RGB (height, width, 3), or normalised floats (channels, height, width)."""
        is_rgb, size = image.dtype == np.uint8, (self.network.height, self.network.width)
        if image.shape != (shape := (*size, 3) if is_rgb else (self.channels, *size)):
            raise ValueError(f"The model takes {image.dtype} images of shape {shape}, not {image.shape}.")
        image = np.ascontiguousarray(image, np.uint8 if is_rgb else np.float32)
        if not (is_rgb or np.isfinite(image).all()):
            raise ValueError("The image holds values that are not finite.")
        floats, workspace = np.empty(self.network.output_floats, np.float32), self.workspace(threads)
        run = self.library.lowvit_run_rgb if is_rgb else self.library.lowvit_run_floats
        self._check(run(self.handle, *map(pointer, (image, floats, workspace)), c_size_t(len(workspace)), threads))
        return self.named(floats)


def read_card(folder: Path | str = HERE) -> dict:
    return json.loads(Path(folder, "card.json").read_bytes())


def pixels_of(path: Path | str, folder: Path | str = HERE) -> np.ndarray:
    """An 8-bit photo, resized and cropped as the model's card says."""
    how, photo = read_card(folder)["preprocessing"], ImageOps.exif_transpose(Image.open(path)).convert("RGB")
    height, width = how["size"]
    rows, columns = (max(int(side / how["crop_pct"] + 1e-6), side) for side in (height, width))
    if how["crop_mode"] == "center":
        rows, columns = (
            max(rows, columns * photo.height // photo.width),
            max(columns, rows * photo.width // photo.height),
        )
    whole = round if how["crop_rounding"] == "even" else int
    top, left = whole((rows - height) / 2), whole((columns - width) / 2)
    across, down = photo.width / columns, photo.height / rows
    right, bottom = min((left + width) * across, photo.width), min((top + height) * down, photo.height)
    method = Image.Resampling[how["interpolation"].upper()]
    return np.asarray(photo.resize((width, height), method, (left * across, top * down, right, bottom)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("image")
    parser.add_argument("--ppm", metavar="FILE")
    args = parser.parse_args()
    try:
        pixels, classes = pixels_of(args.image), read_card()["classes"]
        if args.ppm:
            return Image.fromarray(pixels).save(args.ppm, "PPM")
        if not (HERE / "libmodel.so").exists():
            raise OSError(f"The model is not built. Run make in {HERE}.")
        for name, values in Model()(pixels).items():
            is_class = name == "logits" and len(classes) > 1 and values.shape == (len(classes),)
            print(repr(classes[values.argmax()]) if is_class else f"{name} {values.shape}: {values.ravel()[:8]} ...")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
