"""What a search found, as the command prints it and the report draws it."""

from typing import NamedTuple

from lowvit.analysis.search.goal import POINTS_PER_KL
from lowvit.analysis.search.record import Candidate, Record
from lowvit.tasks.drop import Drop, drop_in
from lowvit.tasks.table import task_named
from lowvit.training.run.state import Summary, chosen_score


class Point(NamedTuple):
    kind: str  # float, or a candidate's
    bytes: int
    mean_bits: float
    drop: Drop
    note: str


def points(record: Record) -> list[Point]:
    """From the largest to the smallest."""

    def point(candidate: Candidate) -> Point:
        note = "chosen" if candidate == record.chosen else "" if record.passes(candidate) else "over the limit"
        return Point(candidate.kind, candidate.bytes, candidate.mean_bits, candidate.drop, note)

    floats = [Point("float", record.exported.float_bytes, 32, Drop(0, 0), "")] if record.exported else []
    return floats + sorted(map(point, record.candidates), key=lambda point: -point.bytes)


def quality(record: Record, drop: float) -> float:
    """In the unit that the user asked in."""
    return drop if record.goal.max_drop else 1 - drop


def quality_title(record: Record) -> str:
    return "Expected drop (points)" if record.goal.max_drop else "Cosine"


def caption(record: Record) -> str:
    return (
        f"Sizes are for --format {record.format}. Quality is on {record.held_out:,} held-out training images, with 95% "
        "intervals."
    )


def rows(record: Record) -> tuple[list[str], list[tuple[str, ...]]]:
    """A table's titles and cells."""
    digits = 2 if record.goal.max_drop else 4
    return ["Model", "MB", "Bits a weight", quality_title(record), "±", ""], [
        (
            point.kind,
            f"{point.bytes / 1e6:.{2 if point.bytes > 1e6 else 3}f}",
            f"{point.mean_bits:.2f}",
            f"{quality(record, point.drop.size):.{digits}f}",
            f"{point.drop.margin:.{digits}f}",
            point.note,
        )
        for point in points(record)
    ]


def _on_held_out(record: Record) -> str | None:
    assert record.chosen
    if record.passes(record.chosen):
        return None
    limit = record.goal.as_flag
    if record.chosen.drop.size <= record.goal.limit:
        return (
            f"{record.held_out} held-out images are too few to tell whether any model meets {limit}. The run holds the "
            "closest to float. Add images, or raise --held-out."
        )
    return (
        f"No model meets {limit}, even with more bits. The run holds the closest. Loosen it, or --exclude some layers."
    )


def _on_validation(record: Record, summary: Summary) -> str:
    score, limit, drop = chosen_score(summary), record.goal.as_flag, drop_in(chosen_score(summary))
    if task_named(summary["task"]).single_label and not summary["labelled"]:
        expected = POINTS_PER_KL * score["kl"]
        return (
            f"Validation has no labels to confirm {limit}. Its KL divergence suggests a drop of {expected:.2f} points."
        )
    if drop is None:
        return f"Validation has too few images to confirm {limit}."
    if abs(drop.size - record.goal.limit) > drop.margin:
        return f"Validation {'confirms' if drop.size < record.goal.limit else 'shows that the model misses'} {limit}."
    side = "within" if drop.size <= record.goal.limit else "over"
    return f"Validation is {side} {limit}, but its {score['images']:,} images are too few to be sure."


def misses(record: Record, summary: Summary) -> bool:
    """Whether no candidate passed, or validation shows beyond noise that the chosen one should not have."""
    drop = drop_in(chosen_score(summary))
    is_counted = not task_named(summary["task"]).single_label or summary["labelled"]
    return bool(_on_held_out(record) or (is_counted and drop and drop.size - drop.margin > record.goal.limit))


def verdicts(record: Record, summary: Summary) -> list[str]:
    return list(filter(None, [_on_held_out(record), _on_validation(record, summary)]))


def file_in_words(record: Record) -> str:
    file = record.exported
    assert file
    words = f"is {file.bytes / 1e6:.3g} MB, {file.bytes / record.candidates[0].bytes:.0%} of int8's size."
    if file.seconds is None:
        return f"{words} It could not be run here, so its speed is not measured."
    against = f", against {1e3 * file.float_seconds:.3g} ms in float" if file.float_seconds else ""
    return f"{words} It takes {1e3 * file.seconds:.3g} ms an image in {file.runtime}{against}."
