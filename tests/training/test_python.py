"""Jobs called from Python, and the parts for a loop of one's own."""

import copy

import numpy as np
import pytest
import timm
import torch
import yaml
from helpers import images, quantized, same, summary, tiny, weights
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

import lowvit
from lowvit import LowvitError

PREPARE = transforms.Compose(
    [transforms.Resize(16), transforms.CenterCrop(16), transforms.ToTensor(), transforms.Normalize(0.5, 0.25)]
)


def test_a_dataset_trains_as_its_folder_does(tmp_path, data, model_file, train):
    expected, model = train("--wbits 4 --calib ranges"), lowvit.load(model_file)
    options = {"wbits": 4, "epochs": 1, "batch_size": 8, "calib": "ranges", "resume": "auto", "out": tmp_path / "own"}
    for _ in range(2):
        scores = lowvit.train(model, ImageFolder(data / "train"), val_data=ImageFolder(data / "val"), **options)
        assert scores == summary(expected)["scores"] and same(weights(tmp_path / "own"), weights(expected))
    assert same(model.state_dict(), weights(model_file))


def test_items_of_each_form_give_the_same_scores(data, model_file):
    folder, model = ImageFolder(data / "val"), lowvit.load(model_file)
    expected = lowvit.evaluate(model_file, data)
    for dataset in (
        Subset(folder, range(21)),
        [(np.asarray(image), label) for image, label in folder],
        [{"image": transforms.functional.pil_to_tensor(image), "label": folder.classes[n]} for image, n in folder],
    ):
        assert lowvit.evaluate(model, dataset) == expected
    marked = [(image, torch.eye(3)[label] + torch.eye(3)[2] * (label == 0)) for image, label in folder]
    assert 70 < lowvit.evaluate(model, marked, multi_label=True)["map"] < 100 and model.card.task != "labels"


def test_normalised_tensors_reach_the_model_unchanged(data, model_file, tmp_path):
    x, labels = next(iter(DataLoader(ImageFolder(data / "val", PREPARE), 21)))
    own = timm.create_model("vit_tiny_patch16_224", **tiny().card.args)
    own.load_state_dict(weights(model_file))
    view = {"mean": 0.5, "std": 0.25, "crop_pct": 1}
    found = lowvit.evaluate(own, TensorDataset(x, labels), reference=copy.deepcopy(own), **view)
    assert found["loss"] == pytest.approx(torch.nn.functional.cross_entropy(own(x), labels).item(), abs=1e-5)
    assert found["kl"] == 0 and not hasattr(own, "card") and own.training
    scores = lowvit.train(own, TensorDataset(x, labels), out=tmp_path, wbits=8, epochs=1, batch_size=8, **view)
    assert scores["last"]["top1"] == 100
    with pytest.raises(LowvitError, match="normalised by mean"):
        lowvit.evaluate(own, TensorDataset(x, labels), **view | {"std": 1.0})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda data: lowvit.evaluate(tiny(), data, worker=1), "Did you mean workers"),
        (lambda data: lowvit.evaluate(tiny(), data, workers="two"), "does not fit"),
        (lambda data: lowvit.evaluate(tiny(), data, img_size=8), "lowvit.load"),
        (lambda data: lowvit.evaluate(tiny(), DataLoader([1])), "not this DataLoader"),
        (lambda data: lowvit.evaluate(tiny(), [("a.png", 0)]), "Give PIL images"),
        (lambda data: lowvit.evaluate(torch.nn.Linear(1, 1), data), "timm or transformers"),
        (lambda data: lowvit.param_groups(tiny(), 5), "not quantized"),
        (lambda data: lowvit.Regulariser(quantized(), 0), "optimizer steps"),
    ],
)
def test_bad_arguments_are_explained(data, call, message):
    with pytest.raises(LowvitError, match=message):
        call(data)


def test_groups_have_the_commands_rates(train, model_file):
    run = train("--wbits 3 --abits 3 --teacher", model_file)
    used = yaml.safe_load((run / "config.yaml").read_text())
    groups = lowvit.param_groups(lowvit.load(run), summary(run)["steps"])
    rates = [(group["lr"], group["weight_decay"]) for group in groups]
    expected = [(used["lr"], 0), (used["lr"], 1e-4), (used["step_lr"], 0)]
    assert np.array(sorted(rates)) == pytest.approx(np.array(sorted(expected)), rel=0.1)


def test_the_regulariser_acts_freezes_and_resumes():
    start = quantized(2, 4, learn_widths="layer")

    def run(stop=None, **options):
        model = copy.deepcopy(start)
        optimizer = torch.optim.AdamW(lowvit.param_groups(model, 12, lr=0.03))
        regulariser = lowvit.Regulariser(model, 12, **options)
        for step in range(12):
            if step == stop:
                state, regulariser = regulariser.state_dict(), lowvit.Regulariser(model, 12, **options)
                regulariser.load_state_dict(state)
            model(images(4, seed=step)).square().mean().backward()
            regulariser.add_gradients()
            optimizer.step()
            regulariser.step()
            optimizer.zero_grad()
        return model.state_dict(), regulariser.metrics()

    whole, metrics = run(freeze_above=0.005)
    assert metrics["frozen"] > 0 and metrics["regulariser"] > 0
    assert same(run(4, freeze_above=0.005)[0], whole) and not same(run(weight=0, freeze_above=0.005)[0], whole)
