import json
import sys

import numpy as np
import pytest
import torch

from benchmarks import fantom, first_stage, gain, threshnet
from benchmarks.by_slice import TrainingSlices, held_out, scored_slices, slice_scores
from fedpipeline.datasets.cohort import find_cohort, load_record
from fedpipeline.preprocessing.slices import Slicing
from fedpipeline.tasks import TISSUE
from fedpipeline.training.bundle import Bundle
from tests.phantoms import AFFINE, make_spes, phantom, save

PLANES = Slicing(planes=["axial", "coronal", "sagittal"])


@pytest.fixture
def rows_of(monkeypatch, capsys):
    def call(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments), "--steps", "1", "--threads", "1"])
        module.main()
        return [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("|")]

    return call


@pytest.fixture
def ibsr(tmp_path):
    for number in (1, 3, 4, 7, 8, 16, 11, 13, 17):
        for ending, voxels in zip(("", "_seg"), phantom(number), strict=True):
            save(tmp_path / f"download/IBSR_{number:02}{ending}.nii.gz", voxels)
    return tmp_path / "download"


@pytest.fixture
def subject(tmp_path):
    """Stored in another axis order, and mirrored."""
    for ending, voxels in zip(("T1w", "seg"), phantom(), strict=True):
        save(tmp_path / f"a_{ending}.nii.gz", voxels.transpose(1, 0, 2), AFFINE[:, [1, 0, 2, 3]] * [-1, 1, -1, 1])
    return load_record(find_cohort(tmp_path, TISSUE).train[0], TISSUE)


def test_training_draws_every_slice_but_the_test_slices(subject):
    sampler = TrainingSlices(split=3, slicing=PLANES, focus=0.5).set_random_state(0)
    for plane in PLANES.planes:
        drawn, tested = {sampler.draw(subject, plane)[0] for _ in range(2000)}, held_out(subject, plane, 3)
        assert drawn == set(np.flatnonzero(~tested))
        assert tested.sum() == round(len(tested) / 5)


def test_the_test_slices_and_no_others_are_scored(subject):
    network = first_stage.FixedLevels(
        actions=[[0, 17], [18, 32], [33, 49]],
        classes=3,
        **Bundle.shipped("threshnet", "compact").config("train")["sizes"],
    )
    pairs = scored_slices(network, PLANES, subject, 3)
    white = subject.label == 3
    expected = [
        white.sum(axes)[held_out(subject, p, 3)]
        for p, axes in zip(PLANES.planes, [(0, 1), (0, 2), (1, 2)], strict=True)
    ]
    assert [true.sum() for _, true in pairs] == np.concatenate(expected).tolist()
    assert slice_scores(pairs)["dice"] > 0.99
    network.actions = None
    assert not network(torch.rand(1, 1, 8, 8))[:, 1:].any()


def test_a_slice_without_white_matter_counts_over_voxels_only():
    some, none = np.ones((2, 2), bool), np.zeros((2, 2), bool)
    scores = slice_scores([(some, some), (some, none)])
    assert (scores["dice"], scores["voxel_dice"]) == pytest.approx((1, 2 / 3))


def test_the_tissue_tables_are_made_and_then_reused(ibsr, tmp_path, rows_of):
    arguments, page = (ibsr, tmp_path / "out", "--seeds", 0, "--rounds", 1), tmp_path / "page.md"
    rows = rows_of(threshnet, *arguments, "--splits", "slice")
    assert [round(float(size), 1) for size in rows[3][1:]] == [5.4, 8.6]
    assert [row[5] for row in rows if row[1] == "*the paper's*"][2::3] == ["*0.937*", "*0.940*"]
    assert [row[1] for row in rows].count("with the refiner, federated") == 2

    stages = {row[0]: row for row in rows_of(first_stage, *arguments)}
    assert stages["blank masks"][1] == "0.00 / 0.00 / 0.00"
    assert min(map(float, stages["fixed thresholds"][1].split(" / "))) > 0.95

    (result := tmp_path / "out/compact-1-1-steps/sites-0/result.json").write_text(
        result.read_text().replace("csf", "fluid")
    )
    page.write_text("before\n<!-- gain -->\nstale\n<!-- /gain -->\nafter\n")
    assert rows_of(gain, *arguments, "--page", page)[0][2] == "fluid"
    assert page.read_text().startswith("before\n<!-- gain -->\n\n| site | trained | fluid |")
    assert page.read_text().endswith(" |\n\n<!-- /gain -->\nafter\n")


def test_fantoms_table_scores_unseen_subjects_and_counts_shared_discriminators(tmp_path, rows_of):
    download, out = make_spes(tmp_path / "download", range(1, 10)), tmp_path / "out"
    rows = rows_of(fantom, "spes", download, out, "--folds", 1, "--rounds", 2, "--rows", "pooled", "shared", "local")
    traffic = {row[0]: row[-1] for row in rows}
    assert rows[0][0] == "3 test subjects"
    assert float(traffic["federated, shared ones"]) > float(traffic["federated, local ones"]) > 0
    for site in json.loads((out / "spes/compact-2-1-steps/local-1.yaml").read_text())["sites"].values():
        assert len({*site["train"], *site["validate"]}) == 2
