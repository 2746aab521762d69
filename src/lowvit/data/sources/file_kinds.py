"""Which files are photos, whether or not lowvit can read them, and which are only their masks."""

import os
import re
from collections.abc import Sequence

from PIL import Image

from lowvit.data.decode import is_image
from lowvit.data.sources.split_names import role_of
from lowvit.errors import LowvitError, some

_UNREADABLE = frozenset(
    ".heic .heif .hif .jxl .jp2 .j2k .jpf .jpx .jxr .wdp .mpo .psd .exr .tga .pcx .qoi .pbm .pnm .pfm .dcm .svs .fits "
    ".raw .dng .cr2 .cr3 .crw .nef .nrw .arw .srf .sr2 .raf .orf .rw2 .rwl .pef .srw .x3f .3fr .iiq .erf .kdc .dcr "
    ".mrw .gpr".split()
)
_IMAGES = re.compile(r"(?<![a-z])(jpeg|png)?(images?|imgs?|leftimg8bit|rgb|photos|frames)(?![a-z])")
_MASKS = re.compile(
    r"(?<![a-z])(masks?|labels?|annotations?|anns?|gts?|gt(fine|coarse)|ground[ _-]?truths?|trimaps?|depths?|segs?"
    r"|segmentations?(class|object)?(aug)?)(?![a-z])"
)
MASK_FILE = re.compile(r"[_.-](?:[Mm]ask|[Ss]eg(?:mentation)?|gt|GT)(?:_\d+)?\.\w+$")


def is_unreadable_kind(name: str) -> bool:
    return name[name.rfind(".") :].lower() in _UNREADABLE


def is_photo(name: str) -> bool:
    return is_image(name) or is_unreadable_kind(name)


def is_misnamed_image(entry: os.DirEntry) -> bool:
    """Such as a download that lost its suffix."""
    if entry.name.endswith((".txt", ".json", ".xml")) or not entry.is_file():  # there may be one for each image
        return False
    try:
        Image.open(entry.path, formats=("JPEG", "PNG", "WEBP")).close()
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return True


def unreadable(place: object, names: Sequence[str]) -> LowvitError:
    return LowvitError(
        f"{place} has photos whose suffix is not one that lowvit reads: {some((name[-100:] for name in names), 3)}. "
        "Convert them to .jpg or .png, or pass --skip-unreadable to leave them out."
    )


def stem(name: str) -> str:
    return name.rpartition(".")[0] or name


def mask_folders(names: Sequence[str]) -> set[str]:
    """Such as masks beside images, or train_masks beside train. Beside a folder of any other name, mask is a class."""

    def rest(name: str) -> str:
        return _MASKS.sub("", _IMAGES.sub("", name.lower())).strip(" _-")

    masks = {name for name in names if _MASKS.search(name.lower()) and not _IMAGES.search(name.lower())}
    others = [name for name in names if name not in masks]
    if not all(_IMAGES.search(name.lower()) or role_of(name) for name in others):
        return set()
    return {name for name in masks if {"", rest(name)}.intersection(map(rest, others))}


def without_masks(found: list[os.DirEntry]) -> list[os.DirEntry]:
    """Of one folder's entries. 0_mask.png is a mask beside 0.jpg."""
    masks = mask_folders([entry.name for entry in found if entry.is_dir()])
    if named := [entry.name for entry in found if MASK_FILE.search(entry.name)]:
        stems = {stem(entry.name) for entry in found if is_photo(entry.name)}
        masks |= {name for name in named if MASK_FILE.sub("", name) in stems}
    return [entry for entry in found if entry.name not in masks]
