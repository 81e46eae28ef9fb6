"""Fine-tuning the shipped model, and labels whose CSF is the ventricles alone or all of it."""

import shutil

import nibabel as nib
import numpy as np
import pytest

import fedpipeline
from fedpipeline.errors import InputError
from tests.phantoms import dice, phantom, save, voxels_of

BRIEF = "rounds: 1\nsteps: 6\n"


@pytest.fixture(scope="module")
def sites(brain, once):
    """One brain with its ventricles as CSF, with a mask of the shipped model, and with two structures."""

    def write(folder):
        shutil.copytree(brain.parent, folder / "ventricles")
        for site in ("corrected", "few"):
            (folder / site).mkdir()
            shutil.copy(brain, folder / site)
        [result] = fedpipeline.segment(folder / "corrected", folder / "corrected")
        structures = voxels_of(result.others[0])
        save(folder / "few/west-01_seg.nii.gz", structures * np.isin(structures, (17, 53)), nib.load(brain).affine)
        return folder

    return once("shipped-sites", write)


def test_check_says_which_csf_the_labels_mark(sites, cli):
    assert "mark ventricular CSF alone" in cli("check", sites / "ventricles").stdout
    done = cli("check", sites / "corrected")
    assert (done.returncode, "mark all CSF" in done.stdout, "ventricular" in done.stdout) == (0, True, False)


@pytest.mark.parametrize(
    ("site", "options", "scored"),
    [
        ("ventricles", {"task": "tissue"}, {"csf", "gm", "wm"}),
        ("corrected", {}, {"csf", "gm", "wm"}),
        ("few", {"classes": ["left_hippocampus", "right_hippocampus"]}, {"left_hippocampus", "right_hippocampus"}),
    ],
)
def test_fine_tuning_keeps_all_structures_and_the_sulcal_csf(sites, brain, site, options, scored, tmp_path):
    (file := tmp_path / "federation.yaml").write_text(BRIEF)
    run = fedpipeline.run_federation(
        file, sites={"a": sites / site}, start_from="shipped", out=tmp_path / "run", **options
    )
    scores = run.metrics["sites"]["a"]["federated"]["refiner"]
    assert {key.removeprefix("training_dice_") for key in scores} == scored
    assert min(scores.values()) > 0.6
    [tuned] = fedpipeline.segment(brain, model=run.path)
    before, after = voxels_of(sites / "corrected/west-01_desc-structures_dseg.nii.gz"), tuned.structures.get_fdata()
    assert tuned.problem is None
    assert min(dice(before == value, after == value) for value in (3, 4, 10, 17, 24, 53)) > 0.75


def test_masks_are_scored_as_the_label_was_drawn(sites):
    mask = sites / "corrected/west-01_dseg.nii.gz"
    ventricles = fedpipeline.evaluate(mask, sites / "ventricles").mean
    assert list(ventricles) == ["ventricular CSF", "grey matter", "white matter"]
    assert min(each["dice"] for each in ventricles.values()) > 0.6
    assert {name: each["dice"] for name, each in fedpipeline.evaluate(mask, sites / "few").mean.items()} == {
        "left hippocampus": 1,
        "right hippocampus": 1,
    }


def test_classes_name_the_values_of_the_truth_and_need_the_mask_of_structures(sites, tmp_path):
    mask, few = sites / "corrected/west-01_dseg.nii.gz", nib.load(sites / "few/west-01_seg.nii.gz")
    truth = save(tmp_path / "truth.nii", np.searchsorted([0, 17, 53], few.get_fdata()).astype(np.uint8), few.affine)
    scores = fedpipeline.evaluate(mask, truth, classes=["left_hippocampus", "right_hippocampus"]).mean
    assert [each["dice"] for each in scores.values()] == [1, 1]
    assert "Give the mask of structures" in fedpipeline.evaluate(shutil.copy(mask, tmp_path), few).failed["west-01"]


def test_three_tissues_from_random_weights_take_the_csf_of_their_labels(tmp_path):
    image, label = phantom()
    rim = (label == 0) & (
        np.roll(label, 2, 0) + np.roll(label, -2, 0) + np.roll(label, 2, 2) + np.roll(label, -2, 2) > 0
    )
    for site, drawn in (("all", np.where(rim, 1, label)), ("ventricles", label)):
        save(tmp_path / site / "01.nii", np.where(rim, 30 + len(site), image).astype(np.int16))
        save(tmp_path / site / "01_seg.nii", drawn.astype(np.uint8))
    (file := tmp_path / "federation.yaml").write_text(BRIEF)
    with pytest.raises(InputError, match="Labels of a mark all CSF, but labels of b mark only the ventricles"):
        fedpipeline.run_federation(
            file, sites={"a": tmp_path / "all", "b": tmp_path / "ventricles"}, out=tmp_path / "x"
        )
    run = fedpipeline.run_federation(file, sites={"a": tmp_path / "all"}, out=tmp_path / "run")
    fedpipeline.segment(tmp_path / "all", tmp_path / "masks", model=run.path)
    assert (tmp_path / "masks/volumes.csv").read_text().startswith("case,csf_ml,grey_matter_ml,white_matter_ml,quality")
    assert "ventricular" not in (run.path / "report.html").read_text()
    assert "CSF" in fedpipeline.evaluate(tmp_path / "masks", tmp_path / "all").mean
