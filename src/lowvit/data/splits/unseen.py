"""Keep the images that a model learned from, or was chosen by, out of its score."""

import hashlib
from contextlib import suppress

import numpy as np

from lowvit.console import log
from lowvit.data.augmenting import seeded
from lowvit.data.decode import UnreadableImage
from lowvit.data.sources.images import ImageSet
from lowvit.errors import LowvitError, some
from lowvit.models.card import Seen

_HELD_BACK, _MOST_HELD_BACK = 0.1, 2000
_MOST_READ = 1024  # of each set, to find equal images
_MOST_SHARED = 0.02  # published sets have a few
_SAMPLES = 16  # that a model keeps digests of
_SIDE = 32  # that is enough to tell images apart


def _ranks(images: ImageSet) -> np.ndarray:
    """A number that equal images share, and that costs no reading: a hash of the file's size, if that is known."""
    sizes = getattr(images.source, "sizes", None)
    sizes = np.zeros(len(images)) if sizes is None else sizes[images.members]
    return sizes.astype(np.uint32) * np.uint32(2654435761)


def _digests(images: ImageSet, ranks: np.ndarray, among: np.ndarray, most: int) -> dict[int, str]:
    """By place, for the images of the lowest ranks. So two large sets are sampled at the same sizes."""
    places, digests = np.random.default_rng(0).permutation(np.flatnonzero(among)), {}
    for place in places[ranks[places].argsort(kind="stable")][:most].tolist():
        with suppress(UnreadableImage), seeded([0]):  # the real work reports it
            if not images.is_removed(place) and np.ptp(pixels := images.read(place, _SIDE, upright=False)):
                digests[place] = f"{ranks[place]:08x}{hashlib.sha256(pixels.tobytes()).hexdigest()[:12]}"
    return digests


def _shared(images: ImageSet, training: ImageSet) -> tuple[np.ndarray, float]:
    """The places of those ``images`` that are found in ``training``, and their share of those that were looked for."""
    is_shared = np.isin(images.members, training.members) & (images.source.identity == training.source.identity)
    if is_shared.any():
        return np.flatnonzero(is_shared), float(is_shared.mean())
    ours, theirs = _ranks(images), _ranks(training)
    own = _digests(images, ours, np.isin(ours, theirs), _MOST_READ)
    known = _digests(training, theirs, np.isin(theirs, ours), _MOST_READ)
    found, covered = set(known.values()), np.ones(len(images), bool)
    for ranks, read in (ours, own), (theirs, known):
        if len(read) > _MOST_READ // 2:  # it may have been cut short
            covered &= ours <= ranks[list(read)].max()
    places = np.array(sorted(place for place, digest in own.items() if digest in found), int)
    return places, len(places) / max(covered.sum() if ours.any() else len(own), 1)


def without_shared(validation: ImageSet, training: ImageSet, tells: bool = True) -> ImageSet:
    """A few copies of training images are left out, as are any among images that lowvit itself held out."""
    places, share = _shared(validation, training)
    if not len(places):
        return validation
    names = some(map(validation.name, places), 2)
    if len(places) == len(validation) or (share > _MOST_SHARED and validation.source is not training.source):
        raise LowvitError(
            f"Validation images are among the training images too ({names}), so their score would be too high. "
            "Remove them from one of the two, or give only the training images, and lowvit holds some out."
        )
    if tells:
        log.warning("Not scoring the validation images that are training images too: %s.", names)
    return validation.subset(np.delete(np.arange(len(validation)), places))


def having_seen(seen: Seen, training: ImageSet) -> Seen:
    own = training.fingerprint()
    samples = _digests(training, _ranks(training), np.ones(len(training), bool), _SAMPLES).values()
    return Seen((*(other for other in seen.sets if other != own), own), tuple(dict.fromkeys((*seen.samples, *samples))))


def one_seen(images: ImageSet, seen: Seen) -> str | None:
    """The name of one of ``images`` that a model was made with."""
    ranks = _ranks(images)
    among = np.isin(np.char.mod("%08x", ranks), [sample[:8] for sample in seen.samples])
    found = [place for place, digest in _digests(images, ranks, among, _MOST_READ).items() if digest in seen.samples]
    return images.name(min(found, default=0)) if found or images.fingerprint() in seen.sets else None


def check_unseen(images: ImageSet, seen: Seen) -> None:
    if name := one_seen(images, seen):
        raise LowvitError(
            f"The model was trained or calibrated on images that would score it, such as {name}. Give others as "
            "--val-data, or exactly the --data that it was made with."
        )


def held_back(count: int) -> int:
    """How many of a run's training images choose its best checkpoint, in place of being learned from."""
    return min(int(count * _HELD_BACK), _MOST_HELD_BACK)


def places_to_learn_and_choose(count: int, held: int) -> tuple[np.ndarray, np.ndarray]:
    order = np.random.RandomState(1).permutation(count)  # whose numbers no release of numpy changes
    return np.sort(order[held:]), np.sort(order[:held])
