"""What scores amount to, in the words that the commands and the report share."""

from lowvit.paths import LAST
from lowvit.tasks.drop import drop_in
from lowvit.tasks.table import task_named
from lowvit.tasks.task import Score, Task
from lowvit.training.chance import is_near_chance
from lowvit.training.run.state import Summary, chosen_score, headline_drop

_FEWEST = 5  # images. A sound model may miss most of fewer.


def drop_in_words(task: Task, score: Score, labelled: bool, judge: str) -> str | None:
    """``judge`` names the model that ``score`` was compared with."""
    if shortage := task.too_few(score):
        return shortage
    if (drop := drop_in(score)) is None:
        return None
    column = task.columns[task.headline]
    margin, images = f"± {column.show(drop.margin)}", f"{score['images']:,} images"
    if not labelled:
        value = column.show(score.get(task.headline, 100 - drop.size))
        found = f"{column.in_sentence} {value} {margin}{column.unit}"
        return f"Against the outputs of {judge}, it has {found} (95% interval on {images})."
    points, basis = f"points of {column.in_sentence}", f"(95% interval, paired on {images})"
    if drop.is_within_noise:
        return f"Its difference from {judge} is within noise: {drop.change_in(column)} {points} {basis}."
    verb = "loses" if drop.size > 0 else "gains"
    return f"It {verb} {column.show(abs(drop.size))} {margin} {points} against {judge} {basis}."


def run_drop_in_words(summary: Summary) -> str | None:
    """For the checkpoint that the run stands for. None if there was no model to compare it with."""
    task, score = task_named(summary["task"]), chosen_score(summary)
    if (reference := summary["scores"].get("reference")) is None:
        return drop_in_words(task, score, summary["labelled"], "the teacher")
    judge = "float" if summary["reference_is_float"] else "the given model"
    if words := drop_in_words(task, score, summary["labelled"], judge):
        return words
    column, change = task.columns[task.headline], score[task.headline] - reference[task.headline]
    amount = f"{change:+.{column.digits}f}{' points' * bool(column.unit)}"
    return f"Its {column.in_sentence} differs from {judge} by {amount}. The run has no error bar for that."


def chance_in_words(task: Task, score: Score, classes: int, who: str = "The model") -> str | None:
    blind = task.blind(score, classes)
    if blind is None or score.get("images", _FEWEST) < _FEWEST or not is_near_chance(blind.found, blind.guessed):
        return None
    column, scale = task.columns[blind.name], 100 if task.columns[blind.name].unit else 1
    found, guessed = (column.show(scale * share) + column.unit for share in (blind.found, blind.guessed))
    return f"{who} is near chance: its {column.in_sentence} is {found}, and a blind guess gets {guessed}."


def run_chance_in_words(summary: Summary, classes: int) -> str | None:
    task, reference = task_named(summary["task"]), summary["scores"].get("reference")
    if (words := chance_in_words(task, chosen_score(summary), classes)) is None or reference is None:
        return words
    if chance_in_words(task, reference, classes):
        return f"{words} So is the model that it was made from, so the widths are not the cause."
    return f"{words} Try more bits."


def training_in_words(summary: Summary, start: str) -> str | None:
    """Only if training did harm beyond noise, or left the run with the weights that it began with."""
    scores, task = summary["scores"], task_named(summary["task"])
    drop = headline_drop(scores["last"], scores["start"], task)
    chosen = chosen_score(summary)["step"]
    if drop and drop.size > drop.margin:
        kept = "" if chosen == scores["last"]["step"] else ", so the run stands for its best checkpoint"
        return f"Training ended below its {start}{kept}."
    if chosen == scores["start"]["step"] != scores["last"]["step"]:
        other = f" The trained model is its {LAST}." if drop and drop.size < 0 else ""
        return f"Training brought no clear gain, so the run stands for its {start}.{other}"
    return None
