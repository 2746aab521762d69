"""The loop that docs/python.md shows, on a small model and a data set of class folders.

python benchmarks/own_loop.py MODEL --data DIR [--bits 2] [--seeds 0 1 2]
"""

import argparse
import re
from pathlib import Path

import torch
from torchvision import datasets, transforms

import lowvit


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--bits", type=int, default=2)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    page, names = (Path(__file__).parents[1] / "docs/python.md").read_text(), {"lowvit": lowvit}
    exec(re.search(r"## Your own loop\s+```python\n(.*?)```", page, re.S)[1], names)
    for seed in args.seeds:
        torch.manual_seed(seed)
        model = lowvit.load(args.model)
        view = model.card.preprocessing
        steps = transforms.RandomHorizontalFlip(), transforms.ToTensor(), transforms.Normalize(view.mean, view.std)
        images = datasets.ImageFolder(args.data / "train", transforms.Compose(steps))
        loader = torch.utils.data.DataLoader(images, 64, shuffle=True, drop_last=True)
        frozen = names["quantize_and_train"](model, loader, args.bits, 1)["frozen"]
        print(f"seed {seed}: top-1 {lowvit.evaluate(model, args.data)['top1']:.2f}, {frozen:.1%} frozen", flush=True)


if __name__ == "__main__":
    main()
