import numpy as np
import pytest
import torch
from ignite.engine import Events
from monai.transforms import Compose

from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.machine import shipped_bundle
from fedpipeline.tasks import TISSUE
from fedpipeline.training import RandSliced, SliceLoader, Slicing, load_weights, loading
from fedpipeline.training.bundle import Bundle
from fedpipeline.training.muon import orthogonalise
from fedpipeline.training.trainers import base, cascade
from tests.phantoms import make_site, make_stroke_site


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    return find_cohort(make_site(tmp_path_factory.mktemp("site"), [1, 2]), TISSUE)


def losses_of(bundle):
    workflow = bundle.having(epochs=1, threshnet_weights=None).workflow()
    workflow.initialize()
    losses = []
    workflow.trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda e: losses.append(e.state.output["loss"]))
    workflow.trainer.run()
    return losses


@pytest.mark.parametrize(("name", "steps"), [("threshnet", 24), ("refiner", 12)])
def test_the_paper_presets_loss_falls(cohort, name, steps):
    losses = losses_of(Bundle.shipped(name, "paper").having(cohort=cohort, steps=steps, patch=24))
    assert np.mean(losses[-4:]) < 0.8 * np.mean(losses[:4])


def test_the_paper_sumnets_loss_falls(tmp_path):
    bundle = Bundle.shipped("sumnet_fantom", "paper")
    cohort = find_cohort(make_stroke_site(tmp_path, [1]), bundle.task)
    losses = losses_of(
        bundle.having(cohort=cohort, steps=12, patch=64, batch_size=2, sampling={"focus": 1, "centring": 1})
    )
    assert np.mean(losses[-3:]) < 0.8 * np.mean(losses[:3])


def test_the_refiner_learns_in_bfloat16_too(cohort, monkeypatch):
    monkeypatch.setattr(cascade, "autocast", lambda device: torch.autocast(device.type, torch.bfloat16))
    losses = losses_of(Bundle.shipped("refiner", "compact").having(cohort=cohort, steps=12, patch=24, batch_size=4))
    assert np.mean(losses[-3:]) < 0.8 * np.mean(losses[:3])


@pytest.mark.parametrize("plane", ["axial", "coronal", "sagittal"])
@pytest.mark.parametrize("size", [8, 64])
def test_a_focused_patch_holds_the_rarest_class_lies_on_its_label_and_comes_with_its_whole_slice(cohort, plane, size):
    subject = load_record(cohort.train[0], TISSUE)
    sliced = RandSliced(Slicing(planes=[plane], context=1, position=True, cropped=True), focus=1, patch=size)
    for seed in range(20):
        item = sliced.set_random_state(seed)({"subject": subject})
        assert (item["image"].shape, (item["label"] == 1).any()) == ((6, size, size), True)
        np.testing.assert_array_equal(np.digitize(item["image"][1], [0.01, 0.47, 0.8]), item["label"])
        assert np.isin(item["image"][1], item["whole"]).all()


@pytest.mark.parametrize("trained", [False, True])
def test_batch_norm_settles_while_the_weights_go_on_learning(cohort, monkeypatch, trained):
    monkeypatch.setattr(base, "LEAST_TO_SETTLE", 4)
    workflow = Bundle.shipped("refiner", "compact").having(cohort=cohort, epochs=4, steps=2, patch=16).workflow()
    workflow.initialize()
    if trained:
        load_weights(workflow.trainer.network, shipped_bundle("refiner") / "models/tissue.pt")
    norm, history = workflow.trainer.network.up1.merge[1], []
    workflow.trainer.add_event_handler(
        Events.EPOCH_COMPLETED, lambda: history.append((norm.running_mean.sum().item(), norm.weight.sum().item()))
    )
    workflow.trainer.run()
    assert [len(set(each)) for each in zip(*history, strict=True)] == [1 if trained else 2, 4]


def test_an_epoch_reaches_more_subjects_than_it_holds_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr(loading, "HELD", 2)
    records = find_cohort(make_site(tmp_path, range(5)), TISSUE, validate=[]).train
    named = Compose([lambda item: {"id": np.array(id(item["subject"]))}])
    loader = SliceLoader(
        records, task=TISSUE, slicing=Slicing(planes=["axial"]), transform=named, batch_size=4, steps=40
    )
    batches = [set(batch["id"].tolist()) for batch in loader]
    assert (len(batches), max(map(len, batches)), len(set.union(*batches))) == (40, 2, 5)


@pytest.mark.parametrize("shape", [(16, 99), (64, 9)])
def test_muon_evens_out_singular_values(shape):
    values = torch.linalg.svdvals(orthogonalise(torch.randn(shape, generator=torch.manual_seed(0))))
    assert 0.6 < values.min() < values.max() < 1.25
