"""What a run's last checkpoint holds beside the model, and the summary that is made from it."""

from dataclasses import dataclass
from typing import Annotated, Any, NotRequired, TypedDict

from msgspec import Meta

from lowvit import files
from lowvit.checkpoint.container import ModelFile


class StoredScore(TypedDict):
    top1: float
    top5: float
    loss: float
    images: int
    class_top1: list[float | None]
    step: NotRequired[int]


class Scores(TypedDict, total=False):
    reference: StoredScore
    start: StoredScore
    last: StoredScore
    best: StoredScore


class Summary(TypedDict):
    version: int
    steps: int
    epoch_steps: int
    step: int
    seconds: float
    labelled: bool
    reference_is_float: bool
    scores: Scores


@dataclass
class RunState:
    options: dict[str, Any]
    chosen: dict[str, Any]  # the options that lowvit picked
    fingerprint: str  # of the training images
    labels: str | None  # the identity of the stored labels
    new_classifier: bool
    labelled: bool  # whether the validation images are
    reference_is_float: bool
    step: Annotated[int, Meta(ge=0)]  # optimizer steps done
    scores: Scores
    seconds: float = 0.0
    epoch_seconds: float = 0.0
    stepper: dict[str, Any] | None = None
    # Format version 1 has none of the rest.
    validation_fingerprint: str | None = None
    teacher_digest: str | None = None
    crops_in_turn: bool = False

    @classmethod
    def of(cls, file: ModelFile) -> "RunState":
        return files.typed(file.path, file.state(), cls)
