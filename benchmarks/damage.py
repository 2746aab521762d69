"""Flip a bit in a file or cut it short, many times, and count how lowvit takes it.

python benchmarks/damage.py SCRATCH_FOLDER --data DIR [--tries 1000] FILE...

A FILE is a checkpoint, a packed file, or a shard of a label store that was made from DIR. It is not changed. Half of
the flips aim at the header, which is a small part of a file and the part that is parsed.
"""

import argparse
import random
import shutil
import sys
from collections import Counter
from pathlib import Path

import lowvit
from lowvit.data.labels.store import Store
from lowvit.data.sources.options import DataOptions
from lowvit.data.splits.opening import open_splits


def damaged(content, header):
    if random.random() < 0.25:
        return content[: random.randrange(len(content))]
    place = random.randrange(random.choice([header, len(content)]))
    return content[:place] + bytes([content[place] ^ 1 << random.randrange(8)]) + content[place + 1 :]


def outcome(path, images):
    try:
        if path.suffix == ".npy":
            store = Store(path.parent, images)
            for image in range(len(images)):
                store.records(image)
        else:
            lowvit.load(path)
    except lowvit.LowvitError as error:
        return "refused" if path.name in str(error) and "\n" not in str(error) else "unclear"
    except Exception:
        return "traceback"
    return "silent"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--tries", type=int, default=1000)
    args = parser.parse_args()
    random.seed(0)
    images, total = open_splits(DataOptions(args.data))[0], Counter()
    for number, source in enumerate(args.files):
        path, content = args.scratch / str(number) / source.name, source.read_bytes()
        if source.suffix == ".npy":
            shutil.copytree(source.parent, path.parent)
            header = 10 + int.from_bytes(content[8:10], "little")
        else:
            path.parent.mkdir(parents=True)
            header = 8 + int.from_bytes(content[:8], "little")
        path.write_bytes(content)
        assert outcome(path, images) == "silent", f"{source} does not open even undamaged"
        counts = Counter()
        for _ in range(args.tries):
            path.write_bytes(damaged(content, header))
            counts[outcome(path, images)] += 1
        print(f"{source}: {dict(counts)}", flush=True)
        total += counts
    sys.exit(set(total) != {"refused"})


if __name__ == "__main__":
    main()
