"""A depth model and a segmenter on the real DINOv2-S, with small heads fitted to model-made labels.

python benchmarks/dense_heads.py PHOTOS --out DIR

The labels come from ResNet-50's activation map for its top class. A mask is an animal, another object or the
background, and "depth" is near where the object is and toward the bottom. They are not true depths or masks.
"""

import argparse
from pathlib import Path

import timm
import torch
import transformers as hf
from PIL import Image
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch.nn import functional as F

BACKBONE, SIDE, PATCHES, STEPS = "facebook/dinov2-small", 168, 12, 400
ANIMALS = 398  # ImageNet's first classes
CLASSES = {0: "background", 1: "animal", 2: "object"}


def resized(maps):
    return F.interpolate(maps, (SIDE, SIDE), mode="bilinear")


@torch.no_grad()
def labels_for(images):
    resnet = timm.create_model("resnet50.a1_in1k", pretrained=True).eval()
    logits = torch.cat([resnet.fc(resnet.forward_features(x).movedim(1, -1)) for x in images.split(16)])
    top = logits.mean((1, 2)).argmax(1)
    heat = resized(logits[torch.arange(len(top)), ..., top][:, None])[:, 0].clamp_min(0)
    heat /= heat.amax((1, 2), keepdim=True).clamp_min(1e-6)
    masks = (heat > 0.15) * torch.where(top < ANIMALS, 1, 2)[:, None, None]
    return 1 + 4 * heat + torch.linspace(0, 2, SIDE)[:, None], masks


def backbone(**options):
    return hf.Dinov2Backbone.from_pretrained(BACKBONE, out_indices=[3, 6, 9, 12], **options)


def fit(model, own, images, loss_of):
    """All but the backbone. ``loss_of`` takes its features, and the images' indices."""
    model.backbone.load_state_dict(own.state_dict())
    with torch.no_grad():
        features = list(map(torch.cat, zip(*(own(x).feature_maps for x in images.split(16)), strict=True)))
    optimizer = torch.optim.AdamW(model.train().parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, STEPS)
    for picked in torch.randint(len(images), (STEPS, 4)):
        optimizer.zero_grad()
        loss_of([each[picked] for each in features], picked).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        print(type(model.eval()).__name__, "loss:", loss_of([each[:64] for each in features], slice(64)).item())
    return model


def depth_model(images, depths):
    own, sizes = backbone(reshape_hidden_states=False), {"fusion_hidden_size": 16, "head_hidden_size": 8}
    config = hf.DepthAnythingConfig(backbone_config=own.config, neck_hidden_sizes=[16, 16, 32, 32], **sizes)
    model = hf.DepthAnythingForDepthEstimation(config)
    model.head.conv3.bias.data.fill_(3)

    def loss_of(features, picked):
        return F.l1_loss(model.head(model.neck(features, PATCHES, PATCHES), PATCHES, PATCHES), depths[picked])

    return fit(model, own, images, loss_of)


def segmenter(images, masks):
    own = backbone()
    config = hf.UperNetConfig(backbone_config=own.config, hidden_size=32, use_auxiliary_head=False, id2label=CLASSES)
    model = hf.UperNetForSemanticSegmentation(config)
    return fit(model, own, images, lambda x, picked: F.cross_entropy(resized(model.decode_head(x)), masks[picked]))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("photos", type=Path, help="a flat folder")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    torch.manual_seed(0)
    processor = hf.ViTImageProcessor(size=SIDE, image_mean=IMAGENET_DEFAULT_MEAN, image_std=IMAGENET_DEFAULT_STD)
    photos = [Image.open(path).convert("RGB") for path in sorted(args.photos.iterdir())]
    images = processor(photos, return_tensors="pt").pixel_values
    depths, masks = labels_for(images)
    for name, model in ("depth", depth_model(images, depths)), ("masks", segmenter(images, masks)):
        model.save_pretrained(args.out / name)
        processor.save_pretrained(args.out / name)


if __name__ == "__main__":
    main()
