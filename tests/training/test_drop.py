"""The loss against float, and its error bar."""

import math
import statistics

import pytest
import torch
from helpers import tiny

from lowvit.tasks.boxes import Boxes
from lowvit.tasks.classes import Classes, IndependentLabels
from lowvit.tasks.drop import paired_drop
from lowvit.tasks.features import Features


def drop_of(task, found, wanted, labels=None):
    ours, theirs = (task.measure({"logits": x}, {"logits": wanted}, labels) for x in (found, wanted))
    return paired_drop(task, tiny().card if task.name == "classes" else None, ours, theirs)


def answers(*counts):
    """Logits for runs of images that are in turn right and wrong, if their class is 0."""
    return torch.eye(3)[[index % 2 for index, count in enumerate(counts) for _ in range(count)]]


def test_only_images_whose_answer_changed_add_noise():
    labels, theirs = torch.zeros(400, dtype=torch.long), answers(200, 200)
    # Both lose 2 points. In the first, 8 answers changed; in the second, 54 were lost and 46 gained.
    steady, churning = (drop_of(Classes(), x, theirs, labels) for x in (answers(192, 208), answers(146, 208, 46)))
    assert steady == pytest.approx((2, statistics.stdev([100] * 8 + [0] * 392) / 20))
    assert churning == pytest.approx((2, statistics.stdev([100] * 54 + [-100] * 46 + [0] * 300) / 20))
    assert churning.is_within_noise and not steady.is_within_noise


def test_few_images_are_never_certain():
    assert drop_of(Classes(), answers(10), answers(10)) == (0, 10)
    assert drop_of(Classes(), answers(0, 1), answers(1)) == (100, math.inf)


@pytest.mark.parametrize(("boxes_an_image", "error"), [(0, math.inf), (2, 5)])
def test_few_boxes_are_never_certain(boxes_an_image, error):
    measures = {"counts": torch.tensor([[boxes_an_image, 0, 0]] * 10), "loss": torch.zeros(10)}
    assert paired_drop(Boxes(), None, measures, measures) == (0, error)


def test_an_encoder_has_the_standard_error_of_its_cosine():
    angles = torch.tensor([0.1, 0.2, 0.6])
    drop = drop_of(Features(), torch.stack([angles.cos(), angles.sin()], 1), torch.tensor([[1.0, 0]] * 3))
    cosines = angles.cos().tolist()
    assert drop == pytest.approx((1 - statistics.mean(cosines), statistics.stdev(cosines) / 3**0.5), abs=1e-6)


def test_the_error_of_map_matches_its_spread_over_fresh_images():
    generator, drops = torch.Generator().manual_seed(0), []
    for _ in range(150):
        marks = (torch.rand(300, 2, generator=generator) < 0.3).float()
        theirs = 2 * marks + torch.randn(300, 2, generator=generator)
        drops.append(drop_of(IndependentLabels(), theirs + torch.randn(300, 2, generator=generator), theirs, marks))
    sizes, errors = zip(*drops, strict=True)
    assert statistics.mean(errors) == pytest.approx(statistics.stdev(sizes), rel=0.15)
