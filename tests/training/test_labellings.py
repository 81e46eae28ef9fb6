"""Sampling, mirroring and the loss, where classes have sides or are not all drawn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.losses import DiceCELoss

import fedpipeline
from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.tasks import CUSTOM
from fedpipeline.training import ManyClassLoss, RandSliced, Slicing
from fedpipeline.training.losses import as_drawn, one_hot
from tests.phantoms import STRUCTURES, make_site, make_structure_site

TASK = replace(CUSTOM, classes=STRUCTURES)


def patches(folder, task, plane, labels=None, count=60):
    subject = load_record(find_cohort(make_structure_site(folder, [1]), task, values=labels).train[0], task)
    sliced = RandSliced(Slicing(planes=[plane], context=1, sided=True), task=task, focus=1, balanced=True, patch=16)
    return [sliced.set_random_state(seed)({"subject": subject}) for seed in range(count)]


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
def test_in_every_patch_a_left_class_lies_on_the_left(tmp_path, plane):
    items = patches(tmp_path, TASK, plane)
    for value, sign in ((1, -1), (2, 1)):
        places = np.concatenate([item["image"][3][item["label"] == value] for item in items])
        assert set(np.sign(places)) == {sign}


def test_a_mirrored_patch_of_one_drawn_side_teaches_the_other(tmp_path):
    items = patches(tmp_path, TASK, "coronal", {"left_hippocampus": [1], "background": "other"})
    assert {(item["label"].max(), *item["groups"]) for item in items} == {(1, 0, 1, 0, 0), (2, 0, 0, 2, 0)}


def test_a_class_on_one_side_without_a_partner_is_never_mirrored(tmp_path):
    items = patches(tmp_path, replace(CUSTOM, classes=["broca", "b", "c"], one_sided=["broca"]), "axial")
    assert all((np.diff(item["image"][3], axis=0) > 0).all() for item in items)
    assert all((item["image"][3][item["label"] == 1] < 0).all() for item in items)


def test_every_class_is_sampled(tmp_path):
    items = patches(tmp_path, replace(CUSTOM, classes=["a", "b", "c"], one_sided=["a"]), "sagittal")
    assert min(sum((item["label"] == value).any() for item in items) for value in (1, 2, 3)) > 10


@given(st.integers(0, 999))
def test_the_loss_does_not_care_how_classes_that_a_site_cannot_tell_apart_share_their_probability(seed):
    random, groups = torch.manual_seed(seed), torch.tensor([[0, 1, 1, 0, 4]])
    logits = torch.randn(1, 5, 6, 6, generator=random)
    label = groups[0][torch.randint(5, (1, 6, 6), generator=random)]
    losses = [
        ManyClassLoss(dice=2)(as_drawn(logits[:, order], groups), label).item()
        for order in ([0, 1, 2, 3, 4], [3, 2, 1, 0, 4], [0, 1, 2, 4, 3])
    ]
    assert losses[0] == pytest.approx(losses[1])
    assert losses[0] != pytest.approx(losses[2])


def test_with_every_class_present_the_loss_is_monais():
    logits, label = torch.randn(2, 4, 8, 8, generator=torch.manual_seed(0)), torch.arange(128).view(2, 8, 8) % 4
    monais = DiceCELoss(include_background=False, softmax=True, batch=True, smooth_nr=1, smooth_dr=1, lambda_dice=2)
    torch.testing.assert_close(ManyClassLoss(dice=2)(logits, label), monais(logits, one_hot(label, 4)))


def test_a_tissue_site_that_has_not_drawn_csf_does_not_unteach_it(tmp_path):
    make_site(tmp_path / "a", [1, 2])
    make_site(tmp_path / "b", [3, 4])
    sites = "sites:\n  a: a\n  b: {path: b, labels: {gm + wm: [2, 3], background: 1}}\n"
    (file := tmp_path / "federation.yaml").write_text(f"rounds: 14\nsteps: 5\nadapt_rounds: 0\n{sites}")
    scores = fedpipeline.run_federation(file, out=tmp_path / "run").metrics["sites"]
    assert min(scores["a"]["federated"]["refiner"][f"dice_{name}"] for name in ("csf", "gm", "wm")) > 0.7
    assert [key for key in scores["b"]["federated"]["refiner"] if key.startswith("dice")] == ["dice_gm+wm"]
