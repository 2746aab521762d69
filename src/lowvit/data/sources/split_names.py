"""Which split the name of a folder, a file or a cell stands for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Literal, cast

from lowvit.errors import LowvitError, some

Role = Literal["train", "val", "test"]

EXACT = ("train", "training", "val", "valid", "validation", "test")  # in the order of preference
_WORD = r"(train)(?:ing)?|(val)(?:id|idation)?|(test)(?:ing)?"
_WORDS = re.compile(rf"(?<![a-z])(?:{_WORD})+(?:set|data)?(?![a-z])")
_SHARD_NUMBER = re.compile(r"-of-|(?<![a-z])(?:[0-9a-f]{4,}|part|shard|chunk)(?![a-z])|\.(?:parquet|tar)$")


def roles_in(name: str) -> set[Role]:
    """Several for a name such as train_val or trainval."""
    found = _WORDS.findall(unicodedata.normalize("NFKC", name).lower())
    return {cast(Role, role) for groups in found for role in groups if role}


def role_of(name: str) -> Role | None:
    """The split that a name such as train, seg_test, val2017 or train-00000-of-00004 stands for."""
    roles = roles_in(name)
    return roles.pop() if len(roles) == 1 else None


def variants_among(names: Collection[str]) -> set[str]:
    """Those that add words to another, as test_blurred does to test. They are other splits than that."""
    words = {name: frozenset(re.findall(r"[^\W\d_]+", _SHARD_NUMBER.sub(" ", name.lower()))) for name in names}
    distinct = set(words.values())
    longer = {own for own in distinct if any(other < own for other in distinct)}
    return {name for name in names if words[name] in longer}


def files_by_split(root: Path, names: Iterable[str]) -> tuple[dict[Role | None, list[Path]], list[str]]:
    """The files of each split, and those that are left out. A file's split is in its name, or else in a folder's."""
    groups, homes = defaultdict[Role | None, dict[str, str]](dict), defaultdict[Role | None, set[Path]](set)
    for name in names:
        steps = name.split("/")
        place = next((place for place in reversed(range(len(steps))) if roles_in(steps[place])), 0)
        groups[role := role_of(steps[place])][name] = steps[place]
        if role:
            homes[role].add(root.joinpath(*(step for step in steps[:place] if not role_of(step))))
        if other := next((s for s in steps[:place] if role and s.lower() in EXACT and role_of(s) != role), None):
            raise LowvitError(
                f"{root / name} is named for one split and lies in {other}. Give each split's files as "
                "--data and --val-data."
            )
    if several := next((own for own in homes.values() if len(own) > 1), None):
        raise LowvitError(f"{root} holds several data sets: {some(sorted(several))}. Give one of them as --data.")
    found, left_out = {}, []
    for role, steps_of in groups.items():
        if role:
            unfit = variants_among(set(steps_of.values()))
        else:  # they serve for training only if nothing else does, and they hold no other split
            unfit = {step for step in steps_of.values() if "train" in groups or roles_in(step) & groups.keys()}
        left_out += [name for name, step in steps_of.items() if step in unfit]
        if kept := [root / name for name, step in steps_of.items() if step not in unfit]:
            found[role] = kept
    return found, left_out
