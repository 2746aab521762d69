from typing import Annotated

from lowvit import devices
from lowvit.analysis.search import frontier
from lowvit.analysis.search.goal import Goal
from lowvit.analysis.search.searching import SearchOptions, search
from lowvit.analysis.verdict import run_chance_in_words, run_drop_in_words
from lowvit.cli.config import MODEL, SETTINGS, Config, section
from lowvit.cli.next_command import print_next
from lowvit.cli.tables import print_table
from lowvit.data.sources.options import DataOptions
from lowvit.errors import FELL_SHORT, printable
from lowvit.loading import load
from lowvit.models.card import card_of
from lowvit.models.settings import ModelSettings


def command(
    *,
    model: Annotated[str, MODEL],
    settings: Annotated[ModelSettings, SETTINGS] = ModelSettings(),
    data: Annotated[DataOptions, section("Data", 2)],
    goal: Annotated[Goal | None, section("Quality to keep", 3)] = None,
    options: Annotated[SearchOptions, section("Search", 4)],
    config: Config = None,
) -> int | None:
    """Find the smallest model that keeps a quality. It leaves an ordinary run, with the exported file in it.

    Example: lowvit search --model google/vit-base-patch16-224 --data photos --max-drop 1 --out run

    Args:
        model: A float model: a timm name, a hub id, a folder, a run or a lowvit file.
    """
    record, summary = search(model, settings, data, goal or Goal(), options, devices.current())
    assert record.exported
    print(frontier.caption(record), end="\n\n")
    print_table(*frontier.rows(record))
    print(printable(f"\n{options.out / record.exported.name} {frontier.file_in_words(record)}"))
    chance = run_chance_in_words(summary, len(card_of(load(options.out)).classes))
    print(*filter(None, (run_drop_in_words(summary), *frontier.verdicts(record, summary), chance)), sep="\n")
    print_next("report", options.out)
    return FELL_SHORT if chance or frontier.misses(record, summary) else None
