"""The library resizes as Pillow does, and ./run reads a file as lowvit does."""

import dataclasses
import io
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from c_exports import BUILDS, build, export_c, make, start, with_preprocessing
from helpers import quantized, tiny
from PIL import Image

import lowvit
from lowvit.data.decode import decode, to_rgb
from lowvit.export.c.folder import contents_of, write_contents
from lowvit.export.c.memory import Memory
from lowvit.export.c.operators.image import Image as ImageStep
from lowvit.export.c.operators.photo import Photo
from lowvit.export.c.operators.step import Program
from lowvit.export.c.tracing.recorder import Recorder
from lowvit.models.card import Normalize, Preprocessing
from lowvit.models.pixels import centre
from lowvit.runtime import building
from lowvit.runtime.model import Model, pixels_of

NEEDS_LIBRARIES = pytest.mark.skipif(
    not all(Path("/usr/include", name).exists() for name in ("jpeglib.h", "png.h")), reason="needs libjpeg and libpng"
)


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(0).integers(0, np.iinfo(dtype).max + 1, shape, dtype)


def resizer(folder, *args, mean=(0.0,) * 3, **options):
    """A model whose output is its pixels."""
    how = Preprocessing(args, mean, (1 / 255,) * 3, **options)
    (image,) = Recorder(how.shape).steps
    assert isinstance(image, ImageStep)
    program = Program([Photo.of(how), image], {"pixels": (image.target, (*how.size, 3))})
    write_contents(contents_of(program, dataclasses.replace(tiny().card, preprocessing=how), Memory(program)), folder)
    model = Model(folder, building.runtime())
    return how, lambda photo: model.photo(photo, 2)["pixels"].round()


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(1, 1, 3), (9, 7, 4), (40, 70, 3), (333, 500, 4), (100, 6001, 3)])
def test_squashing_gives_pillows_pixels(shape, interpolation, tmp_path):
    _, resize = resizer(tmp_path, 40, 70, crop_mode="squash", interpolation=interpolation)
    photo = noise(*shape)
    expected = Image.fromarray(to_rgb(Image.fromarray(photo))).resize((70, 40), Image.Resampling[interpolation.upper()])
    np.testing.assert_array_equal(resize(photo), expected)


@pytest.mark.parametrize("crop_rounding", ["even", "down"])
@pytest.mark.parametrize("crop_pct", [0.875, 1, 1.3])
def test_the_crop_is_lowvits(crop_pct, crop_rounding, tmp_path):
    how, resize = resizer(tmp_path, 33, 36, crop_pct=crop_pct, crop_rounding=crop_rounding)
    for shape in [(50, side, 3) for side in range(51, 62)] + [(200, 45, 3), (20, 20, 3)]:
        assert abs(resize(noise(*shape)) - centre(noise(*shape), how)).max() <= 1


@pytest.mark.parametrize("is_bgr", [False, True])
def test_a_padded_photo_and_blue_first(is_bgr, tmp_path):
    how, resize = resizer(tmp_path, 33, 36, mean=(0.2, 0.4, 0.6), crop_mode="pad", is_bgr=is_bgr)
    for shape in (50, 61, 3), (200, 45, 3), (20, 20, 3), (2, 300, 3):
        Image.fromarray(noise(*shape)).save(tmp_path / "photo.png")
        view = centre(noise(*shape), how)
        assert (
            abs(resize(noise(*shape)) - Normalize(how)(torch.tensor(view)[None])[0].movedim(0, 2).numpy()).max() < 1.01
        )
        assert abs(pixels_of(tmp_path / "photo.png", tmp_path) - view.astype(int)).max() <= 1


def test_a_bad_photo_is_named_in_python(tmp_path):
    _, resize = resizer(tmp_path, 8, 8)
    for photo, cause in (noise(5, 5), "uint8"), (noise(5, 5, 2), "3 or 4 channels"), (noise(0, 5, 3), "sides of 1"):
        with pytest.raises(ValueError, match=cause):
            resize(photo)
    with pytest.raises(ValueError, match="Export the model again"):
        lowvit.load(Path(__file__).parents[1] / "formats/version3/c").compiled.photo(noise(5, 5, 3))


@pytest.fixture(scope="module")
def built(shared, tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    export_c(with_preprocessing(quantized(8, 8), crop_pct=0.8), folder)
    build("sanitized", folder, shared)
    return folder


def saved(pixels, format, mode=None, orientation=None, **options):
    image, content, exif = Image.fromarray(pixels), io.BytesIO(), Image.Exif()
    if orientation:
        exif[0x112], exif.endian = orientation, "<>"[orientation % 2]
    (image.convert(mode) if mode else image).save(content, format, exif=exif, **options)
    return content.getvalue()


FILES = {
    "jpeg": saved(noise(30, 41, 3), "JPEG"),
    "large": saved(noise(210, 301, 3), "JPEG", progressive=True),
    "grey": saved(noise(30, 41), "JPEG"),
    "cmyk": saved(noise(30, 41, 3), "JPEG", "CMYK"),
    **{f"turned-{n}": saved(noise(30, 41, 3), "JPEG", orientation=n) for n in range(2, 9)},
    "png": saved(noise(30, 41, 3), "PNG", orientation=6),
    "rgba": saved(noise(30, 41, 4), "PNG"),
    "grey-alpha": saved(noise(30, 41, 2), "PNG"),
    "palette": saved(noise(30, 41, 3), "PNG", "P", transparency=17),
    "1-bit": saved(noise(30, 41), "PNG", "1"),
    "16-bit": saved(noise(30, 41, dtype=np.uint16), "PNG"),
}


@NEEDS_LIBRARIES
@pytest.mark.parametrize("kind", FILES)
def test_run_reads_a_file_as_lowvit_does(kind, built, tmp_path):
    (path := tmp_path / "a photo.dat").write_bytes(FILES[kind])
    done = start(built, "./run", "-k", "avx2", "-o", tmp_path / "floats", path)
    assert done.returncode == 0, done.stderr
    model = lowvit.load(built)
    expected = model.compiled.photo(decode(path, model.card.preprocessing.sufficient_side))["logits"]
    np.testing.assert_array_equal(np.fromfile(tmp_path / "floats", np.float32), expected)


@NEEDS_LIBRARIES
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILES["jpeg"][:-300], "Premature end"),
        (FILES["png"][:-300], "Could not read"),
        (b"\xff\x00", "Not a JPEG"),
        (FILES["jpeg"].replace(b"\x08\x00\x1e\x00\x29", b"\x08\xf0\x00\xf0\x00"), "more than 120,000,000 pixels"),
        (saved(noise(9, 9, dtype=np.uint16) >> 4, "PNG"), "only 12 of its 16 bits"),
        (saved(noise(9, 9, 3), "GIF"), "a JPEG or a PNG"),
    ],
    ids=range(6),
)
def test_a_bad_file_gives_one_line(content, message, built, tmp_path):
    (tmp_path / "bad").write_bytes(content)
    done = start(built, "./run", tmp_path / "bad")
    assert done.returncode == 1 and message in done.stderr and done.stderr.count("\n") == 1


def test_without_a_library_run_names_it(built, tmp_path):
    folder = shutil.copytree(built, tmp_path / "c")
    (folder / "photo_file.o").unlink()
    make(folder, "run", "JPEG=", "PNG=", *BUILDS["sanitized"][0])
    (folder / "photo").write_bytes(FILES["png"])
    assert "Install libpng-dev" in start(folder, "./run", "photo").stderr
