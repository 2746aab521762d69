"""A run's last checkpoint of an earlier format version, in today's terms."""

from dataclasses import replace
from typing import Any

from lowvit.checkpoint.container import ModelFile
from lowvit.training.job import Job

# Version 1 lacks these. The digests are taken when it resumes.
_SINCE_VERSION_2 = {
    "validation_fingerprint": None,
    "teacher_digest": None,
    "true_labels": None,
    "task": "classes",
    "ranks_by_divergence": False,
}
_SEARCHED = "wbits", "abits", "bits", "target", "override", "calib"


def _from_version_2(file: ModelFile, state: dict[str, Any]) -> tuple[ModelFile, dict[str, Any]]:
    """It has learned from all of its training images, so none can be held back now."""
    state = _SINCE_VERSION_2 | state | {"held_back": 0, "selects_on_validation": True}
    options, card = state["options"], file.header["card"]
    if (file.path.parent / "search.json").exists():  # which found a width for each layer
        state["chosen"] = state["chosen"] | {name: options[name] for name in _SEARCHED}
    if card and (options["teacher"] or options["labels"]):  # whose classes were taken in their order
        file = replace(file, header=file.header | {"card": card | {"class_order": "numbers"}})
    return file, state


def migrated(file: ModelFile) -> tuple[ModelFile, dict[str, Any]]:
    """With its state. An option that is newer than the run had its default."""
    state = file.state()
    state |= {"options": Job.defaults() | state["options"]}
    return _from_version_2(file, state) if state.get("held_back") is None else (file, state)
