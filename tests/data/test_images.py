import pickle
import shutil
import struct
import tracemalloc

import numpy as np
import pytest
import scipy.io
import torchvision
from helpers import tiny, write_images
from PIL import Image, ImageOps, PngImagePlugin

from lowvit import LowvitError
from lowvit.data.crops import CropOptions, Cropper, Crops, cut
from lowvit.data.decode import UnreadableImage, decode
from lowvit.data.order import Order
from lowvit.data.sources.folders import scan
from lowvit.data.sources.matching import relabel
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits, open_validation
from lowvit.models import pixels as pixels_module

RED = Image.new("RGB", (8, 6), (200, 30, 30))


@pytest.mark.parametrize(
    ("image", "kind", "colour"),
    [
        *[(RED, kind, (200, 30, 30)) for kind in ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "AVIF")],
        (RED.convert("CMYK"), "JPEG", (200, 30, 30)),
        (RED.quantize(), "PNG", (200, 30, 30)),
        (Image.new("L", (8, 6), 90), "JPEG", (90, 90, 90)),
        (Image.new("I;16", (8, 6), 90 * 257), "PNG", (90, 90, 90)),
        (Image.new("RGBA", (8, 6), (0, 0, 0, 0)), "PNG", (255, 255, 255)),
    ],
)
def test_images_load_as_a_viewer_shows_them_whatever_their_name(tmp_path, image, kind, colour):
    image.save(tmp_path / "a.JPEG", kind)
    pixels = decode(tmp_path / "a.JPEG")
    assert pixels.shape == (6, 8, 3) and np.abs(pixels.astype(int) - colour).max() <= 4


def test_exif_rotation_applies_unless_turned_off(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    RED.save(tmp_path / "a.jpg", exif=exif)
    assert decode(tmp_path / "a.jpg").shape == (8, 6, 3)
    assert decode(tmp_path / "a.jpg", upright=False).shape == (6, 8, 3)


def test_truncated_and_huge_files_are_named(tmp_path):
    Image.effect_noise((64, 64), 50).save(tmp_path / "cut.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "cut.jpg").read_bytes()[:900])
    with pytest.raises(LowvitError, match=r"cut\.jpg.*truncated"):
        decode(tmp_path / "cut.jpg")
    (tmp_path / "huge.pgm").write_bytes(b"P5 12000 12000 255 ")
    with pytest.raises(LowvitError, match=r"huge\.pgm has more than 120,000,000 pixels"):
        decode(tmp_path / "huge.pgm")


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION", "test"])
def test_folders_as_people_keep_them(tmp_path, name, caplog):
    write_images(tmp_path / "Train", 6)
    write_images(tmp_path / name, 3)
    for junk in ".DS_Store", "red/._0.png", "red/Thumbs.db", "__MACOSX/red/0.png", ".cache/a.png", "red/notes.txt":
        (tmp_path / "Train" / junk).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "Train" / junk).write_text("junk")
    training, validation = open_splits(DataOptions(tmp_path))
    assert (len(training), len(validation), training.classes) == (6, 3, ("blue", "green", "red"))
    assert "red/notes.txt" in caplog.text and "Thumbs" not in caplog.text


def test_without_validation_a_fixed_split_is_announced(tmp_path, caplog):
    write_images(tmp_path / "train", 30)
    training, validation = open_splits(DataOptions(tmp_path))
    assert sorted([*training.members, *validation.members]) == list(range(30)) and len(validation) == 3
    assert list(open_validation(DataOptions(tmp_path)).members) == list(validation.members)
    assert "held out" in caplog.text


def test_a_class_missing_from_a_folder_shifts_no_label(tmp_path):
    write_images(tmp_path, 3)
    shutil.rmtree(tmp_path / "blue")
    assert relabel(scan(tmp_path), tiny().card).labels.tolist() == [1, 2]


def test_a_fingerprint_follows_the_images_not_their_place(tmp_path):
    before = scan(write_images(tmp_path / "a", 6)).fingerprint()
    moved = (tmp_path / "a").rename(tmp_path / "mövëd a.b")
    assert scan(moved).fingerprint() == before
    assert scan(write_images(moved, 1, seed=1)).fingerprint() != before


def _write_named(root, name, pixels, labels):
    """Files in the data set's real format, for ``pixels`` (images, height, width, 3)."""

    def write(path, content):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(content)

    planes = pixels.transpose(0, 3, 1, 2)
    if name.startswith("cifar"):
        kind = getattr(torchvision.datasets, name.upper())
        batch = {"data": planes.reshape(len(pixels), -1), "labels" if name == "cifar10" else "fine_labels": labels}
        for file, _ in kind.train_list + kind.test_list:
            write(f"{kind.base_folder}/{file}", pickle.dumps(batch))
        write(f"{kind.base_folder}/{kind.meta['filename']}", pickle.dumps({kind.meta["key"]: list("abc")}))
    for split in "train", "test":
        if name == "svhn":
            content = {"X": pixels.transpose(1, 2, 3, 0), "y": np.array([[label or 10] for label in labels])}
            scipy.io.savemat(root / f"{split}_32x32.mat", content)
        elif name == "stl10":
            write(f"stl10_binary/{split}_X.bin", planes.transpose(0, 1, 3, 2).tobytes())
            write(f"stl10_binary/{split}_y.bin", bytes(label + 1 for label in labels))
        elif name == "fashion-mnist":
            stem = f"FashionMNIST/raw/{'train' if split == 'train' else 't10k'}"
            write(f"{stem}-images-idx3-ubyte", struct.pack(">4i", 2051, 3, 28, 28) + planes[:, 0].tobytes())
            write(f"{stem}-labels-idx1-ubyte", struct.pack(">2i", 2049, 3) + bytes(labels))


@pytest.mark.parametrize(
    ("name", "side"), [("cifar10", 32), ("cifar100", 32), ("svhn", 32), ("stl10", 96), ("fashion-mnist", 28)]
)
def test_named_data_sets(tmp_path, monkeypatch, name, side):
    with pytest.raises(LowvitError, match="--download"):
        open_splits(DataOptions(tmp_path, name))
    for module in "cifar", "svhn", "stl10":  # the checksums are those of the whole data sets
        monkeypatch.setattr(f"torchvision.datasets.{module}.check_integrity", lambda *_: True)
    pixels = np.random.default_rng(0).integers(0, 255, (3, side, side, 3), dtype=np.uint8)
    if name == "fashion-mnist":
        pixels[..., 1:] = pixels[..., :1]
    _write_named(tmp_path, name, pixels, [2, 0, 1])
    for split in open_splits(DataOptions(tmp_path, name)):
        assert split.labels[:3].tolist() == [2, 0, 1] and np.array_equal(split.read(1), pixels[1])


def test_crops_keep_to_their_area_and_aspect():
    boxes, flips = Cropper(0.2, 0.5).draw((300, 400), 500, np.random.default_rng(0))
    area, aspect = boxes[:, 2] * boxes[:, 3], boxes[:, 3] * 400 / (boxes[:, 2] * 300)
    assert 0.199 < area.min() < 0.25 and (boxes[:, :2] + boxes[:, 2:]).max() < 1.0001
    assert aspect.min() > 0.749 and aspect.max() < 1.334 and 0.4 < flips.mean() < 0.6


def test_a_crop_is_cut_and_then_flipped():
    pixels = np.random.default_rng(0).integers(0, 255, (32, 64, 3), dtype=np.uint8)
    (view,) = cut(pixels, Crops(np.array([[0.5, 0.25, 0.5, 0.25]]), np.array([True])), tiny().card.preprocessing)
    assert np.array_equal(view, pixels[16:, 16:32][:, ::-1])


def test_tiny_images_are_only_flipped(tmp_path):
    assert CropOptions().for_images(scan(write_images(tmp_path / "small", 3)), (8, 8)).min_area == 1
    Image.new("RGB", (500, 375)).save(tmp_path / "photo.jpg")
    shutil.rmtree(tmp_path / "small")
    assert CropOptions().for_images(scan(tmp_path), (8, 8)).min_area == 0.08


def test_order_visits_each_image_once_a_pass_for_any_number_of_ranks():
    order = Order(10, 8, seed=0, crops=4, multi_crop=range(1, 4))
    steps = [order.share(step, 0, 1) for step in range(5)]
    assert list(map(len, steps)) == [8, 2, 2, 2, 8]
    seen = [pair for step in steps for pair in step]
    assert sorted(seen[:20]) == sorted((image, visit) for visit in (0, 1) for image in range(10))
    assert all(order.share(step, 0, 2) + order.share(step, 1, 2) == steps[step] for step in range(5))


@pytest.mark.parametrize(
    ("values", "kind", "levels"),
    [
        (np.float32([0, 0.4, 1]), "TIFF", [0, 102, 255]),
        (np.float32([0, 90, 200]), "TIFF", [0, 90, 200]),
        (np.int32([0, 90, 200]), "TIFF", [0, 90, 200]),
        (np.uint16([0, 257, 65535]), "PPM", [0, 1, 255]),
        (np.uint16([0, 257, 65535]), "TIFF", [0, 1, 255]),
        (np.uint16([0, 0, 0]), "PNG", [0, 0, 0]),
    ],
)
def test_deep_grey_images_keep_their_levels(tmp_path, values, kind, levels):
    Image.fromarray(values[None]).save(tmp_path / "a", kind)
    assert decode(tmp_path / "a")[0, :, 1].tolist() == levels


def test_a_file_that_states_12_bits_has_its_whole_range():
    assert decode(b"P5 3 1 4095 " + struct.pack(">3H", 0, 2048, 4095))[0, :, 1].tolist() == [0, 128, 255]
    tags = {256: 2, 257: 1, 258: 12, 262: 1, 273: 8, 279: 3}  # sizes, bits, grey, and where the pixels are
    table = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    tiff = b"II*\0\x0c\0\0\0\x80\x0f\xff\0" + struct.pack("<H", len(tags)) + table + bytes(4)
    assert decode(tiff)[0, :, 1].tolist() == [128, 255]


@pytest.mark.parametrize(
    ("values", "kind"),
    [(np.int32([-1000, 0, 4000]), "TIFF"), (np.float32([np.nan, 1]), "TIFF"), (np.uint16([0, 1024, 4095]), "PNG")],
)
def test_an_image_whose_white_is_unknown_is_refused(tmp_path, values, kind):
    Image.fromarray(values[None]).save(tmp_path / "a", kind)
    with pytest.raises(UnreadableImage, match=r"which value is white.*Convert it to 8 bits"):
        decode(tmp_path / "a")


def test_a_16_bit_image_takes_a_few_bytes_a_pixel(tmp_path):
    Image.fromarray(np.full((1000, 1000), 40000, np.uint16)).save(tmp_path / "a.png")
    tracemalloc.start()
    assert decode(tmp_path / "a.png")[0, 0, 0] == 156
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6


def test_odd_metadata_is_no_obstacle(tmp_path):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("XML:com.adobe.xmp", "x" * 1_600_000, zip=True)
    Image.fromarray(np.uint16([[25700, 5]])).save(tmp_path / "a.png", transparency=5, pnginfo=notes)
    assert decode(tmp_path / "a.png")[0, :, 0].tolist() == [100, 255]
    tags = struct.pack("<HHII", 0x112, 3, 1, 6) + struct.pack("<HHI4s", 0x11A, 2, 4, b"abc")  # a resolution as text
    RED.save(tmp_path / "a.jpg", exif=b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4))
    assert decode(tmp_path / "a.jpg").shape == (8, 6, 3)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_as_pillow_turns_it(tmp_path, kind):
    for orientation in range(1, 9):
        (exif := Image.Exif())[0x0112] = orientation
        Image.linear_gradient("L").rotate(30).resize((8, 6)).convert("RGB").save(tmp_path / "a", kind, exif=exif)
        assert np.array_equal(decode(tmp_path / "a"), ImageOps.exif_transpose(Image.open(tmp_path / "a")))


@pytest.mark.parametrize("kind", ["AVIF", "TIFF", "WEBP", "GIF"])
def test_a_damaged_image_loads_or_is_named(tmp_path, kind):
    RED.save(tmp_path / "a", kind)
    whole, named = (tmp_path / "a").read_bytes(), 0
    for place in range(0, len(whole), 7):
        try:
            decode(whole[:place] + b"\x7f" + whole[place + 1 :], name=lambda: "this one")
        except UnreadableImage as error:
            named += "this one" in str(error)
    assert named


def test_a_thin_strip_is_cut_before_it_is_resized(monkeypatch):
    sizes, real = [], pixels_module.resize
    monkeypatch.setattr(
        pixels_module, "resize", lambda pixels, size, mode: sizes.append(size) or real(pixels, size, mode)
    )
    strip = np.zeros((1, 20001, 3), np.uint8)
    strip[:, 10000] = 200
    view = pixels_module.centre(strip, tiny().card.preprocessing)
    assert sizes[0][1] < 300 and view[0, 7, 0] == view[0, 8, 0] > 190


@pytest.mark.parametrize("min_area", [0.1, 1])
def test_crops_have_the_shape_of_a_wide_model(min_area):
    cropper = CropOptions(min_area).for_images(None, (32, 96))
    boxes = cropper.draw((300, 400), 200, np.random.default_rng(0)).boxes
    aspect = boxes[:, 3] * 400 / (boxes[:, 2] * 300) / 3
    assert aspect.min() > 0.749 and aspect.max() < 1.334 and (boxes[:, :2] + boxes[:, 2:]).max() < 1.0001
